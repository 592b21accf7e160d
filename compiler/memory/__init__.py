"""Memory planning: dependencies, ordering, buffer assignment and the packing of the arena."""
