"""The chip's blocks, as Amaranth components. `rtl/core.py` connects them."""
