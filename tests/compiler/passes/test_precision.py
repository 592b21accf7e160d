"""Which matmuls and convolutions keep float32 operands in a reduced precision."""

import numpy as np
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes import precision
from tandem.compiler.passes.precision import with_full_precision
from tandem.nn import functional


def test_a_matmul_that_makes_angles_keeps_its_precision():
    graph = parse_graph("""
        %x: float32[5, 3] = Input('x')
        %frequencies: float32[3, 4] = Input('frequencies')
        %w: float32[4, 2] = Input('w')
        %angles = MatMul() %x %frequencies
        %features = Elementwise(Fn.SIN) %angles
        %y = MatMul() %features %w
        output 'y' %y
    """)
    assert_expected_inline(
        str(with_full_precision(graph)),
        """\
%0: float32[5, 3] = Input('x')
%1: float32[3, 4] = Input('frequencies')
%2: float32[4, 2] = Input('w')
%3: float32[5, 4] = MatMul(full_precision=True) %0 %1
%4: float32[5, 4] = Elementwise(Fn.SIN) %3
%5: float32[5, 2] = MatMul() %4 %2
output 'y' %5""",
    )


def test_a_convolution_counts_as_a_matmul():
    def network(x, first, second):
        return functional.conv1d(td.sin(functional.conv1d(x, first)), second)

    graph = td.jit(network).graph(*(np.ones(shape, np.float32) for shape in [(2, 3, 9), (4, 3, 2), (2, 4, 3)]))
    marks = [node.op.full_precision for node in with_full_precision(graph).nodes if hasattr(node.op, "full_precision")]
    assert marks == [True, False]


def test_each_nested_region_is_analysed_once(monkeypatch):
    def nested(depth):
        return td.function(lambda x: td.tanh((nested(depth - 1)(x) if depth else x) @ x))

    analysed, origins = [], precision._Origins
    monkeypatch.setattr(precision, "_Origins", lambda graph: analysed.append(graph) or origins(graph))
    with_full_precision(td.jit(lambda x: nested(4)(x)).graph(np.ones((3, 3), np.float32)))
    assert len(analysed) == len(set(analysed)) == 6
