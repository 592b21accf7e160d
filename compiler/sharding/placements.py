"""Placements: how a tensor lies along one axis of a mesh (sharded, partial or replicated), and the collective ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import MEANINGS, Fn
from tandem.compiler.ir.primitives import Concat, Known, Primitive, Shape, TensorType, replace_axis
from tandem.compiler.ir.symbolic import Size, exact_quotient, is_multiple, total, vmax


@dataclass(frozen=True)
class Split:
    """A tensor that is sharded along one axis. This is DTensor's `Shard`, generalised to strided shards.

    The axis is read as three, of `outer`, `count` and `unit` elements, and the ranks divide the middle one among them.
    The queries, keys and values of 12 heads of 64 features are (3, 12, 64). Earlier ranks get any remainder.
    """

    axis: int
    outer: Size
    count: Size
    unit: Size
    shard_count: int

    @staticmethod
    def of(shape: Shape, axis: int, shard_count: int, unit: int = 1) -> Split | None:
        """Shards an axis in blocks of `unit`, or returns None if it has fewer than two blocks.

        An even split always has a `count` of `shard_count`, so that equal splits compare equal.
        """
        if vmax(count := shape[axis] // unit) < 2:
            return None
        if is_multiple(count, shard_count):
            return Split(axis, 1, shard_count, shape[axis] // shard_count, shard_count)
        return Split(axis, 1, count, unit, shard_count)

    @property
    def period(self) -> Size:
        return self.count * self.unit

    def onto(self, shape: Shape, axis: int) -> Split | None:
        """Returns the same split of another tensor's axis, or None if that axis is not a whole number of periods."""
        outer = exact_quotient(shape[axis], self.period)
        return None if outer is None else replace(self, axis=axis, outer=outer)

    def length(self, shard: int) -> Size:
        """Returns how many elements of each period a shard has."""
        return (self.count + self.shard_count - 1 - shard) // self.shard_count * self.unit

    def start(self, shard: int) -> Size:
        return total(map(self.length, range(shard)))

    def local(self, shape: Shape, shard: int) -> Shape:
        """Returns the shape of one shard."""
        return replace_axis(shape, self.axis, self.outer * self.length(shard))

    def unfolded(self, shape: Shape, length: Size) -> Shape:
        """Returns the shape with the split axis as two: `outer`, and one of this length."""
        return replace_axis(shape, self.axis, self.outer, length)


@dataclass(frozen=True)
class Partial:
    """A pending reduction: each rank has a tensor of the full shape, and the value is `fn` of them all."""

    fn: Fn = Fn.ADD


Placement: TypeAlias = Split | Partial | None
"""None means replicated: every rank has the whole tensor."""


@dataclass(frozen=True)
class AllReduce(Primitive):
    """An all-reduce, with an operand from each rank. It stays one node until every axis of the mesh is partitioned."""

    fn: Fn

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return inputs[0]

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return reduce(MEANINGS[self.fn].numpy, inputs)


@dataclass(frozen=True)
class AllGather(Concat):
    """An all-gather. It states its length, since the size algebra cannot show that dynamic shards add up to it."""

    length: Size

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].dtype, replace_axis(super().infer(inputs).shape, self.axis, self.length))
