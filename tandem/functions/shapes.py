"""Views, joins and indexing."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tandem.compiler import dtypes
from tandem.compiler.primitives import Broadcast, Concat, Gather, Permute, Reshape, Shape, Slice, replace_axis, require
from tandem.compiler.symbolic import Expr, Size, ceil_div, exact_quotient, excess, lowest, maximum, minimum, product
from tandem.errors import ProgramError
from tandem.functions.creation import TensorLike, as_shape, as_size, asarray, astype, build, full
from tandem.tensor import Tensor

__all__ = [
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "pad",
    "permute_dims",
    "reshape",
    "squeeze",
    "stack",
    "swapaxes",
    "take",
    "transpose",
]


def as_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for a tensor with {rank} axes")
    return operator.index(axis) % rank


def as_axes(axes: int | Iterable[int] | None, rank: int) -> list[int]:
    listed = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    result = [as_axis(axis, rank) for axis in listed]
    require(len(set(result)) == len(result), f"axes {axes} name one axis twice")
    return result


def reshape(x: TensorLike, shape: Size | Iterable[Size]) -> Tensor:
    x, shape = asarray(x), as_shape(shape)
    if shape.count(-1) == 1:
        free = shape.index(-1)
        rest = exact_quotient(x.size, product(replace_axis(shape, free)))
        if rest is None:
            raise ProgramError(f"cannot reshape {x.node.type} to {list(shape)}")
        shape = replace_axis(shape, free, rest)
    return x if shape == x.shape else build(Reshape(shape), x)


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


def matrix_transpose(x: TensorLike) -> Tensor:
    return swapaxes(x, -2, -1)


def expand_dims(x: TensorLike, axis: int | Sequence[int] = 0) -> Tensor:
    x = asarray(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = as_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if i in new else next(old) for i in range(rank)])


def squeeze(x: TensorLike, axis: int | Iterable[int] | None = None) -> Tensor:
    x = asarray(x)
    axes = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else as_axes(axis, x.ndim)
    require(all(x.shape[i] == 1 for i in axes), f"cannot squeeze axis {axis} of {x.node.type}")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in axes])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = set(column) - {1}
        if len(sizes) > 1:
            dynamic = any(isinstance(size, Expr) for size in sizes)
            hint = "; the sizes must always be equal, so give equal axes one td.Dim, or --dim NAME=OTHER" * dynamic
            raise ProgramError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast{hint}")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcast_to(x: TensorLike, shape: Size | Iterable[Size]) -> Tensor:
    x, shape = asarray(x), as_shape(shape)
    return x if shape == x.shape else build(Broadcast(shape), x)


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    tensors = [asarray(x) for x in arrays]
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return [broadcast_to(x, shape) for x in tensors]


def concat(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    tensors = [asarray(x) for x in arrays]
    require(bool(tensors), "concat needs at least one tensor")
    dtype = tensors[0].dtype
    for x in tensors:
        dtype = dtypes.promote(dtype, x.dtype)
    return build(Concat(as_axis(axis, tensors[0].ndim)), *(astype(x, dtype) for x in tensors))


def stack(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    return concat([expand_dims(x, axis) for x in arrays], axis)


def pad(x: TensorLike, widths: Sequence[tuple[Size, Size]], value: TensorLike = 0) -> Tensor:
    """Adds `(before, after)` elements of a constant value to each axis."""
    tensor = asarray(x)
    require(len(widths) == tensor.ndim, f"pad needs one (before, after) for each of the {tensor.ndim} axes")
    for axis, pair in enumerate(widths):
        before, after = (full(replace_axis(tensor.shape, axis, width), value, tensor.dtype) for width in pair)
        tensor = concat([part for part in (before, tensor, after) if part is tensor or part.shape[axis] != 0], axis)
    return tensor


def flip(x: TensorLike, axis: int | Iterable[int] | None = None) -> Tensor:
    tensor = asarray(x)
    for i in as_axes(axis, tensor.ndim):
        tensor = slice_axis(tensor, i, slice(None, None, -1))
    return tensor


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    x, indices = asarray(x), asarray(indices)
    if axis is None:
        x, axis = reshape(x, -1), 0
    if indices.dtype in dtypes.INTEGERS and indices.dtype != dtypes.int32:
        indices = astype(indices, dtypes.int64)
    return build(Gather(as_axis(axis, x.ndim)), x, indices)


def slice_axis(x: Tensor, axis: int, window: slice) -> Tensor:
    """Python's slicing, with bounds that may be dynamic sizes."""
    size = x.shape[axis]
    step = 1 if window.step is None else int(as_size(window.step))
    require(step != 0, "a slice needs a step that is not 0")

    def position(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        bound = as_size(bound)
        return as_size(bound + size if bound < 0 else bound)

    if step > 0:
        start = maximum(position(window.start, 0), 0)
        span = minimum(position(window.stop, size), size) - start
    else:
        start = minimum(position(window.start, size), size - 1)
        span = start - maximum(position(window.stop, -1), -1)
    length = ceil_div(excess(span), abs(step))
    return build(Slice(axis, start if length != 0 else 0, step if length not in (0, 1) else 1, length), x)


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`: integers, slices, None, an ellipsis, and at most one integer tensor."""
    items = list(key) if isinstance(key, tuple) else [key]
    consumed = sum(item is not None and item is not Ellipsis for item in items)
    require(consumed <= x.ndim, f"too many indices for {x.node.type}")
    require(sum(item is Ellipsis for item in items) <= 1, "an index can have only one ellipsis")
    picks = [i for i, item in enumerate(items) if not (item is None or item is Ellipsis or isinstance(item, slice))]
    tensors = [i for i in picks if not _is_position(items[i])]
    require(
        not tensors or (len(tensors) == 1 and picks == list(range(picks[0], picks[-1] + 1))),
        "an index can hold one tensor, with any integers next to it; use td.take for each axis in turn",
    )
    axis = 0
    for item in items:
        if item is None:
            x, axis = expand_dims(x, axis), axis + 1
        elif item is Ellipsis:
            axis += _skipped(items, x, axis)
        elif isinstance(item, slice):
            x, axis = slice_axis(x, axis, item), axis + 1
        elif _is_position(item):
            x = pick(x, axis, as_size(item))
        else:
            item = asarray(item)
            x, axis = take(x, item, axis), axis + item.ndim
    return x


def _is_position(item: Any) -> bool:
    return isinstance(item, Expr) or (hasattr(item, "__index__") and not getattr(item, "ndim", 0))


def _skipped(items: Sequence[Any], x: Tensor, axis: int) -> int:
    after = items[next(i for i, item in enumerate(items) if item is Ellipsis) + 1 :]
    return x.ndim - axis - sum(item is not None for item in after)


def pick(x: Tensor, axis: int, position: Size) -> Tensor:
    """One position along an axis: a view if it is sure to exist, else a gather, which checks it as the program runs."""
    size = x.shape[axis]
    for start in (position, position + size):
        if lowest(start) >= 0 and lowest(size - 1 - start) >= 0 and (start is position or position < 0):
            return squeeze(build(Slice(axis, start, 1, 1), x), axis)
    dynamic = isinstance(size, Expr) or isinstance(position, Expr)
    require(dynamic, f"index {position} is out of range for an axis of size {size}")
    return take(x, position, axis)
