"""The elementary functions of float32, as sequences of vector instructions. docs/accuracy.md states their errors.

Polynomials that are not Taylor series are minimax fits, with the constant term first.
"""

import math
from collections.abc import Sequence

import numpy as np

from tandem.backends.chip.codegen.ir import Scalar
from tandem.backends.chip.codegen.vector_expressions import SIGN, VectorExpr, constant, magnitude, op, where, with_sign
from tandem.isa.encoding import Lane as L

_FRACTION, _EXPONENT, _ONE, _HALF = 0x007FFFFF, 0x7F800000, 0x3F800000, 0x3F000000
_ROUNDER = 1.5 * 2**23
"""Adding this to a number below 2²² rounds it to an integer, which is then the low bits of the sum."""
_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB
"""These are the first 224 bits of 2/π after the binary point."""


def _split(number: float) -> tuple[float, float]:
    """Splits a number into two float32 numbers whose sum equals it to 48 bits."""
    high = float(np.float32(number))
    return high, number - high


def _polynomial(x: VectorExpr, coefficients: Sequence[float]) -> VectorExpr:
    """Evaluates a polynomial by Horner's rule."""
    result: VectorExpr = constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = op(L.FMA, result, x, coefficient)
    return result


def _unless_nan(refined: VectorExpr, rough: VectorExpr) -> VectorExpr:
    """Keeps the rough value where refining gave NaN, as it does for zeros and infinities, which were already right."""
    return where(op(L.FEQ, refined, refined), refined, rough)


def _nearest_product(a: VectorExpr, b: VectorExpr | float) -> VectorExpr:
    """Rounds a product that is below 2²² to the nearest integer."""
    return op(L.FSUB, op(L.FMA, a, b, _ROUNDER), _ROUNDER)


def _significand(x: VectorExpr, exponent_bits: int) -> VectorExpr:
    """Returns the magnitude of x with its exponent replaced."""
    return op(L.OR, op(L.AND, x, _FRACTION), exponent_bits)


def floor(x: VectorExpr) -> VectorExpr:
    whole = op(L.ITOF, op(L.FTOI, x))
    below = where(op(L.FLT, x, whole), op(L.FSUB, whole, 1.0), with_sign(whole, x))
    return where(op(L.FLT, magnitude(x), 2.0**23), below, x)


def round_to_even(x: VectorExpr) -> VectorExpr:
    size = magnitude(x)
    return where(op(L.FLT, size, 2.0**23), with_sign(op(L.FSUB, op(L.FADD, size, 2.0**23), 2.0**23), x), x)


def _scaled_quotient(a: VectorExpr, b: VectorExpr, scale: VectorExpr) -> tuple[VectorExpr, VectorExpr]:
    """Returns the quotient after one Newton-Raphson correction by the exact remainder, and before it."""
    a, b = op(L.FMUL, a, scale), op(L.FMUL, b, scale)
    reciprocal = op(L.RECIP, b)
    rough = op(L.FMUL, a, reciprocal)
    return op(L.FMA, op(L.FNMA, rough, b, a), reciprocal, rough), rough


def _large_divisor_scale(b: VectorExpr, otherwise: VectorExpr | float) -> VectorExpr:
    """Returns the factor that keeps the reciprocal of a divisor from underflowing."""
    return where(op(L.FLT, 2.0**100, magnitude(b)), 2.0**-32, otherwise)


def divide(a: VectorExpr, b: VectorExpr) -> VectorExpr:
    """Divides, exactly if the quotient is representable.

    Small operands are scaled so that the remainder cannot underflow.
    """
    scale = _large_divisor_scale(b, where(op(L.FLT, magnitude(b), 2.0**-60), 2.0**32, 1.0))
    refined, rough = _scaled_quotient(a, b, scale)
    return _unless_nan(with_sign(refined, rough), rough)


