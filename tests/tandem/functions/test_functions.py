"""Every tensor function on every device, against NumPy in float64."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import tandem as td
from tandem.backends import CHIPS
from tests.support import assert_close, relative_l2, run

pytestmark = pytest.mark.kernels


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


erf = np.vectorize(math.erf, otypes=[float])
ORACLE = SimpleNamespace(
    **{name: getattr(np, name) for name in td.functions.__dict__ if hasattr(np, name) and name[0] != "_"},
    erf=erf,
    softmax=softmax,
    log_softmax=lambda x, axis=-1: np.log(softmax(x, axis)),
    rsqrt=lambda x: 1 / np.sqrt(x),
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    gelu=lambda x, approximate="none": (
        x / 2 * (1 + (erf(x / 2**0.5) if approximate == "none" else np.tanh(0.7978845608 * (x + 0.044715 * x**3))))
    ),
    layer_norm=lambda x, w, b: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b,
)


def check(device, function, *arrays, tolerance=None, **options):
    """`function(xp, ...)` is run with Tandem and with NumPy for `xp`, and returns a list."""
    wide = [x.astype(np.float64) if x.dtype == np.float32 else x for x in arrays]
    with np.errstate(all="ignore"):
        expected = function(ORACLE, *wide)
    actual = run(device, lambda *xs: tuple(function(td, *xs)), *arrays, **options)
    for i, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance or (1e-4 if device in CHIPS else 1e-5), f"result {i}")


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


UNARY = "abs negative sign floor ceil square reciprocal sqrt rsqrt exp log tanh erf relu sigmoid gelu isnan"
BINARY = (
    "add subtract multiply divide remainder floor_divide maximum minimum "
    "less less_equal greater greater_equal equal not_equal"
)
SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2.5, 1e-4, 3e7, -3e7, 200, -200, np.inf, -np.inf, np.nan], np.float32)


def test_unary_functions_are_accurate_element_by_element(device, rng):
    x = np.concatenate([normal(rng, 301) * 3, SPECIAL])
    names = UNARY.split()
    results = run(device, lambda x: tuple(getattr(td, name)(x) for name in names), x)
    for name, actual in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(ORACLE, name)(x.astype(np.float64)).astype(actual.dtype)
        np.testing.assert_allclose(actual, expected, rtol=3e-6, atol=2e-6 if name == "gelu" else 1e-30, err_msg=name)


def test_binary_functions_on_every_pair_of_special_values(device, rng):
    x = np.concatenate([normal(rng, 7), np.float32([0.1, 1e10, 3]), SPECIAL])
    names = BINARY.split()
    results = run(device, lambda a, b: tuple(getattr(td, name)(a, b) for name in names), x[:, None], x)
    for name, actual in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual, getattr(np, name)(x[:, None], x), rtol=3e-7, err_msg=name)


def test_representable_quotients_and_roots_are_exact(device, rng):
    a, b = (rng.integers(1, 4096, 2000).astype(np.float32) for _ in range(2))
    quotient, root = run(device, lambda p, q, s: (p / q, td.sqrt(s)), a * b, b, a * a)
    np.testing.assert_array_equal(quotient, a)
    np.testing.assert_array_equal(root, a)


def test_powers_selection_and_float_remainders(device, rng):
    def function(xp, x, y):
        steps = xp.floor(y * 4) + 0.5
        powers = [x**2, x**3, (xp.abs(x) + 1) ** -2, xp.abs(x) ** 0.5, (xp.abs(x) + 1) ** y, 2**y]
        return [*powers, xp.where(x > y, x, 2.0), xp.clip(x, -0.5, 0.7), x // steps, x % steps, xp.gelu(x, "tanh")]

    check(device, function, normal(rng, 5, 19), normal(rng, 19))


@pytest.mark.parametrize("dtype", [td.int8, td.uint8, td.int16, td.uint16, td.int32, td.uint32, td.int64, td.uint64])
def test_integer_arithmetic_wraps_as_numpy_does(device, dtype, rng):
    def function(xp, a, b):
        bits = [(a & b) + (a | b) * (a ^ ~b), xp.maximum(a, b) - xp.minimum(a, -b), (a < b) ^ (a >= b // 2)]
        return [a + b * a, a // b, a % b, xp.abs(a), *bits]

    limits = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 3, 7, limits.max, limits.min, limits.max - 1, -1, -2], object).clip(limits.min)
    spread = rng.integers(limits.min, limits.max, 24, dtype) >> rng.integers(limits.bits, size=24).astype(dtype)
    x = np.concatenate([edges.astype(dtype), spread])
    if device not in CHIPS or dtype in (td.int8, td.uint8, td.int32):
        check(device, function, x[:, None], x)
    else:
        with pytest.raises(td.TandemError, match=r"the chip (has no|holds int64 as int32)"):
            check(device, function, x[:, None], x)


def test_logic(device, rng):
    def function(xp, a, b):
        return [xp.logical_and(a, b), xp.logical_or(a, b), xp.logical_xor(a, b), xp.logical_not(a), xp.any(a & b, 0)]

    check(device, function, rng.random((3, 17)) < 0.5, rng.random(17) < 0.5)


def test_casts_round_and_truncate(device, rng):
    x = np.concatenate([normal(rng, 50) * 40, np.float32([0, 1.00390625, 1.01171875, 1e-6, 127])]).clip(-127, 127)
    types = (td.float16, td.bfloat16, td.int8, td.int32, td.int64, td.bool)
    results = run(device, lambda x: tuple(y for t in types for y in (x.astype(t), x.astype(t).astype("fp32"))), x)
    for dtype, narrow, wide in zip(types, results[::2], results[1::2], strict=True):
        assert narrow.dtype == dtype
        np.testing.assert_array_equal(narrow, x.astype(dtype))
        np.testing.assert_array_equal(wide, x.astype(dtype).astype(np.float32))


def test_casts_to_integers_saturate(device):
    x = np.float32([3e9, -3e9, np.inf, -np.inf, np.nan])
    assert run(device, lambda x: x.astype(td.int32), x).tolist() == [2**31 - 1, -(2**31)] * 2 + [0]


def test_float64_keeps_its_digits_where_the_device_has_it(device, rng):
    function = lambda xp, x: [xp.sum(xp.tanh(x @ x.T) / 3, axis=0)]  # noqa: E731
    check(device, function, rng.standard_normal((9, 5)), tolerance=1e-4 if device in CHIPS else 1e-13)


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), None])
def test_reductions(device, axis, rng):
    def function(xp, x, n):
        whole = [xp.sum(n, axis), xp.min(n, axis), xp.all(n > -45, axis)]
        places = [] if isinstance(axis, tuple) else [xp.argmax(x, axis), xp.argmin(n, axis)]
        return [xp.mean(x, axis, keepdims=True), xp.max(x, axis), xp.std(x, axis), *whole, *places]

    check(device, function, normal(rng, 3, 35, 18), rng.integers(-50, 50, (3, 35, 18), np.int32))


@pytest.mark.parametrize("shape", [(3, 1), (130, 33), (5, 700), (3, 5000), (2, 20011)])
def test_rows_of_any_length(device, shape, rng):
    def function(xp, x, w):
        return [xp.softmax(x), xp.log_softmax(x * 3), xp.layer_norm(x + 1, w, w * 2), xp.softmax(x, 0)]

    check(device, function, normal(rng, *shape), normal(rng, shape[1]), tolerance=1e-4)


def test_views(device, rng):
    def function(xp, x):
        moved = [x.T, xp.permute_dims(x, (1, 0, 2)).reshape(-1, 3), xp.swapaxes(x, 0, 2) + 1, x.mT * 2, xp.flip(x, 1)]
        cut = [x[1:, ::2, -5:], x[::-1, 3, None], x[..., 20:2:-3], x[2, 4, 6], x[:, 7:7]]
        return [*moved, *cut, xp.broadcast_to(x[:, :1], (2, 3, 4, 21)), xp.squeeze(xp.expand_dims(x, 1), 1)]

    check(device, function, normal(rng, 3, 37, 21))


def test_joins(device, rng):
    def function(xp, x, y):
        joined = [xp.concat([x, y * 2, x], axis=1), xp.stack([x.T, -x.T], axis=2), xp.concat([x[:0], x])]
        return [*joined, xp.pad(x, [(1, 2), (0, 3)]), xp.sum(xp.concat([x, y], axis=1), axis=1)]

    check(device, function, normal(rng, 5, 18), normal(rng, 5, 3))


def test_gathers(device, rng):
    def function(xp, x, i):
        picked = [x[i], x[:, i], xp.take(x, i, axis=2) * 2, x[1, i[0]], xp.take(x, i * 7), x.T[i % 3]]
        return [*picked, xp.sum(x[i], axis=-1), xp.take(i, i % 4, axis=1)]

    check(device, function, normal(rng, 11, 12, 19), rng.integers(-11, 11, (2, 23)))


def test_creation(device):
    def function(xp, x):
        ramp = xp.arange(3, 40, 2)
        return [ramp, ramp[:, None] * xp.arange(5, 0, -1) + x, xp.zeros((2, 3)), xp.ones_like(x), xp.full((4,), 2.5)]

    check(device, function, np.arange(5, dtype=np.int32))


PRODUCTS = {
    "plain": ((37, 53), (53, 29), lambda a, b: a @ b),
    "several tiles": ((203, 411), (411, 150), lambda a, b: a @ b),
    "transposed lhs": ((45, 70), (45, 18), lambda a, b: a.T @ b),
    "transposed rhs": ((70, 45), (18, 45), lambda a, b: a @ b.T),
    "transposed result": ((24, 40), (40, 72), lambda a, b: (a @ b).T + 1),
    "broadcast batch": ((2, 1, 9, 17), (3, 17, 5), lambda a, b: a @ b),
    "heads": ((19, 3, 8), (19, 3, 8), lambda a, b: a.transpose(1, 0, 2) @ b.transpose(1, 2, 0)),
    "strided": ((20, 41), (41, 22), lambda a, b: a[::2, 1::2] @ b[1::2, ::-1]),
    "vectors": ((33,), (33, 7), lambda a, b: (a @ b) * (a @ a) + b.T @ a),
    "outer": ((9, 1), (1, 17), lambda a, b: a @ b),
    "no depth": ((4, 0), (0, 3), lambda a, b: a @ b + 1),
    "epilogue": ((30, 30), (30, 30), lambda a, b: abs(a @ b + b[0]) * a.T - a[:, :1]),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_matrix_products(device, name, precision, rng):
    left, right, function = PRODUCTS[name]
    a, b = normal(rng, *left), normal(rng, *right)
    expected = function(a.astype(np.float64), b.astype(np.float64))
    assert relative_l2(run(device, function, a, b, dtype=precision), expected) < (1e-2 if precision == "bf16" else 1e-4)


@pytest.mark.parametrize("dtype", [td.bfloat16, td.float16])
def test_products_of_narrow_floats_round_only_their_result(device, dtype, rng):
    a, b = normal(rng, 131, 200).astype(dtype), normal(rng, 200, 72).astype(dtype)
    result = run(device, td.matmul, a, b)
    assert result.dtype == dtype
    assert relative_l2(result, a.astype(np.float64) @ b.astype(np.float64)) < (3e-3 if dtype == td.bfloat16 else 4e-4)


@pytest.mark.parametrize("dtype", [td.int8, td.uint8, td.int32])
def test_products_of_integers_are_exact(device, dtype, rng):
    a, b = (rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) for shape in ((19, 35), (35, 21)))
    check(device, lambda xp, a, b: [a @ b], a, b)


def test_a_dynamic_product_serves_every_size(device, rng):
    m, k, n = (td.Dim(name, max=300) for name in "mkn")
    f = td.jit(lambda a, b: td.relu(a @ b), device=device, dtype="bf16", dims={"a": {0: m, 1: k}, "b": {0: k, 1: n}})
    for sizes in [(1, 1, 1), (0, 5, 3), (4, 0, 3), (17, 33, 15), (129, 65, 257), (300, 300, 300), (2, 7, 0)]:
        a, b = normal(rng, *sizes[:2]), normal(rng, *sizes[1:])
        assert_close(f(a, b), np.maximum(a.astype(np.float64) @ b, 0), 1e-2, str(sizes))
    assert f.stats.compiles == 1


def test_columns_longer_than_a_tile_meet_sizes_and_single_indices(device, rng):
    def function(xp, x, i):
        return [xp.mean(x, 0), xp.var(x, 0), xp.sum(x * x[i], 0), x / xp.sqrt(x.shape[0]) - xp.mean(x, 0)]

    check(device, function, normal(rng, 300, 40), np.array(7), dims={"xs.0": {0: td.Dim("n", max=512)}})


def test_dynamic_rows_serve_every_length(device, rng):
    dims = {"x": {0: td.Dim("rows", max=9), 1: td.Dim("length", min=1, max=10000)}}
    f = td.jit(lambda x: (td.softmax(x) * x.shape[1], td.mean(x, axis=1)), device=device, dims=dims)
    for shape in [(1, 1), (0, 4), (9, 32), (3, 33), (2, 513), (2, 1025), (3, 4097), (2, 8193), (1, 10000)]:
        x = normal(rng, *shape)
        for actual, expected in zip(f(x), (softmax(x.astype(np.float64)) * shape[1], x.mean(axis=1)), strict=True):
            assert_close(actual, expected, 1e-5, str(shape))
