"""Reductions. Sums of floats are kept in float32 or wider, and sums of integers in 64 bits."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.primitives import Elementwise, Reduce, require
from tandem.compiler.ir.symbolic import Size, positive_part, product, vmin
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import isnan, sqrt, square, where, widened
from tandem.functions.creation import TensorLike, arange, asarray, astype, build, full_like
from tandem.functions.shapes import as_axes, as_axis, reshape

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "std", "sum", "var"]

Axes: TypeAlias = int | Iterable[int] | None


def _reduce(fn: Fn, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Neighbouring axes are reduced as one."""
    axes = as_axes(axis, x.ndim)
    result, end = x, x.ndim
    for i in reversed(range(x.ndim)):
        if i not in axes:
            end = i
        elif i - 1 not in axes:
            shape = result.shape
            result = build(Reduce(fn, i), reshape(result, (*shape[:i], product(shape[i:end]), *shape[end:])))
    return reshape(result, [1 if i in axes else size for i, size in enumerate(x.shape)]) if keepdims else result


def _count(x: Tensor, axis: Axes) -> Size:
    return product(x.shape[i] for i in as_axes(axis, x.ndim))


def sum(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    tensor = asarray(x, dtype)
    if dtype is None and tensor.dtype not in dtypes.FLOATS:
        tensor = astype(tensor, dtypes.uint64 if tensor.dtype in (dtypes.uint32, dtypes.uint64) else dtypes.int64)
    return _reduce_widened(Fn.ADD, tensor, axis, keepdims)


def in_arithmetic_type(x: Tensor) -> Tensor:
    """The same values, in a type that the graph can add and compare."""
    return astype(x, dtypes.int32 if x.dtype == dtypes.bool_ else dtypes.arithmetic_type(x.dtype))


def _reduce_widened(fn: Fn, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    result = _reduce(fn, in_arithmetic_type(x), axis, keepdims)
    wide = result.dtype
    if fn is not Fn.ADD and wide != x.dtype and wide not in dtypes.FLOATS and vmin(_count(x, axis)) == 0:
        result = build(Elementwise(fn), result, full_like(result, identity(fn, x.dtype), wide))
    return astype(result, x.dtype)


def mean(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    x, dtype = widened(x)
    return astype(sum(x, axis, keepdims=keepdims) / _count(x, axis), dtype)


def var(x: TensorLike, axis: Axes = None, *, correction: int = 0, keepdims: bool = False) -> Tensor:
    x, dtype = widened(x)
    squares = sum(square(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return astype(squares / positive_part(_count(x, axis) - correction), dtype)


def std(x: TensorLike, axis: Axes = None, *, correction: int = 0, keepdims: bool = False) -> Tensor:
    x, dtype = widened(x)
    return astype(sqrt(var(x, axis, correction=correction, keepdims=keepdims)), dtype)


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """NaN wins. The maximum of no floats is -inf."""
    return _reduce_widened(Fn.MAX, asarray(x), axis, keepdims)


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce_widened(Fn.MIN, asarray(x), axis, keepdims)


def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return max(astype(astype(x, dtypes.bool_), dtypes.int32), axis, keepdims=keepdims) > 0


def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return ~any(~astype(x, dtypes.bool_), axis, keepdims=keepdims)


def _first_extreme(fn: Fn, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(_first_extreme(fn, reshape(x, (x.size,)), 0, False), (1,) * (x.ndim * keepdims))
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    require(length != 0, "an empty axis has no largest or smallest element")
    found = x == _reduce_widened(fn, x, axis, keepdims=True)
    if x.dtype in dtypes.FLOATS:
        found |= isnan(x)
    positions = reshape(arange(length), (length,) + (1,) * (x.ndim - 1 - axis))
    first = min(where(found, positions, length), axis, keepdims=keepdims)
    return first if vmin(length) > 0 else where(asarray(length) > 0, first, 0)


def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the maximum, or of NaN."""
    return _first_extreme(Fn.MAX, asarray(x), axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _first_extreme(Fn.MIN, asarray(x), axis, keepdims)
