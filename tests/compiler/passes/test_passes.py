"""What simplification and fusion leave. That they keep results is tested on the devices."""

from dataclasses import replace

import numpy as np
import pytest

import tandem as td
from tandem.compiler.ir.graph import verify
from tandem.compiler.ir.primitives import Constant, Elementwise, TensorType
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.pipeline import compile_graph
from tandem.compiler.target import Target

X = np.ones((8, 8), np.float32)


def graph_of(function):
    return td.jit(function).graph(X)


def functions_left(function):
    nodes = simplify(graph_of(function)).nodes
    return [node.op.fn.name for node in nodes if isinstance(node.op, Elementwise)]


def families(function):
    return [type(call.kernel).__name__ for call in compile_graph(graph_of(function), Target("test")).calls]


def test_constants_fold():
    (output,) = simplify(graph_of(lambda x: td.exp(td.asarray(X)).sum() * 2)).outputs
    assert isinstance(output.op, Constant)
    assert output.op.array == pytest.approx(128 * np.e)


def test_common_and_dead_work_goes():
    assert functions_left(lambda x: [td.log(x), td.exp(x) * td.exp(x)][1]) == ["EXP", "MUL"]


def test_algebra_keeps_every_bit():
    assert functions_left(lambda x: td.negative(-(x * 1 / 1)).T.T) == []
    assert functions_left(lambda x: x / 4) == ["MUL"]
    assert functions_left(lambda x: (x / 3 + 0) * 0) == ["DIV", "ADD", "MUL"]


def test_each_family_takes_in_the_work_around_it():
    assert families(lambda x: td.tanh(x.T[::-1] * 2 + x[0]).reshape(2, 4, 8)) == ["PointwiseKernel"]
    assert families(lambda x: td.layer_norm(x + x.T, x[0], x[1])) == ["ReductionKernel"]
    assert families(lambda x: td.gelu(x.T @ x + x[0])) == ["MatmulKernel"]
    assert families(lambda x: td.softmax(x @ x.T) @ x) == ["MatmulKernel", "ReductionKernel", "MatmulKernel"]


def deep(x):
    for _ in range(600):
        x = td.softmax(x @ x)
    return x


def test_a_deep_graph_needs_no_recursion_and_shares_its_kernels():
    calls = compile_graph(graph_of(deep), Target("test")).calls
    assert len(calls) == 1200
    assert len({call.kernel for call in calls}) == 2


def test_the_verifier_finds_a_wrong_type():
    graph = graph_of(td.exp)
    wrong = replace(graph.outputs[0], type=TensorType(td.int32, (8, 8)))
    with pytest.raises(AssertionError, match="should have type"):
        verify(replace(graph, outputs=(wrong,)))
