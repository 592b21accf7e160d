"""Instruction selection: maps the compiler's elementwise functions and casts to sequences of vector instructions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tandem.backends.chip.codegen import elementary
from tandem.backends.chip.codegen.ir import Scalar
from tandem.backends.chip.codegen.vector_expressions import (
    SIGN,
    BroadcastKind,
    VectorExpr,
    VectorOp,
    constant,
    kind_of,
    magnitude,
    op,
    real_value,
    shaped,
    vector_op,
    where,
)
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.isa.encoding import MULTIPLIER, REQUANTIZATION, RESCALING, Format, limits, pack_words, signed32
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


def convert(x: VectorExpr, source: DType, target: DType) -> VectorExpr:
    if target == dtypes.bool_:
        return op(L.XOR, op(L.FEQ if source in dtypes.FLOATS else L.IEQ, x, 0), 1)
    if (source in dtypes.FLOATS) != (target in dtypes.FLOATS):
        x = op(L.FTOI if source in dtypes.FLOATS else L.ITOF, x)
    if target in (dtypes.int8, dtypes.uint8):
        if isinstance(x, VectorOp) and source in (dtypes.int8, dtypes.uint8):
            return vector_op(x.function, x.operands, x.kind, FORMATS[target])
        x = _as_requantize(x)
    return x if FORMATS[target] is Format.W32 else shaped(x, kind_of(x), FORMATS[target])


def _peeled(x: VectorExpr, function: L, identity: int) -> tuple[VectorExpr, int]:
    """Returns both operands of x if it is `function` with a constant, and otherwise x and that function's identity."""
    if isinstance(x, VectorOp) and (x.function, x.format) == (function, Format.W32):
        inner, number = x.operands
        if isinstance(number, Scalar) and isinstance(number.word, int):
            return inner, number.word
    return x, identity


def _rescale(x: VectorExpr, multiplier: VectorExpr, shift: VectorExpr, *, double_rounding: bool = False) -> VectorExpr:
    """The instruction also subtracts a zero point and shifts left, as the operands of a quantised addition need."""
    if double_rounding:
        multiplier = op(L.OR, multiplier, signed32(pack_words(MULTIPLIER, double_rounding=1)))
    x, left_shift = _peeled(x, L.SHL, 0)
    inner, zero = _peeled(x, L.ISUB, 0)
    x, zero = (inner, zero) if zero in limits(RESCALING["zero"].shape) else (x, 0)
    return op(L.RESCALE, x, multiplier, op(L.IADD, shift, pack_words(RESCALING, zero=zero, left_shift=left_shift)))


def _as_requantize(codes: VectorExpr) -> VectorExpr:
    """Makes one instruction of a rescale, the addition of a zero point and a clamp, where only the low byte is kept."""
    x, high = _peeled(codes, L.IMIN, 2**31)
    x, low = _peeled(x, L.IMAX, 2**31)
    x, zero = _peeled(x, L.IADD, 0)
    fits = all(limit - zero in limits(REQUANTIZATION["low"].shape) for limit in (low, high))
    if not (fits and isinstance(x, VectorOp) and (x.function, x.format) == (L.RESCALE, Format.W32)):
        return codes
    sums, multiplier, shift = x.operands
    word = shift.word if isinstance(shift, Scalar) else _peeled(shift, L.IADD, 0)[1]
    if not isinstance(word, int) or word not in limits(RESCALING["shift"].shape):
        return codes
    clamp = signed32(pack_words(REQUANTIZATION, low=low - zero, high=high - zero, zero=zero))
    return op(L.REQUANTIZE, sums, multiplier, op(L.IADD, shift, clamp))


def expand_fused_step(function: L, operands: Sequence[VectorExpr]) -> VectorExpr:
    """Expands one of the `FUSED_STEPS` for a chip that lacks those instructions."""
    a, b = operands
    if function is L.FSCALE:
        return where(op(L.FEQ, a, 0.0), a, op(L.FMUL, a, b))
    return op(L.FMIN, magnitude(a), b) if function is L.FABSMIN else op(L.OR, magnitude(a), op(L.AND, b, SIGN))


