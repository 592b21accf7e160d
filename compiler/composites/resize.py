"""Resizing along one axis, by the nearest element or by linear or cubic interpolation, with optional antialiasing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from tandem.compiler.composites.axes import broadcast, positions, repeated, size_value
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, zeros
from tandem.compiler.ir.composite import Composite, SharedAxis, other_axes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Gather, Reduce, Scatter, Shape, Slice, TensorType, replace_axis
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, product, symbols, vmax
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.compiler.target import Target
from tandem.errors import ProgramError

ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class Ratio:
    """A fraction of sizes. It keeps positions exact, so that ties round as they should on every device."""

    numerator: Size
    denominator: Size = 1

    @staticmethod
    def near(value: float) -> Ratio:
        """The simple fraction that a float32 was rounded from."""
        simple, close = (Fraction(value).limit_denominator(1 << bits) for bits in (12, 16))
        return Ratio(*(simple if np.float32(float(simple)) == np.float32(value) else close).as_integer_ratio())

    def __add__(self, other: Ratio) -> Ratio:
        numerator = self.numerator * other.denominator + other.numerator * self.denominator
        return Ratio(numerator, self.denominator * other.denominator)._reduced()

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.numerator * other.numerator, self.denominator * other.denominator)._reduced()

    @property
    def inverse(self) -> Ratio:
        return Ratio(self.denominator, maximum(self.numerator, 1))

    def _reduced(self) -> Ratio:
        if isinstance(self.numerator, int) and isinstance(self.denominator, int):
            return Ratio(*Fraction(self.numerator, self.denominator).as_integer_ratio())
        return self


@dataclass(frozen=True)
class Points:
    """`first + i * step` for each i below `count`, as positions in an axis."""

    first: Ratio
    step: Ratio
    count: Size

    @staticmethod
    def centred(step: Ratio, count: Size) -> Points:
        """The middles of cells that are `step` elements wide."""
        return Points((step + Ratio(-1)) * Ratio(1, 2), step, count)

    def as_fractions(self) -> tuple[Node, Size]:
        """The points' numerators, and their one denominator."""
        first, step, denominator = self.first.numerator, self.step.numerator, self.step.denominator
        if self.first.denominator != denominator:
            first, step = first * denominator, step * self.first.denominator
            denominator *= self.first.denominator
        numbers = positions((self.count,), 0)
        return _with_size(Fn.ADD, _with_size(Fn.MUL, numbers, step), first), denominator


@dataclass(frozen=True)
class Filter:
    """An interpolation filter: linear with a radius of 1, and Keys' cubic with a radius of 2."""

    radius: int
    a: float = 0.0
    """The cubic's coefficient."""

    def weight(self, distance: Node) -> Node:
        """The weight of an element at a distance from a point. It is zero from the radius on."""
        if self.radius == 1:
            return call(Fn.MAX, call(Fn.SUB, 1, distance), 0)
        slope, beyond = call(Fn.SUB, call(Fn.MUL, distance, self.a + 2), self.a + 3), call(Fn.SUB, distance, 2)
        near = call(Fn.ADD, call(Fn.MUL, call(Fn.MUL, slope, distance), distance), 1)
        far = call(Fn.MUL, call(Fn.MUL, call(Fn.MUL, call(Fn.SUB, distance, 1), self.a), beyond), beyond)
        return call(Fn.SELECT, call(Fn.LE, distance, 1), near, call(Fn.SELECT, call(Fn.LT, distance, 2), far, 0))


LINEAR = Filter(radius=1)


def cubic(a: float = -0.75) -> Filter:
    return Filter(radius=2, a=a)


