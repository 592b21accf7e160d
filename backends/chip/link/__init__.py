"""The linker, which joins the subroutines and a main program into one binary."""
