"""The lowering of convolutions and pooling. The reference interprets the lowered graphs, and PyTorch is the oracle."""

import pytest

import tandem as td
from tests.convolutions import TARGETS, interpreted, lowered, random_convolution, random_pooling
from tests.support import assert_close, seeds


@pytest.mark.parametrize("seed", seeds(24, 150))
@pytest.mark.parametrize("make", [random_convolution, random_pooling])
def test_lowering_keeps_values_and_gradients(make, seed):
    case, dims = make(seed), {}
    if seed % 4 == 3:
        shape = case.arrays[0].shape
        dims = {"x": {0: td.Dim("batch", max=4), len(shape) - 1: td.Dim("width", min=shape[-1] - 1, max=40)}}
    graph = td.jit(lambda x, *rest: case.with_gradients(x, *rest), dims=dims).graph(*case.arrays)
    for name, target in TARGETS.items():
        for actual, expected in zip(interpreted(lowered(graph, target), *case.arrays), case.expected(), strict=True):
            assert_close(actual, expected, 1e-6, name)
