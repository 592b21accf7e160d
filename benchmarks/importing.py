"""The time and the memory that importing and compiling BERT-base takes, from an ONNX file and from a .pt2 one."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import tandem as td
from benchmarks.common import Results
from benchmarks.compiler import CACHES
from tandem.backends import CHIPS


def measure(path, device):
    """In a process of its own, all of whose memory counts. A driver may put compiling off until the first run."""
    start = time.perf_counter()
    model = td.load(path, device=device)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    if device not in CHIPS:
        model(input_ids=[[101]], attention_mask=[[1]])
    print(json.dumps([time.perf_counter() - start, int(peak[1]) << 10]))


def write_files(folder):
    """Gives the bytes of the weights."""
    import torch

    from benchmarks.models import SUBJECTS, Positional, export

    model = SUBJECTS["bert"].model()
    inputs = SUBJECTS["bert"].inputs(model.config, 2, 19)
    export(model, inputs, folder / "bert.pt2")
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        given = Positional(model, [*inputs]), (*inputs.values(),), folder / "bert.onnx"
        torch.onnx.export(*given, input_names=[*inputs], dynamic_axes=axes, dynamo=False)
    return sum(x.nbytes for x in model.parameters())


def main():
    results = Results("BERT-base in fp32, with dynamic batch and length, and every cache empty")
    with tempfile.TemporaryDirectory() as folder:
        weights = write_files(Path(folder))
        for name, device in itertools.product(["bert.onnx", "bert.pt2"], ["opencl", "sim"]):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, "-m", "benchmarks.importing", Path(folder, name), device]
                seconds, peak = json.loads(
                    subprocess.check_output(command, env=os.environ | dict.fromkeys(CACHES, cache))
                )
            results.add(f"{name} on {device}: seconds", seconds, ".1f", at_most=30)
            results.add(f"{name} on {device}: peak memory over weights", peak / weights, ".2f", at_most=3)
    results.exit()


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
