"""How long the RTL takes to build, and how fast it runs a model."""

import os
import tempfile
import time

import tandem as td
from benchmarks.common import MINILM, RANGES, Results, tokens
from tandem.backends import get_backend
from tandem.backends.chip.verilated import simulation


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def main():
    results = Results(f"Chip {td.ChipConfig()}: {get_backend('rtl').description}")
    results.add("building it, seconds", timed(lambda: simulation(td.ChipConfig()))[1], ".0f", at_most=300)
    sim, rtl = (td.load(MINILM, device=device, dtype="bf16", dims=RANGES) for device in ("sim", "rtl"))
    for length in (16, 128):
        inputs = tokens(1, length)
        expected = sim(**inputs)["last_hidden_state"].numpy()
        actual, seconds = timed(lambda: rtl(**inputs)["last_hidden_state"].numpy())  # noqa: B023
        same = actual.tobytes() == expected.tobytes() and rtl.stats == sim.stats
        detail = f"{rtl.stats.cycles:,} cycles"
        results.add(f"MiniLM 1×{length}, bits and counters as on sim", same, "d", at_least=1, detail=detail)
        results.add(f"MiniLM 1×{length}, cycles a second", rtl.stats.cycles / seconds, ",.0f", at_least=30_000)
    results.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TANDEM_CACHE"]:
        main()
