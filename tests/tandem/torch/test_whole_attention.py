"""Attention under `torch.compile`, which stays one operator in the forward graph and one in the backward graph."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tandem.backends.cuda.dialect import Cuda
from tandem.torch import compiling
from tandem.torch.operators.whole_attention import keeping_attention_whole
from tests.support import assert_close, relative_l2


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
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


def mask_of_dropout(weights):
    """With the identity as values, attention gives its weights."""
    return (weights != 0) | ~torch.ones(weights.shape[-2:], dtype=torch.bool).tril()


def test_dropout_saves_no_mask_and_the_gradient_has_the_same():
    def attend(q, k, v):
        return scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True)

    inputs = [torch.randn(2, 3, 40, 8, requires_grad=True) for _ in range(2)]
    inputs.append(torch.eye(40, 41).repeat(2, 3, 1, 1).requires_grad_())
    compiled = torch.compile(attend, backend="tandem", fullgraph=True, options={"device": "numpy"})
    actual, saved = run_with_gradients(compiled, *inputs)
    assert all(x.shape[-2:] != (40, 40) for x in saved)
    kept = mask_of_dropout(actual[0].detach()[..., :40])

    def spelled_out(q, k, v):
        scores = (q @ k.mT / 8**0.5).masked_fill(~torch.ones(40, 40, dtype=torch.bool).tril(), -torch.inf)
        return (scores.softmax(-1) * kept / 0.75) @ v

    for ours, theirs in zip(actual, run_with_gradients(spelled_out, *inputs)[0], strict=True):
        assert_close(ours.detach(), theirs.detach(), 1e-5)


def test_attention_inside_a_layer_is_kept_whole_too():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.1, batch_first=True)
    x = torch.randn(3, 11, 16, requires_grad=True)
    _, saved = run_with_gradients(torch.compile(layer, backend="tandem", options={"device": "numpy"}), x)
    assert all(x.shape[-2:] != (11, 11) for x in saved)


def test_dropouts_draws_are_uncorrelated_along_rows_and_columns_and_round_squares():
    def attend(zeros, identity):
        return scaled_dot_product_attention(zeros, zeros, identity, dropout_p=0.3)

    compiled = torch.compile(attend, backend="tandem", options={"device": "numpy"})
    kept = compiled(torch.zeros(2, 4, 256, 2), torch.eye(256).expand(2, 4, 256, 256)) != 0
    x = (kept.double() - 0.7) / 0.21**0.5
    pairs, squares = x[..., 1:] * x[..., :-1], x[..., 1:, 1:] * x[..., 1:, :-1] * x[..., :-1, 1:] * x[..., :-1, :-1]
    for products in (
        x,
        pairs,
        x[..., 1:, :] * x[..., :-1, :],
        x[:, 1:] * x[:, :-1],
        x * x.mT * ~torch.eye(256).bool(),
        squares,
    ):
        assert abs(products.mean()) < 5 / products.numel() ** 0.5
    assert abs(x.mean(-1).std() * 16 - 1) < 0.2 and abs(x.mean(-2).std() * 16 - 1) < 0.2


CASES = {
    "causal": lambda mask: {"is_causal": True},
    "padding": lambda mask: {"attn_mask": mask},
    "huge": lambda mask: {"attn_mask": torch.where(mask, 0, -1e30).bfloat16()},
    "dropout": lambda mask: {"dropout_p": 1e-9, "is_causal": True},
}


@pytest.mark.kernels
@pytest.mark.parametrize("device", ["interpreted_sm90", "interpreted_sm80", "cuda_graph"], indirect=True)
@pytest.mark.parametrize(("case", "groups"), [("causal", 2), ("padding", 4), ("huge", 4), ("dropout", 4)])
def test_the_forward_kernel_stores_the_log_sum_exp_for_three_backward_kernels(device, case, groups, monkeypatch):
    def attend(q, k, v):
        options = CASES[case](
            torch.arange(150) < torch.tensor([150, 77, 0 if case == "huge" else 1])[:, None, None, None]
        )
        if (mask := options.get("attn_mask")) is not None and mask.is_floating_point():
            options["attn_mask"] = mask.to(q.dtype)
        return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    kernels, candidates = [], Cuda.candidates
    monkeypatch.setattr(Cuda, "candidates", lambda self, kernel: kernels.append(kernel) or candidates(self, kernel))
    monkeypatch.setattr("tandem.backends.gpu.runtime.cached", lambda kind, key, build: build())
    inputs = [
        torch.randn(3, 150, heads, 32).bfloat16().transpose(1, 2).requires_grad_() for heads in (4, groups, groups)
    ]
    found, _ = run_with_gradients(torch.compile(attend, backend="tandem", options={"device": device}), *inputs)
    with sdpa_kernel(SDPBackend.MATH):
        expected, _ = run_with_gradients(attend, *(x.detach().double().requires_grad_() for x in inputs))
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_l2(ours.detach().double(), theirs.detach()) < 1.5e-2
    assert [len(x.stores) for x in kernels if x.family == "attention"] == [2, 1, 1, 1]
