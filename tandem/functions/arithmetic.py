"""Elementwise functions and matmul, which add type promotion and broadcasting to the primitives."""

import builtins
import math
from functools import reduce
from typing import Any, cast

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import MEANINGS, Fn
from tandem.compiler.ir.primitives import Elementwise, MatMul, replace_axis, require
from tandem.compiler.ir.symbolic import Expr
from tandem.compiler.ir.symint import SymInt
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, asarray, astype, build, ones_like
from tandem.functions.custom import stop_gradient, with_gradient
from tandem.functions.shape_guards import common_size, with_shape
from tandem.functions.shapes import broadcast_arrays, broadcast_shapes, broadcast_to, expand_dims, squeeze
from tandem.runtime.runner import host_array

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "divide",
    "equal",
    "erf",
    "exp",
    "floor",
    "floor_divide",
    "fmod",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "pow",
    "power",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "sign",
    "sqrt",
    "square",
    "subtract",
    "tanh",
    "trunc",
    "where",
]  # fmt: skip


def promoted(*values: TensorLike, real: bool = False) -> list[Tensor]:
    """Promotes values to tensors of one type. Python numbers and sizes are weakly typed, and adopt the tensors'."""
    weak = [type(value) in (bool, int, float) or isinstance(value, Expr | SymInt) for value in values]
    tensors = [asarray(value) for value in values]
    dtype = reduce(dtypes.promote, (x.dtype for x, w in zip(tensors, weak, strict=True) if not w), dtypes.bool_)
    for x in tensors:
        if dtype == dtypes.bool_ or (x.dtype in dtypes.FLOATS and dtype not in dtypes.FLOATS):
            dtype = x.dtype
    if real and dtype not in dtypes.FLOATS:
        dtype = dtypes.float32
    for value in values:
        if type(value) is int:
            require(dtypes.first_misfit(host_array(value, "a number"), dtype) is None, f"{value} does not fit {dtype}")
    return [asarray(value if w else x, dtype) for value, x, w in zip(values, tensors, weak, strict=True)]


def elementwise(fn: Fn, *values: TensorLike) -> Tensor:
    meaning = MEANINGS[fn]
    operands = promoted(*values, real=dtypes.int32 not in meaning.types)
    dtype = operands[0].dtype
    wide = dtypes.int32 if dtype == dtypes.bool_ and dtype not in meaning.types else dtypes.arithmetic_type(dtype)
    result = build(Elementwise(fn), *broadcast_arrays(*(astype(x, wide) for x in operands)))
    return result if meaning.compares else astype(result, dtype)


def widened(x: TensorLike) -> tuple[Tensor, DType]:
    """Returns a float32 or float64 tensor to compute with, and the type to round the result to at the end."""
    (x,) = promoted(x, real=True)
    return astype(x, dtypes.arithmetic_type(x.dtype)), x.dtype


def abs(x: TensorLike) -> Tensor:
    return elementwise(Fn.ABS, x)


def negative(x: TensorLike) -> Tensor:
    return elementwise(Fn.NEG, x)


def sign(x: TensorLike) -> Tensor:
    one = ones_like(x)
    return where(greater(x, 0), one, where(less(x, 0), -one, stop_gradient(x)))


def floor(x: TensorLike) -> Tensor:
    x = asarray(x)
    return elementwise(Fn.FLOOR, x) if x.dtype in dtypes.FLOATS else asarray(x)


def ceil(x: TensorLike) -> Tensor:
    x = asarray(x)
    return -floor(-x) if x.dtype in dtypes.FLOATS else asarray(x)


def trunc(x: TensorLike) -> Tensor:
    return where(less(x, 0), ceil(x), floor(x))


