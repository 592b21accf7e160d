"""Kernels that store several tensors."""

from dataclasses import replace

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.pipeline import compile_graph, stages
from tandem.compiler.target import CostModel, Target
from tests.support import assert_close

pytestmark = pytest.mark.kernels
TARGET = Target("test")


def before_and_after(text):
    found = dict(stages(parse_graph(text), TARGET))
    return f"{found['fused']}\n--\n{found['multi-output']}"


def test_a_consumer_joins_its_producer_unless_it_reads_other_elements():
    text = """
        %0: float32[8, 8] = Input('x')
        %1 = MatMul() %0 %0
        %2 = Elementwise(Fn.TANH) %1
        %3 = MatMul() %2 %1
        output 'y' %3
    """
    assert_expected_inline(
        before_and_after(text),
        """\
%1 = fusion[%1](%0)
%2 = fusion[%2](%1)
%3 = fusion[%3](%2, %1)
--
%2, %1 = fusion[%1 %2](%0)
%3 = fusion[%3](%2, %1)""",
    )


def test_siblings_join_if_they_reduce_the_same_axis():
    text = """
        %0: float32[8, 8] = Input('x')
        %1 = Reduce(Fn.MIN, axis=1) %0
        %2 = Reduce(Fn.MIN, axis=0) %0
        %3 = Reduce(Fn.MAX, axis=1) %0
        output 'a' %1
        output 'b' %2
        output 'c' %3
    """
    assert_expected_inline(
        before_and_after(text),
        """\
%1 = fusion[%1](%0)
%2 = fusion[%2](%0)
%3 = fusion[%3](%0)
--
%3, %1 = fusion[%1 %3](%0)
%2 = fusion[%2](%0)""",
    )


def count(function, *arguments, target=TARGET):
    return len(compile_graph(td.jit(function).graph(*arguments), target).calls)


STATISTICS = {
    "mean and variance": lambda xp, x, axis: (xp.mean(x, axis), xp.var(x, axis)),
    "minimum and maximum": lambda xp, x, axis: (xp.min(x, axis), xp.max(x, axis)),
    "maximum and its place": lambda xp, x, axis: (xp.max(x, axis), xp.argmax(x, axis)),
    "four": lambda xp, x, axis: (xp.sum(x, axis), xp.sum(x * x, axis), xp.max(xp.abs(x), axis), xp.min(x, axis)),
}


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("name", STATISTICS)
def test_several_statistics_of_one_tensor_are_one_kernel(device, name, axis, rng):
    def function(x):
        return STATISTICS[name](td, x, axis)

    x = rng.standard_normal((37, 131), np.float32)
    assert count(function, x) == 1
    for actual, expected in zip(
        td.jit(function, device=device)(x), STATISTICS[name](np, np.float64(x), axis), strict=True
    ):
        assert_close(actual, expected, 1e-5)


def test_split_reductions_share_both_their_kernels():
    target = replace(TARGET, costs=CostModel(launch_cycles=1 << 22, processors=132))
    assert count(lambda x: (x.min(), x.max(), x.sum()), np.zeros(1000003, np.float32), target=target) == 2


def adam(w, m, v, g):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    return w - m / (v**0.5 + 1), m, v


def test_an_optimizers_update_is_one_kernel_that_works_in_place(device, rng):
    given = list(rng.random((4, 19, 35), np.float32))
    program = compile_graph(td.jit(adam).graph(*np.zeros((4, 1 << 19), np.float32)), TARGET)
    assert len(program.calls) == 1 and {(0, 0), (1, 1), (2, 2)} <= set(program.donations)
    f = td.jit(lambda w, m, v, g: td.for_loop(3, lambda _, state: adam(*state, g), (w, m, v)), device=device)
    state = list(map(np.float64, given[:3]))
    for _ in range(3):
        state = adam(*state, given[3])
    for actual, expected in zip(f(*given), state, strict=True):
        assert_close(actual, expected, 1e-6)


def test_no_store_is_left_uncoalesced():
    x = np.zeros((40, 40), np.float32)
    assert count(lambda x: (y := x @ x, td.exp(y)), x) == 1
    assert count(lambda x: (y := x @ x, td.exp(y).T), x) == 2
    assert count(lambda x: (y := x.sum(0), x - y), x) == 2


def test_a_long_column_reduction_takes_more_statistics_but_stores_no_columns():
    x, target = np.zeros((4000, 64), np.float32), replace(TARGET, costs=CostModel(processors=132))
    assert count(lambda x: (x.min(0), x.max(0)), x, target=target) == 1
    assert count(lambda x: (x.mean(0), x.var(0)), x, target=target) == 1
    assert count(lambda x: (s := x.std(0), x / s), x, target=target) == 2