def fast_divide(a: VectorExpr, b: VectorExpr) -> VectorExpr:
    if a == constant(1.0):
        return op(L.RECIP, b)
    return _unless_nan(*_scaled_quotient(a, b, _large_divisor_scale(b, 1.0)))


def sqrt(x: VectorExpr) -> VectorExpr:
    reciprocal = op(L.RSQRT, x)
    rough = op(L.FMUL, x, reciprocal)
    refined = op(L.FMA, op(L.FNMA, rough, rough, x), op(L.FMUL, reciprocal, 0.5), rough)
    return _unless_nan(refined, op(L.RECIP, reciprocal))


def fmod(a: VectorExpr, b: VectorExpr) -> VectorExpr:
    """Computes C's fmod exactly, by long division of the significands.

    Each round takes up to 20 bits off the quotient.
    """
    rest, divisor, exponent = _significand(a, _HALF), _significand(b, _ONE), op(L.AND, b, _EXPONENT)
    reciprocal = op(L.RECIP, divisor)
    pending = op(L.IADD, op(L.ISUB, op(L.AND, a, _EXPONENT), exponent), 1 << 23)
    least = exponent.word >> 23 if isinstance(exponent, Scalar) and isinstance(exponent.word, int) else 1
    for _ in range(math.ceil((255 - least) / 20)):
        shift = op(L.IMIN, pending, 20 << 23)
        pending, rest = op(L.ISUB, pending, shift), op(L.FMUL, rest, op(L.IADD, shift, _ONE))
        rest = op(L.FNMA, _nearest_product(rest, reciprocal), divisor, rest)
    rest = op(L.FMUL, where(op(L.FLT, rest, 0.0), op(L.FADD, rest, divisor), rest), exponent)
    defined = op(L.AND, op(L.FLT, magnitude(a), math.inf), op(L.FLT, 0.0, magnitude(b)))
    return where(op(L.FLT, magnitude(a), magnitude(b)), a, where(defined, with_sign(rest, a), math.nan))


def exp(x: VectorExpr) -> VectorExpr:
    """Raises 2 to the power of x / ln 2, and corrects the result for the rounding error of that exponent."""
    exponent, lost = op(L.FMUL, x, math.log2(math.e)), x
    for part in _split(math.log(2)):
        lost = op(L.FNMA, exponent, part, lost)
    rough = op(L.EXP2, exponent)
    return _unless_nan(op(L.FMA, rough, lost, rough), rough)


def _exponent_and_significand(x: VectorExpr) -> tuple[VectorExpr, VectorExpr]:
    """Writes a positive normal number as 2ᵉ × m, with m between √½ and √2, and returns e and m."""
    exponent = op(L.SAR, op(L.ISUB, x, constant(math.sqrt(0.5))), 23)
    return op(L.ITOF, exponent), op(L.ISUB, x, op(L.SHL, exponent, 23))


def log10(x: VectorExpr) -> VectorExpr:
    """Returns the base-10 logarithm.

    Only the last step rounds a large number, so that a power of ten gives an integer.
    """
    (exponent, significand), (high, low) = _exponent_and_significand(x), _split(math.log10(2))
    result = op(L.FMA, exponent, high, op(L.FMA, op(L.LOG2, significand), high, op(L.FMUL, exponent, low)))
    rough = op(L.LOG2, x)
    return where(op(L.FLT, magnitude(rough), math.inf), result, rough)


def _two_sum(large: VectorExpr | float, small: VectorExpr) -> tuple[VectorExpr, VectorExpr]:
    """Returns the rounded sum and its error (Dekker's Fast2Sum).

    `large` must be zero or have no smaller an exponent.
    """
    total = op(L.FADD, large, small)
    return total, op(L.FADD, op(L.FSUB, large, total), small)


def _two_product(a: VectorExpr, b: VectorExpr | float) -> tuple[VectorExpr, VectorExpr]:
    """Returns the rounded product and its error."""
    product = op(L.FMUL, a, b)
    return product, op(L.FMA, a, b, op(L.XOR, product, SIGN))


