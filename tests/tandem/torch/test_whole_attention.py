"""Attention under `torch.compile`, which stays one operator in the forward graph and one in the backward graph."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tandem.torch import compiling
from tandem.torch.operators.whole_attention import keeping_attention_whole
from tests.support import assert_close


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(compiling, "keeping_attention_whole", lambda on_gpu: keeping_attention_whole(on_gpu=True))


def run_with_gradients(function, *inputs):
    """Returns the result with its gradients, and the tensors that were saved for the backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function(*inputs)
    return [result, *torch.autograd.grad((result**2).sum(), inputs)], saved


@pytest.mark.parametrize("dynamic", [False, True])
def test_grouped_queries_with_a_learned_bias(dynamic):
    def attend(q, k, v, bias):
        return scaled_dot_product_attention(q, k, v, bias, scale=0.3, enable_gqa=True)

    shapes = (3, 4, 11, 8), (3, 2, 13, 8), (3, 2, 13, 6), (4, 11, 13)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    if dynamic:
        for x, axes in zip(inputs, ([2], [2], [2], [1, 2]), strict=True):
            torch._dynamo.mark_dynamic(x, axes)
    compiled = torch.compile(attend, backend="tandem", fullgraph=True, options={"device": "numpy"})
    actual, saved = run_with_gradients(compiled, *inputs)
    for ours, theirs in zip(actual, run_with_gradients(attend, *inputs)[0], strict=True):
        assert_close(ours.detach(), theirs.detach(), 1e-5)
    assert all(x.shape != (3, 4, 11, 13) for x in saved)


def test_dropout_saves_only_its_mask_and_the_gradient_uses_it():
    def attend(q, k, v):
        return scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True)

    inputs = [torch.randn(2, 3, 40, 8, requires_grad=True) for _ in range(3)]
    compiled = torch.compile(attend, backend="tandem", fullgraph=True, options={"device": "numpy"})
    actual, saved = run_with_gradients(compiled, *inputs)
    (kept,) = (x for x in saved if x.shape[-2:] == (40, 40))
    assert kept.dtype == torch.bool and 0.72 < kept.float().mean() < 0.78

    def spelled_out(q, k, v):
        scores = (q @ k.mT / 8**0.5).masked_fill(~torch.ones(40, 40, dtype=torch.bool).tril(), -torch.inf)
        return (scores.softmax(-1) * kept / 0.75) @ v

    for ours, theirs in zip(actual, run_with_gradients(spelled_out, *inputs)[0], strict=True):
        assert_close(ours.detach(), theirs.detach(), 1e-5)


def test_attention_inside_a_layer_is_kept_whole_too():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.1, batch_first=True)
    x = torch.randn(3, 11, 16, requires_grad=True)
    _, saved = run_with_gradients(torch.compile(layer, backend="tandem", options={"device": "numpy"}), x)
    assert [x.dtype for x in saved if x.shape[-2:] == (11, 11)] == [torch.bool]
