"""Which nodes fusion gathers into one kernel."""

from dataclasses import replace

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.pipeline import compile_graph, stages
from tandem.compiler.target import CostModel, Target
from tests.support import run

TARGET = Target("test", max_outputs=1)


def after(name, text, target=TARGET):
    return dict(stages(parse_graph(text), target))[name]


def test_a_matmul_takes_its_epilogue_and_a_reduction_the_work_around_it():
    text = """
        %0: float32[8, 8] = Input('x')
        %1 = MatMul() %0 %0
        %2 = Elementwise(Fn.TANH) %1
        %3 = Permute((1, 0)) %2
        %4 = Elementwise(Fn.MUL) %2 %3
        %5 = Reduce(Fn.ADD, axis=1) %4
        %6 = Elementwise(Fn.SQRT) %5
        output 'y' %6
    """
    assert_expected_inline(
        after("fused", text),
        """\
%2 = fusion[%1 %2](%0)
%6 = fusion[%3 %4 %5 %6](%2)""",
    )
    assert_expected_inline(
        after("lowered", text),
        """\
k0 = contraction (p0: float32, p1: float32) over row < 8, column < 8
  depth: depth < 8
  lhs: p1[depth + row*8]
  rhs: p1[column + depth*8]
  %0: float32 = Accumulator()
  %1: float32 = tanh %0
  store p0[column + row*8] = %1
k1 = row (p0: float32, p1: float32) over row < 8, column < 8
  %0: float32 = load p1[column + row*8]
  %1: float32 = load p1[column*8 + row]
  %2: float32 = mul %0 %1
  %3: float32 = reduce add %2
  %4: float32 = sqrt %3
  store p0[row] = %4
%2 = k0(%0)
%6 = k1(%2)""",
    )


SHARED_PRODUCER = """
    %0: float32[64, 64] = Input('x')
    %1 = Elementwise(Fn.EXP) %0
    %2 = Reduce(Fn.ADD, axis=0) %1
    %3 = Reduce(Fn.MAX, axis=1) %1
    output 'a' %2
    output 'b' %3
"""


def test_a_cheap_producer_is_duplicated_where_its_round_trip_costs_more_than_a_launch():
    assert_expected_inline(
        after("fused", SHARED_PRODUCER),
        """\
%1 = fusion[%1](%0)
%2 = fusion[%2](%1)
%3 = fusion[%3](%1)""",
    )
    cheap_launches = replace(TARGET, costs=CostModel(launch_cycles=1000))
    assert_expected_inline(
        after("fused", SHARED_PRODUCER, cheap_launches),
        """\
%2 = fusion[%1 %2](%0)
%3 = fusion[%1 %3](%0)""",
    )
    slow_arithmetic = replace(TARGET, costs=CostModel(launch_cycles=1000, operations_per_cycle=0.1))
    assert after("fused", SHARED_PRODUCER, slow_arithmetic) == after("fused", SHARED_PRODUCER)


def binary_search(table, x):
    low = td.zeros(x.shape, td.int32)
    for step in (1 << bit for bit in reversed(range(14))):
        low = td.where(table[low + step] <= x, low + step, low)
    return low


def test_a_binary_search_is_one_kernel_where_indices_can_be_computed(device, rng):
    table, x = np.sort(rng.standard_normal(1 << 14, np.float32)), rng.standard_normal((7, 33), np.float32)
    assert len(compile_graph(td.jit(binary_search).graph(table, x), TARGET).calls) == 1
    np.testing.assert_array_equal(run(device, binary_search, table, x), np.searchsorted(table, x, "right") - 1)


def test_a_computed_index_is_checked_and_may_come_from_a_reduction(device):
    def function(table, x):
        return table[td.sum(x, 1, keepdims=True) + x]

    table, x = np.arange(7, dtype=np.float32), np.int32([[1, 0, 2], [0, -1, -1]])
    np.testing.assert_array_equal(run(device, function, table, x), table[x.sum(1, keepdims=True) + x])
    with pytest.raises(td.errors.IndexRangeError):
        run(device, function, table, 2 * x)