def _double_word_log2(x: VectorExpr) -> tuple[VectorExpr, VectorExpr]:
    """Returns log2 of a positive normal number to 30 bits, as a sum.

    It uses the series of atanh in s = (m - 1) / (m + 1).
    """
    exponent, significand = _exponent_and_significand(x)
    above, inverse = op(L.FSUB, significand, 1.0), op(L.RECIP, op(L.FADD, significand, 1.0))
    s = op(L.FMUL, above, inverse)
    s_low = op(L.FMUL, op(L.FNMA, s, above, op(L.FNMA, s, 2.0, above)), inverse)
    square, (high, low) = op(L.FMUL, s, s), _split(2 / math.log(2))
    linear, error = _two_product(s, high)
    error = op(L.FMA, s_low, op(L.FMA, square, high, high), op(L.FMA, s, low, error))
    series = _polynomial(square, (0.96179664, 0.5770899, 0.4113156, 0.3468896))
    total, lost = _two_sum(exponent, linear)
    return _two_sum(total, op(L.FADD, op(L.FMA, op(L.FMUL, square, s), series, error), lost))


def _double_word_exp2(high: VectorExpr, low: VectorExpr) -> VectorExpr:
    """Raises 2 to the power of a sum below 2⁸. Before its last rounding the result is within a quarter of an ULP."""
    whole, (ln2, ln2_low) = _nearest_product(high, 1.0), _split(math.log(2))
    f = op(L.FSUB, high, whole)
    rough = op(L.FMA, f, ln2, 1.0)
    lost = op(L.FMA, f, ln2, op(L.FSUB, 1.0, rough))
    series = _polynomial(f, (ln2_low, 0.2402265, 0.055504106, 9.6180765e-3, 1.3333879e-3, 1.5457146e-4, 1.5190811e-5))
    small = op(L.FMA, op(L.EXP2, f), op(L.FMUL, low, ln2), lost)
    result = op(L.FADD, rough, op(L.FMA, series, f, small))
    part = _nearest_product(whole, 0.5)  # In two steps, since 2¹²⁸ itself overflows.
    return op(L.FMUL, op(L.FMUL, result, op(L.EXP2, part)), op(L.EXP2, op(L.FSUB, whole, part)))


def power(x: VectorExpr, y: VectorExpr) -> VectorExpr:
    """Computes C's pow, as 2 to the power of y log2 |x| in double-word arithmetic."""
    size = magnitude(x)
    high, low = _double_word_log2(size)
    product, error = _two_product(y, high)
    rough = op(L.FMUL, y, op(L.LOG2, size))
    in_range = op(L.FLT, magnitude(rough), 130.0)  # It is false for every zero, infinity and NaN that matters.
    result = where(in_range, _double_word_exp2(product, op(L.FMA, y, low, error)), op(L.EXP2, rough))
    result = where(op(L.AND, op(L.FEQ, size, 1.0), op(L.FEQ, y, y)), 1.0, result)
    count = op(L.FABSMIN, y, 2.0**24)  # From there on, every number is even.
    integer = op(L.FTOI, count)
    signed = op(L.OR, result, op(L.AND, op(L.SHL, integer, 31), x))
    has_no_root = op(L.AND, op(L.FLT, x, 0.0), op(L.FLT, -math.inf, x))
    result = where(op(L.FEQ, op(L.ITOF, integer), count), signed, where(has_no_root, math.nan, result))
    return where(op(L.OR, op(L.FEQ, x, 1.0), op(L.FEQ, y, 0.0)), 1.0, result)