def round(x: TensorLike, decimals: int = 0) -> Tensor:
    """Rounds to so many decimal places, or to tens, hundreds and so on if negative. A half goes to the even side."""
    x = asarray(x)
    if x.dtype not in dtypes.FLOATS:
        require(decimals >= 0, "integers cannot be rounded to tens or more; cast to float first")
        return asarray(x)
    if decimals == 0:
        return elementwise(Fn.ROUND, x)
    (x, dtype), scale = widened(x), 10.0 ** builtins.abs(decimals)  # Unlike its inverse, that is exact.
    return astype(round(x * scale) / scale if decimals > 0 else round(x / scale) * scale, dtype)


def square(x: TensorLike) -> Tensor:
    return multiply(x, x)


def reciprocal(x: TensorLike) -> Tensor:
    return divide(1, x)


def sqrt(x: TensorLike) -> Tensor:
    return elementwise(Fn.SQRT, x)


def rsqrt(x: TensorLike) -> Tensor:
    return elementwise(Fn.RSQRT, x)


def exp(x: TensorLike) -> Tensor:
    return elementwise(Fn.EXP, x)


def log(x: TensorLike) -> Tensor:
    return elementwise(Fn.LOG, x)


def tanh(x: TensorLike) -> Tensor:
    return elementwise(Fn.TANH, x)


def erf(x: TensorLike) -> Tensor:
    return elementwise(Fn.ERF, x)


def add(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.ADD, x, y)


def subtract(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.SUB, x, y)


def multiply(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.MUL, x, y)


def scaled(cotangent: TensorLike, slope: TensorLike) -> Tensor:
    """Multiplies a cotangent by a derivative. A zero cotangent gives zero even where the derivative is not finite."""
    return elementwise(Fn.SCALE, cotangent, slope)


def fma(x: TensorLike, y: TensorLike, z: TensorLike) -> Tensor:
    """Computes the fused multiply-add `x * y + z` of floats, which is rounded once."""
    return elementwise(Fn.FMA, x, y, z)


