"""The elementary functions keep to the table in docs/accuracy.md, and to what that page says of whole results."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import tandem as td
from benchmarks import accuracy
from tandem.backends import CHIPS
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.nvrtc import compile_manifest
from tandem.backends.gpu.module import generate
from tandem.functions.arithmetic import copysign, fma
from tandem.functions.transcendental import erfc, hypot
from tests.support import run


def float_types(device):
    return [np.float32] if device in CHIPS else [np.float32, np.float64]


def names(quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in accuracy.CASES]


def assert_within_bound(name, device, dtype, count):
    error, arguments = accuracy.worst(name, device, dtype, count)
    assert error <= accuracy.stated_bound(name, device, dtype), f"{name} of {arguments} in {dtype}"


def test_the_table_has_a_bound_for_each_function():
    assert set(accuracy.stated_bounds()) == set(accuracy.CASES)


@pytest.mark.parametrize("name", accuracy.CASES)
def test_float32_keeps_to_its_bound(device, name):
    assert_within_bound(name, device, td.float32, 100 if device == "rtl" else 3000)


@pytest.mark.parametrize("device", ["numpy", "opencl", "cuda"], indirect=True)
@pytest.mark.parametrize("name", names(quick=("pow", "log10", "exp", "gelu")))
def test_float64_keeps_to_its_bound(device, name):
    assert_within_bound(name, device, td.float64, 300)


@pytest.mark.parametrize("device", ["numpy", "opencl", "cuda", "sim"], indirect=True)
@pytest.mark.parametrize("dtype", [td.bfloat16, td.float16], ids=str)
@pytest.mark.parametrize("name", names(quick=("round", "gelu")))
def test_every_16_bit_number_keeps_to_its_bound(device, dtype, name):
    assert_within_bound(name, device, dtype, 300)


def whole_powers(dtype, rng):
    """Triples of a base, an exponent and their power, which the type holds exactly."""
    limits = np.finfo(dtype)
    digits = limits.nmant + 1
    for top in range(1, 34):
        for bottom in (1, 2, 4, 8, 16, 32):
            largest = int(2 ** (digits / max(top, bottom)))
            for factor in {3, 5, largest, largest - 1, *map(int, rng.integers(1, largest + 1, 8))} - {0}:
                root = factor << int(rng.integers(1 + (limits.maxexp - digits) // max(top, bottom)))
                if factor ** max(top, bottom) < 2**digits:
                    yield root**bottom, top / bottom, root**top
                    if bottom == 1:
                        yield -root, top, (-root) ** top
    for k in range(limits.maxexp):
        yield from [(2, k, 2**k), (0.5, -k, 2**k), (-2, k, (-2) ** k), (2.0**-64, -k / 64, 2**k)]
    yield from ((10, k, 10**k) for k in range(23) if 5**k < 2**digits)


def test_whole_powers_are_exact(device, rng):
    for dtype in float_types(device):
        x, y, expected = np.array([[float(x) for x in triple] for triple in whole_powers(dtype, rng)], dtype).T
        np.testing.assert_array_equal(run(device, td.pow, x, y), expected)


def test_whole_powers_of_constants_are_exact(device):
    k = np.arange(11, dtype=np.float32)
    results = run(device, lambda k: (10**k, 2**k, 3**k, k**7, (k**4) ** 0.25, (k * k) ** 1.5, (0.5**k) ** -9), k)
    expected = [[10**i, 2**i, 3**i, i**7, i, i**3, 512**i] for i in range(11)]
    assert np.transpose(results).tolist() == expected


def test_whole_logarithms_and_roots_are_exact(device):
    def function(k, two, ten):
        return td.exp2(k), td.log2(two), td.log10(ten), td.rsqrt(two[:-1:2]), 1 / two[:-1]

    for dtype in float_types(device):
        k = np.arange(np.finfo(dtype).minexp, np.finfo(dtype).maxexp)
        two = np.ldexp(dtype(1), k)
        ten = np.array([float(10**i) for i in range(11 if dtype == np.float32 else 23)], dtype)
        expected = two, k, np.arange(len(ten)), np.ldexp(1.0, -k[:-1:2] // 2), 1 / two[:-1]
        for pair in zip(run(device, function, k.astype(dtype), two, ten), expected, strict=True):
            np.testing.assert_array_equal(*pair)


def test_logarithms_count_digits(device):
    n = np.array([base**k + step for base, top in ((10, 7), (2, 20)) for k in range(1, top) for step in (-1, 0, 1)])
    decimal, binary = run(device, lambda x: (td.floor(td.log10(x)), td.ceil(td.log2(x))), n.astype(np.float32))
    assert decimal.tolist() == [len(str(x)) - 1 for x in n]
    assert binary.tolist() == [int(x - 1).bit_length() for x in n]


def test_whole_quotients_are_exact_at_every_scale(device, rng):
    quotient, divisor = rng.integers(1, 4096, (2, 2000))
    divisor = np.ldexp(divisor, rng.integers(-126, 100, 2000))
    actual = run(device, td.divide, np.float32(quotient * divisor), np.float32(divisor))
    np.testing.assert_array_equal(actual, quotient)


def test_pythagorean_triples_are_exact(device, rng):
    m, n = rng.integers(2896, size=(2, 3000))
    np.testing.assert_array_equal(run(device, hypot, np.float32(m * m - n * n), np.float32(2 * m * n)), m * m + n * n)


def test_rounding_to_decimal_places(device, rng):
    x = np.float32([250, 350, -0.125, *rng.uniform(-1e4, 1e4, 500)])
    for actual, decimals in zip(run(device, lambda x: [td.round(x, -2), td.round(x, 2)], x), (-2, 2), strict=True):
        np.testing.assert_array_equal(actual, np.round(x, decimals))


def test_floor_division_is_that_of_the_exact_quotient(device, rng):
    y = np.ldexp(rng.uniform(-1, 1, 2000), rng.integers(-110, 90, 2000)).astype(np.float32)
    x = y * (rng.integers(-(2**24) + 4, 2**24 - 4, 2000) >> rng.integers(24, size=2000)).astype(np.float32)
    expected = [Fraction(float(a)) // Fraction(float(b)) for a, b in zip(x, y, strict=True)]
    assert run(device, td.floor_divide, x, y).tolist() == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_division_by_a_constant_keeps_whole_numbers(device, precision):
    x = np.arange(-5000, 5000, dtype=np.float32)
    results = run(device, lambda x: (x // 41, x % 41, x // 0.1, td.floor(x / 41)), x, dtype=precision)
    expected = [x // 41, x % 41, x // np.float32(0.1), x // 41]
    for pair in zip(results, expected[: 4 if precision == "fp32" else 3], strict=False):
        np.testing.assert_array_equal(*pair)


def test_no_rewrite_loses_a_special_value(device):
    def function(x):
        return x * 0, x - x, x / x, x + 0, 0 - x, 0 / x, x * 1, x * -1, x / 2.0**127, x**0, 1**x

    x = np.float32([0, -0.0, 3, -3, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        for actual, expected in zip(run(device, function, x), function(x), strict=True):
            assert list(map(str, actual)) == list(map(str, expected))


def test_angles_that_are_nearly_whole_quarter_turns(device):
    """For each exponent, the continued fraction of its ULP in quarter turns gives the hardest significands."""
    quarter_turn = Fraction("1.57079632679489661923132169163975144209858469968755291048747229615390820314310449931")
    units = [Fraction(2) ** exponent for exponent in range(-23, 105)]
    x = np.float32([float(unit * (unit / quarter_turn).limit_denominator(2**24 - 1).denominator) for unit in units])
    for name in ("sin", "cos", "tan"):
        errors = accuracy.errors(name, device, [x], run(device, getattr(td, name), x))
        assert errors.max() <= accuracy.stated_bound(name, device, td.float32)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_powers_of_integers_wrap(device, dtype, rng):
    limits = np.iinfo(dtype)
    x = np.concatenate([np.arange(-3, 12).astype(dtype), rng.integers(limits.min, limits.max, 9, dtype)])
    y = np.concatenate([np.arange(33).astype(dtype), rng.integers(0, limits.max, 9, dtype)])
    np.testing.assert_array_equal(run(device, td.pow, x[:, None], y), x[:, None] ** y)


def test_powers_of_integers_reach_the_limits_without_overflow(device):
    x, y = np.array([[10, 2, -2, 46340, 2**31 - 1, -1, 1, 0, 0, 7, -1], [9, 30, 31, 2, 1, 2**31 - 1, -5, 0, 9, -1, -3]])
    expected = [10**9, 2**30, -(2**31), 46340**2, 2**31 - 1, -1, 1, 1, 0, 0, -1]
    assert run(device, td.pow, x, y).tolist() == expected


def test_a_python_exponent_keeps_the_digits_of_float64():
    x = np.array([1e100, 3.0])
    np.testing.assert_allclose(run("numpy", lambda x: x**2.00000001, x), x**2.00000001, rtol=1e-15)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_gradient_of_gelu_keeps_its_tail(device, approximate):
    x = torch.linspace(-9, -1, 50).double().requires_grad_()
    if approximate == "tanh":
        cdf = torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    else:
        cdf = torch.erfc(-x / math.sqrt(2)) / 2
    (x * cdf).sum().backward()
    actual = run(device, td.grad(lambda x: td.sum(td.gelu(x, approximate))), x.detach().float().numpy())
    np.testing.assert_allclose(actual, x.grad, rtol=1e-5)


@pytest.mark.parametrize("device", ["numpy", "sim"], indirect=True)
def test_gradients_at_zeros_and_at_whole_multiples(device):
    x, y = (z.ravel() for z in np.meshgrid(np.float32([0, 0.5, 2, 6, -6]), np.float32([0, 1, 2, 3, -2])))
    for ours, theirs in [
        (td.pow, torch.pow),
        (lambda x, y: x % (y + 4) + td.fmod(x, y + 4), lambda x, y: x % (y + 4) + torch.fmod(x, y + 4)),
        (lambda x, y: 2**x + erfc(y), lambda x, y: 2**x + torch.erfc(y)),
        (lambda x, y: hypot(x + 1, y), lambda x, y: torch.hypot(x + 1, y)),
        (lambda x, y: fma(x, y, x) + copysign(x + 1, y), lambda x, y: x * y + x + torch.copysign(x + 1, y)),
    ]:
        inputs = [torch.tensor(z, dtype=torch.float64, requires_grad=True) for z in (x, y)]
        expected = torch.autograd.grad(theirs(*inputs).sum(), inputs)
        actual = run(device, td.grad(lambda pair, f=ours: td.sum(f(*pair))), (x, y))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_a_16_bit_precision_takes_the_quick_formulas():
    def source(function, precision):
        manifest, _ = generate(td.jit(function).graph(np.ones(99, np.float32)), Cuda(), precision)
        return [variant.source for variant in manifest.variants]

    def usual(x):
        return x * (0.5 + 0.5 * td.erf(x * math.sqrt(0.5)))

    assert source(td.gelu, td.bfloat16) == source(usual, td.bfloat16)
    assert source(td.gelu, td.float32) != source(usual, td.float32)


def longest_recipes(x, y):
    return td.sin(x) + td.cos(x) + td.tan(y) + td.abs(x) ** y + x % y + x // y + td.gelu(x) + td.log10(y) + td.round(x)


def test_the_longest_recipes_fit_the_smallest_chip(rng):
    x, y = rng.uniform(1, 3, (2, 7, 45)).astype(np.float32)
    expected = run("numpy", longest_recipes, x, y)
    for chip in ("tiny", td.ChipConfig.from_fields({"preset": "tiny", "fused_steps": False})):
        np.testing.assert_allclose(run("sim", longest_recipes, x, y, chip=chip), expected, atol=1e-5, rtol=1e-5)


def test_the_cuda_source_compiles():
    def function(*xs):
        return [x**x + td.exp(x) + td.exp2(x) + td.log2(x) + td.log10(x) + erfc(x) + x // 3 for x in xs]

    manifest, _ = generate(td.jit(function).graph(np.ones(9, np.float32), np.ones(9)), Cuda(), td.float32)
    assert {cubin[:4] for cubin in compile_manifest(manifest, 90)} == {b"\x7fELF"}
