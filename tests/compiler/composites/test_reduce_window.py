"""The pooling operators: their values, positions and gradients against PyTorch's in float64."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.compiler.composites.reduce_window import ArgReduceWindow, Pooling, ReduceWindow, ScatterWindow
from tandem.nn import functional
from tandem.nn.pooling import window_argmax
from tandem.nn.windows import Windows
from tests.convolutions import TARGETS, integers, interpreted, lowered, random_pooling
from tests.support import assert_close, run


@pytest.mark.parametrize("seed", range(30))
def test_values_and_gradients(seed):
    case = random_pooling(seed)
    for actual, expected in zip(run("numpy", case.with_gradients, *case.arrays), case.expected(), strict=True):
        assert_close(actual, expected, 1e-6)


def test_the_gradient_of_max_pooling_is_a_windowed_scatter(rng):
    graph = td.jit(td.grad(lambda x: td.sum(functional.max_pool2d(x, 3, 2, 1) ** 2))).graph(integers(rng, 2, 3, 9, 8))
    assert {type(x.op) for x in graph.nodes if isinstance(x.op, Pooling)} == {
        ReduceWindow,
        ArgReduceWindow,
        ScatterWindow,
    }


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_gradients_of_gradients(name, rng):
    def penalty(x):
        return td.sum(td.grad(lambda x: td.sum(getattr(functional, name)(x, 3, 2, 1) ** 3))(x) ** 2)

    x = torch.tensor(integers(rng, 2, 3, 9, 8), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad((getattr(torch.nn.functional, name)(x, 3, 2, 1) ** 3).sum(), x, create_graph=True)
    assert_close(
        run("numpy", td.grad(penalty), x.detach().numpy()), torch.autograd.grad(gradient.square().sum(), x)[0], 1e-12
    )


@pytest.mark.parametrize("target", [None, *TARGETS])
def test_the_padding_is_never_the_maximum_and_nan_always_is(target):
    x = np.float32([[[-np.inf, -np.inf, -np.inf, 1, np.nan, 2, 2]]])
    graph = td.jit(lambda x: window_argmax(x, [Windows.strided(7, 3, 1, (1, 1))])).graph(x)
    (positions,) = interpreted(lowered(graph, TARGETS[target]) if target else graph, x)
    assert positions.ravel().tolist() == [0, 0, 3, 4, 4, 4, 5]
