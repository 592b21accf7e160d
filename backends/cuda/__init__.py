"""CUDA: kernels compiled by NVRTC, launched through PyCUDA and replayed as CUDA graphs."""
