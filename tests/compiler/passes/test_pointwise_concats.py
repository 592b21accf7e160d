"""Concatenations and paddings that become predicated loads, against NumPy."""

import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tests.random_programs import vary_costs, with_large

DEVICES = ["interpreted_sm90", "opencl_graph", "cuda_graph"]


def rotary(xp, x, y):
    half = x.shape[-1] // 2
    return x * y + xp.concat([-x[..., half:], x[..., :half]], axis=-1) * y[::-1]


def quotients(xp, x, y):
    """Outside its own place, a part divides zero by zero."""
    return xp.concat([x / y, xp.ones_like(x[:, :1]), y[:, 1:] / x[:, 1:]], axis=1) + 1


def padded(xp, x, y):
    return xp.pad(x[:, 2:, :-3], [(0, 0), (1, 1), (3, 0)]) + y


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("function", [rotary, quotients, padded])
def test_values_at_dynamic_sizes(device, function, rng, monkeypatch, tmp_path):
    vary_costs(monkeypatch, tmp_path, lambda costs: with_large(costs, 64))
    n = td.Dim("n", min=3, max=40)
    f = td.jit(lambda x, y: function(td, x, y), device=device, dims={"x": {1: n}, "y": {1: n}})
    for rows in (3, 37):
        x, y = rng.uniform(1, 2, (2, 3, rows, 14)).astype(np.float32)
        np.testing.assert_allclose(f(x, y), function(np, np.float64(x), np.float64(y)), atol=1e-6)


@pytest.mark.parametrize("function", [rotary, quotients, padded])
def test_each_is_one_kernel(function):
    x = np.zeros((64, 512, 128), np.float32)
    assert len(program_for(td.jit(lambda x, y: function(td, x, y)).graph(x, x), Cuda(), td.float32, "graph").calls) == 1
