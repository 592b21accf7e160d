"""Functions that reshape, permute, broadcast, concatenate and pad."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import (
    Broadcast,
    Concat,
    Permute,
    Reshape,
    Shape,
    Slice,
    Update,
    replace_axis,
    require,
)
from tandem.compiler.ir.symbolic import Expr, Size, exact_quotient, product, total, vmax
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.ir.unbacked import unbacked
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, as_shape, asarray, astype, build, full
from tandem.functions.shape_guards import common_shape, common_size, with_shape

__all__ = [
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flatten",
    "flip",
    "hstack",
    "matrix_transpose",
    "moveaxis",
    "pad",
    "permute_dims",
    "reshape",
    "squeeze",
    "stack",
    "swapaxes",
    "tile",
    "transpose",
    "vstack",
]


def as_axis(axis: int, rank: int) -> int:
    require(isinstance(axis, Integral), f"an axis must be an integer, not {axis!r}")
    require(-rank <= axis < rank, f"axis {axis} is out of range for a tensor with {rank} axes")
    return operator.index(axis) % rank


def as_axes(axes: int | Iterable[int] | None, rank: int) -> list[int]:
    listed = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    require(not isinstance(axes, Tensor), "an axis is an integer, not a tensor; td.maximum and td.minimum compare two")
    result = [as_axis(axis, rank) for axis in listed]
    require(len(set(result)) == len(result), f"axes {axes} name one axis twice")
    return result


def reshape(x: TensorLike, shape: Size | Iterable[Size]) -> Tensor:
    tensor, shape = asarray(x), (given := as_shape(shape))
    if given.count(-1) == 1:
        known = product(replace_axis(given, free := given.index(-1)))
        require(known != 0, f"cannot reshape {tensor.type} to {list(given)}")
        rest = exact_quotient(tensor.raw_size, known)
        shape = replace_axis(given, free, tensor.raw_size // known if rest is None else rest)
    if shape == tensor.raw_shape:
        return tensor
    if (count := product(shape)) != tensor.raw_size:
        message = f"cannot reshape {tensor.type} to {list(given)}"
        tensor = with_shape(build(Reshape((tensor.raw_size,)), tensor), (count,), message)
    return build(Reshape(shape), tensor)


def flatten(x: TensorLike, start: int = 0, end: int = -1) -> Tensor:
    """Joins the axes from `start` to `end`, both included, into one."""
    x = _with_rank(asarray(x), 1)
    start, end = as_axis(start, x.ndim), as_axis(end, x.ndim) + 1
    return reshape(x, (*x.raw_shape[:start], product(x.raw_shape[start:end]), *x.raw_shape[end:]))


def permute_dims(x: TensorLike, axes: Iterable[int]) -> Tensor:
    x = asarray(x)
    return build(Permute(tuple(as_axes(axes, x.ndim))), x)


def transpose(x: TensorLike, axes: Iterable[int] | None = None) -> Tensor:
    x = asarray(x)
    return permute_dims(x, reversed(range(x.ndim)) if axes is None else axes)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    x = asarray(x)
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return permute_dims(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: TensorLike, source: int, destination: int) -> Tensor:
    x = asarray(x)
    order = list(range(x.ndim))
    order.insert(as_axis(destination, x.ndim), order.pop(as_axis(source, x.ndim)))
    return permute_dims(x, order)


def matrix_transpose(x: TensorLike) -> Tensor:
    return swapaxes(x, -2, -1)


def expand_dims(x: TensorLike, axis: int | Sequence[int] = 0) -> Tensor:
    x = asarray(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = as_axes(axis, rank), iter(x.raw_shape)
    return reshape(x, [1 if i in new else next(old) for i in range(rank)])


def squeeze(x: TensorLike, axis: int | Iterable[int] | None = None) -> Tensor:
    x = asarray(x)
    axes = [i for i, size in enumerate(x.raw_shape) if size == 1] if axis is None else as_axes(axis, x.ndim)
    shape = tuple(1 if i in axes else size for i, size in enumerate(x.raw_shape))
    x = with_shape(x, shape, f"cannot squeeze axis {axis} of {x.type}")
    return reshape(x, [size for i, size in enumerate(x.raw_shape) if i not in axes])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = set(column) - {1}
        if len(sizes) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            sizes = {common_size(sizes, f"shapes {listed} do not broadcast{_broadcast_hint(*sizes)}")}
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def _broadcast_hint(*sizes: Size) -> str:
    if unbacked(*sizes):
        return " (a slice by tensors may be cut short, and td.narrow takes one of a fixed length)"
    if any(isinstance(size, Expr) for size in sizes):
        return " (a dynamic axis is never stretched, even where its size is 1)"
    return ""


def broadcast_to(x: TensorLike, shape: Size | Iterable[Size]) -> Tensor:
    x, shape = asarray(x), as_shape(shape)
    if shape != x.raw_shape and x.ndim <= len(shape):
        pairs = zip(x.raw_shape, shape[len(shape) - x.ndim :], strict=True)
        if (fitting := tuple(1 if size == 1 else wanted for size, wanted in pairs)) != x.raw_shape:
            x = with_shape(x, fitting, f"cannot broadcast {x.type} to {list(shape)}{_broadcast_hint(*x.raw_shape)}")
    return x if shape == x.raw_shape else build(Broadcast(shape), x)


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    tensors = [asarray(x) for x in arrays]
    shape = broadcast_shapes(*(x.raw_shape for x in tensors))
    return [broadcast_to(x, shape) for x in tensors]


def concat(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    tensors = [asarray(x) for x in arrays]
    require(bool(tensors), "concat needs at least one tensor")
    dtype = tensors[0].dtype
    for x in tensors:
        dtype = dtypes.promote(dtype, x.dtype)
    axis = as_axis(axis, tensors[0].ndim)
    if len(others := {replace_axis(x.raw_shape, axis, 0) for x in tensors}) > 1:
        message = f"cannot join {[x.type for x in tensors]} along axis {axis}"
        require(all(x.ndim == tensors[0].ndim for x in tensors), message)
        shape = common_shape(others, message)
        tensors = [with_shape(x, replace_axis(shape, axis, x.raw_shape[axis]), message) for x in tensors]
    return build(Concat(axis), *(astype(x, dtype) for x in tensors))


def stack(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    return concat([expand_dims(x, axis) for x in arrays], axis)


def vstack(arrays: Iterable[TensorLike]) -> Tensor:
    return concat([_with_rank(asarray(x), 2) for x in arrays])


def hstack(arrays: Iterable[TensorLike]) -> Tensor:
    tensors = [_with_rank(asarray(x), 1) for x in arrays]
    return concat(tensors, int(any(x.ndim > 1 for x in tensors)))


def _with_rank(x: Tensor, least: int) -> Tensor:
    return reshape(x, (1,) * (least - x.ndim) + x.raw_shape)


def tile(x: TensorLike, repetitions: Size | Iterable[Size]) -> Tensor:
    counts = as_shape(repetitions)
    tensor = _with_rank(asarray(x), len(counts))
    pairs = list(zip((1,) * (tensor.ndim - len(counts)) + counts, tensor.raw_shape, strict=True))
    spread = broadcast_to(
        reshape(tensor, [n for size in tensor.raw_shape for n in (1, size)]), [n for x in pairs for n in x]
    )
    return reshape(spread, map(product, pairs))


def pad(x: TensorLike, widths: Size | Sequence[Any], value: TensorLike = 0) -> Tensor:
    """Adds `(before, after)` elements of a constant value to each axis. One pair, or one width, serves them all."""
    widths = unwrap(widths)
    tensor = asarray(x)
    given: list[Any] = list(widths) if isinstance(widths, Iterable) else [widths, widths]
    pairs = [as_shape(pair) for pair in (given if all(isinstance(p, Iterable) for p in given) else [given])]
    pairs = pairs * tensor.ndim if len(pairs) == 1 else pairs
    fits = len(pairs) == tensor.ndim and all(len(pair) == 2 and min(map(vmax, pair)) >= 0 for pair in pairs)
    require(fits, f"pad needs one (before, after), not negative, for each of the {tensor.ndim} axes")
    room = full([size + total(pair) for size, pair in zip(tensor.raw_shape, pairs, strict=True)], value, tensor.dtype)
    return build(Update(tuple(before for before, _ in pairs), (1,) * tensor.ndim), room, tensor)


def flip(x: TensorLike, axis: int | Iterable[int] | None = None) -> Tensor:
    tensor = asarray(x)
    for i in as_axes(axis, tensor.ndim):
        tensor = build(Slice(i, tensor.raw_shape[i] - 1, -1, tensor.raw_shape[i]), tensor)
    return tensor


def diagonal(x: Tensor, first: int, second: int) -> Tensor:
    """Takes the diagonal of two axes of equal size, and makes it the last axis."""
    x, size = (
        permute_dims(x, [*(i for i in range(x.ndim) if i not in (first, second)), first, second]),
        x.raw_shape[first],
    )
    square = pad(reshape(x, (*x.raw_shape[:-2], size * size)), [*[(0, 0)] * (x.ndim - 2), (0, size)])
    return squeeze(build(Slice(x.ndim - 1, 0, 1, 1), reshape(square, (*x.raw_shape[:-2], size, size + 1))), -1)
