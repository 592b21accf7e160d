"""Fixed-point scaling in exact fractions, as TFLite's two rounding modes define it."""

import math
from fractions import Fraction

import numpy as np

HALF = Fraction(1, 2)


@np.vectorize(otypes=[np.int64])
def scaled(value, multiplier, shift, double_rounding):
    """Double rounding first rounds the high half of the product up, and then the rest of the shift away from zero."""
    product, shift = int(value) * int(multiplier), int(shift)
    if double_rounding and shift > 31:
        high = math.floor(Fraction(product, 2**31) + HALF)
        result = math.floor(Fraction(abs(high), 2 ** (shift - 31)) + HALF) * (-1 if high < 0 else 1)
    else:
        result = math.floor(Fraction(product, 2**shift) + HALF)
    return (result + 2**31) % 2**32 - 2**31


def requantized(value, multiplier, shift, double_rounding, *, low, high, zero):
    return np.minimum(np.maximum(scaled(value, multiplier, shift, double_rounding), low), high) + zero


def scalings(rng, count):
    """Returns values, multipliers, shifts and rounding modes, among which ties and extremes are common."""
    values = rng.integers(-(2**31), 2**31, count) >> rng.integers(32, size=count)
    values = np.where(rng.random(count) < 0.05, rng.choice([-(2**31), 2**31 - 1], count), values)
    multipliers = rng.choice([0, 1, 2**29, 2**30, 2**30, 3 * 2**29, 2**31 - 1], count)
    multipliers = np.where(rng.random(count) < 0.4, rng.integers(2**31, size=count), multipliers)
    shifts = np.where(rng.random(count) < 0.6, rng.integers(29, 36, count), rng.integers(64, size=count))
    return values, multipliers, shifts, rng.integers(2, size=count)
