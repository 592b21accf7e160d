"""Matmuls, long sums and positions on data that is not well scaled, element by element against float64."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.passes.block_floating_point import with_accurate_matmuls
from tandem.compiler.target import Target
from tandem.nn import functional
from tests.support import relative_l2, run

ROUNDING = 2.0**-24
REDUCED = ["tf32", "bf16", "fp16", "fp8"]


def scattered(rng, shape, decades):
    return (rng.standard_normal(shape) * 10 ** rng.uniform(-decades, decades, shape)).astype(np.float32)


def assert_within_rounding(actual, a, b, roundings, product=np.matmul):
    """A GPU's error is a few roundings of the sum of the terms' magnitudes."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    assert (np.abs(actual - product(a, b)) <= roundings * product(np.abs(a), np.abs(b))).all()


@pytest.mark.parametrize("decades", [0, 2, 9])
@pytest.mark.parametrize("turned", [(False, False), (True, True)])
@pytest.mark.parametrize(("chip", "m", "k", "n"), [("base", 70, 203, 45), ("base", 1, 900, 1), ("tiny", 19, 150, 7)])
def test_a_float32_matmul_on_the_chip_is_as_accurate_as_a_gpus(chip, m, k, n, turned, decades, rng):
    a, b = scattered(rng, (m, k), decades), scattered(rng, (k, n), decades)
    given = (x.T.copy() if turns else x for x, turns in zip((a, b), turned, strict=True))
    function = lambda *xs: td.matmul(*(x.T if turns else x for x, turns in zip(xs, turned, strict=True)))  # noqa: E731
    assert_within_rounding(run("sim", function, *given, chip=chip), a, b, 12 * ROUNDING)


@pytest.mark.parametrize("scale", [2.0**-112, 2.0**-95, 2.0**60, 2.0**121])
def test_operands_near_the_ends_of_float32(scale, rng):
    a, b = (rng.uniform(0.5, 1, (64, 64)) * x for x in (scale, 2.0**-9 / scale**0.5))
    a, b = a.astype(np.float32), b.astype(np.float32)
    assert_within_rounding(run("sim", td.matmul, a, b), a, b, 12 * ROUNDING)


def test_the_array_is_used_where_the_data_allow_and_tf32_is_one_pass(rng):
    exact, single = (td.jit(td.matmul, device="sim", dtype=dtype) for dtype in (None, "tf32"))
    a, b = rng.standard_normal((2, 256, 256), np.float32)
    assert relative_l2(exact(a, b), np.float64(a) @ b) < 2e-7 < 2e-6 < relative_l2(single(a, b), np.float64(a) @ b)
    assert exact.stats.cycles < 6.5 * single.stats.cycles
    assert exact.stats.macs == single.stats.macs == 256**3


def test_a_one_hot_lookup_is_exact(device, rng):
    table, rows = scattered(rng, (90, 40), 12), rng.integers(90, size=75)
    np.testing.assert_array_equal(run(device, td.matmul, np.eye(90, dtype=np.float32)[rows], table), table[rows])


def test_a_convolution_of_ill_scaled_channels(device, rng):
    scales = 10.0 ** np.arange(-6, 6)[:, None, None]
    x, w = np.float32(rng.standard_normal((2, 12, 9, 11)) * scales), np.float32(rng.random((20, 12, 3, 3)) / scales)

    def convolve(x, w):
        return torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(w), padding=1).numpy()

    actual = run(device, lambda x, w: functional.conv2d(x, w, padding=1), x, w)
    assert_within_rounding(actual, x, w, 12 * ROUNDING, convolve)


@pytest.mark.parametrize("dtype", [None, "tf32", "bf16", "fp16"])
def test_infinities_propagate_through_a_matmul(device, dtype, rng):
    a, b = rng.standard_normal((40, 70), np.float32), rng.standard_normal((70, 33), np.float32)
    a[3, 5], a[4, 60], a[5, [2, 40]], a[6, 9], b[5, 7], b[11, 20] = np.inf, -np.inf, np.inf, np.nan, 0, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (np.float64(a)[:, :, None] * b).sum(1)
    np.testing.assert_allclose(run(device, td.matmul, a, b, dtype=dtype), expected, atol=0.2)


