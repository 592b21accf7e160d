"""The convolution operators: their values and gradients against PyTorch's in float64, and their type rules."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.compiler.composites.convolution import Conv, Convolution, ConvTranspose, ConvWeightGradient
from tandem.compiler.composites.window import WindowDim
from tandem.compiler.ir.primitives import Contraction, TensorType, Window
from tandem.errors import ProgramError
from tandem.nn import functional
from tests.convolutions import integers, random_convolution
from tests.support import assert_close, run


@pytest.mark.parametrize("seed", range(30))
def test_values_and_gradients(seed):
    case = random_convolution(seed)
    for actual, expected in zip(run("numpy", case.with_gradients, *case.arrays), case.expected(), strict=True):
        assert_close(actual, expected, 1e-6)


def test_gradients_of_gradients_are_convolutions(rng):
    def penalty(arrays):
        gradients = td.grad(lambda xs: td.sum(td.square(functional.conv2d(*xs, None, 2, 1))))(arrays)
        return sum(td.sum(td.square(x)) for x in gradients)

    arrays = [integers(rng, 2, 3, 7, 6), integers(rng, 4, 3, 3, 2)]
    ops = [node.op for node in td.jit(td.grad(penalty)).graph(arrays).nodes]
    assert {type(op) for op in ops if isinstance(op, Contraction | Window)} == {Conv, ConvTranspose, ConvWeightGradient}
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    loss = torch.nn.functional.conv2d(*tensors, None, 2, 1).square().sum()
    theirs = sum(x.square().sum() for x in torch.autograd.grad(loss, tensors, create_graph=True))
    for actual, expected in zip(
        run("numpy", td.grad(penalty), arrays), torch.autograd.grad(theirs, tensors), strict=True
    ):
        assert_close(actual, expected.numpy(), 1e-6)


def test_integers_are_summed_exactly(rng):
    x, weights = rng.integers(2**20, size=(2, 3, 9)), rng.integers(2**20, size=(4, 3, 2))
    expected = np.einsum("ncik,ock->noi", np.lib.stride_tricks.sliding_window_view(x, 2, -1), weights)
    assert_close(run("numpy", functional.conv1d, x, weights), expected, 0)


def test_a_transposed_convolution_of_a_negative_padding_has_a_gradient(rng):
    def total(x, weights):
        return td.sum(td.nn.convolution.convolve_transposed(x, weights, None, [2], [(-1, -2)], [1], 1)[..., 1:-2] ** 2)

    x, weights = integers(rng, 2, 3, 5), integers(rng, 3, 4, 3)
    expected = run(
        "numpy", td.grad(lambda x, weights: td.sum(functional.conv_transpose1d(x, weights, None, 2) ** 2)), x, weights
    )
    assert_close(run("numpy", td.grad(total), x, weights), expected, 0)


@pytest.mark.parametrize("weights", [(2, 5, 4, 3), (1, 5, 3, 3), (2, 5, 3, 2), (2, 5, 3)])
def test_weights_that_do_not_fit_are_refused(weights):
    with pytest.raises(ProgramError, match="cannot take"):
        Conv((WindowDim(3, 6),)).infer([TensorType(td.float32, (4, 2, 3, 8)), TensorType(td.float32, weights)])


@pytest.mark.parametrize(
    "op",
    [Conv((WindowDim(3, 6),)), ConvTranspose((WindowDim(3, 6),), (8,)), ConvWeightGradient((WindowDim(3, 6),))],
    ids=str,
)
def test_shards_along_each_shared_axis_give_the_whole(op: Convolution, rng):
    tensors = [integers(rng, 4, 2, 6, 8), integers(rng, 2, 4, 6, 3), integers(rng, 4, 2, 4, 6)]
    operands = [tensors[role] for role in op.roles[1:]]
    whole = op.compute(operands, int)
    for own, *axes in op.shared_axes([x.shape for x in (whole, *operands)]):
        halves = ([x, x] if axis is None else np.split(x, 2, axis) for x, axis in zip(operands, axes, strict=True))
        parts = [op.compute(pair, int) for pair in zip(*halves, strict=True)]
        assert_close(sum(parts) if own is None else np.concatenate(parts, own), whole, 0)
