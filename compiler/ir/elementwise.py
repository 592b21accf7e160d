"""The elementwise functions: for each, the types it takes and its meaning in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from tandem.compiler.ir.dtypes import FLOATS, Array, DType, bool_, float32, float64, int32, int64, uint32, uint64


class Fn(Enum):
    NEG = auto()
    ABS = auto()
    FLOOR = auto()
    ROUND = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    SQRT = auto()
    RSQRT = auto()
    TANH = auto()
    ERF = auto()
    ERFC = auto()
    SIN = auto()
    COS = auto()
    ATAN = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    SCALE = auto()
    DIV = auto()
    FLOOR_DIV = auto()
    FMOD = auto()
    POW = auto()
    COPYSIGN = auto()
    MAX = auto()
    MIN = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    SELECT = auto()
    FMA = auto()
    RESCALE = auto()
    """`x * multiplier >> shift` of the exact product, to the nearest integer. A tie rounds up."""
    RESCALE_DOUBLE = auto()
    """The same with double rounding, as in gemmlowp: first at bit 31, and then at the shift with ties away from 0."""
    RELAXED = auto()
    """Two formulas for one value: the first is accurate in float32, and the second is enough for a 16-bit precision."""


@dataclass(frozen=True)
class Meaning:
    arity: int
    types: tuple[DType, ...]
    numpy: Callable[..., Array]
    compares: bool = False


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.flat), x.dtype, x.size).reshape(x.shape)


def _rounded_once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Computes in a wider type, since NumPy's vectorised functions do not promise exact whole results."""

    def compute(*operands: Array) -> Array:
        dtype = operands[0].dtype
        wide = float64 if dtype == float32 else np.dtype(np.longdouble)
        return np.asarray(function(*(x.astype(wide) for x in operands)), dtype)

    return compute


def _pow(x: Array, y: Array) -> Array:
    """NumPy takes a root if the exponent is a single 0.5, which differs from C's pow at -0 and -inf."""
    return np.asarray(np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), x), y))


def _halves(x: Array) -> tuple[Array, Array]:
    """Veltkamp's splitting of a widened number, into its first 26 bits and the rest."""
    spread = x * (2 ** (np.finfo(x.dtype).nmant - 25) + 1)
    high = spread - (spread - x)
    return high, x - high


def _fma(a: Array, b: Array, c: Array) -> Array:
    """Dekker's product: those of the factors' halves are exact, so nothing is lost where the sum cancels."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    exact = a_high * b_high + c + a_high * b_low + a_low * b_high + a_low * b_low
    return np.asarray(np.where(np.isnan(exact) | (a * b == 0), a * b + c, exact))


def _rescale(x: Array, multiplier: Array, shift: Array, nudge: Array | int = 0) -> Array:
    return np.asarray(x.astype(int64) * multiplier + (np.int64(1) << shift >> 1) + nudge >> shift).astype(int32)


def _rescale_double(x: Array, multiplier: Array, shift: Array) -> Array:
    return _rescale(x, multiplier, shift, np.where(x < 0, -(2**30), 2**30) * (shift > 31))


_REAL = (float32, float64)
_WHOLE = (int32, int64, uint32, uint64)
NUMBERS = _REAL + _WHOLE

MEANINGS = {
    Fn.NEG: Meaning(1, NUMBERS, np.negative),
    Fn.ABS: Meaning(1, NUMBERS, np.abs),
    Fn.FLOOR: Meaning(1, _REAL, np.floor),
    Fn.ROUND: Meaning(1, _REAL, np.rint),
    Fn.EXP: Meaning(1, _REAL, np.exp),
    Fn.EXP2: Meaning(1, _REAL, _rounded_once(np.exp2)),
    Fn.LOG: Meaning(1, _REAL, np.log),
    Fn.LOG2: Meaning(1, _REAL, _rounded_once(np.log2)),
    Fn.LOG10: Meaning(1, _REAL, _rounded_once(np.log10)),
    Fn.SQRT: Meaning(1, _REAL, np.sqrt),
    Fn.RSQRT: Meaning(1, _REAL, lambda x: 1 / np.sqrt(x)),
    Fn.TANH: Meaning(1, _REAL, np.tanh),
    Fn.ERF: Meaning(1, _REAL, _each(math.erf)),
    Fn.ERFC: Meaning(1, _REAL, _each(math.erfc)),
    Fn.SIN: Meaning(1, _REAL, np.sin),
    Fn.COS: Meaning(1, _REAL, np.cos),
    Fn.ATAN: Meaning(1, _REAL, np.arctan),
    Fn.ADD: Meaning(2, NUMBERS, np.add),
    Fn.SUB: Meaning(2, NUMBERS, np.subtract),
    Fn.MUL: Meaning(2, NUMBERS, np.multiply),
    Fn.SCALE: Meaning(2, _REAL, lambda a, b: np.where(a == 0, a, a * b)),  # A first factor of 0 wins even over NaN.
    Fn.DIV: Meaning(2, _REAL, np.divide),
    Fn.FLOOR_DIV: Meaning(2, _WHOLE, np.floor_divide),  # x // 0 is 0; the smallest integer // -1 is itself.
    Fn.FMOD: Meaning(2, _REAL, np.fmod),
    Fn.POW: Meaning(2, _REAL, _rounded_once(_pow)),
    Fn.COPYSIGN: Meaning(2, _REAL, np.copysign),
    Fn.MAX: Meaning(2, NUMBERS, np.maximum),  # NaN wins.
    Fn.MIN: Meaning(2, NUMBERS, np.minimum),
    Fn.LT: Meaning(2, NUMBERS, np.less, compares=True),
    Fn.LE: Meaning(2, NUMBERS, np.less_equal, compares=True),
    Fn.EQ: Meaning(2, NUMBERS, np.equal, compares=True),
    Fn.AND: Meaning(2, (*_WHOLE, bool_), np.bitwise_and),
    Fn.OR: Meaning(2, (*_WHOLE, bool_), np.bitwise_or),
    Fn.XOR: Meaning(2, (*_WHOLE, bool_), np.bitwise_xor),
    Fn.SHL: Meaning(2, _WHOLE, np.left_shift),  # Whoever builds a shift keeps its count below the type's width.
    Fn.SHR: Meaning(2, _WHOLE, np.right_shift),
    Fn.SELECT: Meaning(3, (*NUMBERS, bool_), np.where),  # The condition comes first, and is boolean.
    Fn.FMA: Meaning(3, _REAL, _rounded_once(_fma)),
    Fn.RESCALE: Meaning(3, (int32,), _rescale),  # The multiplier is not negative, and the shift is from 0 to 62.
    Fn.RESCALE_DOUBLE: Meaning(3, (int32,), _rescale_double),
    Fn.RELAXED: Meaning(2, _REAL, lambda accurate, quick: accurate),
}

REDUCTIONS = {Fn.ADD: np.add, Fn.MUL: np.multiply, Fn.MAX: np.maximum, Fn.MIN: np.minimum}


def identity(fn: Fn, dtype: DType) -> Array:
    """What a reduction of no elements gives."""
    if dtype == bool_:
        return np.array(fn is Fn.MIN)
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({Fn.ADD: 0, Fn.MUL: 1, Fn.MAX: low, Fn.MIN: high}[fn], dtype)
