"""Reading and writing by index: slices, integer tensors and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import Gather, Scatter, Shape, Slice, Update, replace_axis, require
from tandem.compiler.ir.symbolic import Expr, Size, ceil_div, maximum, minimum, product
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.ir.unbacked import clamped, is_never_negative, unbacked
from tandem.errors import ProgramError, user_line
from tandem.frontend.scope import current_scope
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import where
from tandem.functions.creation import TensorLike, arange, as_size, asarray, astype, build, zeros
from tandem.functions.scans import cumsum
from tandem.functions.shape_guards import with_shape
from tandem.functions.shapes import as_axis, broadcast_arrays, broadcast_to, permute_dims, reshape
from tandem.functions.sizes import as_symbolic, structural_key, unbacked_size

__all__ = ["gather", "index", "narrow", "nonzero", "scatter", "scatter_add", "take", "take_along_axis", "updated"]


def _as_indices(indices: TensorLike) -> Tensor:
    tensor = asarray(indices, dtypes.int64 if isinstance(indices, list) and not indices else None)
    require(tensor.dtype in dtypes.INTEGERS, f"indices must be integers, not {tensor.dtype}")
    return tensor if tensor.dtype == dtypes.int32 else astype(tensor, dtypes.int64)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    x = asarray(x)
    if axis is None:
        x, axis = reshape(x, x.raw_size), 0
    return build(Gather(as_axis(axis, x.ndim), user_line()), x, _as_indices(indices))


def checked(indices: TensorLike, size: Size) -> Tensor:
    """Bounds-checks indices into an axis of this size, and makes negative ones count from its end."""
    indices = astype(indices if asarray(indices).dtype == dtypes.bool_ else _as_indices(indices), dtypes.int64)
    return where(indices < 0, indices + size, indices) + take(zeros(size, dtypes.int32), indices)


class _Window(NamedTuple):
    start: Size
    step: int
    length: Size


def _window(window: slice, size: Size) -> _Window:
    """Resolves a Python slice, whose bounds may be dynamic sizes or tensors."""
    step = 1 if window.step is None else int(as_size(window.step))
    require(step != 0, "a slice needs a step that is not 0")
    shift = int(step < 0)  # Going down, the bounds lie from -1 to size - 1.

    def position(bound: Any, default: Size) -> tuple[Size, bool]:
        """Returns a bound as a size, and whether it is sure to lie within the axis."""
        if bound is None:
            return default, True
        if isinstance(bound, Tensor) and current_scope():
            require(bound.dtype in dtypes.INTEGERS and not bound.ndim, f"a slice needs integers, not {bound.type}")
            known = as_symbolic(bound)
            if known is None or not (is_never_negative(known) or is_never_negative(-1 - known)):
                bound = astype(bound, dtypes.int64)
                return unbacked_size(where(bound < 0, bound + size, bound) + shift, size) - shift, True
            bound = known
        bound = as_size(bound)
        bound = bound if is_never_negative(bound) or bound >= 0 else bound + size
        return bound, bool(unbacked(bound)) and all(map(is_never_negative, (bound + shift, size - shift - bound)))

    if step > 0:
        (start, start_fits), (stop, stop_fits) = position(window.start, 0), position(window.stop, size)
        start = start if start_fits else maximum(start, 0)
        span = (stop if stop_fits else minimum(stop, size)) - start
    else:
        (start, start_fits), (stop, stop_fits) = position(window.start, size - 1), position(window.stop, -1)
        start = start if start_fits else minimum(start, size - 1)
        span = start - (stop if stop_fits else maximum(stop, -1))
    length = ceil_div(clamped(span), abs(step))
    return _Window(start if length != 0 else 0, step if length not in (0, 1) else 1, length)


def _cut(x: Tensor, axis: int, window: _Window) -> Tensor:
    return x if window == (0, 1, x.raw_shape[axis]) else build(Slice(axis, *window), x)


def slice_axis(x: Tensor, axis: int, window: slice) -> Tensor:
    return _cut(x, axis, _window(window, x.raw_shape[axis]))


def _sure_start(position: Any, length: Size, size: Size) -> Size | None:
    """Returns a position as a size, if `length` elements from it are sure to exist, and otherwise None."""
    known = as_symbolic(position) if isinstance(position, Tensor) else as_size(position)
    if known is None:
        return None
    start = known + size if is_never_negative(-1 - known) else known
    if is_never_negative(start) and is_never_negative(size - length - start):
        return start
    if any(isinstance(x, Expr) for x in (known, length, size)):
        return None
    raise ProgramError(f"index {known if start < 0 else known + length - 1} is out of range for an axis of size {size}")


def narrow(x: TensorLike, axis: int, start: TensorLike, length: Size) -> Tensor:
    """Takes `length` elements from `start`. Unlike a slice it is never cut short, so its shape is always known."""
    x = asarray(x)
    axis, length = as_axis(axis, x.ndim), as_size(length)
    if (first := _sure_start(start, length, x.raw_shape[axis])) is not None:
        return build(Slice(axis, first, 1, length), x)
    start = astype(_as_indices(start), dtypes.int64)
    return take(x, where(start < 0, start + x.raw_shape[axis], start) + arange(length), axis)


def nonzero(x: TensorLike) -> tuple[Tensor, ...]:
    """Returns the positions of the true elements, as a tensor for each axis. Their length is data-dependent."""
    x = asarray(x)
    require(x.ndim > 0, "nonzero needs a tensor with at least one axis")
    if (scope := current_scope()) is None:
        return tuple(map(asarray, np.nonzero(x.numpy())))
    if (key := ("nonzero", structural_key(x.node))) not in scope.memo:
        flat = reshape(astype(x, dtypes.bool_), x.raw_size)
        packed = updated(
            zeros(x.raw_size + 1, dtypes.int64), where(flat, cumsum(flat) - 1, x.raw_size), arange(x.raw_size)
        )
        scope.memo[key] = packed[: unbacked_size(flat.sum(), x.raw_size)]
    return tuple(scope.memo[key] // product(x.raw_shape[i + 1 :]) % size for i, size in enumerate(x.raw_shape))


@dataclass
class _Key:
    """A parsed index: a slice of each axis, then a reshape, then index tensors for some of the new axes."""

    windows: list[_Window]
    shape: list[Size]
    picks: dict[int, Tensor]
    together: bool
    """Whether the index tensors were adjacent. If not, their axes come first in the result, as in NumPy."""

    @staticmethod
    def of(key: Any, shape: Shape) -> "_Key":
        items = _spelled_out(list(key) if isinstance(key, tuple) else [key], shape)
        places = [i for i, item in enumerate(items) if not (item is None or isinstance(item, slice))]
        result = _Key([], [], {}, not places or places[-1] - places[0] == len(places) - 1)
        for item in items:
            if item is None:
                result.shape.append(1)
                continue
            size = shape[len(result.windows)]
            if isinstance(item, slice):
                result.windows.append(_window(item, size))
            elif not getattr(item, "ndim", 0) and (start := _sure_start(item, 1, size)) is not None:
                result.windows.append(_Window(start, 1, 1))
                continue
            else:
                result.windows.append(_Window(0, 1, size))
                result.picks[len(result.shape)] = _as_indices(item)
            result.shape.append(result.windows[-1].length)
        return result

    def region(self, x: Tensor) -> Tensor:
        for axis, window in enumerate(self.windows):
            x = _cut(x, axis, window)
        return reshape(x, self.shape)

    def merged(self, region: Tensor) -> tuple[Tensor, Tensor, int, list[int]]:
        """Returns the tensor with its indexed axes joined, the flat indices, that axis, and the order of the axes."""
        axis = min(self.picks) if self.together else 0
        others = [i for i in range(region.ndim) if i not in self.picks]
        order = [*others[:axis], *self.picks, *others[axis:]]
        sizes = [self.shape[i] for i in self.picks]
        (indices, *more), table = broadcast_arrays(*self.picks.values()), permute_dims(region, order)
        if more:
            indices = checked(self.picks[min(self.picks)], sizes[0])
            for pick, size in list(zip(self.picks.values(), sizes, strict=True))[1:]:
                indices = indices * size + checked(pick, size)
        return (
            reshape(table, (*table.raw_shape[:axis], product(sizes), *table.raw_shape[axis + len(sizes) :])),
            indices,
            axis,
            order,
        )


def _spelled_out(given: Sequence[Any], shape: Shape) -> list[Any]:
    """Expands an index to one item for each axis and each None. Masks become positions, and an ellipsis slices."""
    given = list(map(_as_item, given))
    widths = [x.ndim if _is_mask(x) else int(x is not None and x is not Ellipsis) for x in given]
    require(sum(widths) <= len(shape), f"too many indices for a tensor of shape {list(shape)}")
    require(sum(x is Ellipsis for x in given) <= 1, "an index can have only one ellipsis")
    items: list[Any] = []
    for item in given if any(x is Ellipsis for x in given) else [*given, Ellipsis]:
        if _is_mask(item):
            covered = shape[(axis := sum(x is not None for x in items)) : axis + item.ndim]
            item = with_shape(item, covered, f"a mask of shape {list(item.shape)} cannot index axes of {list(covered)}")
            items += nonzero(item)
        elif item is Ellipsis:
            items += [slice(None)] * (len(shape) - sum(widths))
        else:
            items.append(item)
    return items


def _as_item(item: Any) -> Any:
    if isinstance(item, list | tuple | range | bool) or (
        hasattr(item, "__array__") and not isinstance(item, np.integer)
    ):
        return asarray(item, dtypes.int64 if isinstance(item, list | tuple | range) and not item else None)
    return item


def _is_mask(item: Any) -> TypeGuard[Tensor]:
    return isinstance(item, Tensor) and item.dtype == dtypes.bool_


def index(x: TensorLike, key: Any) -> Tensor:
    """Returns `x[key]`, as in NumPy."""
    key = unwrap(key)
    x = asarray(x)
    parsed = _Key.of(key, x.raw_shape)
    region = parsed.region(x)
    if not parsed.picks:
        return region.copy()
    if all(pick.ndim == 0 for pick in parsed.picks.values()):
        for axis, pick in reversed(parsed.picks.items()):
            region = take(region, pick, axis)
        return region
    return take(*parsed.merged(region)[:3])


def updated(x: TensorLike, key: Any, value: TensorLike, *, add: bool = False) -> Tensor:
    """Returns a copy of x after `x[key] = value`, in which the last write wins, or after `numpy.add.at`."""
    key = unwrap(key)
    x = asarray(x)
    if add and x.dtype != (wide := dtypes.int32 if x.dtype == dtypes.bool_ else dtypes.arithmetic_type(x.dtype)):
        return astype(updated(astype(x, wide), key, asarray(value, x.dtype), add=True), x.dtype)
    value, mask = asarray(value, x.dtype), _as_item(key) if not isinstance(key, tuple) else None
    if _is_mask(mask) and mask.raw_shape == x.raw_shape[: mask.ndim] and value.raw_size == 1:
        value = reshape(value, ())
        return where(reshape(mask, mask.raw_shape + (1,) * (x.ndim - mask.ndim)), x + value if add else value, x)
    parsed = _Key.of(key, x.raw_shape)
    region = parsed.region(x)
    if parsed.picks:
        table, indices, axis, order = parsed.merged(region)
        values = _fitted(value, replace_axis(table.raw_shape, axis, *indices.raw_shape))
        values = reshape(values, replace_axis(table.raw_shape, axis, indices.raw_size))
        table = build(Scatter(axis, add, user_line()), table, reshape(indices, indices.raw_size), values)
        region = permute_dims(reshape(table, [region.raw_shape[i] for i in order]), np.argsort(order))
    else:
        region = region + _fitted(value, region.raw_shape) if add else _fitted(value, region.raw_shape)
    starts, steps, lengths = zip(*parsed.windows, strict=True) if x.ndim else ((), (), ())
    return build(Update(starts, steps), x, reshape(region, lengths))


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    """Broadcasts a value that is assigned, which may have more leading axes of size 1."""
    while value.ndim > len(shape) and value.raw_shape[0] == 1:
        value = reshape(value, value.raw_shape[1:])
    return broadcast_to(value, shape)


def along(indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Builds the index that pairs each of the indices with its own position on the other axes."""
    ramps = [reshape(arange(n), (n,) + (1,) * (indices.ndim - 1 - i)) for i, n in enumerate(indices.raw_shape)]
    return (*ramps[:axis], indices, *ramps[axis + 1 :])


