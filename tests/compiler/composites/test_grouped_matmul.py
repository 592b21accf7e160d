"""Grouped GEMM against a loop over the groups, with empty groups and groups that end within a tile."""

from itertools import pairwise

import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.composites.grouped_matmul import GroupedMatMul
from tandem.functions.creation import build

DEVICES = ["numpy", "sim", "opencl_graph", "opencl_gpu_schedules", "interpreted_sm90", "interpreted_sm80"]
everywhere = pytest.mark.parametrize("device", [*DEVICES, "cuda_graph", "cuda_mma"], indirect=True)
pytestmark = pytest.mark.kernels


def grouped(a, b, ends):
    return build(GroupedMatMul(), a, b, ends)


def layer_and_gradients(x, weights, cotangent, ends):
    return grouped(x, weights, ends) + 1, grouped(cotangent, weights.mT, ends), grouped(x.T, cotangent, ends)


def operands(rng, rows, dtype):
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in [(rows, 72), (5, 72, 40), (rows, 40)]]


@everywhere
def test_a_layer_of_experts_and_its_gradients_for_any_number_of_rows(device, rng):
    rows = td.Dim("rows", min=1, max=400)
    f = td.jit(layer_and_gradients, device=device, dims={"x": {0: rows}, "cotangent": {0: rows}})
    for ends in ([0, 131, 131, 140, 333], [2, 2, 2, 2, 2], [0, 0, 0, 0, 1], [128, 256, 257, 258, 259]):
        given = operands(rng, ends[-1], td.bfloat16)
        x, weights, cotangent = map(np.float64, given)
        parts = [slice(*pair) for pair in pairwise([0, *ends])]
        y, dx, dw = f(*given, np.int32(ends))
        np.testing.assert_array_equal(y, np.concatenate([x[at] @ w for at, w in zip(parts, weights, strict=True)]) + 1)
        expected = [cotangent[at] @ w.T for at, w in zip(parts, weights, strict=True)]
        np.testing.assert_array_equal(dx, np.concatenate(expected))
        np.testing.assert_array_equal(dw, [x[at].T @ cotangent[at] for at in parts])


@pytest.mark.parametrize("device", ["interpreted_sm90", "interpreted_portable", "cuda_graph"], indirect=True)
def test_ends_that_are_out_of_order_or_of_range_stay_inside_the_buffers(device, rng):
    given = operands(rng, 50, np.float16)
    y, _, dw = td.jit(layer_and_gradients, device=device)(*given, np.int32([-7, 20, 5, 1 << 30, 3]))
    x, weights, cotangent = map(np.float64, given)
    np.testing.assert_array_equal(y, np.concatenate([x[:20] @ weights[1], x[20:] @ weights[3]]) + 1)
    np.testing.assert_array_equal(dw[1], x[:20].T @ cotangent[:20])


def test_each_is_one_kernel_that_multiplies_a_row_by_one_expert(rng):
    graph = td.jit(layer_and_gradients).graph(*operands(rng, 300, td.bfloat16), np.zeros(5, np.int32))
    program = program_for(graph, Cuda(), td.float32, "graph")
    assert [call.kernel.macs for call in program.calls] == [300 * 72 * 40] * 3
