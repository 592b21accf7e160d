"""The chip's arithmetic, to the bit. Values are arrays of 32-bit words.

Floating point is binary32, rounded to nearest even. A subnormal operand counts as zero, a result that is below the
smallest normal number after rounding becomes a zero of its sign, and every NaN that arithmetic produces is 0x7fc00000.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tandem.isa.encoding import ALIGNED_BITS, MULTIPLIER, REQUANTIZATION, RESCALING, Format, Lane, unpack
from tandem.isa.tables import FRACTION_BITS, Table, interpolate

Words: TypeAlias = NDArray[Any]
Reals: TypeAlias = NDArray[Any]

STORAGE = {
    Format.W32: np.uint32,
    Format.BF16: np.uint16,
    Format.F16: np.uint16,
    Format.I8: np.int8,
    Format.U8: np.uint8,
    Format.E4M3: np.uint8,
    Format.E5M2: np.uint8,
}
INTEGERS = (Format.I8, Format.U8)
_FLOAT8 = {Format.E4M3: (ml_dtypes.float8_e4m3fn, 448), Format.E5M2: (ml_dtypes.float8_e5m2, 57344)}
"""Each 8-bit float format has its NumPy type and its largest value."""

NAN, INFINITY, SIGN, MAGNITUDE = map(np.uint32, (0x7FC00000, 0x7F800000, 1 << 31, (1 << 31) - 1))
_SMALLEST, _MINUS_TWO = 1 << 23, np.array(2**32 - 2, np.uint32)
_UNITS = np.array([1, *(2.0 ** (exponent - 126 - ALIGNED_BITS) for exponent in range(1, 255)), np.inf])
"""This is the value of an aligned integer's last bit, for each exponent that a run's largest element can have."""
_WINDOW_UNITS = _UNITS * 2.0 ** (~np.arange(256) & 3)
"""A sliding window raises each exponent to the next that is 3 modulo 4."""
_UNDERFLOW = 2.0**-126 * (1 - 2.0**-25)


def widen(stored: NDArray[Any], format: Format) -> Words:
    if format is Format.BF16:
        return stored.astype(np.uint32) << 16
    if format is Format.F16:
        return _canonical(stored.view(np.float16).astype(np.float32).view(np.uint32))
    if format in _FLOAT8:
        return _canonical(stored.view(_FLOAT8[format][0]).astype(np.float32).view(np.uint32))
    return stored.astype(np.uint32, copy=False)


def narrow(words: Words, format: Format) -> NDArray[Any]:
    """Converts to a storage format. Floats round to nearest even, and fp8 saturates. Integers keep their low bits."""
    if format in _FLOAT8:
        (kind, largest), reals = _FLOAT8[format], _canonical(words).view(np.float32)
        return np.where(np.isnan(reals), np.uint8(0x7F), np.clip(reals, -largest, largest).astype(kind).view(np.uint8))
    if format is Format.BF16:
        words = _canonical(words)
        words = (words + (0x7FFF + (words >> 16 & 1))) >> 16
    elif format is Format.F16:
        with np.errstate(over="ignore"):
            return _canonical(words).view(np.float32).astype(np.float16).view(np.uint16)
    return words.astype(STORAGE[format], copy=False)


def _canonical(words: Words) -> Words:
    reals = words.view(np.float32)
    return np.where(np.isnan(reals), NAN, words) if math.isnan(reals.item(reals.argmax())) else words


def _least_magnitude(words: Words) -> int:
    """Returns the bits of the least nonzero magnitude. It detects the rare cases near underflow in two fast passes."""
    negated = words * _MINUS_TWO
    return int(2**32 - negated.item(negated.argmax())) // 2


def _flushed(words: Words) -> Words:
    return np.where(words & INFINITY, words, words & SIGN) if _least_magnitude(words) < _SMALLEST else words


def _real(words: Words) -> Reals:
    return _flushed(words).view(np.float32).astype(np.float64)


def _rounded(exact: Reals) -> Words:
    words = exact.astype(np.float32).view(np.uint32)
    if _least_magnitude(words) <= _SMALLEST:
        words = np.where(np.abs(exact) < _UNDERFLOW, words & SIGN, words)
    return _canonical(words)


def _ieee_binary(function: Callable[..., Reals]) -> Callable[[Words, Words], Words]:
    """Wraps a NumPy float32 operation, which gives the chip's bits unless its result is near underflow."""

    def run(a: Words, b: Words) -> Words:
        words = function(_flushed(a).view(np.float32), _flushed(b).view(np.float32)).view(np.uint32)
        return _canonical(words) if _least_magnitude(words) > _SMALLEST else _rounded(function(_real(a), _real(b)))

    return run


