"""Elementwise functions and the matrix product: promotion and broadcasting around the primitives."""

import builtins
import math
from functools import reduce

from tandem.compiler import dtypes
from tandem.compiler.dtypes import DType
from tandem.compiler.elementwise import MEANINGS, Fn
from tandem.compiler.primitives import Elementwise, MatMul, require
from tandem.compiler.rewrites import uniform_value
from tandem.compiler.symbolic import Expr
from tandem.functions.creation import TensorLike, asarray, astype, build, ones_like
from tandem.functions.shapes import broadcast_arrays, broadcast_shapes, broadcast_to, expand_dims, squeeze
from tandem.runner import host_array
from tandem.tensor import Tensor

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_or",
    "bitwise_xor",
    "ceil",
    "clip",
    "divide",
    "equal",
    "erf",
    "exp",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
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
    "reciprocal",
    "remainder",
    "rsqrt",
    "sign",
    "sqrt",
    "square",
    "subtract",
    "tanh",
    "where",
]  # fmt: skip


def promoted(*values: TensorLike, real: bool = False) -> list[Tensor]:
    """Tensors of one type. Python numbers and sizes take that of the tensors beside them, if it is of their kind."""
    weak = [type(value) in (bool, int, float) or isinstance(value, Expr) for value in values]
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


def _call(fn: Fn, *values: TensorLike) -> Tensor:
    meaning = MEANINGS[fn]
    operands = promoted(*values, real=dtypes.int32 not in meaning.types)
    dtype = operands[0].dtype
    wide = dtypes.int32 if dtype == dtypes.bool_ and dtype not in meaning.types else dtypes.arithmetic_type(dtype)
    result = build(Elementwise(fn), *broadcast_arrays(*(astype(x, wide) for x in operands)))
    return result if meaning.compares else astype(result, dtype)


def widened(x: TensorLike) -> tuple[Tensor, DType]:
    """A float tensor to compute with, and the type that the result should be rounded to, once, at the end."""
    (x,) = promoted(x, real=True)
    return astype(x, dtypes.arithmetic_type(x.dtype)), x.dtype


def abs(x: TensorLike) -> Tensor:
    return _call(Fn.ABS, x)


def negative(x: TensorLike) -> Tensor:
    return _call(Fn.NEG, x)


def sign(x: TensorLike) -> Tensor:
    one = ones_like(x)
    return where(greater(x, 0), one, where(less(x, 0), -one, x))


def floor(x: TensorLike) -> Tensor:
    x = asarray(x)
    return _call(Fn.FLOOR, x) if x.dtype in dtypes.FLOATS else asarray(x)


def ceil(x: TensorLike) -> Tensor:
    return -floor(negative(x))


def square(x: TensorLike) -> Tensor:
    return multiply(x, x)


def reciprocal(x: TensorLike) -> Tensor:
    return divide(1, x)


def sqrt(x: TensorLike) -> Tensor:
    return _call(Fn.SQRT, x)


def rsqrt(x: TensorLike) -> Tensor:
    return _call(Fn.RSQRT, x)


def exp(x: TensorLike) -> Tensor:
    return _call(Fn.EXP, x)


def log(x: TensorLike) -> Tensor:
    return _call(Fn.LOG, x)


def tanh(x: TensorLike) -> Tensor:
    return _call(Fn.TANH, x)


def erf(x: TensorLike) -> Tensor:
    return _call(Fn.ERF, x)


def add(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.ADD, x, y)


def subtract(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.SUB, x, y)


def multiply(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.MUL, x, y)


def divide(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.DIV, x, y)


def floor_divide(x: TensorLike, y: TensorLike) -> Tensor:
    """For integers, `x // 0` is 0."""
    a, b = promoted(x, y)
    if a.dtype not in dtypes.FLOATS:
        return _call(Fn.FLOOR_DIV, a, b)
    (a, dtype), (b, _) = widened(a), widened(b)
    rest = _call(Fn.FMOD, a, b)
    whole = floor((a - rest) / b + 0.5)  # The quotient is a whole number, but for rounding.
    return astype(where(b == 0, a / b, where(_opposed(rest, b), whole - 1, whole)), dtype)


def remainder(x: TensorLike, y: TensorLike) -> Tensor:
    """Has the sign of `y`. For integers, `x % 0` is 0."""
    a, b = promoted(x, y)
    if a.dtype not in dtypes.FLOATS:
        return where(b == 0, b, a - a // b * b)
    (a, dtype), (b, _) = widened(a), widened(b)
    rest = _call(Fn.FMOD, a, b)
    return astype(where(_opposed(rest, b), rest + b, rest), dtype)


def _opposed(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def pow(x: TensorLike, y: TensorLike) -> Tensor:
    given = uniform_value(asarray(y).node)
    exponent = math.nan if given is None else float(given)
    a, b = broadcast_arrays(*promoted(x, y))
    if a.dtype not in dtypes.FLOATS:
        require(
            exponent >= 0, "a power of integers needs a constant exponent that is not negative; cast to float first"
        )
        return _whole_power(a, int(exponent))
    (a, dtype), (b, _) = widened(a), widened(b)
    if exponent.is_integer() and builtins.abs(exponent) <= 64:
        result = _whole_power(a, int(exponent)) if exponent >= 0 else 1 / _whole_power(a, -int(exponent))
    elif builtins.abs(exponent) == 0.5:
        result = sqrt(a) if exponent > 0 else rsqrt(a)
    else:
        magnitude = where((b == 0) | (abs(a) == 1), 1, exp(b * log(abs(a))))
        whole, even = floor(b) == b, floor(b * 0.5) == b * 0.5
        result = where(a < 0, where(whole, where(even, magnitude, -magnitude), math.nan), magnitude)
    return astype(result, dtype)


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else ones_like(x)
    half = square(_whole_power(x, exponent // 2))
    return half * x if exponent % 2 else half


def maximum(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.MAX, x, y)


def minimum(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.MIN, x, y)


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    x = x if min is None else maximum(x, min)
    return asarray(x) if max is None else minimum(x, max)


def less(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.LT, x, y)


def less_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.LE, x, y)


def greater(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.LT, y, x)


def greater_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.LE, y, x)


def equal(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.EQ, x, y)


def not_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return ~equal(x, y)


def isnan(x: TensorLike) -> Tensor:
    return not_equal(x, x)


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    a, b = promoted(x, y)
    wide = dtypes.arithmetic_type(a.dtype)
    operands = broadcast_arrays(_truth(condition), astype(a, wide), astype(b, wide))
    return astype(build(Elementwise(Fn.SELECT), *operands), a.dtype)


def bitwise_and(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.AND, x, y)


def bitwise_or(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.OR, x, y)


def bitwise_xor(x: TensorLike, y: TensorLike) -> Tensor:
    return _call(Fn.XOR, x, y)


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


def matmul(x: TensorLike, y: TensorLike) -> Tensor:
    a, b = promoted(asarray(x), asarray(y))
    fits = a.ndim > 0 and b.ndim > 0 and a.shape[-1] == b.shape[-min(b.ndim, 2)]
    require(fits, f"cannot multiply matrices {a.node.type} and {b.node.type}: the inner sizes must be equal")
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -min(b.ndim, 2))
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    operands = (astype(t, dtypes.int8) if t.dtype == dtypes.bool_ else t for t in (a, b))
    return astype(build(MatMul(), *(broadcast_to(t, batch + t.shape[-2:]) for t in operands)), a.dtype)