FEATURES = np.array([4e4, 5e-4, 3, 0.01, 70, 1e-2])


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("model", ["linear", "transposed", "selection", "two layers"])
def test_raw_features_against_constant_weights_in_16_bits(model, dtype, rng):
    x, w = (
        np.float32(rng.uniform(0.5, 1, (50, 6)) * FEATURES),
        np.float32(rng.uniform(0.5, 1, (6, 20)) / FEATURES[:, None]),
    )
    pick, spread = np.eye(6, dtype=np.float32)[:, 1:], np.float32(rng.uniform(0.5, 1, (6, 6)) * FEATURES / 8)
    function, x = {
        "linear": (lambda x: x @ w, x),
        "transposed": (lambda x: w.T @ x.T, x),
        "selection": (lambda x: x @ pick @ w[1:], x),
        "two layers": (lambda x: abs(x @ spread) @ w, np.float32(x / FEATURES)),
    }[model]
    np.testing.assert_allclose(run("sim", function, x, dtype=dtype), function(np.float64(x)), rtol=1.2e-2)


def test_a_few_raw_features_against_any_weights_in_16_bits(rng):
    x, w = np.float32(rng.uniform(0.5, 1, (50, 6)) * FEATURES), np.float32(1 / FEATURES[:, None])
    np.testing.assert_allclose(run("sim", td.matmul, x, w, dtype="bf16"), np.float64(x) @ w, rtol=1.2e-2)


def test_hidden_layers_and_their_gradients_keep_the_single_pass():
    model = td.nn.Sequential(td.nn.Linear(40, 8), td.nn.Tanh(), td.nn.Linear(8, 8))
    graph = td.jit(td.grad(lambda model, x: model(x).sum())).graph(model, np.ones((4, 40), np.float32))
    assert "full_precision" not in str(with_accurate_matmuls(graph, Target("chip", td.bfloat16)))


@pytest.mark.parametrize(("dtype", "huge"), [("bf16", np.finfo(np.float32).min), ("fp16", -1e9)])
def test_a_given_mask_stays_finite(device, dtype, huge, rng):
    """A row that it hides entirely attends to every key alike, as in float32."""
    x, mask = rng.standard_normal((2, 2, 12, 32), np.float32), np.float32(np.where(np.tri(12, k=-3), 0, huge))
    actual = run(device, lambda x, mask: functional.scaled_dot_product_attention(x, x, x, mask), x, mask, dtype=dtype)
    np.testing.assert_allclose(actual[:, :, 0], x.mean(2), atol=1e-2)


