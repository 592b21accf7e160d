"""Runs the workloads that are named, or all. It needs an NVIDIA GPU, and JAX, tinygrad and PyTorch for it.

Every system has a process of its own and empty caches. Steps are timed one process at a time, and so is the first run
of the tiny encoder. Times are wall-clock, and leave out imports and the opening of the device.
"""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.common import Results
from benchmarks.compiler import CACHES
from benchmarks.single.worker import MODES
from benchmarks.single.workloads import LARGE, TINY, WORKLOADS
from tandem.backends import get_backend

PEERS = ("jax", "tinygrad", "torch")
SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "DEV": "CUDA"}
PATIENCE = 100
"""Seconds for a first result. A peer that takes longer is named, and left out."""


class Worker:
    def __init__(self, name, system, stack):
        self.name, self.system, self.figures = name, system, {}
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        caches = dict.fromkeys((*CACHES, "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), self.folder)
        command = [sys.executable, "-m", "benchmarks.single.worker", name, system, self.folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = stack.enter_context(subprocess.Popen(command, env=os.environ | SETTINGS | caches, **pipes))
        stack.callback(self.process.kill)

    def ask(self):
        print(file=self.process.stdin)
        return self

    def hear(self):
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.system} failed on {self.name}")
        self.figures |= json.loads(line)

    def answers_by(self, deadline):
        return bool(select.select([self.process.stdout], [], [], max(deadline - time.monotonic(), 0))[0])

    @property
    def values(self):
        return np.load(f"{self.folder}/values.npy").astype(np.float64)


def systems(name):
    peers = () if name in LARGE else ("torch",) if name == "gpt2" else PEERS
    return ("auto", "graph", *peers, *["torch_cell"] * name.startswith("lstm"))


def disagreement(name, ours, theirs):
    """Rounding soon moves losses apart, so the first count. Each system has its own dropout, so there the mean."""
    if name == "gpt2":
        return "logits", np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), 3e-2
    if WORKLOADS[name].dropout:
        return "mean of 100 losses", abs(ours[:100].mean() / theirs[:100].mean() - 1), 3e-2
    return "first 20 losses", np.abs(ours[:20] / theirs[:20] - 1).max(), 2e-3


def judge(results, name, workers):
    ours, peers = workers["auto"], [worker for system, worker in workers.items() if system not in MODES]
    step, cold = ({system: x.figures[key] for system, x in workers.items()} for key in ("step", "cold"))
    print(f"{name}, µs a step:", ", ".join(f"{system} {taken * 1e6:.1f}" for system, taken in step.items()))
    what, error, bound = max(disagreement(name, ours.values, x.values) for x in workers.values())
    results.add(f"{what}, worst relative difference", error, ".1e", at_most=bound)
    results.add("time over the graph mode's", step["auto"] / step["graph"], ".2f", at_most=1.05)
    if peers:
        results.add("launches", ours.figures["launches"], "d", at_most=1)
        gain = min(step[x.system] for x in peers) / step["auto"]
        results.add(
            "speed over the fastest peer's", gain, ".2f", at_least=5 if name in TINY else 1.7 if name == "gpt2" else 1.5
        )
    if name in TINY:
        detail = ", ".join(f"{system} {taken:.2f} s" for system, taken in cold.items())
        share = cold["auto"] / min(cold[x.system] for x in peers)
        results.add("first run, over the quickest peer's", share, ".2f", at_most=0.5, detail=detail)


def main(*names):
    results = Results(get_backend("cuda").description)
    with ExitStack() as stack:
        table = {name: {system: Worker(name, system, stack) for system in systems(name)} for name in names or WORKLOADS}
        workers = [worker for row in table.values() for worker in row.values()]
        for worker in workers:
            worker.hear()
        for worker in (worker for worker in workers if worker.name in TINY):
            worker.ask().hear()
        deadline = time.monotonic() + PATIENCE
        for worker in [worker.ask() for worker in workers if worker.name not in TINY]:
            if worker.system in MODES or worker.answers_by(deadline):
                worker.hear()
            else:
                print(f"{worker.system} has no result on {worker.name} after {PATIENCE} s")
                table[worker.name].pop(worker.system).process.kill()
        for name, row in table.items():
            for worker in row.values():
                worker.ask().hear()
            judge(results, name, row)
    results.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
