"""Each builder's tile programs on odd sizes: in the interpreter, as C on the CPU, and on a GPU if there is one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.ir.elementwise import Fn
from tandem.functions.scans import running_extremes
from tests.support import assert_close, relative_l2

RENDERED = ["opencl_graph", "opencl_gpu_schedules", "emulated_graph", "cuda_graph"]
TENSOR_CORES = ["interpreted_sm90", "interpreted_sm89", "cuda_graph", "cuda_mma"]
everywhere = pytest.mark.parametrize("device", ["interpreted_sm80", "interpreted_portable", *RENDERED], indirect=True)
on_tensor_cores = pytest.mark.parametrize("device", TENSOR_CORES, indirect=True)
pytestmark = pytest.mark.kernels


class Spy:
    """Notes the schedules of a compilation, and may change some of their fields."""

    def __init__(self, **fields):
        self.names, self._fields = set(), fields

    def __call__(self, kernel, default):
        self.names.add(type(default).__name__)
        return replace(default, **self._fields) if self._fields and kernel.matrices else None


@everywhere
def test_pointwise_kernels_and_reductions_of_any_length(device, rng):
    def function(x, indices):
        return td.tanh(x) * x[0] + x[:, :1], td.softmax(x), td.sum(x * x, 1), td.max(x, 0), x.T + 1, x[indices] * 2

    f = td.jit(function, device=device, dims={"x": {1: td.Dim("n", min=1, max=10_000)}})
    for length in (1, 37, 515, 9001):
        x, indices = rng.standard_normal((19, length), np.float32), rng.integers(-19, 19, 5)
        for found, expected in zip(
            f(x, indices), td.jit(function, device="numpy")(np.float64(x), indices), strict=True
        ):
            assert_close(found, expected, 2e-6)


@everywhere
def test_matmuls_without_tensor_cores(device, rng):
    shapes = [(2, 70, 45), (45, 131), (3, 300), (300, 77), (45, 70)]
    a, b, c, d, e = arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def function(a, b, c, d, e):
        return a @ b + b[0], c @ d, e.T @ a[0].T, d.T @ c.T

    for found, expected in zip(
        td.jit(function, device=device)(*arrays), function(np.float64(a), b, c, np.float64(d), e), strict=True
    ):
        assert relative_l2(found, expected) < 1e-6


@on_tensor_cores
@pytest.mark.parametrize("turned", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [td.bfloat16, td.int8, td.float8_e4m3fn], ids=str)
def test_matmuls_on_tensor_cores(device, dtype, turned, rng):
    def function(a, b, c):
        return td.matmul(a.mT if turned[0] else a, b.T if turned[1] else b, dtype=c.dtype) + c

    a, b, c = (rng.integers(-3, 4, shape) for shape in [(2, 133, 301), (301, 75), (133, 75)])
    given = (np.ascontiguousarray(x.mT if turns else x).astype(dtype) for x, turns in zip((a, b), turned, strict=True))
    f = td.jit(function, device=device, schedules=(spy := Spy()))
    np.testing.assert_array_equal(f(*given, c.astype(np.int32 if dtype == td.int8 else np.float32)), a @ b + c)
    assert (
        "WarpSpecializedGemm" if get_backend(device).dialect.instructions("wgmma") else "MultistageGemm"
    ) in spy.names


@pytest.mark.parametrize("device", ["interpreted_sm90", "cuda_graph"], indirect=True)
@pytest.mark.parametrize(
    ("alternate", "cluster", "rows", "columns"), [(0, 1, 256, 64), (0, 2, 128, 192), (1, 2, 64, 128), (1, 1, 128, 64)]
)
def test_persistent_matmuls_with_dynamic_sizes(device, alternate, cluster, rows, columns, rng):
    spy = Spy(alternate=bool(alternate), cluster=cluster, rows=rows, columns=columns, stages=2, blocks=2)
    m, k = td.Dim("m", min=1, max=600), td.Dim("k", min=1, max=200)
    f = td.jit(
        lambda a, b: td.matmul(a, b, dtype=td.float32),
        device=device,
        schedules=spy,
        dims={"a": {0: m, 1: k}, "b": {0: k}},
    )
    for m, k in ((531, 130), (1, 1)):
        a, b = (rng.integers(-3, 4, shape) for shape in [(m, k), (k, 200)])
        np.testing.assert_array_equal(f(a.astype(td.float16), b.astype(td.float16)), a @ b)


@everywhere
@pytest.mark.parametrize(("shape", "axis"), [((3, 40_001), 1), ((1100, 37), 0), ((5, 7, 3), 1), ((70, 301), 1)])
def test_scans_take_at_most_three_kernels(device, shape, axis, rng):
    x, n = rng.standard_normal(shape, np.float32), rng.integers(-99, 99, shape)
    f = td.jit(lambda x: td.cumsum(x, axis) + 1, device=device)
    np.testing.assert_allclose(f(np.abs(x)), np.cumsum(np.abs(np.float64(x)), axis) + 1, rtol=1e-6)
    assert f.stats.launches <= 3
    found = td.jit(lambda n: running_extremes(Fn.MAX, n - 100, axis)[0], device=device)(n)
    np.testing.assert_array_equal(found, np.maximum.accumulate(n - 100, axis))


@pytest.mark.parametrize("device", [*TENSOR_CORES, "opencl_graph", "opencl_gpu_schedules"], indirect=True)
@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (3, 4), (70, 1), (70, 4)])
def test_int8_weights_are_dequantised_inside_the_matmul(device, rows, groups, rng):
    codes, x = rng.integers(-9, 9, (75, 160), np.int8), rng.integers(-3, 4, (rows, 160)).astype(td.bfloat16)
    scales = np.float32(2) ** rng.integers(-2, 2, (75, groups, 1)).astype(np.float32)

    def function(x, codes):
        weights = ((codes.reshape(75, groups, -1).astype(td.float32) - 3) * scales).reshape(75, 160).astype(x.dtype)
        return td.matmul(x, weights.T, dtype=td.float32), td.matmul(weights, x.T, dtype=td.float32)

    f, expected = (
        td.jit(function, device=device),
        np.float64(x) @ ((codes.reshape(75, groups, -1) - 3) * scales).reshape(75, 160).T,
    )
    for found, wanted in zip(f(x, codes), (expected, expected.T), strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert (f.stats.launches, f.stats.arena_bytes) == (2, 0)


@pytest.mark.parametrize("device", [*TENSOR_CORES, "opencl_gpu_schedules"], indirect=True)
@pytest.mark.parametrize(("stride", "groups", "size"), [(1, 1, 9), (2, 1, 150), (1, 2, 9)])
def test_a_weight_gradient_reads_its_im2col_operand_in_place(device, stride, groups, size, rng):
    x, weights = (
        rng.integers(-2, 3, shape).astype(np.float32) for shape in [(2, 32, size, 61), (40, 32 // groups, 3, 3)]
    )

    def loss(functional, x, weights):
        return (functional.conv2d(x, weights, None, stride, 1, 1, groups)[:, :, ::2] * 3).sum()

    spy, theirs = Spy(), torch.tensor(weights, requires_grad=True)
    f = td.jit(td.grad(lambda w, x: loss(td.nn.functional, x, w)), device=device, dtype="bf16", schedules=spy)
    loss(torch.nn.functional, torch.tensor(x), theirs).backward()
    np.testing.assert_allclose(f(weights, x), theirs.grad, rtol=2**-8)
    assert size < 100 or f.stats.arena_bytes < x.nbytes


def test_a_prologue_that_very_many_tiles_would_repeat_is_stored():
    def kernels(rows):
        f = td.jit(lambda x, codes, scales: x @ (codes.astype(td.float32) * scales).astype(td.bfloat16))
        given = np.zeros((rows, 2048), td.bfloat16), np.zeros((2048, 2048), np.int8), np.zeros(2048, np.float32)
        return len(program_for(f.graph(*given), Cuda(), td.float32, "graph").calls)

    assert [kernels(rows) for rows in (1, 512, 8192)] == [1, 1, 2]
