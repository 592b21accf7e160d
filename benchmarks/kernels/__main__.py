"""Runs the parts that are named, or all. It needs an NVIDIA GPU and a CUDA build of PyTorch."""

import sys

import torch

from benchmarks.common import Results
from benchmarks.kernels import attention, gpt2, products, rows
from tandem.backends import get_backend

PARTS = {"products": products, "rows": rows, "attention": attention, "gpt2": gpt2}

if __name__ == "__main__":
    results = Results(f"{get_backend('cuda').description}, against PyTorch {torch.__version__}")
    for name in sys.argv[1:] or PARTS:
        PARTS[name].run(results)
    results.exit()