SUMS = {
    "all": lambda xp, x: xp.mean(x),
    "columns": lambda xp, x: xp.mean(x, 0),
    "rows": lambda xp, x: xp.sum(x.T * 2, 1),
    "long rows": lambda xp, x: xp.mean(x.reshape(3, -1), 1),
    "norm": lambda xp, x: (x / xp.sum(x, 0, keepdims=True))[:4],
    "running": lambda xp, x: xp.cumsum(x[:, 0])[::1000],
    "dot": lambda xp, x: x[:, 0] @ x[:, 1],
    "gram": lambda xp, x: xp.concat([x, x / 3], 1).T @ x,
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", SUMS)
def test_long_sums_do_not_drift(device, name):
    """Equal terms all round the same way, which is the worst case."""
    function = td.jit(lambda x: SUMS[name](td, x), device=device, dims={"x": {0: td.Dim("n", min=4, max=400_000)}})
    multiplies = name in ("dot", "gram")
    for n in (4, 3001) if device == "rtl" else (4, 3001, 30_011 if multiplies else 200_003):
        x = np.full((n, 3), [100.1, 2019.3, 0.7], np.float32)
        np.testing.assert_allclose(function(x), SUMS[name](np, np.float64(x)), rtol=3e-5 if multiplies else 3e-6)


def test_a_long_sum_keeps_an_infinity(device):
    x = np.ones((9000, 3), np.float32)
    x[77, 0], x[[5, 8000], 1] = -np.inf, [np.inf, -np.inf]
    for sums in run(device, lambda x, y: (x.sum(0), y.sum(1)), x, x.T.copy()):
        np.testing.assert_array_equal(sums, [-np.inf, np.nan, 9000])


FREQUENCIES = np.float32(10000.0 ** -(np.arange(32) / 32))
AXES = np.float32(np.random.default_rng(0).uniform(0.1, 1, (2, 32)))
TABLE = np.float32(np.arange(2100)[:, None] * FREQUENCIES)


def halves(xp, angles):
    both = xp.concat([angles, angles], -1)
    return xp.cos(both) + xp.sin(both)[..., ::-1]


def real(xp, x):
    return xp.astype(x, np.float32 if xp is td else np.float64)


POSITIONS = {
    "constant frequencies": lambda xp, i, f, p: halves(xp, (FREQUENCIES[:, None] @ real(xp, i)[:, None, :]).mT),
    "given frequencies": lambda xp, i, f, p: halves(xp, real(xp, i)[..., None] @ f[None]),
    "an outer product": lambda xp, i, f, p: halves(xp, real(xp, i)[..., None] * f),
    "from a size": lambda xp, i, f, p: halves(xp, real(xp, xp.arange(i.shape[1]) + 1900)[:, None] @ f[None]),
    "coordinates": lambda xp, i, f, p: halves(xp, p @ AXES),
    "rotated coordinates": lambda xp, i, f, p: halves(xp, (p @ np.float32([[0.8, 0.6], [-0.6, 0.8]]) + 1) @ AXES),
    "a table of angles": lambda xp, i, f, p: halves(xp, xp.take(TABLE, i, 0)),
    "distances": lambda xp, i, f, p: (lambda x: x - x[:, :1])(real(xp, i)[..., None] @ f[None]),
    "a count": lambda xp, i, f, p: xp.concat([real(xp, i > 0)] * 9, 1) @ np.float32(np.tri(576).T) % 2,
}


@pytest.mark.parametrize("name", POSITIONS)
@pytest.mark.parametrize("dtype", [x if x == "bf16" else pytest.param(x, marks=pytest.mark.full) for x in REDUCED])
def test_positions_and_angles_keep_float32(device, dtype, name, rng):
    given = rng.integers(1900, 2100, (2, 64)), FREQUENCIES, rng.uniform(0, 2000, (64, 2)).astype(np.float32)
    actual = run(device, lambda *xs: POSITIONS[name](td, *xs), *given, dtype=dtype)
    np.testing.assert_allclose(actual, POSITIONS[name](np, given[0], *map(np.float64, given[1:])), atol=2e-3)


def test_a_whole_quotient_stays_whole_in_16_bits(device):
    def buckets(i):
        return td.floor(i / 41), td.ceil(-i / 47), td.trunc(i / 55), (i / 61).astype(td.int32)

    i = np.arange(4000)
    expected = i // 41, -(i // 47), i // 55, i // 61
    np.testing.assert_array_equal(run(device, buckets, i, dtype="bf16"), expected)


def test_angles_keep_float32_across_a_function(device, rng):
    project, wave = td.function(lambda p: p @ AXES), td.function(td.sin)
    points = rng.uniform(0, 2000, (64, 2)).astype(np.float32)
    actual = run(device, lambda p: wave(project(p)), points, dtype="bf16")
    np.testing.assert_allclose(actual, np.sin(np.float64(points) @ AXES), atol=2e-3)


@pytest.mark.parametrize("source", ["pixels", "quantised weights", "noise", "after a sine"])
def test_weights_and_activations_still_take_the_precision(source, rng):
    w, x = rng.standard_normal((2, 64, 64), np.float32)
    small = rng.integers(0, 256, (64, 64), np.uint8)
    function = {
        "pixels": lambda x, small: (small.astype(td.float32) / 255) @ w,
        "quantised weights": lambda x, small: x @ ((small.astype(td.int32) - 128).astype(td.float32) * 0.1),
        "noise": lambda x, small: td.random.uniform((64, 64)) @ w,
        "after a sine": lambda x, small: td.sin(td.arange(4096).reshape(64, 64) * 0.5) @ w,
    }[source]
    program = program_for(td.jit(function).graph(x, small), Cuda(), td.bfloat16, "graph")
    assert [call.kernel.operand_type for call in program.calls if call.kernel.macs] == [td.bfloat16]
