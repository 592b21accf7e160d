"""Operators that give integers for integers. They are exact, where float32 would round beyond 2²⁴."""

from typing import Any

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.symbolic import product
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import signbit, widened
from tandem.functions.shapes import as_axes


def integer_mean(x: Tensor, axes: Any, *, keepdims: bool) -> Tensor:
    """The mean, rounded toward zero. Quotients and remainders are summed apart, since the plain sum could overflow."""
    x = x if x.dtype == dtypes.uint64 else F.astype(x, dtypes.int64)
    count = product(x.raw_shape[axis] for axis in as_axes(axes, x.ndim))
    wholes, rests = (F.sum(part, axes, keepdims=keepdims) for part in (x // count, x % count))
    floor = wholes + rests // count
    return F.where((floor < 0) & (rests % count != 0), floor + 1, floor)


def integer_sqrt(x: Tensor) -> Tensor:
    """The square root, rounded down. One Newton step takes the float's root to the answer, or to one above it."""
    root = F.astype(F.sqrt(F.astype(x, dtypes.float32)), x.dtype)
    root = (root + x // root) // 2
    return F.where(root > x // root, root - 1, root)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """A power in the base's type, whatever the exponent's. An integer result is rounded toward zero."""
    known = uniform_value(exponent.node)
    if base.dtype in dtypes.FLOATS:
        wide = base if exponent.dtype in dtypes.FLOATS else widened(base)[0]
        if exponent.dtype in dtypes.FLOATS or (known is not None and abs(known.item()) <= 2**24):
            return F.astype(F.pow(wide, exponent), base.dtype)
        size = F.pow(F.abs(wide), exponent)  # As a float, a large odd exponent would be even.
        return F.astype(F.where(signbit(wide) & (exponent % 2 != 0), -size, size), base.dtype)
    if known is not None and 0 <= known.item() < 2**31 and float(known.item()).is_integer():
        return F.pow(F.broadcast_arrays(base, exponent)[0], int(known.item()))
    if exponent.dtype not in dtypes.FLOATS:
        counts = F.astype(exponent, dtypes.int64) if exponent.dtype == dtypes.uint64 else exponent
        return F.astype(F.pow(base, counts), base.dtype)
    is_whole = F.floor(exponent) == exponent
    exact = F.pow(base, F.astype(F.where(is_whole, exponent, 0), base.dtype))
    # The chip refuses a float64 that it would round, so the exact cases are kept out of this one.
    rounded = F.pow(F.astype(F.where(is_whole, 1, base), dtypes.float64), F.where(is_whole, 0, exponent))
    return F.where(is_whole, exact, F.astype(rounded, base.dtype))


def scaled_by(x: Tensor, factor: float) -> Tensor:
    """Multiplies by a float attribute. Integers stay integers if it is a whole number."""
    if x.dtype in dtypes.FLOATS:
        return x * factor
    return x * F.asarray(int(factor), x.dtype) if float(factor).is_integer() else F.astype(x, dtypes.float64) * factor
