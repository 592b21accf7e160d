"""Function transforms on graphs: reverse-mode automatic differentiation (VJP)."""
