"""Whole models on chip `base` in bf16, the price of dynamic shapes, and the simulator's speed."""

import numpy as np

import tandem as td
from benchmarks.chip import workloads
from benchmarks.common import Results, median_seconds, repeated
from tandem.compiler.ir.primitives import Constant

UTILIZATION = {"gemm": 0.97, "bert": 0.9, "minilm": 0.8, "training": 0.72}
CYCLES = {"resnet18": 8_000_000, "resnet50": 19_000_000}


def main():
    results = Results(f"Chip {td.ChipConfig()}, bf16")
    for name, build in workloads.WORKLOADS.items():
        workload = build()
        error, stats = workload.run(program := workload.compiled())
        results.add(f"{name}, relative error", error, ".1e", at_most=2e-2)
        results.add(f"{name}, figures that timing alone changes", int(workload.time(program) != stats), "d", at_most=0)
        detail = f"{stats.cycles:,} cycles"
        if name in UTILIZATION:
            results.add(f"{name}, utilization", stats.utilization, ".1%", at_least=UTILIZATION[name], detail=detail)
        elif name in CYCLES:
            results.add(f"{name}, cycles", stats.cycles, ",", at_most=CYCLES[name], detail=f"{stats.utilization:.1%}")
        else:
            share = needed_bytes(workload) / (stats.cycles * program.binary.config.bus_bytes)
            results.add(f"{name}, read bandwidth on weights and cache", share, ".1%", at_least=0.85, detail=detail)
        if name == "bert":
            speed(results, workload, program, stats.cycles)
        if name == "minilm":
            static = workloads.minilm({"batch_size": 1, "sequence_length": workloads.LENGTH})
            ratio = stats.cycles / static.time(static.compiled()).cycles
            results.add("its cycles over a static binary's", ratio, ".4f", at_most=1.03)
            results.add("its program, bytes", len(program.binary.program), ",", at_most=64 * 1024 - 1)
    results.exit()


def needed_bytes(workload):
    """Counts each weight and each element of the KV cache once, in 16 bits. The embedding is also the last layer."""
    weights = {node.op for node in workload.graph.nodes if isinstance(node.op, Constant)}
    return 2 * (sum(x.array.size for x in weights if x.array.ndim > 1) + np.size(workload.inputs[-1]))


def speed(results, workload, program, cycles):
    times = median_seconds(repeated(lambda: workload.run(program)), repeated(lambda: workload.time(program)), rounds=3)
    for what, seconds, target in zip(("with values", "without"), times, (10, 100), strict=True):
        results.add(f"its simulated Mcycles a second, {what}", cycles / seconds / 1e6, ".1f", at_least=target)


if __name__ == "__main__":
    main()
