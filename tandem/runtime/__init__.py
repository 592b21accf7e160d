"""What a call of a compiled program needs on the host: pytrees, symbolic integers, guards and the program cache."""