@dataclass(frozen=True)
class Resize(Composite):
    """Samples one axis at some points. A point past an end of the axis reads that end."""

    axis: int
    points: Points
    method: str | Filter
    """One of `ROUNDINGS`, which picks the nearest element, or a filter, whose result has the type of arithmetic."""
    stretch: Ratio = Ratio(1)
    """For antialiasing, the filter is so many times as wide, if that is more than 1."""
    excludes_outside: bool = False
    """Whether the filter gives no weight to elements past an end."""

    @property
    def sizes(self) -> Shape:
        ratios = self.points.first, self.points.step, self.stretch
        return tuple(size for ratio in ratios for size in (ratio.numerator, ratio.denominator))

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        filters = isinstance(self.method, Filter)
        if not (0 <= self.axis < len(x.shape) and (x.dtype in dtypes.FLOATS if filters else self.method in ROUNDINGS)):
            raise ProgramError(f"{x} cannot be resized along axis {self.axis} by {self.method!r}")
        dtype = dtypes.arithmetic_type(x.dtype) if filters else x.dtype
        return TensorType(dtype, replace_axis(x.shape, self.axis, self.points.count))

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        return other_axes(shapes, self.axis)

    def is_native(self, node: Node, target: Target) -> bool:
        return target.cascades is not None and not symbols(*self.sizes) and node.dtype.itemsize <= 4

    def decompose(self, *inputs: Node) -> Node:
        (x,) = inputs
        indices, weights = self.taps(x)
        values = apply(Gather(self.axis), x, indices)
        if weights is None:
            return values
        return apply(Reduce(Fn.ADD, self.axis), self.weighted(cast(values, weights.dtype), weights))

    def lower(self, target: Target, *inputs: Node) -> Node:
        """Without a cache, a few taps are a gather each, so that the transfers move whole rows."""
        (x,), (indices, weights) = inputs, self.taps(*inputs)
        if target.caches_loads or weights is None or int(indices.shape[0]) > _MOST_UNROLLED_TAPS:
            return self.decompose(x)
        terms = []
        for tap in range(int(indices.shape[0])):
            places, parts = (apply(Slice(0, tap, 1, 1), y) for y in (indices, weights))
            values = cast(apply(Gather(self.axis), x, places), weights.dtype)
            terms.append(self.weighted(values, parts))
        return reshaped(reduce(partial(call, Fn.ADD), terms), *replace_axis(x.shape, self.axis, self.points.count))

    def taps(self, x: Node) -> tuple[Node, Node | None]:
        """The indices that the points read. With a filter they are [taps, points], and have weights."""
        (numerators, denominator), size = self.points.as_fractions(), x.shape[self.axis]
        weights = None
        if isinstance(self.method, Filter):
            indices, weights = self._filter_taps(self.method, size, dtypes.arithmetic_type(x.dtype))
        else:
            indices = _rounded(numerators, denominator, self.method)
        return _with_size(Fn.MIN, call(Fn.MAX, indices, 0), size - 1), weights

    def _filter_taps(self, kernel: Filter, size: Size, dtype: DType) -> tuple[Node, Node]:
        (numerators, denominator), stretch = self.points.as_fractions(), self.stretch
        reach = vmax(maximum(ceil_div(stretch.numerator * kernel.radius, stretch.denominator), kernel.radius))
        shape = (2 * reach, self.points.count)
        floors = _with_size(Fn.FLOOR_DIV, numerators, denominator)
        remainders = call(Fn.SUB, numerators, _with_size(Fn.MUL, floors, denominator))
        fractions = _with_size(Fn.DIV, cast(remainders, dtype), denominator)
        taps = call(Fn.ADD, positions(shape, 0), 1 - reach)
        indices = call(Fn.ADD, broadcast(floors, shape), taps)
        narrowing = call(
            Fn.MIN, _with_size(Fn.DIV, size_value(stretch.denominator, shape, dtype), stretch.numerator), 1
        )
        distances = call(Fn.ABS, call(Fn.SUB, cast(taps, dtype), broadcast(fractions, shape)))
        weights = kernel.weight(call(Fn.MUL, distances, narrowing))
        if self.excludes_outside:
            inside = call(Fn.AND, call(Fn.LE, 0, indices), _with_size(Fn.LT, indices, size))
            weights = call(Fn.SELECT, inside, weights, 0)
        return indices, call(Fn.DIV, weights, broadcast(apply(Reduce(Fn.ADD, 0), weights), shape))

    def weighted(self, values: Node, weights: Node) -> Node:
        """Multiplies [..., taps, points, ...] by the taps' weights."""
        later = [1] * len(values.shape[self.axis + 2 :])
        weights = broadcast(reshaped(weights, *weights.shape, *later), values.shape)
        if self.stretch == Ratio(1) and not self.excludes_outside:
            return call(Fn.MUL, values, weights)
        # These filters have spare taps, through which an infinity or a NaN must not reach a point.
        return call(Fn.SELECT, call(Fn.EQ, weights, 0), 0, call(Fn.MUL, values, weights))


def _with_size(fn: Fn, x: Node, size: Size) -> Node:
    return call(fn, x, size_value(size, x.shape, x.dtype))


def _rounded(numerators: Node, denominator: Size, rounding: str) -> Node:
    """Rounds fractions to integers. Rounding up is rounding the negative down."""
    if rounding in ("ceil", "round_prefer_floor"):
        mirrored = "floor" if rounding == "ceil" else "round_prefer_ceil"
        return call(Fn.NEG, _rounded(call(Fn.NEG, numerators), denominator, mirrored))
    if rounding == "round_prefer_ceil":
        numerators, denominator = _with_size(Fn.ADD, call(Fn.MUL, numerators, 2), denominator), 2 * denominator
    return _with_size(Fn.FLOOR_DIV, numerators, denominator)


@vjp(Resize)
def _resize_vjp(op: Resize, node: Node, cotangent: Node) -> Gradients:
    """Each point adds its cotangent to the elements that it read, with their weights."""
    (x,) = node.inputs
    indices, weights = op.taps(x)
    if weights is not None:
        cotangent = op.weighted(repeated(cotangent, op.axis, indices.shape[0]), weights)
    count = product(indices.shape)
    values = reshaped(cotangent, *replace_axis(x.shape, op.axis, count))
    return (apply(Scatter(op.axis, adds=True), zeros(x.shape, values.dtype), reshaped(indices, count), values),)
