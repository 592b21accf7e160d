import numpy as np
import pytest
import torch

import tandem as td
from tests.support import assert_close, run


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axes", [(1,), (2, 0), ()])
def test_values_and_gradients_along_any_axes(name, axes, rng):
    x, weights = rng.standard_normal((2, 3, 5, 4), np.float32)
    given = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    logarithm = given - (given.logsumexp(axes, keepdim=True) if axes else given)
    (expected := logarithm.exp() if name == "softmax" else logarithm).backward(torch.tensor(weights))
    function = getattr(td, name)
    actual = run("numpy", lambda x: (function(x, axes), td.grad(lambda x: td.sum(function(x, axes) * weights))(x)), x)
    assert_close(actual[0], expected.detach(), 1e-6)
    assert_close(actual[1], given.grad, 1e-6)


def test_a_fully_masked_row_gives_zeros(device):
    x = np.array([[-np.inf, -np.inf, -np.inf], [0, -np.inf, 0]], np.float32)
    assert_close(run(device, lambda x: td.softmax(x), x), [[0, 0, 0], [0.5, 0, 0.5]], 1e-6)
