"""The graph-to-graph passes. `compiler/pipeline.py` lists them in order."""
