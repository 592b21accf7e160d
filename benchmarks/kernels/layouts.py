"""A product, a sum and a product, with the tensors between them in each order; and our kernels beside Triton's."""

import itertools

import torch
import triton
import triton.language as tl

import tandem as td
from benchmarks.kernels.common import error, microseconds, operands

PRODUCT_ORDERS, SUM_ORDERS = [(0, 1, 2), (0, 2, 1), (1, 2, 0)], [(0, 1), (1, 0)]


def chain(first=None, second=None, copies=False):
    """With `copies`, a kernel writes its natural order, and another kernel makes the one that is wanted."""

    def placed(x, order):
        if order is None:
            return x
        return td.stored(td.stored(x) if copies and list(order) != sorted(order) else x, order)

    return td.jit(lambda a, b, c: placed(td.sum(placed(a @ b, first), 0), second).T @ c, device="cuda", mode="graph")


def orders(results):
    ours, (a, b, c) = operands(td.bfloat16, (8, 2048, 256), (8, 256, 2048), (2048, 1024))
    cases = [*itertools.product(PRODUCT_ORDERS, SUM_ORDERS, [False, True])]
    del cases[1]  # The natural orders need no copy.
    functions, expected = [chain(), *(chain(*case) for case in cases)], (a.float() @ b.float()).sum(0).T @ c.float()
    results.add("orders, worst relative error", max(error(f(*ours), expected) for f in functions), ".1e", at_most=5e-3)
    chosen, *times = microseconds(*(lambda f=f: f(*ours) for f in functions))
    for (first, second, copies), time in zip(cases, times, strict=True):
        print(f"    product {first}, sum {second}, {'copied' if copies else 'written so'}: {time:.0f} µs")
    results.add(
        "the compiler's choice over the best", chosen / min(times), ".2f", at_most=1.1, detail=f"{chosen:.0f} µs"
    )


@triton.autotune(
    [
        triton.Config({"ROWS": 128, "COLUMNS": columns, "DEPTH": 64}, num_warps=warps, num_stages=stages)
        for columns, warps, stages in [(256, 8, 3), (256, 8, 4), (128, 4, 4), (128, 8, 4)]
    ],
    key=[],
)
@triton.jit
def _multiply(a, b, out, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    band, within = tl.program_id(0) // (16 * N // COLUMNS), tl.program_id(0) % (16 * N // COLUMNS)
    rows = (band * 16 + within % 16) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, sums = within // 16 * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, N, DEPTH):
        deep = done + tl.arange(0, DEPTH)
        sums = tl.dot(tl.load(a + rows * N + deep[None, :]), tl.load(b + deep[:, None] * N + columns), sums)
    tl.store(out + rows * N + columns, sums.to(tl.bfloat16))


@triton.jit
def _softmax(x, out, N: tl.constexpr):
    places = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + places).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + places, (weights / tl.sum(weights)).to(tl.bfloat16))


def beside_triton(results, size=4096):
    (*pair, rows), (a, b, x) = operands(td.bfloat16, (size, size), (size, size), (65536, size))
    product, weights = torch.empty_like(a), torch.empty_like(x)
    multiply, softmax = (td.jit(function, device="cuda") for function in (td.matmul, lambda x: td.softmax(x)))
    times = microseconds(
        lambda: multiply(*pair),
        lambda: _multiply[lambda tile: (size * size // tile["ROWS"] // tile["COLUMNS"],)](a, b, product, size),
        lambda: softmax(rows),
        lambda: _softmax[(len(x),)](x, weights, size, num_warps=8),
    )
    gap = max(error(multiply(*pair), product), error(softmax(rows), weights))
    results.add("difference from Triton", gap, ".1e", at_most=3e-3)
    print("    4096³ GEMM: {:.0f} µs, Triton {:.0f}. Softmax of 65536×4096: {:.0f} µs, Triton {:.0f}".format(*times))


def run(results):
    orders(results)
    beside_triton(results)
