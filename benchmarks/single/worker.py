"""One system on one workload, in a process of its own. It takes each step when its parent sends a line."""

import importlib
import json
import statistics
import sys
import time

import numpy as np

from benchmarks.single.workloads import WORKLOADS, Decoding

MODES = ("auto", "single", "graph")


def steps(name, system, folder):
    work, (library, *variant) = WORKLOADS[name], ("tandem", system) if system in MODES else system.split("_")
    library, arrays = importlib.import_module(f"benchmarks.single.with_{library}"), work.arrays()
    library.warm_up()
    yield {}

    start = time.perf_counter()
    if isinstance(work, Decoding):
        run, follow = library.decoder(work, *arrays, *variant)
    else:
        run, follow = library.trainer(work, *arrays, *variant), None
    values, launches = run()
    cold = time.perf_counter() - start
    np.save(f"{folder}/values.npy", follow() if follow else values)
    yield {"cold": cold, "launches": launches}

    times = []
    for _ in range(5):
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) / work.steps)
    yield {"step": statistics.median(times)}


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    for reply in steps(*sys.argv[1:]):
        print(json.dumps(reply), file=replies, flush=True)
        input()
