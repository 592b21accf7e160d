"""Padding in every mode, and scatters with any reduction."""

from collections.abc import Callable, Sequence
from typing import Any

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, maximum, positive_part, vmax
from tandem.frontend.sorting import argsort
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike


def _reflected(places: Tensor, size: Size) -> Tensor:
    places = places % (period := maximum(2 * size - 2, 1))
    return F.minimum(places, period - places)


SOURCES: dict[str, Callable[[Tensor, Size], Tensor]] = {
    "edge": lambda places, size: F.clip(places, 0, size - 1),
    "reflect": _reflected,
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
