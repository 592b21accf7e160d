"""Random programs, as steps that run on Tandem's tensors and on NumPy's arrays alike.

A step reads sizes from its operands alone, so that one list of steps serves traced tensors and arrays of any size.
"""

from collections import OrderedDict
from dataclasses import replace
from functools import partial

import numpy as np

import tandem as td
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.pipeline import Compilation
from tandem.frontend.regions import trace
from tests.support import Chooser

N, M = td.Dim("n", max=300), td.Dim("m", min=1, max=9)
SIZES = [0, *[1, 2, 3, 5, 16, 17, 33, 130, N, N, M] * 3]
POINTS = [(0, 1), (1, 9), (16, 2), (37, 5), (300, 3)]
MOST_ELEMENTS = 200_000


def with_large(costs, elements):
    """The cost model with a launch so cheap that a tensor of so many elements counts as large."""
    return replace(costs, launch_cycles=costs.launch_cycles * elements / costs.large_elements)


def vary_costs(monkeypatch, cache, change):
    """Changes the cost model of every target. The compile cache does not know of that, so it moves to a new folder."""
    monkeypatch.setenv("TANDEM_CACHE", str(cache))
    start = Compilation.__init__
    monkeypatch.setattr(
        Compilation, "__init__", lambda self, graph, x: start(self, graph, replace(x, costs=change(x.costs)))
    )
    monkeypatch.setattr("tandem.runtime.runner._programs", OrderedDict())


def elementwise(choose, x, other):
    return choose(
        [
            lambda xp, x, y: xp.tanh(x),
            lambda xp, x, y: xp.exp(-xp.abs(x)),
            lambda xp, x, y: x + y,
            lambda xp, x, y: x * xp.tanh(y),
            lambda xp, x, y: xp.maximum(x, y) - 0.5,
            lambda xp, x, y: x / (1 + y * y),
            lambda xp, x, y: x / (x.shape[0] + 1) + 1 / xp.sqrt(y.shape[-1] + 2),
            lambda xp, x, y: x * xp.tanh(xp.take(xp.concat([x, xp.ones((1, *x.shape[1:]))]), x.shape[0] // 2, 0)),
            lambda xp, x, y: x + np.cos(np.arange(int(x.shape[-1]), dtype=np.float32)),
            lambda xp, x, y: xp.where(xp.arange(x.shape[-1]) % 3 == 0, x, -x) if x.ndim else x,
        ]
    )


def view(choose, x, other):
    axis, order = choose(range(max(x.ndim, 1))), choose.permutation(x.ndim)
    window = slice(choose([None, 1, 2, -3]), choose([None, None, -1, 4]), choose([1, 1, 2, 3, -1, -2]))
    return choose(
        [
            lambda xp, x, y: xp.permute_dims(x, order),
            lambda xp, x, y: x[(slice(None),) * axis + (window,)],
            lambda xp, x, y: xp.expand_dims(x, axis),
            lambda xp, x, y: x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])),
            lambda xp, x, y: x.reshape(x.shape[::-1]),
            lambda xp, x, y: xp.broadcast_to(x, (*y.shape[:1], *x.shape)),
            lambda xp, x, y: xp.concat([x, xp.abs(x), x[(slice(None),) * axis + (window,)]], axis),
            lambda xp, x, y: xp.take(x, xp.arange(x.shape[axis]) // 2, axis),
        ]
    )


def reduction(choose, x, other):
    axis, keep = choose([*range(x.ndim), None]), choose([False, True])
    peak = lambda xp, x: np.max(x, axis, keepdims=keep, initial=-np.inf) if xp is np else td.max(x, axis, keepdims=keep)  # noqa: E731
    return choose(
        [
            lambda xp, x, y: xp.sum(x, axis, keepdims=keep) / 4,
            lambda xp, x, y: xp.sum(x, axis, keepdims=keep) / (x.size + 1),
            lambda xp, x, y: xp.maximum(peak(xp, x), -3),
            lambda xp, x, y: x / (1 + xp.sum(x * x, axis, keepdims=True)),
        ]
    )


def product(choose, x, other):
    return choose(
        [
            lambda xp, x, y: x @ y / 4,
            lambda xp, x, y: x @ y.mT / 4,
            lambda xp, x, y: x.mT @ y / 4,
            lambda xp, x, y: x @ np.cos(np.arange(int(x.shape[-1]) * 7, dtype=np.float32)).reshape(-1, 7) / 4,
            lambda xp, x, y: xp.tanh(x) @ x.mT / 4,
        ]
    )


class RandomProgram:
    kinds = (elementwise, view, view, reduction, product, product)

    def __init__(self, seed, sizes=None):
        self.choose = choose = Chooser(seed)
        sizes = sizes or [choose(SIZES) for _ in range(3)]
        self.shapes = [tuple(choose(sizes) for _ in range(choose([1, 2, 2, 3]))) for _ in range(3)]
        self.steps = []

    @property
    def dims(self):
        axes = [{axis: size for axis, size in enumerate(shape) if size in (N, M)} for shape in self.shapes]
        return dict(zip("abc", axes, strict=True))

    def inputs(self, rng, draw=lambda rng, shape: rng.standard_normal(shape, np.float32)):
        for n, m in POINTS if any(self.dims.values()) else POINTS[:1]:
            yield [draw(rng, [{N: n, M: m}.get(x, x) for x in shape]) for shape in self.shapes]

    def trace(self, a, b, c):
        """Steps that do not fit their operands are drawn again."""
        choose, values = self.choose, [a, b, c]
        while len(self.steps) < 9:
            i, j = choose([-1, -1, -2, choose(range(len(values)))]), choose(range(len(values)))
            step = choose(self.kinds)(choose, values[i], values[j])
            try:
                if trace(
                    partial(step, td, values[i], values[j])
                ).effects:  # It has a guard, so it fits only some sizes.
                    continue
            except (td.TandemError, IndexError):
                continue
            result = step(td, values[i], values[j])
            if vmax(unwrap(result.size)) <= MOST_ELEMENTS and result.ndim <= 5:
                self.steps.append((step, i, j))
                values.append(result)
        return values[-1], values[-3], values[-6]

    def values(self, inputs, rounded=lambda x: x):
        """The inputs and the result of every step. `rounded` is applied to whatever enters or leaves a step."""
        values = list(inputs)
        for step, i, j in self.steps:
            values.append(np.asarray(rounded(np.asarray(step(np, rounded(values[i]), rounded(values[j]))))))
        return values

    def expected(self, *inputs, rounded=lambda x: x):
        values = self.values([x.astype(np.float64) for x in inputs], rounded)
        return values[-1], values[-3], values[-6]
