"""The chip as synthesisable Amaranth components, and the means to run it.

It shares encodings and tables with the simulator, and no formulas: its timing is that of its pipelines and queues.
"""
