"""The chip's utilization, the price of dynamic shapes, and the simulator's speed."""

import numpy as np

import tandem as td
from benchmarks.common import MINILM, RANGES, Results, median_seconds, repeated, tokens


def main():
    results = Results(f"Chip {td.ChipConfig()}, bf16")
    gemm = td.jit(td.matmul, device="sim")
    gemm(*np.random.default_rng(0).standard_normal((2, 512, 512)).astype(td.bfloat16))
    results.add("512³ GEMM, utilization", gemm.stats.utilization, ".1%", at_least=0.9, detail=cycles(gemm))

    inputs, ranges = tokens(1, 128), [RANGES, {"batch_size": 1, "sequence_length": 128}]
    dynamic, static = (td.load(MINILM, device="sim", dtype="bf16", dims=dims) for dims in ranges)
    (seconds,) = median_seconds(repeated(lambda: dynamic(**inputs)), rounds=5)
    static(**inputs)
    stats = dynamic.stats
    results.add("MiniLM 1×128, utilization", stats.utilization, ".1%", at_least=0.62, detail=cycles(dynamic))
    ratio = stats.cycles / static.stats.cycles
    results.add("its cycles over a static binary's", ratio, ".4f", at_most=1.03, detail=cycles(static))
    results.add("its program, bytes", len(dynamic.executable.binary.program), ",", at_most=64 * 1024 - 1)
    results.add("simulated Mcycles a second", stats.cycles / seconds / 1e6, ".1f", at_least=5)
    results.exit()


def cycles(program):
    return f"{program.stats.cycles:,} cycles"


if __name__ == "__main__":
    main()
