"""Code generation for the chip: each kernel becomes a subroutine."""
