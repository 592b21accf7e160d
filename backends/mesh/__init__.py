"""Running the parts of one program on several devices."""
