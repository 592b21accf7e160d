"""The C-style renderer and runtime that OpenCL and CUDA share."""
