"""CUDA: kernels that NVRTC compiles and that are replayed as CUDA graphs, through PyCUDA and cuda-bindings."""
