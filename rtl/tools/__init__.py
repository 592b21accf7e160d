"""The tools that export, simulate and synthesise the gateware."""
