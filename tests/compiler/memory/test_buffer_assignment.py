"""Ordering, buffer assignment and memory planning, on programs that change tensors in place."""

import re

from expecttest import assert_expected_inline

from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.pipeline import stages
from tandem.compiler.target import Target


def without_kernels(text):
    found = stages(parse_graph(text), Target("test", max_outputs=1))
    return {name: re.sub(r"k\d+ = .*\n(  .*\n)+", "", stage) for name, stage in found}


def test_an_update_waits_for_the_other_reader_and_then_needs_no_copy():
    found = without_kernels("""
        %0: float32[64] = Input('x')
        %1: float32[2] = Input('part')
        %2 = Elementwise(Fn.EXP) %0
        %3 = Update((3,), steps=(1,)) %2 %1
        %4 = Reduce(Fn.ADD, axis=0) %2
        output 'updated' %3
        output 'sum' %4
    """)
    assert_expected_inline(
        found["lowered"],
        """\
%2 = k0(%0)
%3 = k1(%2)
%4 = k2(%3, %1)
%5 = k3(%2)""",
    )
    assert_expected_inline(
        found["scheduled"],
        """\
%2 = k0(%0)
%3 = k1(%2)
%5 = k2(%2)
%4 = k3(%3, %1)""",
    )
    assert_expected_inline(
        found["assigned"],
        """\
%4 = k0(%0)
%4 = k1(%4)
%5 = k2(%4)
%4 = k3(%4, %1)""",
    )
    assert_expected_inline(
        found["planned"],
        """\
k0(output0, input0)
k1(output1, output0)
k2(output0, input1)""",
    )


def test_a_loop_keeps_its_state_in_place_unless_the_body_transposes_it():
    found = without_kernels("""
        region 0 () {
          %i: int32[] = Input('i')
          %a: float32[8, 8] = Input('a')
          %b: float32[8, 8] = Input('b')
          %one: int32[] = Constant(1)
          %left = Elementwise(Fn.SUB) %i %one
          %a2 = Elementwise(Fn.TANH) %a
          %t = Permute((1, 0)) %b
          %b2 = Elementwise(Fn.ADD) %a %t
          output '0' %left
          output '1' %a2
          output '2' %b2
        }
        %n: int32[] = Input('n')
        %x: float32[8, 8] = Input('x')
        %loop = Loop((region[0],)) %n %x %x
        %y: float32[8, 8] = Result(index=2) %loop
        output 'y' %y
    """)
    assert_expected_inline(
        found["planned"],
        """\
k0(arena[0:4], input0)
k1(arena[256:512], input1)
k1(output0, input1)
While(arena[0:4], count=-1)
{
  k2(arena[0:4], arena[0:4])
  k3(arena[512:768], arena[256:512], output0)
  k4(arena[256:512], arena[256:512])
  k1(output0, arena[512:768])
}""",
    )
