"""The chip's simulator: exact in every bit and every cycle.

Values are computed in program order, an instruction at a time, with NumPy. Time is worked out beside them by a
recurrence, which is possible because timing depends on fields and addresses and never on data.
"""
