"""Graphs before and after simplification."""

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import Constant, Gather, Reduce
from tandem.compiler.passes.simplify import simplify


def test_views_merge_and_common_subexpressions_are_shared():
    graph = parse_graph("""
        %x: float32[4, 6] = Input('x')
        %a = Permute((1, 0)) %x
        %b = Permute((1, 0)) %a
        %c = Elementwise(Fn.EXP) %b
        %d = Elementwise(Fn.EXP) %x
        %y = Elementwise(Fn.ADD) %c %d
        output 'y' %y
    """)
    assert_expected_inline(
        str(simplify(graph)),
        """\
%0: float32[4, 6] = Input('x')
%1: float32[4, 6] = Elementwise(Fn.EXP) %0
%2: float32[4, 6] = Elementwise(Fn.ADD) %1 %1
output 'y' %2""",
    )


def test_16_bits_multiply_by_a_reciprocal_unless_the_quotient_is_truncated():
    graph = parse_graph("""
        %x: float32[4] = Input('x')
        %y: float32[4] = Input('y')
        %d: float32[] = Input('d')
        %ds = Broadcast((4,)) %d
        %a = Elementwise(Fn.DIV) %x %ds
        %b = Elementwise(Fn.DIV) %y %ds
        %whole = Elementwise(Fn.FLOOR) %b
        output 'a' %a
        output 'whole' %whole
    """)
    assert_expected_inline(
        str(simplify(graph, td.bfloat16)),
        """\
%0: float32[4] = Input('x')
%1: float32[4] = Input('y')
%2: float32[] = Input('d')
%3: float32[] = Constant(1.0)
%4: float32[] = Elementwise(Fn.DIV) %3 %2
%5: float32[4] = Broadcast((4,)) %4
%6: float32[4] = Elementwise(Fn.MUL) %0 %5
%7: float32[4] = Broadcast((4,)) %2
%8: float32[4] = Elementwise(Fn.DIV) %1 %7
%9: float32[4] = Elementwise(Fn.FLOOR) %8
output 'a' %6
output 'whole' %9""",
    )


@pytest.mark.parametrize(("zero", "operations"), [(0.0, 0), (-0.0, 1)])
def test_only_a_positive_zero_may_be_left_unsubtracted(zero, operations):
    graph = simplify(td.jit(lambda x: x - zero).graph(np.ones(3, np.float32)))
    assert str(graph).count("Elementwise") == operations


@pytest.mark.parametrize(("shape", "dtype"), [((40, 40), td.int8), ((4, 40), td.float32), ((1600,), td.float32)])
def test_only_a_large_matrix_of_bytes_stays_unfolded(shape, dtype, rng):
    codes = rng.integers(100, size=shape, dtype=np.int8)
    graph = td.jit(lambda x: x * td.astype(td.asarray(codes), td.float32)).graph(np.ones(shape, np.float32))
    assert [node.dtype for node in simplify(graph).nodes if isinstance(node.op, Constant)] == [dtype]


def test_casts_cancel_across_views_only_if_the_first_is_exact():
    def there_and_back(x, through):
        return td.astype(td.reshape(td.astype(x, through), (3, 2)).T, x.dtype)

    x = np.ones(6, td.bfloat16)
    graphs = (td.jit(lambda x, dtype=dtype: there_and_back(x, dtype)).graph(x) for dtype in (td.float32, td.float16))
    assert [str(simplify(graph)).count("Cast") for graph in graphs] == [0, 2]


def test_gathers_and_extremes_do_not_repeat_what_is_broadcast(rng):
    def function(xp, table, indices):
        wide = xp.broadcast_to(indices, (9, 4, 5))
        return xp.take(table, wide, axis=1), xp.any(wide < 0), xp.min(wide)

    table, indices = rng.standard_normal((2, 7, 3), np.float32), rng.integers(-7, 7, (4, 1))
    f = td.jit(lambda table, indices: function(td, table, indices), device="opencl")
    for found, expected in zip(f(table, indices), function(np, table, indices), strict=True):
        np.testing.assert_array_equal(found, expected)
    work = [x for x in simplify(f.graph(table, indices)).nodes if isinstance(x.op, Gather | Reduce)]
    assert [np.prod(x.inputs[-1].shape) for x in work] == [4, 4, 4]
