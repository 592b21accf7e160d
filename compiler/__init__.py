"""The device-independent compiler: from a graph of primitives to fused kernels and a memory plan."""
