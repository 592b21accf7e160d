"""The chip's arithmetic, against exact fractions and float64."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tandem.isa import arithmetic
from tandem.isa.arithmetic import align, lane, matmul
from tandem.isa.encoding import REQUANTIZATION, RESCALING, Format, Lane, pack_words
from tests.isa.fixed_point import requantized, scaled, scalings

NAN, MINUS_ZERO = 0x7FC00000, 0x80000000


def words(values):
    return np.array(values, np.float32).view(np.uint32)


def exact(word):
    return Fraction(float(np.uint32(word).view(np.float32))) if word & 0x7F800000 else Fraction(0)


def rounded(value):
    """Rounds to nearest even with 24 bits, then to zero or infinity outside the normal range."""
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    unit = Fraction(2) ** (exponent - 23 - (abs(value) < Fraction(2) ** exponent))
    result = float(round(value / unit) * unit)
    return 0.0 if abs(result) < 2.0**-126 else math.copysign(math.inf, result) if abs(result) >= 2.0**128 else result


def random_words(rng, shape, exponents):
    """Returns operands of which half have few bits set, so that ties are common."""
    fractions = rng.integers(2**23, size=shape) & rng.choice([2**23 - 1, 0x7FF800, 0x400003], shape, p=[0.5, 0.3, 0.2])
    return (rng.integers(2, size=shape) << 31 | rng.integers(*exponents, shape) << 23 | fractions).astype(np.uint32)


@pytest.mark.parametrize("exponents", [(0, 255), (0, 5), (58, 70), (110, 140)])
@pytest.mark.parametrize(
    ("function", "meaning"),
    [
        (Lane.FADD, lambda a, b: a + b),
        (Lane.FSUB, lambda a, b: a - b),
        (Lane.FMUL, lambda a, b: a * b),
        (Lane.FMA, lambda a, b, c: a * b + c),
        (Lane.FNMA, lambda a, b, c: c - a * b),
        (Lane.FMAX, max),
        (Lane.FMIN, min),
    ],
)
def test_results_are_rounded_once_and_flushed(function, meaning, exponents, rng):
    operands = random_words(rng, (function.arity, 600), exponents)
    expected = [rounded(meaning(*map(exact, column))) for column in operands.T.tolist()]
    assert lane(function, *operands).view(np.float32).tolist() == expected
    alone = [lane(function, *column[:, None]).view(np.float32).item() for column in operands.T]
    assert alone == expected


def test_a_fused_multiply_add_does_not_round_twice():
    a, b, c = words([[1 + 2.0**-12], [1 + 2.0**-12], [2.0**-80]])
    assert lane(Lane.FMA, a, b, c).view(np.float32) == 1 + 2.0**-11 + 2.0**-23


def test_nan_and_signed_zero():
    inf, zero, minus_zero, odd_nan = np.uint32([[0x7F800000], [0], [MINUS_ZERO], [0xFFC12345]])
    assert lane(Lane.FSUB, inf, inf) == lane(Lane.FADD, odd_nan, zero) == lane(Lane.FMIN, zero, odd_nan) == NAN
    assert lane(Lane.FMAX, zero, minus_zero) == lane(Lane.FMAX, minus_zero, zero) == 0
    assert lane(Lane.FMIN, zero, minus_zero) == lane(Lane.FMIN, minus_zero, zero) == MINUS_ZERO
    assert arithmetic.narrow(odd_nan, Format.BF16) == NAN >> 16


@pytest.mark.parametrize("stride", [4099, pytest.param(61, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("function", "meaning"),
    [(Lane.EXP2, np.exp2), (Lane.LOG2, np.log2), (Lane.RECIP, np.reciprocal), (Lane.RSQRT, lambda x: x**-0.5)],
)
def test_table_functions_are_within_4_ulp_over_the_whole_range(function, meaning, stride):
    normals = np.arange(0x00800000, 0x7F800000, stride, dtype=np.uint32)
    for part in np.array_split(normals, 64):
        for x in (part, part | MINUS_ZERO):
            with np.errstate(all="ignore"):
                expected = meaning(x.view(np.float32).astype(np.float64))
                actual, single = lane(function, x).view(np.float32), expected.astype(np.float32)
                normal = np.isfinite(single) & (np.abs(single) > 2.0**-126)
                assert (np.abs(actual - expected) <= 4 * np.spacing(np.abs(single)))[normal].all()
            np.testing.assert_allclose(actual[~normal], single[~normal], rtol=0, atol=2.0**-125)


def aligned(run):
    largest = max(word >> 23 & 255 for word in run)
    unit = Fraction(2) ** (largest - 127 - 16)
    steps = [min(math.floor(abs(exact(word)) / unit + Fraction(1, 2)), 2**17 - 1) for word in run]
    return [step * unit * (-1 if exact(word) < 0 else 1) for step, word in zip(steps, run, strict=True)]


@pytest.mark.parametrize("exponents", [(120, 135), (100, 150), (55, 70), (0, 20)])
@pytest.mark.parametrize("block", [4, 16])
def test_the_array_sums_aligned_blocks_in_order(block, exponents, rng):
    a, b = random_words(rng, (3, 37), exponents), random_words(rng, (37, 5), exponents if exponents[0] else (200, 220))
    start = random_words(rng, (3, 5), exponents)
    result = matmul(align(a.T, block), align(b, block), start).view(np.float32)
    for (i, j), actual in np.ndenumerate(result):
        total = exact(int(start[i, j]))
        for k in range(0, 37, block):
            pairs = zip(aligned(a[i, k : k + block].tolist()), aligned(b[k : k + block, j].tolist()), strict=True)
            total = Fraction(rounded(total + Fraction(rounded(sum(x * y for x, y in pairs)))))
        assert actual == total


def test_the_price_of_aligned_blocks():
    def dot(a, b):
        return matmul(align(words([a]).T, 16), align(words([b]).T, 16), None).item()

    assert dot([1e6, 1], [0, 1]) == 0
    assert dot([np.inf, 1], [1, 1]) == NAN


@pytest.mark.parametrize("block", [4, 16])
def test_the_array_propagates_infinities_on_request(block, rng):
    values, odds = [np.inf, -np.inf, np.nan, 0, 2.0**-40, -1, 2.0**30], [0.02, 0.02, 0.003, 0.057, 0.3, 0.3, 0.3]
    a, b = rng.choice(values, (40, 21), p=odds), rng.choice(values, (21, 30), p=odds)
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    actual = matmul(align(words(a.T), block), align(words(b), block), None, infinities=True).view(np.float32)
    assert np.isinf(expected).sum() > 300
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (actual, expected)))


def test_a_row_is_summed_as_a_tree_and_a_column_in_order():
    x, zero = words([[2.0**24, 1, 1, 1]]), words([0])
    assert arithmetic.reduce_rows(Lane.FADD, zero, x, 4).view(np.float32) == 2.0**24 + 2
    assert arithmetic.reduce_columns(Lane.FADD, zero, x.T).view(np.float32) == 2.0**24


def test_aligning_rounds_ties_away_and_never_overflows():
    unit = 2.0**-16
    run = words([[2 - 2.0**-23, -(2 - 2.0**-17), 0.5 * unit, -2.5 * unit, 0.49 * unit, 2.75 * unit]]).T
    assert (align(run, 8).values[0, :6, 0] / unit).tolist() == [2**17 - 1, 1 - 2**17, 1, -3, 0, 3]


@pytest.mark.parametrize("exponent", range(15, 20))
def test_a_subnormal_counts_as_zero_beside_the_smallest_numbers(exponent):
    assert align(np.uint32([[exponent << 23], [(1 << 23) - 1]]), 4).values[0, 1, 0] == 0


def test_requantize_rounds_as_tflite_does(rng):
    values, multipliers, shifts, doubles = operands = scalings(rng, 3000)
    bounds = {"low": rng.integers(-256, 50, 3000), "high": rng.integers(256, size=3000), "zero": np.arange(3000) % 256}
    given = values, multipliers | doubles << 31, pack_words(REQUANTIZATION, shift=shifts, **bounds)
    found = lane(Lane.REQUANTIZE, *(x.astype(np.uint32) for x in given))
    np.testing.assert_array_equal(found.view(np.int32), requantized(*operands, **bounds))


def test_rescale_subtracts_and_shifts_left_before_it_scales(rng):
    values, multipliers, shifts, doubles = scalings(rng, 3000)
    zeros, lefts = rng.integers(-256, 256, 3000), rng.choice([0, 0, 1, 20, 31], 3000)
    given = values, multipliers | doubles << 31, pack_words(RESCALING, shift=shifts, zero=zeros, left_shift=lefts)
    found = lane(Lane.RESCALE, *(x.astype(np.uint32) for x in given))
    expected = scaled((values - zeros << lefts).astype(np.int32), multipliers, shifts, doubles)
    np.testing.assert_array_equal(found.view(np.int32), expected)
