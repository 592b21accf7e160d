"""The tile IR, in which GPU kernels are built, optimised and interpreted."""
