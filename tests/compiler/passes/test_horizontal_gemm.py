"""Matmuls of one tensor with several weights become one, where the cost model says that it pays."""

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.horizontal_gemm import fuse_horizontal_gemms
from tandem.compiler.pipeline import passes
from tests.support import assert_close, run


def test_weights_that_are_inputs_and_have_no_bias():
    graph = parse_graph("""
        %x: float32[256, 4096] = Input('x')
        %wq: float32[512, 4096] = Input('wq')
        %wk: float32[512, 4096] = Input('wk')
        %tq = Permute((1, 0)) %wq
        %tk = Permute((1, 0)) %wk
        %q = MatMul() %x %tq
        %k = MatMul() %x %tk
        %keys = Permute((1, 0)) %k
        %scores = MatMul() %q %keys
        output 'scores' %scores
    """)
    assert_expected_inline(
        str(fuse_horizontal_gemms(graph, Cuda().target(td.bfloat16))),
        """\
%0: float32[256, 4096] = Input('x')
%1: float32[512, 4096] = Input('wq')
%2: float32[512, 4096] = Input('wk')
%3: float32[1024, 4096] = Concat(axis=0) %1 %2
%4: float32[4096, 1024] = Permute((1, 0)) %3
%5: float32[256, 1024] = MatMul() %0 %4
%6: float32[256, 512] = Slice(axis=1, start=0, step=1, length=512) %5
%7: float32[256, 512] = Slice(axis=1, start=512, step=1, length=512) %5
%8: float32[512, 256] = Permute((1, 0)) %7
%9: float32[256, 256] = MatMul() %6 %8
output 'scores' %9""",
    )


def matmuls_left(function, *arguments):
    graph = dict(passes(td.jit(function).graph(*arguments), Cuda().target(td.bfloat16)))["siblings"]
    return str(graph).count("= MatMul(")


def attention(x, layers):
    q, k, v = (x @ w if b is None else x @ w + b for w, b in layers)
    return q @ k.mT @ v


@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_constant_weights_with_their_biases_and_casts(device, biased, dtype, rng):
    def draw(*shape):
        return (rng.standard_normal(shape) / 5).astype(dtype)

    x, layers = draw(2, 9, 24), [(draw(24, n), draw(n) if biased else None) for n in (8, 8, 16)]
    assert matmuls_left(lambda x: attention(x, layers), x) == 3
    expected = attention(np.float64(x), [(np.float64(w), b if b is None else np.float64(b)) for w, b in layers])
    assert_close(run(device, lambda x: attention(x, layers), x), expected, 1e-5 if dtype == td.float32 else 0.01)


def test_decoding_does_not_copy_its_weights():
    x, weights = np.zeros((1, 768), td.bfloat16), np.zeros((3, 768, 768), td.bfloat16)
    assert matmuls_left(lambda x, *weights: attention(x, [(w, None) for w in weights]), x, *weights) == 5


def test_a_matmul_keeps_its_own_epilogue_and_an_output_its_precision(rng):
    x, (gate, up) = np.zeros((9, 24), np.float32), rng.standard_normal((2, 24, 16), np.float32)
    assert matmuls_left(lambda x: td.tanh(x @ gate) * (x @ up), x) == 2
    assert matmuls_left(lambda x: (x @ gate, (x @ up).reshape(9, 2, 8)), x) == 2
