import math

import numpy as np
import pytest
import torch

import tandem as td
from tandem.compiler.ir.elementwise import Fn
from tandem.functions.scans import running_extremes
from tests.support import assert_close, run

SCANS = {
    "sum": (td.cumsum, torch.cumsum),
    "product": (td.cumprod, torch.cumprod),
    "max": (lambda x, axis: running_extremes(Fn.MAX, x, axis)[0], lambda x, axis: torch.cummax(x, axis)[0]),
    "min": (lambda x, axis: running_extremes(Fn.MIN, x, axis)[0], lambda x, axis: torch.cummin(x, axis)[0]),
}


@pytest.mark.parametrize("name", SCANS)
def test_scans_and_their_gradients_match_pytorch(device, rng, name):
    ours, theirs = SCANS[name]
    x, weights = rng.uniform(0.5, 1.5, (2, 3, 21, 2)).astype(np.float32)
    x[0, 4], x[1, [0, 9], 0], x[2, 7] = 0, 0, x[2, 3]  # One zero, two zeros, and a tie.
    given = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = theirs(given, 1)
    expected.backward(torch.tensor(weights))
    actual = run(device, lambda x: (ours(x, 1), td.grad(lambda x: td.sum(ours(x, 1) * weights))(x)), x)
    assert_close(actual[0], expected.detach(), 1e-5)
    assert_close(actual[1], given.grad, 1e-5)


def test_a_long_running_sum_does_not_drift(device):
    x = np.full(70_001, 0.1, np.float32)
    np.testing.assert_allclose(run(device, td.cumsum, x), np.cumsum(x, dtype=np.float64), rtol=2e-6)


def test_the_gradient_of_a_running_sum_is_a_scan():
    gradient = td.jit(td.grad(lambda x: td.sum(td.cumsum(x) ** 2)), device="numpy")
    assert str(gradient.graph(np.ones(100, np.float32))).count("Scan(") == 2


@pytest.mark.parametrize("order", [1, 2, 3])
def test_every_derivative_of_a_running_product_is_right_among_zeros(order, rng):
    x, weights, *directions = rng.uniform(0.5, 1.5, (2 + order, 4, 7))
    x[1, 3], x[2, [1, 4]], x[3, [0, 2, 6]] = 0, 0, 0
    given = torch.tensor(x, requires_grad=True)
    written_out = torch.stack([math.prod(given[:, j] for j in range(i + 1)) for i in range(7)], 1)
    ours, theirs = (lambda x: td.sum(td.cumprod(x, 1) * weights)), (written_out * torch.tensor(weights)).sum()
    for direction in directions:
        gradient, (expected,) = td.grad(ours), torch.autograd.grad(theirs, given, create_graph=True)
        ours, theirs = (lambda x, g=gradient, d=direction: td.sum(g(x) * d)), (expected * torch.tensor(direction)).sum()
    assert_close(run("numpy", gradient, x), expected.detach(), 1e-12)


@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16], ids=str)
def test_the_gradient_of_a_running_product_takes_any_length(dtype, rng):
    f = td.jit(td.grad(lambda x: td.sum(td.cumprod(x, 0))), device="numpy", dims={"x": {0: td.Dim("n", max=9)}})
    for length in (0, 1, 5):
        given = torch.tensor(rng.choice([0, 0.5, 1, 2], (length, 3)), requires_grad=True)
        (expected,) = torch.autograd.grad(given.cumprod(0).sum(), given)
        np.testing.assert_array_equal(np.float64(f(given.detach().numpy().astype(dtype))), expected)
