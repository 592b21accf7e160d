"""The checks that a device with 32-bit integers gets."""

import numpy as np

import tandem as td
from tandem.compiler.ir.graph import topological
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import Constant, Elementwise
from tandem.compiler.passes.overflow import inputs_cast_to_float32, with_overflow_checks
from tandem.compiler.target import Target

NARROW = Target("the device", legalized_types={td.int64: td.int32, td.float64: td.float32})


def square(dtype):
    return parse_graph(f"""
        %x: int64[4] = Input('x')
        %square = Elementwise(Fn.MUL) %x %x
        %y = Cast({dtype}) %square
        output 'y' %y
    """)


def test_a_product_that_may_wrap_is_compared_with_its_float_estimate():
    (check,) = with_overflow_checks(square("float32"), NARROW).effects
    functions = [node.op.fn.name for node in topological([check]) if isinstance(node.op, Elementwise)]
    assert functions == ["MUL", "MUL", "SUB", "ABS", "LE", "MAX"]


def test_a_product_whose_high_bits_are_not_demanded_may_wrap():
    graph = square("int32")
    assert with_overflow_checks(graph, NARROW) is graph


def test_a_hashs_multiplier_is_cut_to_its_low_bits():
    graph = td.jit(lambda x: td.astype(x * 0x1_0000_0005, td.int32)).graph(np.arange(3))
    checked = with_overflow_checks(graph, NARROW)
    assert ([int(x.op.array) for x in checked.nodes if isinstance(x.op, Constant)], checked.effects) == ([5], ())


def test_an_input_that_is_also_an_output_keeps_its_bits():
    graph = td.jit(lambda x, y: (td.astype(x.T, td.float32) + td.astype(y, td.float32), y)).graph(
        np.ones(3), np.ones(3)
    )
    assert inputs_cast_to_float32(graph) == {0}
