"""How long a running kernel takes to end, after Ctrl-C and after its feeder raises or runs dry."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

import numpy as np

import tandem as td
from benchmarks.common import Results
from tandem.backends import get_backend


def seconds_to_stop(cause, device):
    """The device must then work as before."""
    marks = []

    def interrupt():
        marks.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    def items():
        yield from range(1000)
        marks.append(time.perf_counter())
        if cause == "a feeder that raises":
            raise KeyError(cause)

    feeder, w = td.Feeder(items()), np.eye(256, dtype=np.float32)
    if cause == "Ctrl-C":
        f = td.jit(lambda x: td.while_loop(lambda x: x.max() < 1, lambda x: x @ w, x), device=device, mode="single")
        f(w)
        threading.Timer(1, interrupt).start()
    else:
        f = td.jit(lambda x: td.for_each(feeder, lambda i, x: x @ w, x), device=device, mode="single")
    with suppress(KeyboardInterrupt, KeyError):
        f(w / 2).numpy()
    ended = time.perf_counter()
    assert (td.asarray(w, device=device) * 2).sum().item() == 512
    return ended - marks[0]


def main(device=None):
    results = Results(get_backend(device).description)
    for cause in ("Ctrl-C", "a feeder that raises", "a feeder that runs dry"):
        results.add(f"seconds to stop after {cause}", seconds_to_stop(cause, device), ".3f", at_most=1)
    results.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
