"""The tracing frontend: `Tensor`, `jit`, control flow and automatic differentiation."""
