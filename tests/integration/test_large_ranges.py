"""Programs with many dynamic axes, and with ranges far beyond any actual size."""

import numpy as np
import pytest

import tandem as td
from tandem.errors import CompileError


@pytest.mark.parametrize("device", ["opencl", "cuda", "sim"], indirect=True)
def test_many_padded_axes_are_flattened_and_reduced(device, rng):
    def function(xp, x):
        y = xp.pad(x, [(1, 0)] * x.ndim).T
        return xp.concat([y.reshape(y.shape[0], -1).max(1), y.reshape(-1) * 2, x.reshape(-1)])

    dims = {axis: td.Dim(f"d{axis}", min=1, max=3) for axis in range(9)}
    compiled = td.jit(lambda x: function(td, x), device=device, dims={"x": dims})
    for shape in ([1] * 9, [2, 1, 1, 3, 1, 1, 1, 1, 2]):
        x = rng.standard_normal(shape).astype(np.float32)
        np.testing.assert_array_equal(compiled(x), function(np, x))
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize("device", ["numpy", "opencl", "cuda"], indirect=True)
def test_sorting_in_a_huge_range(device, rng):
    def function(x):
        return td.argsort(x), td.grad(lambda x: td.topk(x, 1)[0].sum())(x)

    compiled = td.jit(function, device=device, dims={"x": {0: td.Dim("n", min=1, max=2**40)}})
    for length in (1, 2, 3, 32, 33, 100):
        order, gradient = compiled(x := rng.standard_normal(length).astype(np.float32))
        np.testing.assert_array_equal(order, np.argsort(x))
        np.testing.assert_array_equal(gradient, x == x.max())


def test_the_chip_refuses_a_range_that_its_memory_cannot_hold():
    with pytest.raises(CompileError, match="narrow the ranges"):
        td.jit(td.sort, device="sim", dims={"x": {0: td.Dim("n", max=2**40)}})(np.ones(3, np.float32))


def test_a_short_sort_takes_only_its_own_stages():
    def cycles(most):
        compiled = td.jit(td.argsort, device="sim", dims={"x": {0: td.Dim("n", max=most)}})
        compiled(np.arange(8, dtype=np.float32))
        return compiled.stats.cycles

    assert cycles(2**16) < 2 * cycles(16)
