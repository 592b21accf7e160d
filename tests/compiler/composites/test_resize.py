"""The resize operator: its values and gradients against PyTorch's in float64."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.compiler.composites.resize import LINEAR, ROUNDINGS, Points, Ratio, Resize, cubic
from tandem.errors import ProgramError
from tandem.importers import sampling
from tests.support import assert_close, run


@pytest.mark.parametrize("counts", [(11, 4), (3, 18)])
@pytest.mark.parametrize(
    ("mode", "antialias", "kernel"),
    [
        ("nearest", False, None),
        ("bilinear", False, LINEAR),
        ("bicubic", False, cubic()),
        ("bicubic", True, cubic(-0.5)),
    ],
)
def test_values_and_gradients(mode, antialias, kernel, counts, rng):
    def resized(x):
        for axis, count in enumerate(counts, 2):
            step = Ratio(int(x.shape[axis]), count)
            if kernel is None:
                x = sampling.nearest(x, axis, Points(Ratio(0), step, count), "floor")
            else:
                stretch = step if antialias else Ratio(1)
                x = sampling.filtered(x, axis, Points.centred(step, count), kernel, stretch, within=antialias)
        return x

    x = torch.tensor(rng.standard_normal((2, 3, 7, 9)), requires_grad=True)
    y = torch.nn.functional.interpolate(x, counts, mode=mode, antialias=antialias)
    given = x.detach().numpy()
    assert sum(isinstance(node.op, Resize) for node in td.jit(resized).graph(given).nodes) == 2
    assert_close(run("numpy", resized, given), y.detach(), 1e-12)
    gradient = run("numpy", td.grad(lambda x: td.sum(resized(x) ** 2)), given)
    assert_close(gradient, *torch.autograd.grad(y.square().sum(), x), 1e-12)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    list(zip(ROUNDINGS, [[0, 0, 0, 0, 1], [0, 1, 1, 1, 1], [0, 0, 0, 1, 1], [0, 0, 1, 1, 1]], strict=True)),
)
def test_each_rounding_of_quarters(rounding, expected):
    points = Points(Ratio(0), Ratio(1, 4), 5)
    assert run("numpy", lambda x: sampling.nearest(x, 0, points, rounding), np.arange(2)).tolist() == expected


def test_an_unknown_rounding_is_refused():
    with pytest.raises(ProgramError, match="cannot be resized along axis 0 by 'up'"):
        run("numpy", lambda x: sampling.nearest(x, 0, Points(Ratio(0), Ratio(1), 2), "up"), np.arange(2))