def _factors(x: VectorExpr, other: VectorExpr) -> tuple[VectorExpr, ...]:
    """Returns the factors of x if it is a product that can fuse with the addition of `other`, and otherwise none."""
    wide = isinstance(other, Scalar) or other.format is Format.W32
    fits = isinstance(x, VectorOp) and (x.function, x.format) == (L.FMUL, Format.W32) and kind_of(other) in x.kind
    return x.operands if fits and wide and isinstance(x, VectorOp) else ()


def _fast_add(a: VectorExpr, b: VectorExpr) -> VectorExpr:
    for x, other in ((a, b), (b, a)):
        if factors := _factors(x, other):
            return op(L.FMA, *factors, other)
    return op(L.FADD, a, b)


def _fast_subtract(a: VectorExpr, b: VectorExpr) -> VectorExpr:
    return op(L.FNMA, *factors, a) if (factors := _factors(b, a)) else op(L.FSUB, a, b)


def _scaled(x: VectorExpr) -> tuple[VectorExpr, float]:
    """Returns both factors of x if it is a product with a constant, and otherwise x and 1."""
    factors = _factors(x, constant(0))
    for inner, other in (factors, factors[::-1]) if factors else ():
        if (number := real_value(other)) is not None:
            return inner, number
    return x, 1.0


def _as_gelu(linear: VectorExpr, other: VectorExpr) -> VectorExpr | None:
    """Returns the product of k x and c + c erf(slope x), if these have that form, in three instructions fewer."""
    if not isinstance(other, VectorOp) or other.function not in (L.FADD, L.FMA) or other.format is not Format.W32:
        return None
    (x, factor), variables = _scaled(linear), [y for y in other.operands if real_value(y) is None]
    numbers = {real_value(y) for y in other.operands} - {None} | ({1.0} if other.function is L.FADD else set())
    if len(variables) != 1 or len(numbers) != 1 or (other.function is L.FMA and variables[0] is other.operands[2]):
        return None
    if not isinstance(erf := variables[0], VectorOp) or erf.function is not L.COPYSIGN:
        return None
    source, slope = _scaled(erf.operands[1])
    if source != x or not 2.0**-8 < slope < 2.0**8 or erf is not elementary.fast_erf(erf.operands[1]):
        return None
    return op(L.FMUL, elementary.fast_gelu(x, slope), 2 * factor * (numbers.pop() or 0.0))


def _fast_multiply(a: VectorExpr, b: VectorExpr) -> VectorExpr:
    """Reassociates a product so that two factors that are scalars, or vectors along one axis, are multiplied first."""
    if gelu := _as_gelu(a, b) or _as_gelu(b, a):
        return gelu
    negated, bits = _peeled(a, L.XOR, 0)
    if bits == SIGN and (number := real_value(b)) is not None:
        return _fast_multiply(negated, constant(-number))
    whole, part = (a, b) if kind_of(a) is BroadcastKind.BOTH else (b, a)
    if kind_of(whole) is BroadcastKind.BOTH and (factors := _factors(whole, constant(0))):
        x, other = factors if kind_of(factors[0]) is BroadcastKind.BOTH else factors[::-1]
        if kind_of(other) | kind_of(part) is not BroadcastKind.BOTH:
            return op(L.FMUL, x, op(L.FMUL, other, part))
    return op(L.FMUL, a, b)


def _floor_divide(a: VectorExpr, b: VectorExpr) -> VectorExpr:
    """Divides exactly for all of int32: two estimates leave the quotient within one, and the remainder corrects it."""
    reciprocal = op(L.FMUL, op(L.RECIP, op(L.ITOF, b)), 1 - 2.0**-20)  # Rounded down, against overflow.
    quotient: VectorExpr = constant(0)
    remainder = a
    for _ in range(2):
        estimate = op(L.FTOI, op(L.FMUL, op(L.ITOF, remainder), reciprocal))
        quotient, remainder = op(L.IADD, estimate, quotient), op(L.ISUB, remainder, op(L.IMUL, estimate, b))
    opposite = op(L.ILT, op(L.XOR, remainder, b), 0)
    left, size = (op(L.IMIN, x, op(L.ISUB, 0, x)) for x in (remainder, b))  # Negated magnitudes always fit.
    up = op(L.XOR, op(L.ILT, size, left), 1)
    down = op(L.IADD, op(L.ILT, left, 0), op(L.ILT, left, size))
    return where(op(L.IEQ, b, 0), 0, where(opposite, op(L.ISUB, quotient, down), op(L.IADD, quotient, up)))


