"""The compiler's elementwise functions and casts, as sequences of vector instructions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tandem.backends.chip.ir import Scalar
from tandem.backends.chip.terms import Computed, Spread, Term, constant, op, shaped, spread_of
from tandem.compiler import dtypes
from tandem.compiler.dtypes import DType
from tandem.compiler.elementwise import Fn
from tandem.isa.encoding import Format
from tandem.isa.encoding import Lane as L

FORMATS = {
    dtypes.float32: Format.W32,
    dtypes.bfloat16: Format.BF16,
    dtypes.float16: Format.F16,
    dtypes.float8_e4m3fn: Format.E4M3,
    dtypes.float8_e5m2: Format.E5M2,
    dtypes.int32: Format.W32,
    dtypes.int8: Format.I8,
    dtypes.uint8: Format.U8,
    dtypes.bool_: Format.U8,
}
_SIGN, _MAGNITUDE = -(2**31), 2**31 - 1


def convert(x: Term, source: DType, target: DType) -> Term:
    if target == dtypes.bool_:
        return op(L.XOR, op(L.FEQ if source in dtypes.FLOATS else L.IEQ, x, 0), 1)
    if (source in dtypes.FLOATS) != (target in dtypes.FLOATS):
        x = op(L.FTOI if source in dtypes.FLOATS else L.ITOF, x)
    return x if FORMATS[target] is Format.W32 else shaped(x, spread_of(x), FORMATS[target])


def _where(condition: Term, x: Term | float, y: Term | float) -> Term:
    return op(L.SELECT, x, y, condition)


def _magnitude(x: Term) -> Term:
    return op(L.AND, x, _MAGNITUDE)


def _with_sign(magnitude: Term, x: Term) -> Term:
    return op(L.COPYSIGN, magnitude, x)


def in_plain_steps(function: L, operands: Sequence[Term]) -> Term:
    """One of `FUSED_STEPS`, for a chip without them."""
    a, b = operands
    if function is L.FSCALE:
        return _where(op(L.FEQ, a, 0.0), a, op(L.FMUL, a, b))
    return op(L.FMIN, _magnitude(a), b) if function is L.FABSMIN else op(L.OR, _magnitude(a), op(L.AND, b, _SIGN))


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    result: Term = constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = op(L.FMA, result, x, coefficient)
    return result


def _unless_nan(refined: Term, rough: Term) -> Term:
    """A refinement turns zeros and infinities into NaN, where the rough value was already right."""
    return _where(op(L.FEQ, refined, refined), refined, rough)


def _divide(a: Term, b: Term) -> Term:
    """One correction by the exact remainder, so a quotient that is representable comes out exact."""
    scale = _where(op(L.FLT, 2.0**100, _magnitude(b)), 2.0**-32, 1.0)  # Else the reciprocal would underflow.
    a, b = op(L.FMUL, a, scale), op(L.FMUL, b, scale)
    reciprocal = op(L.RECIP, b)
    rough = op(L.FMUL, a, reciprocal)
    return _unless_nan(op(L.FMA, op(L.FNMA, rough, b, a), reciprocal, rough), rough)


def _quick_divide(a: Term, b: Term) -> Term:
    return op(L.RECIP, b) if a == constant(1.0) else _divide(a, b)


def _factors(x: Term, other: Term) -> tuple[Term, ...]:
    """Those of a product that one instruction can make and add to the other term."""
    wide = isinstance(other, Scalar) or other.format is Format.W32
    fits = isinstance(x, Computed) and (x.function, x.format) == (L.FMUL, Format.W32) and spread_of(other) in x.spread
    return x.operands if fits and wide and isinstance(x, Computed) else ()


def _quick_add(a: Term, b: Term) -> Term:
    for x, other in ((a, b), (b, a)):
        if factors := _factors(x, other):
            return op(L.FMA, *factors, other)
    return op(L.FADD, a, b)


def _quick_subtract(a: Term, b: Term) -> Term:
    return op(L.FNMA, *factors, a) if (factors := _factors(b, a)) else op(L.FSUB, a, b)


def _quick_multiply(a: Term, b: Term) -> Term:
    """Two factors that are numbers, or vectors along one axis, are multiplied first."""
    whole, part = (a, b) if spread_of(a) is Spread.BOTH else (b, a)
    if spread_of(whole) is Spread.BOTH and (factors := _factors(whole, constant(0))):
        x, other = factors if spread_of(factors[0]) is Spread.BOTH else factors[::-1]
        if spread_of(other) | spread_of(part) is not Spread.BOTH:
            return op(L.FMUL, x, op(L.FMUL, other, part))
    return op(L.FMUL, a, b)


def _sqrt(x: Term) -> Term:
    reciprocal = op(L.RSQRT, x)
    rough = op(L.FMUL, x, reciprocal)
    refined = op(L.FMA, op(L.FNMA, rough, rough, x), op(L.FMUL, reciprocal, 0.5), rough)
    return _unless_nan(refined, op(L.RECIP, reciprocal))


def _floor(x: Term) -> Term:
    whole = op(L.ITOF, op(L.FTOI, x))
    below = _where(op(L.FLT, x, whole), op(L.FSUB, whole, 1.0), whole)
    return _where(op(L.FLT, _magnitude(x), 2.0**23), below, x)


def _fmod(a: Term, b: Term) -> Term:
    """Each round takes 20 bits off the quotient, exactly. What three rounds do not finish is NaN."""
    rest, size = _magnitude(a), _magnitude(b)
    for scale in (2.0**40, 2.0**20, 1.0):
        step = op(L.FMUL, size, scale)
        nearest = op(L.ITOF, op(L.FTOI, op(L.FMIN, op(L.FMA, rest, op(L.RECIP, step), 0.5), 2.0**20)))
        left = op(L.FNMA, nearest, step, rest)
        rest = _where(op(L.FLT, rest, step), rest, _where(op(L.FLT, left, 0.0), op(L.FADD, left, step), left))
    return _where(op(L.FLT, rest, size), _with_sign(rest, a), math.nan)


def _exp(x: Term) -> Term:
    return op(L.EXP2, op(L.FMUL, x, math.log2(math.e)))


def _tanh(x: Term) -> Term:
    size, square = _magnitude(x), op(L.FMUL, x, x)
    decay = op(L.EXP2, op(L.FMUL, size, -2 * math.log2(math.e)))
    far = _with_sign(op(L.FMUL, op(L.FSUB, 1.0, decay), op(L.RECIP, op(L.FADD, decay, 1.0))), x)
    near = op(L.FMUL, _polynomial(square, (1.0, -0.33333242, 0.1332426, -0.051432814)), x)
    return _where(op(L.FLT, size, 0.25), near, far)


def _erf_from_tail(x: Term, coefficients: Sequence[float]) -> Term:
    """log2(1 - erf |x|) is close to a polynomial."""
    size = op(L.FABSMIN, x, 4.0)
    return _with_sign(op(L.FSUB, 1.0, op(L.EXP2, op(L.FMUL, _polynomial(size, coefficients), size))), x)


def _erf(x: Term) -> Term:
    tail = (-1.6279099, -0.91839403, -0.14860836, 0.02857869, -1.2014605e-3, -1.1935671e-3, 3.431494e-4, -3.1515225e-5)
    near = op(L.FMUL, _polynomial(op(L.FMUL, x, x), (1.1283792, -0.37612608, 0.11281291, -0.026222607)), x)
    return _where(op(L.FLT, _magnitude(x), 0.25), near, _erf_from_tail(x, tail))


def _sine(x: Term, quarter_turns: int = 0) -> Term:
    """Whole quarter turns come off in three exact steps. From 2²² on that is not enough, and the result is NaN."""
    shifted = op(L.FMA, x, 2 / math.pi, 1.5 * 2**23)  # Its low bits count the turns.
    turns, quadrant = op(L.FSUB, shifted, 1.5 * 2**23), op(L.IADD, shifted, quarter_turns)
    rest = x
    for part in (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15):
        rest = op(L.FNMA, turns, part, rest)
    square = op(L.FMUL, rest, rest)
    sine = op(L.FMUL, _polynomial(square, [(-1) ** i / math.factorial(2 * i + 1) for i in range(5)]), rest)
    cosine = _polynomial(square, [(-1) ** i / math.factorial(2 * i) for i in range(6)])
    result = op(L.XOR, _where(op(L.AND, quadrant, 1), cosine, sine), op(L.SHL, op(L.AND, quadrant, 2), 30))
    return _where(op(L.FLT, _magnitude(x), 2.0**22), result, math.nan)


def _atan(x: Term) -> Term:
    """The series, around whichever of 0, 1 and infinity is within an eighth of a half turn."""
    size = _magnitude(x)
    middle, far = op(L.FLT, math.sqrt(2) - 1, size), op(L.FLT, math.sqrt(2) + 1, size)
    above = _where(far, -1.0, _where(middle, op(L.FSUB, size, 1.0), size))
    small = op(L.FMUL, above, op(L.RECIP, _where(far, size, _where(middle, op(L.FADD, size, 1.0), 1.0))))
    series = _polynomial(op(L.FMUL, small, small), [(-1) ** i / (2 * i + 1) for i in range(9)])
    return _with_sign(op(L.FMA, series, small, _where(far, math.pi / 2, _where(middle, math.pi / 4, 0.0))), x)


def _floor_divide(a: Term, b: Term) -> Term:
    """Exact for all of int32: two estimates leave the quotient within one, and the remainder says which."""
    reciprocal = op(L.FMUL, op(L.RECIP, op(L.ITOF, b)), 1 - 2.0**-20)  # Too small, so that nothing overflows.
    quotient: Term = constant(0)
    remainder = a
    for _ in range(2):
        estimate = op(L.FTOI, op(L.FMUL, op(L.ITOF, remainder), reciprocal))
        quotient, remainder = op(L.IADD, estimate, quotient), op(L.ISUB, remainder, op(L.IMUL, estimate, b))
    opposite = op(L.ILT, op(L.XOR, remainder, b), 0)
    left, size = (op(L.IMIN, x, op(L.ISUB, 0, x)) for x in (remainder, b))  # Minus the magnitudes always fit.
    up = op(L.XOR, op(L.ILT, size, left), 1)
    down = op(L.IADD, op(L.ILT, left, 0), op(L.ILT, left, size))
    return _where(op(L.IEQ, b, 0), 0, _where(opposite, op(L.ISUB, quotient, down), op(L.IADD, quotient, up)))


Recipes: TypeAlias = dict[Fn, Callable[..., Term]]


def _direct(pairs: dict[Fn, L]) -> Recipes:
    return {fn: partial(op, lane) for fn, lane in pairs.items()} | {Fn.SELECT: _where}


_REAL: Recipes = _direct(
    {Fn.ADD: L.FADD, Fn.SUB: L.FSUB, Fn.MUL: L.FMUL, Fn.MAX: L.FMAX, Fn.MIN: L.FMIN}
    | {Fn.LT: L.FLT, Fn.LE: L.FLE, Fn.EQ: L.FEQ, Fn.RSQRT: L.RSQRT, Fn.SCALE: L.FSCALE}
) | {
    Fn.NEG: lambda x: op(L.XOR, x, _SIGN),
    Fn.ABS: _magnitude,
    Fn.FLOOR: _floor,
    Fn.EXP: _exp,
    Fn.LOG: lambda x: op(L.FMUL, op(L.LOG2, x), math.log(2)),
    Fn.SQRT: _sqrt,
    Fn.TANH: _tanh,
    Fn.ERF: _erf,
    Fn.SIN: _sine,
    Fn.COS: partial(_sine, quarter_turns=1),
    Fn.ATAN: _atan,
    Fn.DIV: _divide,
    Fn.FMOD: _fmod,
}
_QUICK: Recipes = _REAL | {
    Fn.ERF: partial(_erf_from_tail, coefficients=(-1.6272713, -0.9236007, -0.13662426, 0.019126713)),
    Fn.DIV: _quick_divide,
    Fn.SQRT: lambda x: op(L.RECIP, op(L.RSQRT, x)),
    Fn.EXP: lambda x: op(L.EXP2, _quick_multiply(x, constant(math.log2(math.e)))),
    Fn.ADD: _quick_add,
    Fn.SUB: _quick_subtract,
    Fn.MUL: _quick_multiply,
}
"""For a 16-bit precision, whose own rounding is far coarser: erf is within 2e-5, a reciprocal and a root are
not refined, and products are regrouped and fused with sums."""
_WHOLE: Recipes = _direct(
    {Fn.ADD: L.IADD, Fn.SUB: L.ISUB, Fn.MUL: L.IMUL, Fn.MAX: L.IMAX, Fn.MIN: L.IMIN}
    | {Fn.LT: L.ILT, Fn.EQ: L.IEQ, Fn.AND: L.AND, Fn.OR: L.OR, Fn.XOR: L.XOR, Fn.SHL: L.SHL, Fn.SHR: L.SAR}
) | {
    Fn.NEG: lambda x: op(L.ISUB, 0, x),
    Fn.ABS: lambda x: op(L.IMAX, x, op(L.ISUB, 0, x)),
    Fn.LE: lambda a, b: op(L.XOR, op(L.ILT, b, a), 1),
    Fn.FLOOR_DIV: _floor_divide,
}


def recipe(fn: Fn, dtype: DType, precision: DType) -> Callable[..., Term]:
    """`dtype` is that of the last operand."""
    return (_WHOLE if dtype not in dtypes.FLOATS else _REAL if precision == dtypes.float32 else _QUICK)[fn]
