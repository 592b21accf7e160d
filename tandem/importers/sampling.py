"""Reading between the elements of a tensor: resizing it, and sampling it at a grid of points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product as combinations

import numpy as np

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, product, vmax
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.creation import TensorLike


@dataclass(frozen=True)
class Filter:
    """The weight of an element by its distance from a point. It is zero from `radius` on."""

    radius: int
    weight: Callable[[Tensor], Tensor]


LINEAR = Filter(1, lambda distance: F.maximum(1 - distance, 0))


def cubic(a: float = -0.75) -> Filter:
    def weight(d: Tensor) -> Tensor:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
        return F.where(d <= 1, near, F.where(d < 2, far, 0))

    return Filter(2, weight)


@dataclass(frozen=True)
class Ratio:
    """A fraction of sizes. It keeps positions exact, so that ties round as they should on every device."""

    above: Size
    below: Size = 1

    @staticmethod
    def near(value: float) -> "Ratio":
        """The simple fraction that a float32 was rounded from."""
        simple, close = (Fraction(value).limit_denominator(1 << bits) for bits in (12, 16))
        return Ratio(*(simple if np.float32(float(simple)) == np.float32(value) else close).as_integer_ratio())

    def __add__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.above * other.below + other.above * self.below, self.below * other.below)._reduced()

    def __mul__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.above * other.above, self.below * other.below)._reduced()

    @property
    def inverse(self) -> "Ratio":
        return Ratio(self.below, maximum(self.above, 1))

    def _reduced(self) -> "Ratio":
        if isinstance(self.above, int) and isinstance(self.below, int):
            return Ratio(*Fraction(self.above, self.below).as_integer_ratio())
        return self


@dataclass(frozen=True)
class Points:
    """`first + i * step` for each i below `count`, as positions in an axis."""

    first: Ratio
    step: Ratio
    count: Size

    @staticmethod
    def centred(step: Ratio, count: Size) -> "Points":
        """The middles of cells that are `step` elements wide."""
        return Points((step + Ratio(-1)) * Ratio(1, 2), step, count)

    def exactly(self) -> tuple[Tensor, Size]:
        """The numerators, and their one denominator."""
        first, step = self.first, self.step
        if first.below == step.below:
            return F.arange(self.count) * step.above + first.above, step.below
        return F.arange(self.count) * (step.above * first.below) + first.above * step.below, first.below * step.below


ROUNDINGS: dict[str, Callable[[Tensor, Size], Tensor]] = {
    "floor": lambda above, below: above // below,
    "ceil": lambda above, below: -(-above // below),
    "round_prefer_floor": lambda above, below: -((below - 2 * above) // (2 * below)),
    "round_prefer_ceil": lambda above, below: (2 * above + below) // (2 * below),
}


def nearest(x: Tensor, axis: int, points: Points, rounding: str) -> Tensor:
    return F.take(x, F.clip(ROUNDINGS[rounding](*points.exactly()), 0, x.shape[axis] - 1), axis)


def filtered(x: Tensor, axis: int, points: Points, kernel: Filter, stretch: Ratio, *, within: bool) -> Tensor:
    """The filter is `stretch` times as wide, if that is more. Past an end it reads the end, or `within` nothing."""
    (x, dtype), (above, below), size = widened(x), points.exactly(), x.shape[axis]
    reach = vmax(maximum(ceil_div(stretch.above * kernel.radius, stretch.below), kernel.radius))
    taps = F.arange(1 - reach, reach + 1)[:, None]
    places, offsets = above // below + taps, F.astype(above % below, x.dtype) / below
    weights = kernel.weight(F.abs(taps - offsets) * F.minimum(F.asarray(stretch.below, x.dtype) / stretch.above, 1))
    weights = F.where((places >= 0) & (places < size), weights, 0) if within else weights
    weights = F.reshape(weights / F.sum(weights, 0), weights.shape + (1,) * (x.ndim - 1 - axis))
    return F.astype(F.sum(F.take(x, F.clip(places, 0, size - 1), axis) * weights, axis), dtype)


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
        found = [(held(place), kernel.weight(F.abs(at - place))) for place in places]
    return [
        (F.astype(F.clip(place, 0, size - 1), dtypes.int32), F.where((place >= 0) & (place < size), weight, 0))
        for place, weight in found
    ]


def grid_sample(x: Tensor, grid: Tensor, kernel: Filter | None, padding: str, *, corners: bool) -> Tensor:
    """The grid's last axis has a point's coordinates from -1 to 1, the innermost first. No filter takes the nearest."""
    require(padding in ("zeros", "border", "reflection"), f"there is no padding mode {padding!r}")
    (x, dtype), (batch, channels, *sizes) = widened(x), x.shape
    fits = grid.shape[0] == batch and grid.shape[-1] == len(sizes) <= 3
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
