"""What a call of a compiled program needs on the host: pytrees, guards and the program cache."""
