"""Flash attention on the chip, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.nn import functional
from tests.backends.chip.codegen.chips import CHIPS, kinds
from tests.support import Chooser, assert_close, relative_l2, run, seeds


@pytest.mark.parametrize("seed", seeds(12, 200))
def test_attention_is_one_kernel(seed):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    width, value_width, shared, causal = choose([8, 20, 64]), choose([8, 33]), choose([1, 2]), choose([False, True])
    queries, keys = td.Dim("queries", max=150), td.Dim("keys", min=choose([0, 1]), max=300)

    def attend(q, k, v, allowed):
        return functional.scaled_dot_product_attention(q, k, v, allowed, is_causal=causal, enable_gqa=True) + 1

    dims = {"q": {2: queries}, "k": {2: keys}, "v": {2: keys}, "allowed": {0: queries, 1: keys}}
    f = td.jit(attend, chip=choose(CHIPS[1:]), dims=dims, profile=True)
    for m, n in ((1, keys.min), (choose([3, 70]), choose([1, 64, 129])), (150, choose([50, 300])), (0, 5)):
        shapes = (1, 2, m, width), (1, shared, n, width), (1, shared, n, value_width)
        q, k, v = (rng.standard_normal(shape).astype(td.bfloat16) for shape in shapes)
        allowed = rng.random((m, n)) < np.linspace(0, 1, m)[:, None]
        scores = q.astype(float) @ k.astype(float).mT / width**0.5
        weights = np.exp(scores) * (np.tril(allowed) if causal else allowed)
        expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-99) @ v.astype(float) + 1
        assert_close(f(q, k, v, allowed), expected, 2e-2)
        assert kinds(f).count("attention") == 1
        assert f.stats.macs == 2 * m * n * (width + value_width)


def test_keys_that_a_model_repeats_are_not_copied(rng):
    def attend(q, k):
        repeated = td.reshape(td.broadcast_to(k[:, :, None], (1, 2, 3, 70, 16)), (1, 6, 70, 16))
        return functional.scaled_dot_product_attention(q, repeated, repeated)

    q, k = (rng.standard_normal((1, heads, 70, 16)).astype(td.bfloat16) for heads in (6, 2))
    wide = [torch.from_numpy(x.astype(float)) for x in (q, k, k)]
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True)
    assert_close((f := td.jit(attend, device="sim", profile=True))(q, k), expected.numpy(), 2e-2)
    assert kinds(f) == ["attention"]


@pytest.mark.parametrize(
    "function",
    [
        lambda s, v, *_: td.softmax(s + s.mT) @ v,
        lambda s, v, *more: sum(more, td.softmax(s) @ v),
        lambda s, v, *_: td.softmax(s) @ v + td.max(s, -1, keepdims=True),
    ],
    ids=["scores twice", "many operands", "the maximum too"],
)
def test_attention_that_the_chip_cannot_fuse_still_runs(function, rng):
    def whole(q, k, *rest):
        return function(q @ k.mT / 4, *rest)

    given = rng.standard_normal((14, 2, 64, 16), np.float32)
    assert relative_l2(run("sim", whole, *given, dtype="bf16"), run("numpy", whole, *given)) < 2e-2


MASKS = {
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: (j <= i) & (i - j < 20),
    "ahead": lambda i, j: j > i + 100,
    "window and first keys": lambda i, j: (abs(i - j) < 20) | (j < 3),
}


@pytest.mark.parametrize("name", MASKS)
def test_fully_masked_blocks_are_skipped(name, rng):
    """The same mask as a tensor cannot be skipped, and so gives the bits of visiting every block."""

    def by_position(q, k, v):
        allowed = MASKS[name](td.arange(q.shape[1])[:, None], td.arange(k.shape[1]))
        return functional.scaled_dot_product_attention(q, k, v, allowed)

    def by_tensor(q, k, v, allowed):
        return functional.scaled_dot_product_attention(q, k, v, allowed)

    queries, keys = td.Dim("queries", max=300), td.Dim("keys", max=300)
    dims = {"q": {1: queries}, "k": {1: keys}, "v": {1: keys}}
    skipping = td.jit(by_position, chip="small", dims=dims, profile=True)
    visiting = td.jit(by_tensor, chip="small", dims=dims | {"allowed": {0: queries, 1: keys}})
    for m, n in ((5, 0), (1, 1), (37, 290), (290, 70), (299, 299)):
        q, k, v = (rng.standard_normal((2, length, 16)).astype(td.bfloat16) for length in (m, n, n))
        allowed = MASKS[name](np.arange(m)[:, None], np.arange(n))
        weights = np.exp(q.astype(float) @ k.astype(float).mT / 4) * allowed
        expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-99) @ v.astype(float)
        assert_close(actual := skipping(q, k, v), expected, 2e-2)
        np.testing.assert_array_equal(actual, visiting(q, k, v, allowed))
    (layer,) = (layer for layer in skipping.stats.profile.layers if layer.kind == "attention")
    assert layer.macs < 0.7 * skipping.stats.macs


def test_causal_attention_takes_fewer_cycles_than_full_attention(rng):
    q, k, v = rng.standard_normal((3, 1, 1, 512, 64)).astype(td.bfloat16)
    causal = td.jit(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True), device="sim")
    full = td.jit(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v), device="sim")
    wide = [torch.from_numpy(x.astype(float)) for x in (q, k, v)]
    assert_close(causal(q, k, v), torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True).numpy(), 2e-2)
    full(q, k, v)
    assert causal.stats.cycles < 0.9 * full.stats.cycles
