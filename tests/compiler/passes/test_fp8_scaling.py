"""Graphs before and after fp8 scaling."""

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.fp8_scaling import with_fp8_scaling
from tandem.nn.functional import conv2d
from tests.support import relative_l2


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


def test_nor_is_a_batch_of_one():
    before, after = scaled("1, ")
    assert after == before


@pytest.mark.parametrize("batch", [(), (1,), (2, 3)], ids=str)
def test_weights_are_scaled_under_any_batch(batch):
    graph = td.jit(lambda x, w: x @ w).graph(np.zeros((*batch, 5, 3), np.float32), np.zeros((3, 4), np.float32))
    assert "float8" in str(with_fp8_scaling(graph, td.float8_e4m3fn))


@pytest.mark.parametrize("device", ["numpy", "interpreted_sm90"], indirect=True)
@pytest.mark.parametrize("shape", [(1, 16, 7, 5), (2, 16, 7, 5), (1, 64, 33, 31)], ids=str)
def test_a_convolution_stays_in_bf16_whether_or_not_it_is_decomposed(device, shape, rng):
    x, w = rng.standard_normal(shape, np.float32), rng.standard_normal((16, shape[1], 3, 3), np.float32)
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), padding=1).numpy()
    found = td.jit(lambda x, w: conv2d(x, w, padding=1), device=device, dtype="fp8")(x, w)
    assert relative_l2(found, expected) < 5e-3  # Operands in e4m3 are off by 4e-2.
