"""Reductions. Sums of floats are kept in float32 or wider, and sums of integers in 64 bits."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tandem.compiler.composites.axes import positions, reduce_axes
from tandem.compiler.composites.variadic_reduce import ArgExtreme, Moments, VariadicReduce
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.primitives import Elementwise, require
from tandem.compiler.ir.symbolic import Size, product, vmin
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import maximum, sqrt, where, widened
from tandem.functions.creation import TensorLike, asarray, astype, build, build_all, full_like, zeros_like
from tandem.functions.shapes import as_axes, as_axis, reshape

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "std", "sum", "var"]

Axes: TypeAlias = int | Iterable[int] | None


def _reduce(fn: Fn, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.ndim)
    return _with_axes(Tensor(reduce_axes(fn, x.node, axes)), x, axes, keepdims)


def _with_axes(result: Tensor, x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Gives a reduction of x a length of 1 along the reduced axes, if `keepdims` is set."""
    return reshape(result, [1 if i in axes else size for i, size in enumerate(x.raw_shape)]) if keepdims else result


def _count(x: Tensor, axis: Axes) -> Size:
    return product(x.raw_shape[i] for i in as_axes(axis, x.ndim))


def sum(x: TensorLike, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    tensor = asarray(x, dtype)
    if dtype is None and tensor.dtype not in dtypes.FLOATS:
        tensor = astype(tensor, dtypes.uint64 if tensor.dtype in (dtypes.uint32, dtypes.uint64) else dtypes.int64)
    return _reduce_widened(Fn.ADD, tensor, axis, keepdims)


def in_arithmetic_type(x: Tensor) -> Tensor:
    """Casts to the type in which the graph adds and compares these values."""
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


def var_mean(
    x: TensorLike, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the variance and the mean, from one variadic reduction."""
    x, dtype = widened(x)
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    average, squares = build_all(VariadicReduce(Moments(), axes), x, zeros_like(x))
    variance = squares / maximum(asarray(_count(x, axes), x.dtype) - correction, 0)
    return astype(_with_axes(variance, x, axes, keepdims), dtype), astype(_with_axes(average, x, axes, keepdims), dtype)


def var(x: TensorLike, axis: Axes = None, *, correction: int = 0, keepdims: bool = False) -> Tensor:
    return var_mean(x, axis, correction=correction, keepdims=keepdims)[0]


def std(x: TensorLike, axis: Axes = None, *, correction: int = 0, keepdims: bool = False) -> Tensor:
    x, dtype = widened(x)
    return astype(sqrt(var(x, axis, correction=correction, keepdims=keepdims)), dtype)


def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Returns the maximum along axes. NaN wins, and the maximum of no floats is -inf."""
    return _reduce_widened(Fn.MAX, asarray(x), axis, keepdims)


def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce_widened(Fn.MIN, asarray(x), axis, keepdims)


def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return max(astype(astype(x, dtypes.bool_), dtypes.int32), axis, keepdims=keepdims) > 0


def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return ~any(~astype(x, dtypes.bool_), axis, keepdims=keepdims)


def extreme_with_index(fn: Fn, x: Tensor, axis: int | None, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the maximum or the minimum, and the first position that holds it, from one variadic reduction."""
    if axis is None:
        extreme, first = extreme_with_index(fn, reshape(x, (x.raw_size,)), 0)
    else:
        length = x.raw_shape[axis := as_axis(axis, x.ndim)]
        require(length != 0, "an empty axis has no largest or smallest element")
        op = VariadicReduce(ArgExtreme(fn, length), (axis,))
        extreme, first = build_all(op, in_arithmetic_type(x), Tensor(positions(x.raw_shape, axis)))
        if vmin(length) == 0:
            first = where(asarray(length) > 0, first, 0)
    axes = as_axes(axis, x.ndim)
    return _with_axes(astype(extreme, x.dtype), x, axes, keepdims), _with_axes(first, x, axes, keepdims)


def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns the first position of the maximum, or of NaN."""
    return extreme_with_index(Fn.MAX, asarray(x), axis, keepdims)[1]


def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return extreme_with_index(Fn.MIN, asarray(x), axis, keepdims)[1]
