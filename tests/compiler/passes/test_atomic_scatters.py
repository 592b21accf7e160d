"""Scatters of many indices, which use integer atomics, against NumPy."""

import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.ir.kernel import AtomicScatterKernel
from tandem.errors import IndexRangeError

on_gpus = pytest.mark.parametrize("device", ["interpreted_sm90", "opencl_gpu_schedules", "cuda_graph"], indirect=True)
pytestmark = pytest.mark.kernels


def added(table, indices, values):
    return td.updated(table, indices, values, add=True)


def atomic_kernels(function, *arguments):
    program = program_for(td.jit(function).graph(*arguments), Cuda(), td.float32, "graph")
    return sum(isinstance(call.kernel, AtomicScatterKernel) for call in program.calls)


@on_gpus
def test_each_sum_of_floats_is_rounded_once_at_its_own_scale_in_any_order(device, rng):
    indices, table = rng.integers(-40, 39, 3001), np.zeros((41, 3), np.float32)
    scales = np.logspace(-42, 35, 41)[indices, None]
    values = (rng.standard_normal((3001, 3)) * scales).astype(np.float32)
    np.add.at(exact := np.float64(table), indices, np.float64(values))
    f, order = td.jit(added, device=device), rng.permutation(3001)
    np.testing.assert_allclose(found := np.array(f(table, indices, values)), exact, rtol=7e-8, atol=2e-45)
    np.testing.assert_array_equal(f(table, indices[order], values[order]), found)
    assert atomic_kernels(added, table, indices, values) == 2


@on_gpus
def test_infinities_nan_and_zeros_add_as_floats_do(device):
    groups = [[np.inf, 1], [-np.inf, -np.inf], [np.inf, -np.inf], [np.nan, 2], [3e38, 3e38], [0, 0], [1.5, -1.5]]
    indices, values = np.repeat(np.arange(7), 2), np.float32(groups).ravel()
    indices, values = np.append(indices, [7] * 500), np.append(values, np.ones(500, np.float32))
    found = np.array(td.jit(added, device=device)(np.float32([0] * 8 + [-0.0]), indices, values))
    np.testing.assert_array_equal(found, [np.inf, -np.inf, np.nan, np.nan, np.inf, 0, 0, 500, 0])
    assert np.signbit(found[-1])


@on_gpus
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_add_with_their_carries(device, dtype, rng):
    limit = np.iinfo(dtype).max // 1000
    table, indices, values = (rng.integers(-n, n, size, dtype) for n, size in [(limit, 9), (9, 777), (limit, 777)])
    np.add.at(expected := table.copy(), indices, values)
    np.testing.assert_array_equal(td.jit(added, device=device)(table, indices, values), expected)


@on_gpus
@pytest.mark.parametrize("dtype", [td.bfloat16, np.bool_, np.int64], ids=str)
def test_the_last_write_wins_for_any_number_of_indices(device, dtype, rng):
    def function(table, indices, values):
        return td.updated(table, (slice(None), indices), values)

    n = td.Dim("n", min=0, max=2000)
    f = td.jit(function, device=device, dims={"indices": {0: n}, "values": {1: n}})
    for count in (1999, 5, 0):
        table, values = (rng.integers(0, 3, (2, size)).astype(dtype) for size in (300, count))
        expected, indices = table.copy(), rng.integers(-300, 300, count)
        expected[:, indices] = values
        np.testing.assert_array_equal(f(table, indices, values), expected)


@on_gpus
def test_an_index_out_of_range_is_reported(device):
    with pytest.raises(IndexRangeError, match="index 999 "):
        np.array(td.jit(added, device=device)(np.zeros(999, np.float32), np.arange(1000), np.ones(1000, np.float32)))


def test_wide_rows_into_a_large_table_stay_in_place():
    table, values = (np.broadcast_to(np.float32(0), (rows, 768)) for rows in (50_000, 4096))
    assert atomic_kernels(added, table, np.zeros(4096, np.int64), values) == 0


@on_gpus
def test_a_table_of_few_rows_is_a_masked_sum(device, rng):
    table, values = (rng.integers(-9, 9, (rows, 19)).astype(np.float32) for rows in (2, 1001))
    np.add.at(expected := table.copy(), indices := rng.integers(-2, 2, 1001), values)
    np.testing.assert_array_equal((f := td.jit(added, device=device))(table, indices, values), expected)
    assert atomic_kernels(added, table, indices, values) == 0
    with pytest.raises(IndexRangeError, match="index 2 "):
        np.array(f(table, np.maximum(indices + 1, 0), values))