def tanh(x: VectorExpr) -> VectorExpr:
    size, square = magnitude(x), op(L.FMUL, x, x)
    decay = op(L.EXP2, op(L.FMUL, size, -2 * math.log2(math.e)))
    far = with_sign(op(L.FMUL, op(L.FSUB, 1.0, decay), op(L.RECIP, op(L.FADD, decay, 1.0))), x)
    near = op(L.FMUL, _polynomial(square, (1.0, -0.33333242, 0.1332426, -0.051432814)), x)
    return where(op(L.FLT, size, 0.25), near, far)


_ERF_END = 4.0
"""Beyond this, erf rounds to 1."""


def _erf_from_tail(x: VectorExpr, coefficients: Sequence[float]) -> VectorExpr:
    """Computes erf from a polynomial that approximates log2(1 - erf |x|)."""
    size = op(L.FABSMIN, x, _ERF_END)
    return with_sign(op(L.FSUB, 1.0, op(L.EXP2, op(L.FMUL, _polynomial(size, coefficients), size))), x)


def erf(x: VectorExpr) -> VectorExpr:
    tail = (-1.6279099, -0.91839403, -0.14860836, 0.02857869, -1.2014605e-3, -1.1935671e-3, 3.431494e-4, -3.1515225e-5)
    near = op(L.FMUL, _polynomial(op(L.FMUL, x, x), (1.1283792, -0.37612608, 0.11281291, -0.026222607)), x)
    return where(op(L.FLT, magnitude(x), 0.25), near, _erf_from_tail(x, tail))


_FAST_TAIL = (-1.6272713, -0.9236007, -0.13662426, 0.019126713)


def fast_erf(x: VectorExpr) -> VectorExpr:
    """Approximates erf to within 2e-5."""
    return _erf_from_tail(x, _FAST_TAIL)


def fast_gelu(x: VectorExpr, slope: float) -> VectorExpr:
    """Computes x (1 + erf(slope x)) / 2 as max(x, 0) - |x| erfc(slope |x|) / 2, with the series of `fast_erf`."""
    size = op(L.FABSMIN, x, _ERF_END / slope)
    exponent = _polynomial(size, (-1.0, *(term * slope**power for power, term in enumerate(_FAST_TAIL, 1))))
    return op(L.FNMA, size, op(L.EXP2, exponent), op(L.FMAX, x, 0.0))


def erfc(x: VectorExpr) -> VectorExpr:
    """Computes erfc from (1 + 2a) exp(a²) erfc a, which for a = |x| is close to a polynomial in a / (a + 2)."""
    size = op(L.FABSMIN, x, 10.1)
    terms = (1.0, 1.7432424, -3.2837906, 1.6706367, 0.5440074, -0.44472796, -0.08467998, -0.42018107, 0.6091291)
    series = _polynomial(op(L.FMUL, size, op(L.RECIP, op(L.FADD, size, 2.0))), (*terms, -0.20534727))
    exponent, lost = _two_product(size, op(L.OR, size, SIGN))
    ratio = op(L.FMUL, op(L.FMA, series, lost, series), op(L.RECIP, op(L.FMA, size, 2.0, 1.0)))
    tail = op(L.FMUL, ratio, exp(exponent))
    return where(op(L.FLT, x, 0.0), op(L.FSUB, 2.0, tail), tail)


def _cody_waite(size: VectorExpr) -> tuple[VectorExpr, VectorExpr]:
    """Reduces an angle below 2²² (Cody-Waite).

    Returns its quadrant, in the low two bits of an integer, and the remainder.
    """
    quadrant = op(L.FMA, size, 2 / math.pi, _ROUNDER)
    turns, rest = op(L.FSUB, quadrant, _ROUNDER), size
    for part in (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15):
        rest = op(L.FNMA, turns, part, rest)
    return quadrant, rest


