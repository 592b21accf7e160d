"""Any statistics of one tensor take one kernel, and one more that merges the parts if the reduction is split."""

from dataclasses import replace

import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.ir.steps import MemorySpace
from tests.random_programs import vary_costs, with_large
from tests.support import assert_close

DEVICES = ["interpreted_sm90", "interpreted_portable", "opencl_graph", "opencl_gpu_schedules", "cuda_graph"]


def moments(xp, x, axis):
    return xp.mean(x, axis), xp.var(x, axis)


def by_hand(xp, x, axis):
    return (xp.mean((x - xp.mean(x, axis, keepdims=True)) ** 2, axis),)


def everything(xp, x, axis):
    places = () if isinstance(axis, tuple) else (xp.argmax(x, axis), xp.argmin(x, axis))
    norms = xp.sum(abs(x), axis), xp.sqrt(xp.sum(x * x, axis))
    return xp.sum(x, axis), *moments(xp, x, axis), xp.std(x, axis), xp.min(x, axis), xp.max(x, axis), *norms, *places


def dynamic(axis, most):
    return {"x": {axis: td.Dim("n", min=1, max=most)}}


def calls(function, x, dims=None):
    return program_for(td.jit(function, dims=dims).graph(x), Cuda(), td.float32, "graph").calls


@pytest.mark.parametrize("dims", [None, dynamic(0, 5000)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(
    ("statistics", "dtype"), [(moments, "float32"), (by_hand, "float32"), (everything, td.bfloat16)]
)
@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [
        ((4096, 1024), 1, 1),
        ((4096, 1024), 0, 2),
        ((4099, 1021), 0, 2),
        ((4099, 1021), None, 2),
        ((32, 64, 56, 56), (0, 2, 3), 2),
        ((32, 56, 56, 64), (0, 1, 2), 2),
    ],
    ids=str,
)
def test_one_kernel_reads_the_tensor(shape, axis, kernels, statistics, dtype, dims):
    found = calls(lambda x: statistics(td, x, axis), np.zeros(shape, dtype), dims)
    assert len(found) == kernels
    assert sum(any(place.space is MemorySpace.INPUT for place in call.places) for call in found) == 1


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [((256, 4096), 0, 1), ((37, 19), None, 1), ((8, 32, 16, 16), (2, 3), 1), ((2, 3, 511, 511), (0, 2, 3), 2)],
    ids=str,
)
def test_short_columns_and_few_large_images(shape, axis, kernels):
    assert len(calls(lambda x: everything(td, x, axis), np.zeros(shape, np.float32))) == kernels


@pytest.fixture
def splitting_early(monkeypatch, tmp_path):
    vary_costs(monkeypatch, tmp_path, lambda costs: replace(with_large(costs, 8192), processors=24))


@pytest.mark.usefixtures("splitting_early")
@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(
    ("shape", "axis"), [((301, 37), 0), ((301, 37), None), ((45, 131), 0), ((2, 3, 41, 43), (0, 2, 3))], ids=str
)
def test_values(device, shape, axis, rng):
    x = rng.integers(-300, 900, shape).astype(np.float32) / 7  # With ties, of which the first counts.
    f = td.jit(lambda x: everything(td, x, axis), device=device)
    for found, expected in zip(f(x), everything(np, np.float64(x), axis), strict=True):
        assert_close(found, expected, 1e-6)
    x.flat[[x.size // 2, -1]] = np.nan
    for found, expected in zip(f(x), everything(np, np.float64(x), axis), strict=True):
        assert_close(found, expected, 1e-6)


@pytest.mark.usefixtures("splitting_early")
@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("axis", [0, None])
def test_values_at_dynamic_sizes(device, axis, rng):
    f = td.jit(lambda x: everything(td, x, axis), device=device, dims=dynamic(0, 700))
    for rows in (1, 5, 64, 333, 700):
        x = 3 + rng.standard_normal((rows, 19), np.float32)
        for found, expected in zip(f(x), everything(np, np.float64(x), axis), strict=True):
            assert_close(found, expected, 1e-6)


@pytest.mark.usefixtures("splitting_early")
@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("axis", [0, None])
def test_variance_bears_a_large_mean_and_an_outlier(device, axis, rng):
    f = td.jit(lambda x: (td.var(x, axis), *by_hand(td, x, axis)), device=device)
    noise = rng.standard_normal((1001, 19), np.float32)
    outlier = noise.copy()
    outlier[0] = 1e6
    for x, tolerance in ((1e3 + noise, 5e-7), (1e4 + noise, 4e-6), (outlier, 5e-7)):
        for found in f(x):
            np.testing.assert_allclose(found, np.var(np.float64(x), axis), rtol=tolerance)
    assert all((found >= 0).all() and (found < 1e-14).all() for found in f(np.full_like(noise, 0.1)))


@pytest.mark.usefixtures("splitting_early")
@pytest.mark.parametrize("device", DEVICES[:1], indirect=True)
def test_the_mean_of_another_axis_or_tensor_is_not_taken_for_the_parts(device, rng):
    def function(xp, x, y):
        mean = xp.mean(x, 0)
        return xp.sum((x - mean[:, None]) ** 2, 0), xp.sum((y - mean) ** 2, 0), xp.sum((x - mean * y[0]) ** 2, 0)

    x, y = 1 + rng.standard_normal((2, 131, 131), np.float32)
    results = td.jit(lambda x, y: function(td, x, y), device=device)(x, y)
    for found, expected in zip(results, function(np, np.float64(x), np.float64(y)), strict=True):
        assert_close(found, expected, 1e-6)


@pytest.mark.usefixtures("splitting_early")
@pytest.mark.parametrize("device", DEVICES[:2], indirect=True)
def test_no_elements_have_no_squared_deviations(device):
    f = td.jit(lambda x: td.sum((x - td.mean(x)) ** 2), device=device, dims={"x": {0: td.Dim("n", min=0, max=9000)}})
    assert f(np.zeros(0, np.float32)) == 0
    assert f.stats.launches == 2


def test_a_computed_tensor_is_never_stored():
    found = calls(lambda x: everything(td, x + x[::-1], None)[:-2], np.zeros((4096, 1024), np.float32))
    assert len(found) == 2
    assert max(place.nbytes for call in found for place in call.places if place.space is MemorySpace.ARENA) < 2**20


@pytest.mark.usefixtures("splitting_early")
@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[-1]], indirect=True)
def test_group_statistics_in_16_bits_bear_a_mean_far_from_zero(device, rng):
    def function(xp, x, shift):
        image = xp.tanh(x) + shift
        return image, *moments(xp, xp.reshape(image, (2, 3, -1)), 2)

    x, shift = rng.standard_normal((2, 6, 31, 33), np.float32), np.full((6, 1, 1), 20, np.float32)
    found = td.jit(lambda x, shift: function(td, x, shift), device=device, dtype=td.float16)(x, shift)
    for ours, expected in zip(found, function(np, np.float64(x), shift), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=2e-3)
