"""Graphs before and after fp8 scaling."""

from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.fp8_scaling import with_fp8_scaling


def scaled(batch):
    graph = parse_graph(f"""
        %x: float32[{batch}5, 3] = Input('x')
        %w: float32[{batch}3, 4] = Input('w')
        %y = MatMul() %x %w
        output 'y' %y
    """)
    return str(graph), str(with_fp8_scaling(graph, td.float8_e4m3fn))


def test_rows_and_columns_are_scaled_around_a_matmul_of_bytes():
    lines = [x for x in scaled("")[1].splitlines() if any(word in x for word in ("Reduce", "Cast", "MatMul", "MUL"))]
    assert_expected_inline(
        "\n".join(lines),
        """\
%3: float32[5] = Reduce(Fn.MAX, axis=1) %2
%13: float8_e4m3fn[5, 3] = Cast(float8_e4m3fn) %12
%16: float32[4] = Reduce(Fn.MAX, axis=1) %15
%26: float8_e4m3fn[4, 3] = Cast(float8_e4m3fn) %25
%29: float32[5, 4] = MatMul() %13 %28
%31: float32[5, 4] = Elementwise(Fn.MUL) %29 %30
%34: float32[5, 4] = Elementwise(Fn.MUL) %31 %33""",
    )


def test_a_batch_of_matrices_is_no_weight():
    before, after = scaled("2, ")
    assert after == before
