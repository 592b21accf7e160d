"""Unmodified models and single operators, against the quicker of eager PyTorch and Inductor."""
