"""Whole programs as one kernel, against our own CUDA graphs, JAX, tinygrad and torch.compile."""