def _fused(product: Reals, addend: Reals) -> Words:
    """Adds with one rounding, as an FMA does.

    The float64 sum is rounded already, which matters only on a float32 tie.
    """
    total = product + addend
    ties = total.view(np.int64) & (2**29 - 1) == 2**28
    if ties.any():
        part = total - product
        lost = (product - (total - part)) + (addend - part)
        total = np.where(ties & (lost != 0), np.nextafter(total, np.copysign(np.inf, lost)), total)
    return _rounded(total)


def _ordered(words: Words) -> NDArray[Any]:
    """Maps floats to integers of the same order, with -0 below +0. It is its own inverse."""
    integers = words.view(np.int32)
    return integers ^ (integers >> 31 & np.int32(MAGNITUDE))


def _min_or_max(choose: np.ufunc, stack: Words) -> Words:
    """Reduces along the first axis, propagating NaN."""
    chosen = _ordered(choose.reduce(_ordered(_flushed(stack)))).view(np.uint32)
    return np.where(np.isnan(stack.view(np.float32)).any(axis=0), NAN, chosen)


def _split(a: Words) -> tuple[Reals, NDArray[Any], NDArray[Any]]:
    """Returns the value, its exponent, and its fraction as the tables take it."""
    bits = a.astype(np.int64)
    return _real(a), (bits >> 23 & 255) - 127, (bits & (2**23 - 1)) << (FRACTION_BITS - 23)


def _exp2(a: Words) -> Words:
    x = a.view(np.float32)
    fixed = (x.clip(-200, 200) * 2**FRACTION_BITS).astype(np.int64)
    result = interpolate(Table.EXP2, fixed & (2**FRACTION_BITS - 1))
    exponents = result.view(np.int64)
    exponents += fixed >> FRACTION_BITS << 52
    return np.where(np.isnan(x), NAN, _rounded(result))


def _log2(a: Words) -> Words:
    x, exponent, fraction = _split(a)
    exponent = exponent + (fraction >> (FRACTION_BITS - 1))
    result = _fused((np.ldexp(x, -exponent) - 1) * interpolate(Table.LOG2, fraction), exponent.astype(np.float64))
    return np.where((x > 0) & (x < np.inf), result, _rounded(np.log2(x)))


def _recip(a: Words) -> Words:
    x, exponent, fraction = _split(a)
    result = np.copysign(np.ldexp(interpolate(Table.RECIP, fraction), -exponent), x)
    return _rounded(np.where(np.isfinite(x) & (x != 0), result, 1 / x))


def _rsqrt(a: Words) -> Words:
    x, exponent, fraction = _split(a)
    result = np.ldexp(interpolate(Table.RSQRT_EVEN + (exponent & 1), fraction), -(exponent >> 1))
    return _rounded(np.where((x > 0) & (x < np.inf), result, 1 / np.sqrt(x)))


def _select(a: Words, b: Words, condition: Words) -> Words:
    return np.where(condition, a, b)


def _scaled(values: NDArray[Any], b: Words, shift: NDArray[Any]) -> NDArray[Any]:
    """Multiplies int32 by a fixed-point number. Ties round up, or with double rounding as gemmlowp's two steps do."""
    factor = unpack(MULTIPLIER, b.astype(np.int64))
    nudge = np.where(shift > 31, factor.double_rounding << 30, 0)
    half = (np.int64(1) << np.maximum(shift - 1, 0)) * (shift > 0)
    products: NDArray[Any] = values * factor.multiplier + (half + nudge)
    if nudge.any():
        products += values >> 31 & -2 * nudge
    products >>= shift
    return products


def _rescale(a: Words, b: Words, c: Words) -> Words:
    x = unpack(RESCALING, c.astype(np.int64))
    values = a - x.zero.astype(np.uint32) << x.left_shift.astype(np.uint32)
    return _scaled(values.view(np.int32), b, x.shift).astype(np.uint32)


def _requantize(a: Words, b: Words, c: Words) -> Words:
    x = unpack(REQUANTIZATION, c.astype(np.int64))
    values = _scaled(a.view(np.int32), b, x.shift).astype(np.int32)
    low, high, zero = (field.astype(np.int32) for field in (x.low, x.high, x.zero))
    words: Words = (np.minimum(np.maximum(values, low), high) + zero).view(np.uint32)
    return words


def _integers(function: Callable[..., Any]) -> Callable[..., Words]:
    return lambda *words: function(*(word.view(np.int32) for word in words)).astype(np.uint32)


def _comparison(function: Callable[..., Any]) -> Callable[..., Words]:
    return lambda a, b: function(_real(a), _real(b)).astype(np.uint32)


