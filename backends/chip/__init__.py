"""The backend for our own chip.

`tiling` turns each kernel into instructions over virtual banks (`ir`), using `recipes` for the elementwise functions.
`pipelining` overlaps one tile's loads and products with the vector work of the one before, `banks` places the tiles,
`emit` encodes them, and `link` joins the kernels, as subroutines of the `main_program`, into a binary for `runtime`.
"""