Selectors: TypeAlias = dict[Fn, Callable[..., VectorExpr]]


def _direct(pairs: dict[Fn, L]) -> Selectors:
    return {fn: partial(op, lane) for fn, lane in pairs.items()} | {Fn.SELECT: where}


_REAL: Selectors = _direct(
    {Fn.ADD: L.FADD, Fn.SUB: L.FSUB, Fn.MUL: L.FMUL, Fn.MAX: L.FMAX, Fn.MIN: L.FMIN}
    | {Fn.LT: L.FLT, Fn.LE: L.FLE, Fn.EQ: L.FEQ, Fn.RSQRT: L.RSQRT, Fn.SCALE: L.FSCALE}
    | {Fn.FMA: L.FMA, Fn.COPYSIGN: L.COPYSIGN, Fn.EXP2: L.EXP2, Fn.LOG2: L.LOG2}
) | {
    Fn.NEG: lambda x: op(L.XOR, x, SIGN),
    Fn.ABS: magnitude,
    Fn.FLOOR: elementary.floor,
    Fn.ROUND: elementary.round_to_even,
    Fn.EXP: elementary.exp,
    Fn.LOG: lambda x: op(L.FMUL, op(L.LOG2, x), math.log(2)),
    Fn.LOG10: elementary.log10,
    Fn.POW: elementary.power,
    Fn.SQRT: elementary.sqrt,
    Fn.TANH: elementary.tanh,
    Fn.ERF: elementary.erf,
    Fn.ERFC: elementary.erfc,
    Fn.SIN: elementary.sin,
    Fn.COS: elementary.cos,
    Fn.ATAN: elementary.atan,
    Fn.DIV: elementary.divide,
    Fn.FMOD: elementary.fmod,
}
_FAST_MATH: Selectors = _REAL | {
    Fn.ERF: elementary.fast_erf,
    Fn.DIV: elementary.fast_divide,
    Fn.SQRT: lambda x: op(L.RECIP, op(L.RSQRT, x)),
    Fn.EXP: lambda x: op(L.EXP2, _fast_multiply(x, constant(math.log2(math.e)))),
    Fn.ADD: _fast_add,
    Fn.SUB: _fast_subtract,
    Fn.MUL: _fast_multiply,
}
"""Fast math serves 16-bit precisions, whose own rounding is far coarser than its errors.

erf is within 2e-5, exp, reciprocals and roots are not refined, and multiplications are reassociated and contracted into
FMAs.
"""
_INTEGER: Selectors = _direct(
    {Fn.ADD: L.IADD, Fn.SUB: L.ISUB, Fn.MUL: L.IMUL, Fn.MAX: L.IMAX, Fn.MIN: L.IMIN}
    | {Fn.LT: L.ILT, Fn.EQ: L.IEQ, Fn.AND: L.AND, Fn.OR: L.OR, Fn.XOR: L.XOR, Fn.SHL: L.SHL, Fn.SHR: L.SAR}
) | {
    Fn.NEG: lambda x: op(L.ISUB, 0, x),
    Fn.ABS: lambda x: op(L.IMAX, x, op(L.ISUB, 0, x)),
    Fn.LE: lambda a, b: op(L.XOR, op(L.ILT, b, a), 1),
    Fn.FLOOR_DIV: _floor_divide,
    Fn.RESCALE: _rescale,
    Fn.RESCALE_DOUBLE: partial(_rescale, double_rounding=True),
}


def select(fn: Fn, dtype: DType, precision: DType) -> Callable[..., VectorExpr]:
    """Returns the function that builds the instructions for `fn`, whose last operand has type `dtype`."""
    if dtype not in dtypes.FLOATS:
        return _INTEGER[fn]
    return _REAL[fn] if precision == dtypes.float32 else _FAST_MATH[fn]