_LANES: dict[Lane, Callable[..., Words]] = {
    Lane.MOVE: lambda a: a,
    Lane.ITOF: lambda a: a.view(np.int32).astype(np.float32).view(np.uint32),
    Lane.FTOI: lambda a: np.nan_to_num(_real(a)).clip(-(2**31), 2**31 - 1).astype(np.int32).view(np.uint32),
    Lane.EXP2: _exp2,
    Lane.LOG2: _log2,
    Lane.RECIP: _recip,
    Lane.RSQRT: _rsqrt,
    Lane.FADD: _ieee_binary(np.add),
    Lane.FSUB: _ieee_binary(np.subtract),
    Lane.FMUL: _ieee_binary(np.multiply),
    Lane.FMAX: lambda a, b: _min_or_max(np.maximum, np.array(np.broadcast_arrays(a, b))),
    Lane.FMIN: lambda a, b: _min_or_max(np.minimum, np.array(np.broadcast_arrays(a, b))),
    Lane.FLT: _comparison(np.less),
    Lane.FLE: _comparison(np.less_equal),
    Lane.FEQ: _comparison(np.equal),
    Lane.IADD: np.add,
    Lane.ISUB: np.subtract,
    Lane.IMUL: np.multiply,
    Lane.IMAX: _integers(np.maximum),
    Lane.IMIN: _integers(np.minimum),
    Lane.ILT: _integers(np.less),
    Lane.IEQ: _integers(np.equal),
    Lane.AND: np.bitwise_and,
    Lane.OR: np.bitwise_or,
    Lane.XOR: np.bitwise_xor,
    Lane.SHL: lambda a, b: a << (b & 31),
    Lane.SHR: lambda a, b: a >> (b & 31),
    Lane.SAR: _integers(lambda a, b: a >> (b & 31)),
    Lane.FSCALE: lambda a, b: np.where(a & INFINITY, _LANES[Lane.FMUL](a, b), a),
    Lane.COPYSIGN: lambda a, b: a & MAGNITUDE | b & SIGN,
    Lane.FABSMIN: lambda a, b: _LANES[Lane.FMIN](a & MAGNITUDE, b),
    Lane.FMA: lambda a, b, c: _fused(_real(a) * _real(b), _real(c)),
    Lane.FNMA: lambda a, b, c: _fused(-_real(a) * _real(b), _real(c)),
    Lane.SELECT: _select,
    Lane.RESCALE: _rescale,
    Lane.REQUANTIZE: _requantize,
}


@np.errstate(all="ignore")
def lane(function: Lane, *operands: Words) -> Words:
    """Computes any lane function but IOTA, on arrays that broadcast and have at least one axis and one element."""
    return _LANES[function](*operands)


def reduce_columns(function: Lane, start: Words, rows: Words) -> Words:
    """Reduces the rows into `start`, from the first to the last."""
    stack = np.vstack([start, rows])
    with np.errstate(all="ignore"):
        if function in (Lane.FMAX, Lane.FMIN):
            return _min_or_max(np.maximum if function is Lane.FMAX else np.minimum, stack)
        if function is not Lane.FADD:
            combine = {Lane.IADD: np.add, Lane.IMAX: np.maximum, Lane.IMIN: np.minimum}[function]
            return np.asarray(combine.reduce(stack.view(np.int32)), np.uint32)
        sums = np.add.accumulate(_flushed(stack).view(np.float32)).view(np.uint32)
        return _canonical(sums[-1]) if _least_magnitude(sums) >= _SMALLEST else reduce(_LANES[function], stack)


def reduce_rows(function: Lane, start: Words, rows: Words, lanes: int) -> Words:
    """Reduces each row: a chunk of `lanes` columns by an adder tree, and the chunks into `start` in order."""
    if function is Lane.FADD:
        rows = np.ascontiguousarray(_padded(rows.T, lanes, SIGN))
        for _ in range(lanes.bit_length() - 1):
            rows = lane(function, rows[0::2], rows[1::2])
        return reduce_columns(function, start, rows)
    return reduce_columns(function, start, rows.T)


def _padded(words: Words, multiple: int, fill: Any = 0) -> Words:
    """Adds rows of `fill`, up to a multiple."""
    missing = -len(words) % multiple
    return np.vstack([words, np.full((missing, words.shape[1]), fill, np.uint32)]) if missing else words


class Aligned(NamedTuple):
    """An operand in block floating point, as the matrix array holds it."""

    values: Reals
    """The shape is [runs, block, n]."""
    unit: float
    """This is the least value of a last bit in any run."""
    words: Words
    """The values were rounded from these floats."""


