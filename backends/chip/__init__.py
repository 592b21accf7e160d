"""The backend for Tandem's own accelerator.

`codegen` tiles each kernel, selects its instructions, software-pipelines its loops, allocates scratchpad banks and
encodes the result as a subroutine. `cascades` does the same for whole networks of layers. `link` joins the subroutines
and a main program into one binary, and `runtime` runs that binary on the simulator, the RTL or a board.
"""
