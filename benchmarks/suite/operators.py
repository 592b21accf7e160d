"""Single operators at three sizes, through `torch.compile`, against eager PyTorch. It needs a GPU.

`python -m benchmarks.suite.operators [OPERATOR...]`. Times are wall-clock, so at the smallest size they are the host's.
"""

import argparse
from functools import partial

import torch
from torch.nn import functional as F

from benchmarks.common import Results
from benchmarks.suite.cases import Measurement, time_in_turns
from benchmarks.suite.workers import measurements

SCALES = (1, 8, 64)
LEAST_SPEED = 0.8


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def image(*shape):
    return normal(*shape).contiguous(memory_format=torch.channels_last)


def indices(limit, *shape):
    return torch.randint(limit, shape, device="cuda")


def rows(width, count=1, dtype=torch.bfloat16):
    """Makes so many matrices, each of a million elements for each unit of the scale."""
    return lambda n: [normal(max(n * 2**20 // width, 1), width, dtype=dtype) for _ in range(count)]


def convolution(inputs, outputs, side, width, groups=1, stride=1):
    function = partial(F.conv2d, stride=stride, padding=width // 2, groups=groups)
    return function, lambda n: [image(n, inputs, side, side), image(outputs, inputs // groups, width, width)]


def attention(heads, queries, keys, width=64, dtype=torch.bfloat16, **options):
    def operands(n):
        return [normal(n, heads, length, width, dtype=dtype) for length in (queries, keys, keys)]

    return partial(F.scaled_dot_product_attention, **options), operands


OPERATORS = {
    "add": (torch.add, rows(1024, 2)),
    "gelu": (F.gelu, rows(1024)),
    "swiglu": (lambda a, b: F.silu(a) * b, rows(1024, 2)),
    "cast": (lambda x: x.float(), rows(1000)),
    "transpose": (lambda x: x.T.contiguous(), rows(1024)),
    "cat": (lambda a, b: torch.cat([a, b], 1), rows(384, 2)),
    "pad": (lambda x: F.pad(x, (3, 4)), rows(1000)),
    "flip": (lambda x: x.flip(1), rows(1024)),
    "sum": (torch.sum, rows(1024, dtype=torch.float32)),
    "sum_rows": (lambda x: x.sum(1), rows(4096)),
    "sum_columns": (lambda x: x.sum(0), rows(768)),
    "var": (lambda x: x.var(1), rows(1000)),
    "argmax": (lambda x: x.argmax(1), rows(50_257, dtype=torch.float32)),
    "softmax": (lambda x: x.softmax(1), rows(1024)),
    "log_softmax": (lambda x: x.log_softmax(1), rows(50_257)),
    "cross_entropy": (
        F.cross_entropy,
        lambda n: [normal(32 * n, 32_000, dtype=torch.float32), indices(32_000, 32 * n)],
    ),
    "layer_norm": (lambda x: F.layer_norm(x, (768,)), rows(768)),
    "rms_norm": (lambda x: F.rms_norm(x, (4096,)), rows(4096)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), lambda n: [image(2 * n, 128, 56, 56)]),
    "group_norm": (lambda x: F.group_norm(x, 32), lambda n: [image(n, 320, 64, 64)]),
    "cumsum": (lambda x: x.cumsum(0), lambda n: [normal(n * 2**18, dtype=torch.float32)]),
    "cumsum_rows": (lambda x: x.cumsum(1), rows(2000, dtype=torch.float32)),
    "sort": (lambda x: x.sort(1).values, lambda n: [normal(n, 50_000, dtype=torch.float32)]),
    "topk": (lambda x: x.topk(40).values, lambda n: [normal(n, 128_256, dtype=torch.float32)]),
    "embedding": (F.embedding, lambda n: [indices(50_000, 1024 * n), normal(50_000, 1024)]),
    "gather": (lambda x, i: x.gather(1, i), lambda n: [normal(1024 * n, 512), indices(512, 1024 * n, 256)]),
    "index_add": (
        lambda x, i, y: x.index_add(0, i, y),
        lambda n: [normal(10**5, 96).float(), indices(10**5, 2**14 * n), normal(2**14 * n, 96).float()],
    ),
    "scatter_add": (
        lambda x, i, y: x.scatter_add(1, i, y),
        lambda n: [normal(64 * n, 512).float(), indices(512, 64 * n, 256), normal(64 * n, 256).float()],
    ),
    "linear": (F.linear, lambda n: [normal(128 * n, 1024), normal(4096, 1024)]),
    "linear_few_rows": (F.linear, lambda n: [normal(n, 4096), normal(14_336, 4096)]),
    "matmul_float32": (torch.mm, lambda n: [normal(64 * n, 2048).float(), normal(2048, 2048).float()]),
    "bmm_small": (torch.bmm, lambda n: [normal(64 * n, 49, 32), normal(64 * n, 32, 49)]),
    "conv_3x3": convolution(128, 128, 56, 3),
    "conv_1x1": convolution(256, 64, 56, 1),
    "conv_stem": convolution(3, 64, 224, 7, stride=2),
    "conv_grouped": convolution(256, 256, 28, 3, groups=32),
    "depthwise_5x5": convolution(240, 240, 28, 5, groups=240),
    "conv_transpose": (partial(F.conv_transpose2d, stride=2), lambda n: [image(n, 256, 32, 32), image(256, 128, 2, 2)]),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), lambda n: [image(n, 64, 112, 112)]),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), lambda n: [image(n, 64, 56, 56)]),
    "attention": attention(12, 1024, 1024, is_causal=True),
    "attention_one_query": attention(8, 1, 8000),
    "attention_float32": attention(2, 1024, 1024, dtype=torch.float32, is_causal=True),
}


class Contest:
    """One operator at every size. The reference is the operator in float64."""

    def __init__(self, name, clock):
        torch.manual_seed(0)
        self.function, operands = OPERATORS[name]
        self.operands, self.calls, self.found = {n: operands(n) for n in SCALES}, {}, {}

    def prepare(self, contender):
        function = self.function
        compiled = torch.compile(lambda *x: function(*x), backend="tandem", dynamic=False, fullgraph=True)
        for n, operands in self.operands.items():
            call = self.calls[contender, n] = partial(self.function if contender == "eager" else compiled, *operands)
            expected = self.function(*(x.double() if x.is_floating_point() else x for x in operands)).double()
            error = ((call() - expected).norm() / expected.norm()).item()
            self.found[contender, n] = Measurement(error, compile_seconds=0, peak_bytes=0)
            del expected
            torch.cuda.empty_cache()

    def measure(self, *, profiles):
        for n in SCALES:
            calls = {key: call for key, call in self.calls.items() if key[1] == n}
            for key, seconds in time_in_turns(calls, round_seconds=0.005).items():
                self.found[key].seconds = seconds
        return self.found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=OPERATORS, help=f"of {', '.join(OPERATORS)}")
    parser.add_argument("--jobs", type=int, default=1, help="compile so many operators at once")
    options, results = parser.parse_args(), Results("Least speed over eager PyTorch")
    if unknown := set(options.operators) - OPERATORS.keys():
        parser.error(f"there is no operator {min(unknown)!r}")
    entries = [(name, ("eager", "torch.compile")) for name in options.operators]
    for name, found in measurements(Contest, entries, jobs=options.jobs):
        pairs = [(found["torch.compile", n], found["eager", n]) for n in SCALES if ("torch.compile", n) in found]
        speeds = [b.seconds / a.seconds for a, b in pairs if a.error <= max(2 * b.error, 1e-5)]
        detail = "; ".join(f"{1e6 * a.seconds:.0f} against {1e6 * b.seconds:.0f} µs" for a, b in pairs)
        results.add(name, min(speeds) if len(speeds) == len(SCALES) else 0, ".2f", at_least=LEAST_SPEED, detail=detail)
    results.exit()


if __name__ == "__main__":
    main()
