"""Graphs before and after scans are lowered."""

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.reference import Interpreter
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.scans import lower_scans

H100 = Cuda().target(td.float32)


def lowered(shape, axis, fn="ADD", dtype="float32"):
    graph = parse_graph(f"""
        {"dim n 0:50000" if "n" in shape else ""}
        %x: {dtype}[{shape}] = Input('x')
        %y = Scan(Fn.{fn}, axis={axis}) %x
        output 'y' %y
    """)
    return lower_scans(graph, H100)


def test_many_rows_take_one_scan():
    assert_expected_inline(
        str(lowered("200, 100003", 1)),
        """\
%0: float32[200, 100003] = Input('x')
%1: float32[200, 100003] = BlockScan(Fn.ADD, axis=1) %0
output 'y' %1""",
    )


def test_a_few_long_rows_are_scanned_in_segments():
    assert_expected_inline(
        str(lowered("2, 100003", 1, "MAX")),
        """\
%0: float32[2, 100003] = Input('x')
%1: float32[2, 98304] = Slice(axis=1, start=0, step=1, length=98304) %0
%2: float32[2, 12, 8192] = Reshape((2, 12, 8192)) %1
%3: float32[2, 12] = Reduce(Fn.MAX, axis=2) %2
%4: float32[2, 12] = BlockScan(Fn.MAX, axis=1) %3
%5: float32[2, 13] = Patches((2, 13), walks=((0, 1), (1, 1)), starts=(0, -1), padded=(1,), fill=-inf) %4
%6: float32[2, 100003] = BlockScan(Fn.MAX, axis=1, segment=8192) %0 %5
output 'y' %6""",
    )


def test_columns_have_shorter_segments():
    assert_expected_inline(
        str(lowered("5001, 40", 0)),
        """\
%0: float32[5001, 40] = Input('x')
%1: float32[4864, 40] = Slice(axis=0, start=0, step=1, length=4864) %0
%2: float32[19, 256, 40] = Reshape((19, 256, 40)) %1
%3: float32[19, 40] = Reduce(Fn.ADD, axis=1) %2
%4: float32[19, 40] = BlockScan(Fn.ADD, axis=0) %3
%5: float32[20, 40] = Patches((20, 40), walks=((0, 1), (1, 1)), starts=(-1, 0), padded=(0,), fill=0.0) %4
%6: float32[5001, 40] = BlockScan(Fn.ADD, axis=0, segment=256) %0 %5
output 'y' %6""",
    )


@pytest.mark.parametrize("n", [0, 1, 8192, 8193, 50_000])
@pytest.mark.parametrize(("fn", "ufunc"), [("ADD", np.add), ("MIN", np.minimum)])
def test_segments_keep_the_result_at_any_length(fn, ufunc, n, rng):
    graph, x = lowered("2, n", 1, fn, "int32"), rng.integers(-9999, 9999, (2, n), np.int32)
    assert "segment" in str(graph)
    np.testing.assert_array_equal(Interpreter(graph).run([x], {graph.dims[0]: n})[0][0], ufunc.accumulate(x, 1))
