"""The chip's products, convolutions, attention and kernels with several outputs, against PyTorch and NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends.chip.codegen import matmul, plans
from tandem.isa.config import FEATURES, PRESETS
from tandem.nn import functional
from tests.support import Chooser, assert_close, relative_l2, run, seeds

PLAIN = replace(PRESETS["small"], **dict.fromkeys(FEATURES, False))
CHIPS = [*PRESETS.values(), PLAIN]


def kinds(f):
    return [layer.kind for layer in f.stats.profile.layers if layer.kind != "control"]


@pytest.fixture
def any_plan(monkeypatch, tmp_path, seed):
    """Makes matmuls take plans at random, in place of the best."""

    def shuffled(problem, config, most):
        listed = list(plans._plans(problem, config))
        return [(end, Chooser(seed + end).sample(listed, min(len(listed), 9))) for end in (150, 999)[-most:]]

    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    monkeypatch.setattr(matmul, "best_plans", shuffled)


@pytest.mark.usefixtures("any_plan")
@pytest.mark.parametrize("seed", seeds(25, 400))
def test_every_matmul_plan_gives_the_same_result(seed):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    transposes, c_transposed = [choose([False, True]) for _ in range(2)], choose([False, True])
    n, k, batch = choose([1, 33, 70, 150]), choose([1, 20, 131]), choose([(), (3,)])
    rows = td.Dim("rows", max=200)

    def function(xp, a, b, c):
        y = (a.swapaxes(-1, -2) if transposes[0] else a) @ (b.T if transposes[1] else b) + xp.arange(n) % 3
        return y, xp.maximum(y * 2 - (c.T if c_transposed else c), 0)

    dims = {"a": {-2 + transposes[0]: rows}, "c": {int(c_transposed): rows}}
    f = td.jit(lambda a, b, c: function(td, a, b, c), chip=choose(CHIPS[:3] + CHIPS[4:]), dims=dims)
    for m in (0, choose([1, 17]), choose([65, 129, 200])):
        shapes = (
            (*batch, *((m, k), (k, m))[transposes[0]]),
            ((k, n), (n, k))[transposes[1]],
            ((m, n), (n, m))[c_transposed],
        )
        given = [rng.integers(-9, 9, shape).astype(np.float32) for shape in shapes]
        for actual, expected in zip(f(*given), function(np, *given), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.usefixtures("any_plan")
@pytest.mark.parametrize("seed", seeds(25, 400))
def test_convolutions_and_pooling_store_no_im2col_buffer(seed):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    channels, middle, chip = choose([1, 3, 9, 40]), choose([2, 8, 21]), choose(CHIPS)
    shapes = [(middle, channels, choose([1, 2, 3]), choose([2, 3, 5])), (middle, middle, *choose([(1, 1), (3, 3)]))]
    first, second = (rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
    geometry = {
        "stride": (choose([1, 2]), choose([1, 2, 3])),
        "padding": choose([0, 1, 2]),
        "dilation": choose([1, 1, 2]),
    }
    pool, stride = choose(["max_pool2d", "avg_pool2d"]), choose([1, 2])

    def network(functional, x, first, second):
        y = getattr(functional, pool)(functional.conv2d(x, first, **geometry) - 1, 3, stride, 1)
        return functional.relu(functional.conv2d(y, second, padding=second.shape[-1] // 2) + y)

    dims = choose(
        [{}, {0: td.Dim("batch", max=3)}, {2: td.Dim("height", min=9, max=30), 3: td.Dim("width", min=9, max=30)}]
    )
    f = td.jit(lambda x: network(functional, x, first, second), chip=chip, dims={"x": dims}, profile=True)
    x = rng.integers(-3, 4, (choose([1, 2]), channels, choose([9, 14, 23]), choose([10, 17, 30]))).astype(np.float32)
    expected = network(torch.nn.functional, *(torch.from_numpy(t).double() for t in (x, first, second)))
    assert_close(f(x), expected.numpy(), 1e-4)
    assert kinds(f).count("convolution") == 2 or 1 in expected.shape[2:] or (channels, geometry["dilation"]) == (1, 2)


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


@pytest.mark.parametrize("chip", ["tiny", "base"])
def test_updates_fuse_into_the_matmul_that_feeds_them(chip, rng):
    def steps(xp, loop, x, w):
        def step(i, state):
            w, mean, before = state
            mean = 0.5 * mean + x.T @ x
            return w - mean / 64 + before / 4, mean, w

        return loop(3, step, (w, w * 2, w * 3))

    def unrolled(count, step, state):
        return state if count == 0 else unrolled(count - 1, step, step(0, state))

    x, w = rng.standard_normal((20, 90), np.float32), rng.standard_normal((90, 90), np.float32)
    f = td.jit(lambda x, w: steps(td, td.for_loop, x, w), chip=chip, profile=True)
    for actual, expected in zip(f(x, w), steps(np, unrolled, x.astype(float), w), strict=True):
        assert relative_l2(actual, expected) < 1e-4
    (product,) = (layer for layer in f.stats.profile.layers if layer.macs)
    assert product.write_bytes >= 3 * 2 * w.nbytes


@pytest.mark.parametrize("length", [100, 20_000])
def test_a_reduction_kernel_stores_its_intermediates_too(length, rng):
    def function(xp, x):
        centred = x - xp.mean(x, 1, keepdims=True)
        return centred, (power := xp.sum(centred * centred, 1, keepdims=True)), centred / power

    x, f = rng.standard_normal((9, length), np.float32), td.jit(lambda x: function(td, x), device="sim", profile=True)
    for actual, expected in zip(f(x), function(np, x.astype(float)), strict=True):
        assert relative_l2(actual, expected) < 1e-5
    assert len(kinds(f)) <= 2


def test_weights_arrive_while_the_layer_before_finishes(rng):
    w = rng.standard_normal((64, 64)).astype(td.bfloat16)
    f = td.jit(lambda x: td.softmax(x) @ w, device="sim", profile=True)
    f(rng.standard_normal((128, 64)).astype(td.bfloat16))
    bars = [bar for bar in f.stats.profile.timeline if bar.end - bar.start > 100]
    weights = next(bar for bar in bars if (bar.track, bar.layer.kind) == ("load", "contraction"))
    assert weights.end < next(bar for bar in bars if bar.track == "store").start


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


def test_nothing_fuses_with_what_a_user_has_stored():
    (f := td.jit(lambda x: td.stored(td.exp(x)) * 2, device="sim", profile=True))(np.ones(9, np.float32))
    assert kinds(f) == ["map", "map"]
