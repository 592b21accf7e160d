"""Moves elements about: padding in every mode, scatters with any reduction, and blocks of space and depth."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.shape_values import ShapeValues
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, positive_part, vmax
from tandem.compiler.ir.unbacked import clamped
from tandem.frontend.sorting import argsort
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.functions.indexing import along
from tandem.functions.shapes import as_axis


def _reflected(places: Tensor, size: Size) -> Tensor:
    places = places % (period := maximum(2 * size - 2, 1))
    return F.minimum(places, period - places)


SOURCES: dict[str, Callable[[Tensor, Size], Tensor]] = {
    "edge": lambda places, size: F.clip(places, 0, size - 1),
    "reflect": _reflected,
    "symmetric": lambda places, size: F.minimum(places % (2 * size), (-1 - places) % (2 * size)),
    "wrap": lambda places, size: places % size,
}
"""For each padding mode, this maps a position outside an axis to the position that it reads."""


def padded(x: Tensor, widths: Sequence[tuple[Size, Size]], mode: str = "constant", value: TensorLike = 0) -> Tensor:
    """Pads a tensor in a mode. `widths` has (before, after) for each axis, and a negative width crops."""
    require(mode == "constant" or mode in SOURCES, f"there is no padding mode {mode!r}")
    added = [(positive_part(before), positive_part(after)) for before, after in widths]
    cuts = [(positive_part(-before), positive_part(-after)) for before, after in widths]
    if mode == "constant":
        return _cut(F.pad(x, added, value) if any(pair != (0, 0) for pair in added) else x, cuts)
    x = _cut(x, cuts)
    for axis, (before, after) in enumerate(added):
        if (before, after) != (0, 0):
            x = F.take(x, SOURCES[mode](F.arange(-before, x.raw_shape[axis] + after), x.raw_shape[axis]), axis)
    return x


def _cut(x: Tensor, cuts: Sequence[tuple[Size, Size]]) -> Tensor:
    for axis, (before, after) in enumerate(cuts):
        x = x if (before, after) == (0, 0) else F.narrow(x, axis, before, x.raw_shape[axis] - before - after)
    return x


def scattered_mean(x: Tensor, key: Any, values: Tensor, *, with_own: bool = True) -> Tensor:
    """Each element that the key names becomes the mean of its values, which for integers is rounded down."""
    wide = F.astype(x, dtypes.arithmetic_type(x.dtype))
    counts = F.updated(F.full(x.raw_shape, int(with_own), wide.dtype), key, 1, add=True)
    sums = F.updated(wide if with_own else F.zeros_like(wide), key, values, add=True)
    return F.astype(F.where(counts == 0, wide, sums / counts if x.dtype in dtypes.FLOATS else sums // counts), x.dtype)


def scattered(x: Tensor, key: Any, values: Tensor, combine: Callable[[Tensor, Tensor], Tensor] | None) -> Tensor:
    """A copy of x in which `combine` takes each of the values into `x[key]`. With None they replace it."""
    if combine in (None, F.add):
        return F.updated(x, key, values, add=combine is not None)
    places, flat = F.reshape(F.arange(x.raw_size), x.raw_shape)[key], F.flatten(x)
    places, values = F.flatten(places), F.flatten(F.broadcast_to(values, places.raw_shape))
    order = argsort(places)
    places, values = places[order], values[order]
    for bit in range(max(vmax(places.raw_size) - 1, 0).bit_length()):  # The last of each run ends with all of the run.
        earlier = F.maximum(shifted := F.arange(places.raw_size) - (1 << bit), 0)
        values = F.where((shifted >= 0) & (places[earlier] == places), combine(values[earlier], values), values)
    return F.reshape(F.updated(flat, places, combine(flat[places], values)), x.raw_shape)


def coordinates(indices: Tensor, batch_axes: int = 0) -> tuple[Tensor, ...]:
    """The last axis of the indices as a key."""
    columns = F.unstack(indices, axis=-1)
    return (*along(columns[0], indices.ndim)[:batch_axes], *columns)


def reversed_sequences(x: Tensor, lengths: Tensor, time: int, batch: int) -> Tensor:
    """Reverses the start of each sequence of a batch, up to its length."""
    order = [time, batch, *(axis for axis in range(x.ndim) if axis not in (time, batch))]
    x = F.permute_dims(x, order)
    steps = F.arange(x.raw_shape[0])[:, None]
    x = x[F.where(steps < lengths, lengths - 1 - steps, steps), F.arange(x.raw_shape[1])]
    return F.permute_dims(x, [order.index(axis) for axis in range(x.ndim)])


def running(
    scan: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, *, start: float, reverse: bool, exclusive: bool
) -> Tensor:
    """Scans an axis from either end. An exclusive scan begins with `start`, and leaves out each element itself."""
    axis = as_axis(axis, x.ndim)
    flipped = [axis] if reverse else []
    y = scan(F.flip(x, flipped), axis)
    if exclusive:
        y = padded(y, [(1, -1) if i == axis else (0, 0) for i in range(x.ndim)], value=start)
    return F.astype(F.flip(y, flipped), x.dtype)


def counted_range(start: Tensor, limit: Tensor, delta: Tensor, known: ShapeValues) -> Tensor:
    """The numbers from `start` up to `limit` in steps of `delta`, whose count must follow from constants and sizes."""

    def value(x: Tensor) -> Any:
        return known(x.node).item()

    require((step := value(delta)) != 0, "its step is 0")
    if start.dtype in dtypes.FLOATS:
        count: Size = max(math.ceil((float(value(limit)) - float(value(start))) / float(step)), 0)
    else:
        length = value(limit - start)
        count = ceil_div(clamped(length if step > 0 else -length), abs(int(step)))
    wide = dtypes.arithmetic_type(start.dtype)
    return F.astype(F.arange(count, dtype=wide) * step + F.astype(F.reshape(start, ()), wide), start.dtype)


def depth_to_space(x: Tensor, block: Sequence[int]) -> Tensor:
    """Turns [batch, *sizes, block × channels] into [batch, *(sizes × block), channels]."""
    (batch, *sizes, depth), axes = x.raw_shape, len(block)
    require(len(sizes) == axes and min(block) > 0, f"blocks of {list(block)} do not fit {x.type}")
    x = F.reshape(x, (batch, *sizes, *block, channels := depth // math.prod(block)))
    x = F.permute_dims(x, [0, *(1 + i + half for i in range(axes) for half in (0, axes)), -1])
    return F.reshape(x, (batch, *(size * step for size, step in zip(sizes, block, strict=True)), channels))


def space_to_depth(x: Tensor, block: Sequence[int]) -> Tensor:
    """The inverse of `depth_to_space`."""
    (batch, *sizes, channels), axes = x.raw_shape, len(block)
    require(len(sizes) == axes and min(block) > 0, f"blocks of {list(block)} do not fit {x.type}")
    pairs = [(size // step, step) for size, step in zip(sizes, block, strict=True)]
    x = F.reshape(x, (batch, *(size for pair in pairs for size in pair), channels))
    x = F.permute_dims(x, [0, *range(1, 2 * axes, 2), *range(2, 2 * axes + 1, 2), -1])
    return F.reshape(x, (batch, *(count for count, _ in pairs), math.prod(block) * channels))