def copysign(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns the magnitude of `x` with the sign of `y`, which may be that of a zero."""
    return elementwise(Fn.COPYSIGN, x, y)


def signbit(x: TensorLike) -> Tensor:
    """Whether a number is negative or -0."""
    return copysign(1, x) < 0


def relaxed(accurate: Tensor, quick: Tensor) -> Tensor:
    """Chooses between two formulas. A program that is compiled for a 16-bit or 8-bit precision takes the second."""
    return elementwise(Fn.RELAXED, accurate, quick)


def divide(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.DIV, x, y)


def floor_divide(x: TensorLike, y: TensorLike) -> Tensor:
    """Divides and rounds down. For integers, `x // 0` is 0."""
    a, b = promoted(x, y)
    if a.dtype not in dtypes.FLOATS:
        return elementwise(Fn.FLOOR_DIV, a, b)
    (a, dtype), (b, _) = widened(a), widened(b)
    nearest = round(a / b)
    # The exact remainder says whether that rounded up. Its sign survives even where the chip flushes it to zero.
    dividend = a * copysign(1, b)
    too_high = where(nearest == 0, dividend < 0, signbit(fma(-nearest, abs(b), dividend)))
    return astype(where(b == 0, nearest, where(isinf(a), math.nan, where(too_high, nearest - 1, nearest))), dtype)


def remainder(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns the remainder that has the sign of `y`. For integers, `x % 0` is 0."""
    a, b = promoted(x, y)
    if a.dtype not in dtypes.FLOATS:
        return where(b == 0, b, a - a // b * b)
    (a, dtype), (b, _) = map(widened, broadcast_arrays(a, b))
    rest = elementwise(Fn.FMOD, a, b)
    result = copysign(where(_opposed(rest, b), rest + b, rest), b)
    return astype(with_gradient(result, lambda g, _, a, b: (g, scaled(g, -(a // b))), a, b), dtype)


def fmod(x: TensorLike, y: TensorLike) -> Tensor:
    """Returns the remainder that has the sign of `x`. For integers, it is 0 where `y` is."""
    a, b = promoted(x, y)
    if a.dtype in dtypes.FLOATS:
        return elementwise(Fn.FMOD, a, b)
    return where(_opposed(rest := remainder(a, b), a), rest - b, rest)


def truncated_quotient(x: TensorLike, y: TensorLike) -> Tensor:
    """Divides and rounds toward zero, as C does."""
    a, b = promoted(x, y)
    if a.dtype in dtypes.FLOATS:
        return trunc(a / b)
    return where(_opposed(a % b, a), a // b + 1, a // b)


def _opposed(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def pow(x: TensorLike, y: TensorLike) -> Tensor:
    """Raises x to the power y, as C's `pow` does for floats. A power of integers wraps."""
    a, b = promoted(x, y)
    base, exponent = _known_value(a), _known_value(b if type(y) is float else asarray(y))
    a, b = broadcast_arrays(a, b)
    if a.dtype not in dtypes.FLOATS:
        if exponent is None:
            return _power_by_bits(a, b)
        require(exponent >= 0, "a power of integers needs an exponent that is not negative; cast to float first")
        return _whole_power(a, int(exponent))
    (a, dtype), (b, _) = widened(a), widened(b)
    if exponent in (0.5, -0.5):
        root = sqrt if exponent > 0 else rsqrt
        result = relaxed(root(where(a == -math.inf, math.inf, a + 0)), root(a))  # pow ignores the sign of -0 and -inf.
    elif exponent is not None and exponent in range(-64, 65):
        result = _whole_power(a if exponent >= 0 else 1 / a, builtins.abs(int(exponent)))
        if exponent not in range(-2, 5):  # Each factor adds up to an ULP.
            result = relaxed(elementwise(Fn.POW, a, b), result)
    elif base == 2:
        result = elementwise(Fn.EXP2, b)
    else:
        result = elementwise(Fn.POW, a, b)
    return astype(result, dtype)


power = pow


def _known_value(x: Tensor) -> float | None:
    """Returns the one number that a constant is filled with, or None for any other tensor."""
    value = uniform_value(x.node)
    return None if value is None else cast(float, value.item())


def _power_by_bits(base: Tensor, exponent: Tensor) -> Tensor:
    """Exponentiation by squaring. Under a negative exponent, only 1 and -1 give more than 0.

    Only the squares that are needed are computed, so nothing overflows unless the result does.
    """
    result = where((exponent < 0) & (base != 1) & (base != asarray(-1, base.dtype)), 0, ones_like(base))
    for _ in range(8 * base.dtype.itemsize):
        result, exponent = result * where(exponent & 1, base, 1), exponent >> 1
        base = square(where(exponent > 0, base, 1))
    return result


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else ones_like(x)
    half = square(_whole_power(x, exponent // 2))
    return half * x if exponent % 2 else half


def maximum(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.MAX, x, y)


def minimum(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.MIN, x, y)


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Clamps x between two limits. An element that equals a limit keeps its gradient."""
    for limit, clamp in ((min, maximum), (max, minimum)):
        if limit is not None:
            a, b = broadcast_arrays(*promoted(x, limit))
            x = with_gradient(clamp(a, b), lambda g, y, a, b: (where(y == a, g, 0), where(y == a, 0, g)), a, b)
    return asarray(x)


def less(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.LT, x, y)


def less_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.LE, x, y)


def greater(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.LT, y, x)


def greater_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.LE, y, x)


def equal(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.EQ, x, y)


def not_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return ~equal(x, y)


def isnan(x: TensorLike) -> Tensor:
    return not_equal(x, x)


def isinf(x: TensorLike) -> Tensor:
    return abs(x) == math.inf


def isfinite(x: TensorLike) -> Tensor:
    return abs(x) < math.inf


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    a, b = promoted(x, y)
    wide = dtypes.arithmetic_type(a.dtype)
    operands = broadcast_arrays(_truth(condition), astype(a, wide), astype(b, wide))
    return astype(build(Elementwise(Fn.SELECT), *operands), a.dtype)


def bitwise_and(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.AND, x, y)


def bitwise_or(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.OR, x, y)


def bitwise_xor(x: TensorLike, y: TensorLike) -> Tensor:
    return elementwise(Fn.XOR, x, y)


def _shifted(fn: Fn, x: TensorLike, count: TensorLike) -> Tensor:
    """Shifts bits. As in NumPy, a count that is negative or past the type's width shifts every bit out."""
    a, b = promoted(x, count)
    require(a.dtype in dtypes.INTEGERS, f"a shift is not defined for {a.dtype}")
    width = 8 * a.dtype.itemsize
    if type(count) is int and 0 <= count < builtins.min(width, 32):
        return elementwise(fn, a, b)
    for part in (16,) * (width // 16) or (8,):  # In steps, since the chip holds 64 bits in 32.
        step = where((b < 0) | (b > part), part, b)
        a, b = elementwise(fn, a, step), where(b < 0, b, b - step)
    return a


def bitwise_left_shift(x: TensorLike, count: TensorLike) -> Tensor:
    return _shifted(Fn.SHL, x, count)


def bitwise_right_shift(x: TensorLike, count: TensorLike) -> Tensor:
    return _shifted(Fn.SHR, x, count)


def bitwise_invert(x: TensorLike) -> Tensor:
    x = asarray(x)
    return bitwise_xor(x, asarray(-1, x.dtype))


def _truth(x: TensorLike) -> Tensor:
    return astype(x, dtypes.bool_)


def logical_and(x: TensorLike, y: TensorLike) -> Tensor:
    return _truth(x) & _truth(y)


def logical_or(x: TensorLike, y: TensorLike) -> Tensor:
    return _truth(x) | _truth(y)


def logical_xor(x: TensorLike, y: TensorLike) -> Tensor:
    return _truth(x) ^ _truth(y)


def logical_not(x: TensorLike) -> Tensor:
    return ~_truth(x)


def matmul(x: TensorLike, y: TensorLike, *, dtype: Any = None) -> Tensor:
    """Multiplies matrices with accumulators of 32 bits or more, and rounds to `dtype`, by default the operands'."""
    a, b = promoted(asarray(x), asarray(y))
    return astype(wide_matmul(a, b), a.dtype if dtype is None else dtype)


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies matrices of one type, and leaves the result in the accumulators' type."""
    a, b = _with_one_depth(a, b)
    if a.ndim == 1:
        return squeeze(wide_matmul(expand_dims(a, 0), b), -min(b.ndim, 2))
    if b.ndim == 1:
        return squeeze(wide_matmul(a, expand_dims(b, 1)), -1)
    operands = (astype(t, dtypes.int8) if t.dtype == dtypes.bool_ else t for t in (a, b))
    return build(MatMul(), *matmul_operands(*operands))


def matmul_operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Gives two stacks of matrices the same leading axes and the same K."""
    a, b = _with_one_depth(a, b)
    batch = broadcast_shapes(a.raw_shape[:-2], b.raw_shape[:-2])
    return broadcast_to(a, batch + a.raw_shape[-2:]), broadcast_to(b, batch + b.raw_shape[-2:])


def _with_one_depth(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    inner = (*a.raw_shape[-1:], *b.raw_shape[-2:][:1])
    if len(inner) < 2 or inner[0] != inner[1]:
        message = f"cannot multiply matrices {a.type} and {b.type}: the inner sizes must be equal"
        require(len(inner) == 2, message)
        depth = common_size(inner, message)
        a = with_shape(a, replace_axis(a.raw_shape, a.ndim - 1, depth), message)
        b = with_shape(b, replace_axis(b.raw_shape, builtins.max(b.ndim - 2, 0), depth), message)
    return a, b
