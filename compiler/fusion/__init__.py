"""Operator fusion, and the lowering of each fused group to a kernel."""