@np.errstate(all="ignore")
def align(words: Words, block: int) -> Aligned:
    """Converts a [K, n] operand to block floating point: each run of `block` shares an exponent, and keeps 18 bits."""
    words = np.ascontiguousarray(_padded(words, block)).reshape(-1, block, words.shape[1])
    units = _UNITS.take(np.maximum.reduce(words & INFINITY, axis=1, keepdims=True) >> 23)
    least = units.item(units.argmin())
    values = (words if least > 2.0**-126 else _flushed(words)).view(np.float32).astype(np.float64)
    values *= (1 + 2.0**-30) / units  # The nudge sends a tie away from zero.
    np.rint(values, out=values).clip(1 - 2**ALIGNED_BITS, 2**ALIGNED_BITS - 1, out=values)
    values *= units  # With an infinite unit, the whole block becomes NaN.
    return Aligned(values, least, words)


@np.errstate(all="ignore")
def matmul(a: Aligned, b: Aligned, start: Words | None, *, infinities: bool = False) -> Words:
    """Computes `start + a.T @ b` in floating point.

    The dot product of two runs is exact, is rounded once, and is added to the accumulator in order of K. A run with an
    infinity or a NaN gives NaN, or with `infinities` what IEEE arithmetic would.
    """
    runs = a.values.mT @ b.values  # Exact in any order: the terms share a unit, and fit 53 bits.
    if infinities and math.isnan(runs.item(runs.argmax())):
        runs = np.where(np.isnan(runs), np.einsum("rki,rkj->rij", _classes(a.words), _classes(b.words)), runs)
    return _accumulated(runs, a.unit * b.unit, start)


def align_window(words: Words) -> Aligned:
    """Converts [taps, n] as a sliding window does: toward zero to each float's own unit, and then down to the run's."""
    exponents = (words & INFINITY) >> 23
    own, units = _WINDOW_UNITS.take(exponents), _WINDOW_UNITS.take(np.maximum.reduce(exponents))
    values = np.trunc(_real(words) / own) * own
    return Aligned(np.floor(values / units) * units, units.item(units.argmin()), words)


@np.errstate(all="ignore")
def columnwise_dot(a: Words, b: Words, start: Words | None) -> Words:
    """Adds to `start` a dot product for each pixel and channel, of one run of [taps, pixels, channels] and its weights.

    Infinities and NaN propagate as in IEEE arithmetic.
    """
    lhs, rhs = align_window(a.reshape(len(a), -1)), align(b.reshape(len(b), -1), len(b))
    sums = np.einsum("tpc,tc->pc", lhs.values.reshape(a.shape), rhs.values[0])
    if math.isnan(sums.item(sums.argmax())):
        sums = np.where(np.isnan(sums), (_classes(a) * _classes(b)).sum(0), sums)
    return _accumulated(sums[None], lhs.unit * rhs.unit, start)


def through_array(words: Words) -> Words:
    """Returns each float times one, as a run of its own: with at least 14 bits, and with zero unsigned."""
    one = np.ones((1, 1, 1), np.float32).view(np.uint32)
    return columnwise_dot(words.reshape(1, -1, 1), one, None).reshape(words.shape)


def _accumulated(runs: Reals, unit: float, start: Words | None) -> Words:
    """Rounds the exact dot product of each run, a multiple of `unit`, and adds them to `start` in order."""
    total = np.zeros(runs.shape[1:], np.uint32) if start is None else start
    if unit < 2.0**-126 or _least_magnitude(total) <= 24 * _SMALLEST:  # A sum may underflow.
        for exact in runs:
            total = _LANES[Lane.FADD](total, _rounded(np.where(np.abs(exact) < _UNDERFLOW, 0.0, exact)))
        return total
    sums = total.view(np.float32) + np.float32(0)
    for exact in runs:
        sums += exact.astype(np.float32)
    return _canonical(sums.view(np.uint32))


def _classes(words: Words) -> Reals:
    """Replaces each finite float by its sign, and keeps infinities and NaNs."""
    reals = _real(words)
    return np.where(np.isfinite(reals), np.sign(reals), reals)


def has_header(format: Format, *, continues: bool, partial: bool) -> bool:
    """Returns whether a conv of an image in this format has a header: if it finishes sums, or begins float ones."""
    return not partial or (not continues and format not in INTEGERS)


def integer_matmul(a: Words, b: Words, start: Words | None) -> Words:
    """Multiplies 8-bit operands. The accumulator wraps at 32 bits."""
    exact = a.view(np.int32).astype(np.float64) @ b.view(np.int32).astype(np.float64)
    words = exact.astype(np.int64).astype(np.uint32)
    return words if start is None else words + start