def _turns_per_ulp(size: VectorExpr) -> list[VectorExpr]:
    """Returns the fraction of a full turn that one ULP of an angle from 2²² on is worth, in three 32-bit words."""
    start = op(L.ISUB, op(L.SHR, size, 23), 127 + 22)
    table = np.frombuffer((_TWO_OVER_PI >> 3).to_bytes(28), ">i4")
    words: list[VectorExpr] = [constant(int(word)) for word in table]
    for step in (2, 1):
        words = [where(op(L.AND, start, 32 * step), words[i + step], words[i]) for i in range(len(words) - step)]
    back = op(L.XOR, start, 31)  # Shifts take their counts modulo 32.
    return [op(L.OR, op(L.SHL, words[i], start), op(L.SHR, op(L.SHR, words[i + 1], 1), back)) for i in range(3)]


def _payne_hanek(size: VectorExpr) -> tuple[VectorExpr, VectorExpr]:
    """Reduces a finite angle from 2²² on (Payne-Hanek), with the same results as `_cody_waite`.

    The angle is counted in units of 2⁻³² turns, so whole turns drop out as the integer product wraps. What lies below
    one unit is carried in floats.
    """
    first, second, third = _turns_per_ulp(size)
    significand = _significand(size, _HALF)
    middle, error = _two_product(significand, op(L.ITOF, op(L.SHR, second, 8)))
    last = op(L.ITOF, op(L.OR, op(L.SHL, op(L.AND, second, 255), 16), op(L.SHR, third, 16)))
    carry = op(L.FTOI, middle)
    units = op(L.IADD, op(L.IMUL, _significand(size, 1 << 23), first), carry)
    rest = op(L.FADD, op(L.ITOF, op(L.SAR, op(L.SHL, units, 2), 2)), op(L.FSUB, middle, op(L.ITOF, carry)))
    small = op(L.FMA, op(L.FMUL, significand, 2.0**-24), last, error)
    rest, (high, low) = op(L.FADD, rest, small), _split(2 * math.pi * 2.0**-32)
    return op(L.SHR, op(L.IADD, units, 1 << 29), 30), op(L.FMA, rest, high, op(L.FMUL, rest, low))


def _sine(size: VectorExpr, quarter_turns: int) -> VectorExpr:
    """Returns the sine of a non-negative angle plus a number of quarter turns."""
    large = op(L.AND, op(L.FLE, 2.0**22, size), op(L.FLT, size, math.inf))
    quadrant, rest = (where(large, *pair) for pair in zip(_payne_hanek(size), _cody_waite(size), strict=True))
    quadrant, square = op(L.IADD, quadrant, quarter_turns), op(L.FMUL, rest, rest)
    sine = op(L.FMUL, _polynomial(square, [(-1) ** i / math.factorial(2 * i + 1) for i in range(5)]), rest)
    cosine = _polynomial(square, [(-1) ** i / math.factorial(2 * i) for i in range(6)])
    return op(L.XOR, where(op(L.AND, quadrant, 1), cosine, sine), op(L.SHL, op(L.AND, quadrant, 2), 30))


def sin(x: VectorExpr) -> VectorExpr:
    return op(L.XOR, _sine(magnitude(x), 0), op(L.AND, x, SIGN))


def cos(x: VectorExpr) -> VectorExpr:
    return _sine(magnitude(x), 1)


def atan(x: VectorExpr) -> VectorExpr:
    """Sums the Taylor series around whichever of 0, 1 and infinity is within π/8 of the angle."""
    size = magnitude(x)
    middle, far = op(L.FLT, math.sqrt(2) - 1, size), op(L.FLT, math.sqrt(2) + 1, size)
    above = where(far, -1.0, where(middle, op(L.FSUB, size, 1.0), size))
    small = op(L.FMUL, above, op(L.RECIP, where(far, size, where(middle, op(L.FADD, size, 1.0), 1.0))))
    series = _polynomial(op(L.FMUL, small, small), [(-1) ** i / (2 * i + 1) for i in range(9)])
    return with_sign(op(L.FMA, series, small, where(far, math.pi / 2, where(middle, math.pi / 4, 0.0))), x)
