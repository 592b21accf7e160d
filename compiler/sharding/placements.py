"""How a tensor is spread over the members of one axis of a mesh, and the nodes that take it apart and together."""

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
    """The axis is read as three, of `outer`, `count` and `unit` elements, and the members share out the middle one.

    The queries, keys and values of 12 heads of 64 features are (3, 12, 64). Earlier members get any that are left over.
    """

    axis: int
    outer: Size
    count: Size
    unit: Size
    members: int

    @staticmethod
    def of(shape: Shape, axis: int, members: int, unit: int = 1) -> Split | None:
        """None if there is nothing to share. One that is even has a count of `members`, so that it has one form."""
        if vmax(count := shape[axis] // unit) < 2:
            return None
        if is_multiple(count, members):
            return Split(axis, 1, members, shape[axis] // members, members)
        return Split(axis, 1, count, unit, members)

    @property
    def period(self) -> Size:
        return self.count * self.unit

    def onto(self, shape: Shape, axis: int) -> Split | None:
        """The same shares of another tensor's axis, if that is whole periods."""
        outer = exact_quotient(shape[axis], self.period)
        return None if outer is None else replace(self, axis=axis, outer=outer)

    def share(self, member: int) -> Size:
        """Of a period, in elements."""
        return (self.count + self.members - 1 - member) // self.members * self.unit

    def start(self, member: int) -> Size:
        return total(map(self.share, range(member)))

    def local(self, shape: Shape, member: int) -> Shape:
        return replace_axis(shape, self.axis, self.outer * self.share(member))

    def unfolded(self, shape: Shape, length: Size) -> Shape:
        """With `outer` as an axis of its own, before one of this length."""
        return replace_axis(shape, self.axis, self.outer, length)


@dataclass(frozen=True)
class Partial:
    """Each member has a tensor of the full shape, and the value is what this function makes of them all."""

    fn: Fn = Fn.ADD


Placement: TypeAlias = Split | Partial | None
"""With None, every member has all of it."""


@dataclass(frozen=True)
class AllReduce(Primitive):
    """Of its operands, which lie round a ring. It stays one node until every axis of the mesh has been split."""

    fn: Fn

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return inputs[0]

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return reduce(MEANINGS[self.fn].numpy, inputs)


@dataclass(frozen=True)
class AllGather(Concat):
    """The shares of a dynamic size add up to it, which the algebra of sizes cannot show."""

    length: Size

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].dtype, replace_axis(super().infer(inputs).shape, self.axis, self.length))
