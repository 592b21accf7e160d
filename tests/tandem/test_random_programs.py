"""Random programs on every device, against the same steps in NumPy float64.

A step reads sizes from its operands alone, so that one list of steps serves traced tensors and arrays of any size.
"""

import numpy as np
import pytest

import tandem as td
from tandem.backends import CHIPS
from tandem.compiler.symbolic import highest
from tests.support import Chooser, assert_close, seeds

pytestmark = pytest.mark.kernels

N, M = td.Dim("n", max=300), td.Dim("m", min=1, max=9)
SIZES = [0, *[1, 2, 3, 5, 16, 17, 33, 130, N, N, M] * 3]
POINTS = [(0, 1), (1, 9), (16, 2), (37, 5), (300, 3)]
MOST_ELEMENTS = 200_000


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
            lambda xp, x, y: xp.concat([x, xp.tanh(x), x[(slice(None),) * axis + (window,)]], axis),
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
    def __init__(self, seed):
        self.choose = choose = Chooser(seed)
        sizes = [choose(SIZES) for _ in range(3)]
        self.shapes = [tuple(choose(sizes) for _ in range(choose([1, 2, 2, 3]))) for _ in range(3)]
        self.steps = []

    @property
    def dims(self):
        axes = [{axis: size for axis, size in enumerate(shape) if size in (N, M)} for shape in self.shapes]
        return dict(zip("abc", axes, strict=True))

    def inputs(self, rng):
        for n, m in POINTS if any(self.dims.values()) else POINTS[:1]:
            yield [rng.standard_normal([{N: n, M: m}.get(x, x) for x in shape], np.float32) for shape in self.shapes]

    def trace(self, a, b, c):
        """Steps that do not fit their operands are drawn again."""
        choose, values = self.choose, [a, b, c]
        while len(self.steps) < 9:
            i, j = choose([-1, -1, -2, choose(range(len(values)))]), choose(range(len(values)))
            step = choose([elementwise, view, view, reduction, product, product])(choose, values[i], values[j])
            try:
                result = step(td, values[i], values[j])
            except (td.TandemError, IndexError):
                continue
            if highest(result.size) <= MOST_ELEMENTS and result.ndim <= 5:
                self.steps.append((step, i, j))
                values.append(result)
        return values[-1], values[-3], values[-6]

    def expected(self, *inputs):
        values = [x.astype(np.float64) for x in inputs]
        for step, i, j in self.steps:
            values.append(np.asarray(step(np, values[i], values[j])))
        return values[-1], values[-3], values[-6]


def check(seed, device, tolerance, **options):
    program, rng = RandomProgram(seed), np.random.default_rng(seed)
    compiled = td.jit(program.trace, device=device, dims=program.dims, **options)
    for inputs in program.inputs(rng):
        for actual, expected in zip(compiled(*inputs), program.expected(*inputs), strict=True):
            assert_close(actual, expected, tolerance, str([x.shape for x in inputs]))
    assert compiled.stats.compiles == 1


@pytest.mark.modes(quick={"opencl_single": 20, "opencl_gpu_single": 3, "emulated_cluster": 3})
@pytest.mark.parametrize("seed", seeds(14, 150))
def test_in_fp32(device, seed):
    check(seed, device, 1e-3 if device in CHIPS else 1e-4)


def test_sizes_whose_hashes_collide_in_a_librarys_table():
    check(105, "sim", 1e-3)


@pytest.mark.modes(quick={"opencl_graph": 3})
@pytest.mark.parametrize("seed", seeds(6, 50))
def test_in_bf16(device, seed):
    check(1000 + seed, device, 0.1, dtype="bf16")


@pytest.mark.parametrize("chip", ["tiny", "small", "large"])
@pytest.mark.parametrize("seed", seeds(10, 100))
def test_on_other_chips(chip, seed):
    check(2000 + seed, "sim", 1e-3, chip=chip)


@pytest.mark.modes(quick={"opencl_graph": 3})
@pytest.mark.parametrize("seed", seeds(8, 40))
def test_gradients(device, seed):
    """Against the change of the float64 steps along a random direction."""
    program, rng = RandomProgram(3000 + seed), np.random.default_rng(seed)
    gradient = td.grad(lambda a, b, c: sum(td.asinh(y).sum() for y in program.trace(a, b, c)), (0, 1, 2))
    compiled = td.jit(gradient, device=device, dims=program.dims)
    for inputs in program.inputs(rng):
        directions = [rng.standard_normal(x.shape) for x in inputs]
        gradients = compiled(*inputs)
        ends = (program.expected(*(x + h * v for x, v in zip(inputs, directions, strict=True))) for h in (1e-7, -1e-7))
        slope = sum((np.asinh(a) - np.asinh(b)).sum() for a, b in zip(*ends, strict=True)) / 2e-7
        parts = np.concatenate([(x.numpy() * v).ravel() for x, v in zip(gradients, directions, strict=True)])
        assert abs(parts.sum() - slope) <= (1e-2 if device in CHIPS else 1e-3) * max(np.linalg.norm(parts), 1e-2)
