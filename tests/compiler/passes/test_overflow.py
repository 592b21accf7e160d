"""The checks that a device with 32-bit integers gets."""

import re

import numpy as np
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import Constant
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
    text = str(with_overflow_checks(square("float32"), NARROW))
    assert_expected_inline(
        re.sub(r"; subtract .* wrap", "", text),
        """\
%0: int64[4] = Input('x')
%1: float32[] = Constant(2.1474836e+09)
%2: float32[4] = Broadcast((4,)) %1
%3: float32[4] = Cast(float32) %0
%4: float32[4] = Cast(float32) %0
%5: float32[4] = Elementwise(Fn.MUL) %3 %4
%6: int64[4] = Elementwise(Fn.MUL) %0 %0
%7: float32[4] = Cast(float32) %6
%8: float32[4] = Elementwise(Fn.SUB) %5 %7
%9: float32[4] = Elementwise(Fn.ABS) %8
%10: bool[4] = Elementwise(Fn.LE) %2 %9
%11: int32[4] = Cast(int32) %10
%12: int32[] = Reduce(Fn.MAX, axis=0) %11
%13: int32[] = Constant(0)
%14: int32[] = Broadcast(()) %13
%15: int32[] = Elementwise(Fn.MAX) %12 %14
%16 = Check('an int64 product does not fit the 32 bits that the device holds it in') %15
%17: float32[4] = Cast(float32) %6
output 'y' %17""",
    )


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
