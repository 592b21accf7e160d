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
