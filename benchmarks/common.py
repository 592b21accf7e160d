"""The model that the benchmarks share, timing, and the table of results."""

import statistics
import sys
import time

import numpy as np

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
RANGES = {"batch_size": (1, 8), "sequence_length": (1, 512)}


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def median_seconds(*functions, rounds, calls=1, pause=0.0):
    """The time of one call of each. They take turns, so that a change in the machine's speed falls on all of them.

    A function is handed a number of calls to make, and returns when they have finished.
    """
    times = [[] for _ in functions]
    for _ in range(2 + rounds):
        for function, taken in zip(functions, times, strict=True):
            time.sleep(pause)
            start = time.perf_counter()
            function(calls)
            taken.append((time.perf_counter() - start) / calls)
    return [statistics.median(taken[2:]) for taken in times]


def repeated(function, finish=lambda: None):
    def run(calls):
        for _ in range(calls):
            function()
        finish()

    return run


class Results:
    def __init__(self, title):
        print(title)
        self.missed = 0

    def add(self, what, figure, form, *, at_least=None, at_most=None, detail=""):
        met = figure >= at_least if at_most is None else figure <= at_most
        target = f"at least {at_least:{form}}" if at_most is None else f"at most {at_most:{form}}"
        print(f"  {'met' if met else 'MISSED':<7}{what:<52}{figure:>9{form}}  {target:<15} {detail}", flush=True)
        self.missed += not met

    def exit(self):
        sys.exit(self.missed > 0)
