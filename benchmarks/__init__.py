"""Speed and memory targets. Each module runs with `python -m`, times its peer in the same run, and fails on a miss."""
