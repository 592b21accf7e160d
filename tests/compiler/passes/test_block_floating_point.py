"""Which matmuls and convolutions take full precision in block floating point."""

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import Contraction
from tandem.compiler.passes.block_floating_point import with_accurate_matmuls
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target
from tandem.nn import functional

BF16 = Target("chip", td.bfloat16)


def test_only_a_first_layer_of_few_features_takes_full_precision():
    graph = parse_graph("""
        %x: float32[5, 3] = Input('x')
        %w: float32[3, 3] = Input('w')
        %hidden = MatMul() %x %w
        %y = MatMul() %hidden %w
        output 'y' %y
    """)
    assert_expected_inline(
        str(with_accurate_matmuls(graph, BF16)),
        """\
%0: float32[5, 3] = Input('x')
%1: float32[3, 3] = Input('w')
%2: float32[5, 3] = MatMul(full_precision=True) %0 %1
%3: float32[5, 3] = MatMul() %2 %1
output 'y' %3""",
    )


@pytest.mark.parametrize(("scale", "marked"), [(1, False), (1e-6, True)])
@pytest.mark.parametrize(("convolve", "axis"), [(functional.conv1d, 1), (functional.conv_transpose1d, 0)])
def test_a_convolution_whose_weights_all_but_ignore_a_channel(convolve, axis, scale, marked, rng):
    weights = rng.uniform(0.5, 1, (4, 4, 3)).astype(np.float32)
    weights.swapaxes(0, axis)[0] *= scale
    graph = simplify(td.jit(lambda x: convolve(x, weights)).graph(np.ones((2, 4, 9), np.float32)))
    nodes = with_accurate_matmuls(graph, BF16).nodes
    assert [node.op.full_precision for node in nodes if isinstance(node.op, Contraction)] == [marked]
