"""The runtime of sharded programs, on the devices of one process or of several."""
