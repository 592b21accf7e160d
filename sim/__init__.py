"""The chip's simulator, which is bit-exact and cycle-exact.

Values are computed in program order, an instruction at a time, with NumPy. Timing is computed beside them by a
recurrence, which is possible because it depends on fields and addresses and never on data.
"""
