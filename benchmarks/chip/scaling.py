"""BERT-base on chips of many shapes, with no tuning, against a bound for each."""

import os
import tempfile
from pathlib import Path

import tandem as td
from benchmarks.chip import workloads
from benchmarks.common import Results
from tandem.tools import sweeps

LAYERS, WIDTH, HIDDEN, TOKENS = 12, 768, 3072, workloads.LENGTH
MATMULS = [(WIDTH, WIDTH)] * 4 + [(HIDDEN, WIDTH), (WIDTH, HIDDEN)]
"""These are N and K of a layer's matmuls with weights."""


def least_bytes(n, k, room):
    """Returns the fewest bytes that a matmul must read, if the scratchpad held only accumulators or the lhs.

    The weights are read once for each block of rows. An lhs that fits the scratchpad need not come from memory.
    """
    lhs, weights, options = 2 * TOKENS * k, 2 * k * n, []
    for blocks in range(1, TOKENS + 1):
        rows = -(-TOKENS // blocks)
        options.append(blocks * weights + lhs * -(-4 * rows * n // room))
        if 2 * rows * k <= room:
            options.append(blocks * weights + lhs * (lhs > room))
    return min(options)


def bound(array, scratchpad_kib, bus_bytes):
    """Returns the roofline bound: each matmul takes the longer of its arithmetic and its reads."""
    times = (max(TOKENS * n * k / array**2, least_bytes(n, k, scratchpad_kib << 10) / bus_bytes) for n, k in MATMULS)
    return LAYERS * (sum(times) + 2 * TOKENS**2 * WIDTH / array**2)


def main():
    results, bert = Results("BERT-base at 128 tokens in bf16: cycles over the roofline bound"), workloads.bert()
    choices = {"array": (8, 16, 32), "scratchpad_kib": (128, 512, 2048), "bus_bytes": (16, 64)}
    chips = sweeps.grid(td.ChipConfig(), choices)
    for chip in chips:  # A bank must hold four blocks of the array.
        chip["banks"] = min(chip["banks"], chip["scratchpad_kib"] * 64 // chip["array"] ** 2)
    with tempfile.TemporaryDirectory() as folder:
        job = sweeps.Job(bert.graph, bert.inputs, td.bfloat16)
        rows = sweeps.sweep(job, chips, Path(folder, "sweep.csv"), os.cpu_count())
    for *settings, cycles in sorted([int(row[name]) for name in (*choices, "cycles")] for row in rows):
        name, least = "array {}, {} KiB, {} B/cycle".format(*settings), bound(*settings)
        results.add(name, cycles / least, ".2f", at_most=1.4, detail=f"{cycles / 1e6:.1f} M against {least / 1e6:.1f}")
    results.exit()


if __name__ == "__main__":
    main()
