"""Graphs before and after prologue fusion, and the kernels that come of them."""

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.prologues import fuse_prologues
from tandem.compiler.pipeline import compile_graph
from tests.support import relative_l2

H100 = Cuda().target(td.float32)


def scaled_weights(rows=64, codes="int8"):
    return parse_graph(f"""
        %x: bfloat16[{rows}, 1024] = Input('x')
        %w: {codes}[1024, 512] = Input('w')
        %s: bfloat16[512] = Input('s')
        %wide = Cast(float32) %w
        %scale = Cast(float32) %s
        %scales = Broadcast((1024, 512)) %scale
        %product = Elementwise(Fn.MUL) %wide %scales
        %weights = Cast(bfloat16) %product
        %y = MatMul() %x %weights
        output 'y' %y
    """)


def test_dequantisation_and_the_widening_of_its_scales_move_into_the_matmul():
    assert_expected_inline(
        str(fuse_prologues(scaled_weights(), H100)),
        """\
region 0 () {
  %0: bfloat16[64, 1024] = Input('operand0')
  %1: int8[1024, 512] = Input('operand1')
  %2: bfloat16[512] = Input('operand2')
  %3: float32[1024, 512] = Cast(float32) %1
  %4: float32[512] = Cast(float32) %2
  %5: float32[1024, 512] = Broadcast((1024, 512)) %4
  %6: float32[1024, 512] = Elementwise(Fn.MUL) %3 %5
  %7: bfloat16[1024, 512] = Cast(bfloat16) %6
  output '0' %7
}
%0: bfloat16[64, 1024] = Input('x')
%1: int8[1024, 512] = Input('w')
%2: bfloat16[512] = Input('s')
%3: float32[64, 512] = FusedMatMul(prologues=(None, region[0])) %0 %1 %2
output 'y' %3""",
    )


def test_a_prologue_prints_as_a_body_does():
    (call,) = compile_graph(scaled_weights(), H100).calls
    assert_expected_inline(
        str(call.kernel),
        """\
contraction (p0: float32, p1: bfloat16, p2: int8, p3: bfloat16) over row < 64, column < 512
  depth: depth < 1024
  lhs: p1[depth + row*1024]
  rhs: p2[column + depth*512]
  rhs prologue:
    %0: int8 = load p2[column + depth*512]
    %1: float32 = convert %0
    %2: bfloat16 = load p3[column]
    %3: float32 = convert %2
    %4: float32 = mul %1 %3
    %5: bfloat16 = convert %4
  %0: float32 = Accumulator()
  store p0[column + row*512] = %0""",
    )


@pytest.mark.parametrize("graph", [scaled_weights(codes="float16"), scaled_weights(rows=65536)], ids=["wide", "reused"])
def test_an_operand_is_stored_if_that_reads_no_more_or_spares_much_work(graph):
    assert str(fuse_prologues(graph, H100)) == str(graph)


@pytest.mark.parametrize("device", ["interpreted_sm90", "interpreted_portable", "cuda_graph"], indirect=True)
@pytest.mark.parametrize("rows", [1, 37])
def test_bf16_scales_take_no_kernel_of_their_own(device, rows, rng):
    def function(x, w, s):
        return x @ (td.astype(w, td.bfloat16) * s)

    x, s = (rng.standard_normal(shape).astype(td.bfloat16) for shape in [(rows, 192), 80])
    w = rng.integers(-127, 128, (192, 80), np.int8)
    assert len(compile_graph(td.jit(function).graph(x, w, s), H100).calls) == 1
    assert relative_l2(td.jit(function, device=device)(x, w, s), np.float64(x) @ (w * np.float64(s))) < 5e-3
