"""How long MiniLM takes to compile and to load from the cache, and how tight its arena is."""

import json
import os
import subprocess
import sys
import tempfile
import time

import tandem as td
from benchmarks.common import MINILM, RANGES, Results, tokens
from tandem.backends import survey
from tandem.model import locate

CACHES = ("TANDEM_CACHE", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")


def measure(path, device):
    """In a process of its own. The time runs to the first result, since a driver may put off compiling until then."""
    start = time.perf_counter()
    model = td.load(path, device=device, dtype="fp32" if device.startswith("opencl") else "bf16", dims=RANGES)
    model(**tokens(1, 1))["last_hidden_state"].numpy()
    seconds, waste = time.perf_counter() - start, []
    for shape in [(1, 7), (1, 128), (8, 33), (2, 300)]:
        model(**tokens(*shape))["last_hidden_state"].numpy()
        waste.append(model.stats.arena_bytes / model.stats.live_bytes)
    print(json.dumps([seconds, max(waste)]))


def main():
    results = Results("MiniLM for batch 1:8 and length 1:512, from td.load to the first result")
    for name, backend in survey().items():
        # `rtl` runs the binary that `sim` does. Building and running the chip is timed by benchmarks.rtl.
        if name in ("numpy", "rtl") or isinstance(backend, td.TandemError):
            continue
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.compiler", locate(MINILM), name]
            environment = os.environ | dict.fromkeys(CACHES, folder)
            (cold, waste), (warm, _) = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
        results.add(f"{name}: every cache empty, seconds", cold, ".1f", at_most=15, detail=backend.description)
        results.add(f"{name}: from the cache, seconds", warm, ".2f", at_most=2)
        results.add(f"{name}: arena over live bytes, worst of four sizes", waste, ".3f", at_most=1.1)
    results.exit()


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
