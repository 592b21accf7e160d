"""Independent calls of one kernel share a launch."""

from dataclasses import replace

import numpy as np
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.pipeline import compile_graph, stages
from tandem.compiler.target import CostModel, Target

TARGET = Target("test", launch_pointers=480)


def test_the_calls_of_a_launch_are_ordered_together_and_their_buffers_kept_apart():
    graph = parse_graph("""
        %0: float32[8, 8] = Input('a')
        %1: float32[8, 8] = Input('b')
        %2 = MatMul() %0 %0
        %3 = Reduce(Fn.ADD, axis=1) %2
        %4 = MatMul() %1 %1
        %5 = Reduce(Fn.ADD, axis=1) %4
        output 'c' %3
        output 'd' %5
    """)
    found = {name: text.split("\n") for name, text in stages(graph, TARGET)}
    assert_expected_inline(
        "\n".join(found["horizontal"][-4:]),
        """\
%2 = k0(%0)
%3 = k1(%2) in launch 1
%4 = k0(%1)
%5 = k1(%4) in launch 1""",
    )
    assert_expected_inline(
        "\n".join(found["scheduled"][-4:]),
        """\
%2 = k0(%0)
%4 = k0(%1)
%3 = k1(%2) in launch 1
%5 = k1(%4) in launch 1""",
    )
    assert_expected_inline(
        "\n".join(found["planned"][-3:]),
        """\
k0(arena[0:256], input0)
k0(arena[256:512], input1)
k1(output0, arena[0:256]) | k1(output1, arena[256:512])""",
    )


def sizes_of_launches(target, elements=64):
    def function(xs):
        return [td.sum(x @ x, 1) for x in xs]

    side = int(elements**0.5)
    program = compile_graph(td.jit(function).graph(list(np.zeros((20, side, side), np.float32))), target)
    return [len(launch.calls) for launch in program.launches if launch.kernel.family == "row"]


def test_a_launch_is_limited_by_its_arguments_and_by_the_memory_that_it_holds():
    assert sizes_of_launches(TARGET) == [20]
    assert sizes_of_launches(replace(TARGET, launch_pointers=24)) == [12, 8]
    assert sizes_of_launches(replace(TARGET, costs=CostModel(launch_cycles=256))) == [8, 8, 4]
    assert sizes_of_launches(replace(TARGET, costs=CostModel(launch_cycles=255))) == [1] * 20


def test_an_optimizer_takes_as_many_launches_for_many_layers_as_for_few():
    def other_launches(layers):
        model = td.nn.Sequential(*(td.nn.Linear(16, 16) for _ in range(layers)))
        optimizer = td.optim.Adam(model.parameters())
        step = td.jit(lambda x: optimizer.step(td.grad(lambda model: td.sum(model(x) ** 2))(model)))
        program = compile_graph(step.graph(np.zeros((5, 16), np.float32)), TARGET)
        return sum(not launch.kernel.matrices for launch in program.launches)

    assert other_launches(12) == other_launches(3)


def test_no_fusion_moves_work_before_a_check():
    graph = parse_graph("""
        %x: int32[] = Input('x')
        %y: int32[] = Input('y')
        %flag = Elementwise(Fn.NEG) %x
        %check = Check('x must be 0') %flag
        %same_kernel = Elementwise(Fn.NEG) %y
        %consumer = Elementwise(Fn.ABS) %flag
        output 'a' %same_kernel
        output 'b' %consumer
    """)
    first, check, *_ = compile_graph(graph, TARGET).steps
    assert (len(first.written), check.message) == (1, "x must be 0")
