"""Generated kernels and whole models against the vendor's libraries and torch.compile, on an NVIDIA GPU."""
