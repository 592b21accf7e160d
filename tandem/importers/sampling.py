"""Reading between the elements of a tensor: resizing it, and sampling it at a grid of points."""

import math
from collections.abc import Sequence
from itertools import product as combinations

from tandem import functions as F
from tandem.compiler.composites.resize import Filter, Points, Ratio, Resize
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, product
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import promoted, widened
from tandem.functions.creation import TensorLike, build


def nearest(x: Tensor, axis: int, points: Points, rounding: str) -> Tensor:
    return build(Resize(axis, points, rounding), x)


def filtered(x: Tensor, axis: int, points: Points, kernel: Filter, stretch: Ratio, *, within: bool) -> Tensor:
    """Resizes an axis with a filter that is `stretch` times as wide. With `within`, it gives no weight past an end."""
    (x,) = promoted(x, real=True)
    return F.astype(build(Resize(axis, points, kernel, stretch, excludes_outside=within), x), x.dtype)


def _mirrored(x: Tensor, low: TensorLike, span: TensorLike) -> Tensor:
    rest = F.abs(x - low) % (period := F.maximum(2 * F.asarray(span, x.dtype), 1))
    return F.add(F.where(F.asarray(span) > 0, F.minimum(rest, period - rest), 0), low)


def _taps(
    grid: Tensor, size: Size, kernel: Filter | None, padding: str, *, corners: bool
) -> Sequence[tuple[Tensor, Tensor]]:
    """The places along one axis that each point reads, with their weights."""

    def held(at: Tensor) -> Tensor:
        if padding == "reflection":
            at = _mirrored(at, 0, size - 1) if corners else _mirrored(at, -0.5, size)
        return at if padding == "zeros" else F.clip(at, 0, size - 1)

    at = (grid + 1) / 2 * (size - 1) if corners else ((grid + 1) * size - 1) / 2
    if kernel is None:
        found = [(F.round(held(at)), F.ones_like(at))]
    else:
        places = (F.floor(at) + tap for tap in range(1 - kernel.radius, kernel.radius + 1))
        found = [(held(place), Tensor(kernel.weight(F.abs(at - place).node))) for place in places]
    return [
        (F.astype(F.clip(place, 0, size - 1), dtypes.int32), F.where((place >= 0) & (place < size), weight, 0))
        for place, weight in found
    ]


def grid_sample(x: Tensor, grid: Tensor, kernel: Filter | None, padding: str, *, corners: bool) -> Tensor:
    """Samples an image at a grid of coordinates from -1 to 1, the innermost first.

    With no filter it takes the nearest.
    """
    require(padding in ("zeros", "border", "reflection"), f"there is no padding mode {padding!r}")
    (x, dtype), (batch, channels, *sizes) = widened(x), x.raw_shape
    fits = grid.raw_shape[0] == batch and grid.raw_shape[-1] == len(sizes) <= 3
    require(fits, f"the grid {grid.type} does not fit {x.type}")
    table = F.reshape(F.moveaxis(x, 1, -1), (batch * product(sizes), channels))
    images = F.reshape(F.arange(batch), (batch,) + (1,) * (grid.ndim - 2))
    coordinates = F.unstack(F.astype(grid, x.dtype), axis=-1)[::-1]
    total = F.zeros((), x.dtype)
    for taps in combinations(
        *(_taps(*x, kernel, padding, corners=corners) for x in zip(coordinates, sizes, strict=True))
    ):
        row = images
        for (place, _), size in zip(taps, sizes, strict=True):
            row = row * size + place
        total = total + F.take(table, row, 0) * F.expand_dims(math.prod(weight for _, weight in taps), -1)
    return F.astype(F.moveaxis(total, -1, 1), dtype)
