"""The chip as synthesisable Amaranth components, and the tools that run it.

It shares encodings and tables with the simulator, and no formulas: its timing is that of its pipelines and queues.
"""
