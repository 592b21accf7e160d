"""How long the RTL takes to build and how fast it runs, on whole models and on one layer of each kind from others."""

import os
import tempfile
import time

import tandem as td
from benchmarks.chip.workloads import WORKLOADS
from benchmarks.common import Results
from tandem.backends import get_backend
from tandem.backends.chip.runtime import ChipProgram
from tandem.backends.chip.runtime.profiling import layers_of
from tandem.backends.chip.runtime.replay import snapshot_of
from tandem.backends.chip.runtime.verilated import open_chip, simulation

WHOLE = ("minilm", "resnet18")


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def whole(results, name, workload, sim):
    rtl = ChipProgram(sim.binary, open_chip)
    (expected, *_), stats = sim.run(*workload.given(sim))
    ((actual, *_), theirs), seconds = timed(lambda: rtl.run(*workload.given(sim)))
    same = actual.tobytes() == expected.tobytes() and theirs == stats
    results.add(f"{name}, bits and counters as on sim", same, "d", at_least=1, detail=f"{stats.cycles:,} cycles")
    results.add(f"{name}, cycles a second", stats.cycles / seconds, ",.0f", at_least=30_000)


def by_layer(results, name, workload, sim):
    """Replays the longest layer of each kind that takes under a million cycles."""
    sim.profiles, rtl, sections = True, open_chip(sim.binary.config), layers_of(sim.binary)
    layers = sorted(workload.time(sim).profile.layers[:-1], key=lambda layer: layer.cycles)
    for kind, layer in {layer.kind: layer for layer in layers if layer.cycles < 10**6}.items():
        run, differences = snapshot_of(sim, *workload.given(sim), sections[layer.number][1]).compare(rtl)
        detail = f"{layer.shape}, {run.counters['cycles']:,} cycles {' '.join(differences)}"
        results.add(
            f"{name}, {kind} layer {layer.number}, differences", len(differences), "d", at_most=0, detail=detail
        )


def main():
    results = Results(f"Chip {td.ChipConfig()}: {get_backend('rtl').description}")
    results.add("building it, seconds", timed(lambda: simulation(td.ChipConfig()))[1], ".0f", at_most=300)
    for name, build in WORKLOADS.items():
        workload = build()
        (whole if name in WHOLE else by_layer)(results, name, workload, workload.compiled())
    results.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TANDEM_CACHE"]:
        main()