def _elementwise_indices(x: Tensor, indices: TensorLike, axis: int) -> tuple[Tensor, int]:
    indices = _as_indices(indices)
    require(indices.ndim == x.ndim, f"the indices {indices.type} must have as many axes as {x.type}")
    return indices, as_axis(axis, x.ndim)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    x = asarray(x)
    indices, axis = _elementwise_indices(x, indices, axis)
    shape = [
        n if i == axis or m == 1 else m for i, (m, n) in enumerate(zip(x.raw_shape, indices.raw_shape, strict=True))
    ]
    return gather(
        broadcast_to(x, replace_axis(tuple(shape), axis, x.raw_shape[axis])), axis, broadcast_to(indices, shape)
    )


def gather(x: TensorLike, axis: int, indices: TensorLike) -> Tensor:
    """Gathers elements as `torch.gather` does, so the result has the shape of the indices."""
    x = asarray(x)
    return index(x, along(*_elementwise_indices(x, indices, axis)))


def scatter(x: TensorLike, axis: int, indices: TensorLike, values: TensorLike, *, add: bool = False) -> Tensor:
    """Returns a copy of x with the values where `gather` would read, as `torch.scatter` does."""
    x, values = asarray(x), asarray(values, asarray(x).dtype)
    indices, axis = _elementwise_indices(x, indices, axis)
    if values.ndim == indices.ndim:
        values = values[
            tuple(slice(None if m in (1, n) else n) for m, n in zip(values.raw_shape, indices.raw_shape, strict=True))
        ]
    return updated(x, along(indices, axis), values, add=add)


def scatter_add(x: TensorLike, axis: int, indices: TensorLike, values: TensorLike) -> Tensor:
    return scatter(x, axis, indices, values, add=True)
