"""Matmuls and implicit GEMMs on the chip, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends.chip.codegen import matmul, plans
from tandem.isa.config import PRESETS
from tandem.nn import functional
from tests.backends.chip.codegen.chips import CHIPS, kinds
from tests.support import Chooser, assert_close, relative_l2, seeds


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


def test_weights_arrive_while_the_layer_before_finishes(rng):
    w = rng.standard_normal((64, 64)).astype(td.bfloat16)
    f = td.jit(lambda x: td.softmax(x) @ w, device="sim", profile=True)
    f(rng.standard_normal((128, 64)).astype(td.bfloat16))
    bars = [bar for bar in f.stats.profile.timeline if bar.end - bar.start > 100]
    weights = next(bar for bar in bars if (bar.track, bar.layer.kind) == ("load", "contraction"))
    assert weights.end < next(bar for bar in bars if bar.track == "store").start


def test_the_best_plan_leaves_no_last_tile_too_short_to_hide_the_loading_of_weights():
    operands = plans.Operand(2, True, 1), plans.Operand(1, False, 1, in_panels=True)
    problem = plans.MatmulProblem(1, 197, 768, 3072, 1, 1, *operands, plans.Epilogue(1, 2, 2, 4, 1, 1, 0))
    ((_, (best, *_)),) = plans.best_plans(problem, PRESETS["base"], 1)
    assert 197 % best.tile_m >= 16
