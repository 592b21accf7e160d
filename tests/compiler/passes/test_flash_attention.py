import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends import get_backend
from tandem.backends.protocol import Options
from tandem.compiler.ir.flash_attention import Attend
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.compiler.passes.flash_attention import fuse_attention
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target
from tandem.nn.functional import scaled_dot_product_attention
from tests.support import relative_l2

TARGET = Target("with flash attention", max_head_dim=128, attention_gradient_types=(td.bfloat16,), least_scores=1)
FORWARD = """
    %q: bfloat16[64, 16] = Input('q')
    %k: bfloat16[16, 80] = Input('k')
    %v: bfloat16[80, 8] = Input('v')
    %scores = MatMul() %q %k
    %softmax = Softmax(axis=1) %scores
    %weights = Cast(bfloat16) %softmax
    %y = MatMul() %weights %v
    output 'y' %y
"""


def test_the_forward_pass_is_one_operation_on_scores():
    assert_expected_inline(
        str(fuse_attention(parse_graph(FORWARD), TARGET)),
        """\
%0: bfloat16[64, 16] = Input('q')
%1: bfloat16[16, 80] = Input('k')
%2: bfloat16[80, 8] = Input('v')
%3: float32[64, 80] = Scores(copy=1) %0 %1
%4: float32[64, 8] = Attend(softmax=True, logits=1) %3 %2
output 'y' %4""",
    )


def test_another_user_rematerialises_the_weights_from_the_log_sum_exp():
    graph = parse_graph(f"""{FORWARD}
        %g: bfloat16[64, 8] = Input('g')
        %transposed = Permute((1, 0)) %weights
        %dv = MatMul() %transposed %g
        output 'dv' %dv""")
    assert_expected_inline(
        str(fuse_attention(graph, TARGET)),
        """\
%0: bfloat16[64, 16] = Input('q')
%1: bfloat16[16, 80] = Input('k')
%2: bfloat16[80, 8] = Input('v')
%3: bfloat16[64, 8] = Input('g')
%4: float32[64, 80] = Scores(copy=1) %0 %1
%5: float32[64, 8] = Attend(softmax=True, logits=1) %4 %2
%6: float32[64, 80] = Scores(copy=2) %0 %1
%7: float32[64, 80] = Scores() %0 %1
%8: float32[64] = Summary(Fn.ADD, axis=1, softmax=True, logits=1) %7
%9: float32[64] = Hint(stored=True) %8
%10: float32[1, 64] = Reshape((1, 64)) %9
%11: float32[64, 1] = Permute((1, 0)) %10
%12: float32[64, 80] = Broadcast((64, 80)) %11
%13: float32[64, 80] = Elementwise(Fn.SUB) %6 %12
%14: float32[64, 80] = Elementwise(Fn.EXP) %13
%15: bfloat16[64, 80] = Cast(bfloat16) %14
%16: bfloat16[80, 64] = Permute((1, 0)) %15
%17: float32[80, 8] = Attend(softmax=False) %16 %3
output 'y' %5
output 'dv' %17""",
    )


def test_a_softmax_whose_weights_are_returned_is_decomposed():
    text = str(fuse_attention(parse_graph(f"{FORWARD}output 'weights' %weights"), TARGET))
    assert "Softmax" not in text and "Attend" not in text and text.count("MatMul") == 2


def fused(function, *arguments):
    return fuse_attention(simplify(decompose_unsupported(td.jit(function).graph(*arguments), TARGET)), TARGET)


def count(graph):
    return sum(isinstance(node.op, Attend) for node in graph.nodes)


def with_gradients(function):
    return lambda *x: (function(*x), *td.grad(lambda *x: td.sum(function(*x).astype(td.float32) ** 2), (0, 1, 2))(*x))


@pytest.mark.parametrize("length", [70, 200])
def test_sigmoid_attention_and_its_gradient_are_fused(length, rng):
    def attend(library, q, k, v):
        return library.sigmoid(q @ k.mT * 0.125 - 2) @ v

    given = list(rng.standard_normal((3, 2, length, 64), np.float32).astype(td.bfloat16))
    graph = fused(with_gradients(lambda *x: attend(td, *x)), *given)
    assert count(graph) == 4
    inputs = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in given]
    result = attend(torch, *inputs)
    expected = result.detach(), *torch.autograd.grad((result**2).sum(), inputs)
    actual, _ = get_backend("numpy").compile(graph, Options()).run(given, {})
    assert max(map(relative_l2, actual, expected)) < 1e-2


def test_short_keys_do_not_make_the_values_matmul_look_like_scores():
    x = np.zeros((2, 100, 64), td.bfloat16)
    assert count(fused(with_gradients(scaled_dot_product_attention), x, x, x)) == 4


def test_an_mlp_is_not_attention():
    x, w = np.zeros((2, 100, 64), td.bfloat16), np.zeros((64, 64), td.bfloat16)
    assert count(fused(with_gradients(lambda x, a, b: td.tanh(x @ a) @ b), x, w, w)) == 0
