"""The backend of `torch.compile`, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tandem as td
from benchmarks import models, torch_cases
from tandem.importers.registry import REGISTERED
from tests.support import assert_close


def compiled(function, device, reports=None, **settings):
    options = {"device": device, "report": None if reports is None else reports.append}
    return torch.compile(function, backend="tandem", fullgraph=True, options=options, **settings)


def place_of(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch is built without CUDA")
    return device if device == "cuda" else "cpu"


def losses(function, model, batches, rate):
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for batch in batches:
        optimizer.zero_grad()
        (loss := function(batch)).backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize("device", [pytest.param("opencl", marks=pytest.mark.full), "cuda", "sim"], indirect=True)
def test_training_at_many_sizes_is_one_compilation(device):
    ours = nn.Sequential(nn.Linear(5, 9, bias=False), nn.BatchNorm1d(9), nn.GELU(), nn.Linear(9, 3)).to(
        place_of(device)
    )
    theirs, reports = copy.deepcopy(ours), []
    batches = [torch.randn(rows, 5, device=place_of(device)) for rows in (7, 33, 4, 12)]
    function = compiled(lambda x: ours(x).square().mean(), device, reports, dynamic=True)
    expected = list(losses(lambda x: theirs(x).square().mean(), theirs, batches, 1e-2))
    assert list(losses(function, ours, batches, 1e-2)) == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(ours[1].running_var, theirs[1].running_var, rtol=1e-3, atol=0)
    assert [stats.compiles for stats in reports] == [1] * 8


def test_a_size_past_the_range_compiles_again():
    function = compiled(lambda x: x.cumsum(0), "sim", reports := [], dynamic=True)
    assert [function(torch.ones(n))[-1].item() for n in (3, 64, 65, 9)] == [3, 64, 65, 9]
    assert [stats.compiles for stats in reports] == [1, 1, 2, 2]


def test_views_and_changes_are_as_in_pytorch():
    def function(x, total):
        total += (y := x.T * 2).sum()
        return x[1:, 2], y, y[1:].T

    x, total = torch.randn(9, 7)[2:, ::2], torch.zeros(())
    actual, expected = compiled(function, "numpy", dynamic=True)(x, total), function(x, twin := torch.zeros(()))
    for results in (actual, expected):
        results[1].zero_()
    torch.testing.assert_close((*actual, total), (*expected, twin), check_stride=True)
    assert actual[0].data_ptr() == expected[0].data_ptr()


def test_sizes_that_are_scaled_by_floats():
    def function(x):
        return nn.functional.interpolate(x, scale_factor=2), x[..., : int(x.shape[-1] * 0.7)] + 1

    for x in (torch.randn(1, 2, n) for n in (11, 90)):
        torch.testing.assert_close(compiled(function, "numpy", dynamic=True)(x), function(x))


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_layers_of_inference(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[4], [2]])
    attention, weights = torch._native_multi_head_attention, [*layer.self_attn.parameters()]
    for function in (lambda: layer(x, None, padding), lambda: attention(x, x, x, 8, 2, *weights, padding, mask_type=1)):
        torch.testing.assert_close(compiled(function, "numpy")(), function())


def test_checkpointing_keeps_its_dropout():
    x = torch.ones(99, requires_grad=True)
    y = compiled(lambda x: checkpoint(nn.functional.dropout, x, use_reentrant=False), "numpy")(x)
    assert torch.equal(*torch.autograd.grad(y.sum(), x), y)


def test_a_negative_token_is_an_error():
    with pytest.raises(td.TandemError, match="an index is negative"):
        compiled(nn.Embedding(5, 2), "sim")(torch.tensor([1, -1]))


def test_dropout_follows_pytorchs_seed():
    function, x = compiled(nn.Dropout(0.25), "numpy"), torch.ones(4000, requires_grad=True)
    first, second, _, again = function(x), function(x), torch.manual_seed(0), function(x)
    first.sum().backward()
    assert torch.equal(first, again) and torch.equal(first, x.grad) and not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


def test_missing_operators_are_listed_and_can_be_registered(monkeypatch):
    def function(x):
        return x.lgamma() + x.digamma()

    with pytest.raises(Exception, match=r"digamma: 'digamma'\s+\w+::lgamma: 'lgamma'"):
        compiled(function, "numpy")(torch.ones(3))
    for name in ("aten::lgamma", "aten::digamma"):
        monkeypatch.setitem(REGISTERED, name, None)
        td.register_operator(name)(lambda x: 2 * x)
    assert compiled(function, "sim")(torch.ones(3)).tolist() == [4, 4, 4]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cuda_tensors_pass_in_stream_order(device, monkeypatch):
    function = compiled(lambda x: x * 2 + 1, device)
    function(x := torch.zeros(1 << 20, device=place_of(device)))
    for copying in ("read", "write"):
        monkeypatch.setattr(f"tandem.backends.cuda.runtime.CudaDevice.{copying}", None)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert (function(x.add_(1)) * 2).unique().tolist() == [6]


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_sample_of_pytorchs_operators_is_wrong(dynamic):
    outcomes = [
        (name, torch_cases.outcome(operator, sample, "numpy", dynamic)[0])
        for name, operator in torch_cases.OPERATORS.items()
        for sample in torch_cases.samples(operator, torch.float32, 1)
    ]
    assert [name for name, kind in outcomes if kind == "wrong"] == []
    assert sum(kind == "passed" for _, kind in outcomes) >= 400


@pytest.mark.full
@pytest.mark.parametrize("device", ["opencl", "cuda"], indirect=True)
def test_fine_tuning_distilgpt2_follows_pytorch(device):
    """Dropout is off, since the two would draw different numbers."""
    ours = models.SUBJECTS["distilgpt2"].model().to(place_of(device))
    ours.loss_type = "ForCausalLM"  # Without it transformers logs a warning, which PyTorch cannot capture.
    theirs, batches = copy.deepcopy(ours), [*torch.randint(1000, 1100, (20, 2, 16), device=place_of(device))]
    actual = list(losses(compiled(lambda x: ours(x, labels=x).loss, device), ours, batches, 5e-5))
    expected = list(losses(lambda x: theirs(x, labels=x).loss, theirs, batches, 5e-5))
    print(actual[::19], "largest difference:", np.abs(np.divide(actual, expected) - 1).max())
    assert actual == pytest.approx(expected, rel=1e-4)
    assert actual[-1] < 0.8 * actual[0]


@pytest.mark.parametrize("spelled_out", [False, True])
def test_attention_through_bmm_is_fused(spelled_out):
    class Attention(torch.nn.Module):
        def forward(self, x):
            q, k, v = x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            if spelled_out:
                return (q @ k.mT / 4).softmax(-1) @ v
            return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, is_causal=True)[0]

    x = torch.randn(2, 70, 96, generator=torch.Generator().manual_seed(0))
    model = td.load(torch.export.export(Attention(), (x,)), device="sim", dtype="bf16", profile=True)
    assert_close(*model(x).values(), Attention()(x).numpy(), 3e-2)
    assert [layer.kind for layer in model.stats.profile.layers if layer.macs] == ["attention"]
