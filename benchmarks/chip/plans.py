"""BERT-base on a batch of short texts, under each plan and their combinations, on 2 to 64 `base` chips."""

import gc
import sys

import numpy as np

import tandem as td
from benchmarks.chip import workloads
from tandem.tools import sweeps

TEXTS, LENGTH = 64, 16
MESHES = {
    "data": ["2", "4", "8", "16", "32"],
    "tensor": ["2", "4", "12"],
    "pipeline": ["2", "4", "12"],
    "data+tensor": ["2x2", "4x4", "16x4"],
    "data+pipeline": ["2x2", "4x4", "16x4"],
    "data+tensor+pipeline": ["2x2x2"],
}


def main(plans):
    """Measures each plan. A pipeline has four micro-batches for each stage, as far as the batch goes."""
    bert = workloads.static_bert(TEXTS, LENGTH)
    job, chip = sweeps.Job(bert.graph, bert.inputs, td.bfloat16), sweeps.grid(td.ChipConfig(), {})[0]
    print(f"One chip takes {(alone := int(job.figures(chip)['cycles'])):,} cycles", flush=True)
    for plan in plans or MESHES:
        for mesh in MESHES[plan]:
            lengths = list(map(int, mesh.split("x")))
            micro_batches = 4 * lengths[-1] if plan.endswith("pipeline") else 1
            row = job.figures(chip | {"mesh": mesh, "shard": plan, "micro_batches": micro_batches})
            gc.collect()  # Each chip holds its own weights.
            gain, waits = alone / int(row["cycles"]), int(row["link"]) / int(row["cycles"])
            print(
                f"  {plan:<22}{mesh:<7}{gain:6.2f} times, {gain / np.prod(lengths):.0%} of ideal, {waits:.0%} waits",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
