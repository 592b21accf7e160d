"""Sort and top-k. Both are stable, count NaN as the largest value, and give the values and their positions."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tandem.compiler.composites.axes import (
    flat_indices,
    in_blocks,
    is_nan,
    moved,
    positions,
    repeated,
    scatter_along_axis,
)
from tandem.compiler.composites.sorting_algorithms import Order, Sorter
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped
from tandem.compiler.ir.composite import MultiComposite, SharedAxis, other_axes
from tandem.compiler.ir.control import results_of
from tandem.compiler.ir.elementwise import NUMBERS, Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Gather, Reduce, Shape, TensorType, replace_axis
from tandem.compiler.ir.symbolic import Size, minimum, product, vmax
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.compiler.target import CostModel, Target
from tandem.errors import ProgramError

_GROUP = 16
"""The elements in a group of top-k's tournament, where its candidates are few enough to rank all at once."""
_LEAST_GROUP = 4
"""With smaller groups than this, choosing among them costs about as much as sorting their elements."""
_NUMPY = Target("the reference", computes_indices=False, costs=CostModel(launch_cycles=4096))
"""The reference chooses algorithms as a device would on which a launch is a few calls of NumPy."""


@dataclass(frozen=True)
class _Ordering(MultiComposite):
    """What sort and top-k have in common. The axis must be shorter than 2³¹, because positions are sorted as int32."""

    axis: int

    @abstractmethod
    def _length(self, given: Size) -> Size:
        """The length of the results' axis."""

    @abstractmethod
    def _ordered(self, rows: Node, target: Target) -> tuple[Node, Node]:
        """The values and the int32 positions for each row of a matrix."""

    def results(self, inputs: Sequence[TensorType]) -> Sequence[TensorType]:
        (x,) = inputs
        if x.dtype not in NUMBERS or not 0 <= self.axis < len(x.shape):
            raise ProgramError(f"cannot sort axis {self.axis} of {x}")
        shape = replace_axis(x.shape, self.axis, self._length(x.shape[self.axis]))
        return TensorType(x.dtype, shape), TensorType(dtypes.int64, shape)

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        return other_axes(shapes, self.axis)

    def decompose(self, *inputs: Node) -> Sequence[Node]:
        return self.lower(_NUMPY, *inputs)

    def lower(self, target: Target, *inputs: Node) -> Sequence[Node]:
        (x,) = inputs
        outer = replace_axis(x.shape, self.axis)
        values, places = self._ordered(
            reshaped(moved(x, self.axis, len(outer)), product(outer), x.shape[self.axis]), target
        )
        return [
            moved(reshaped(y, *outer, y.shape[1]), len(outer), self.axis) for y in (values, cast(places, dtypes.int64))
        ]


@dataclass(frozen=True)
class Sort(_Ordering):
    """Sorts along an axis."""

    descending: bool = False

    def _length(self, given: Size) -> Size:
        return given

    def _ordered(self, rows: Node, target: Target) -> tuple[Node, Node]:
        return Sorter(target, self.descending).first(rows, rows.shape[1])


@dataclass(frozen=True)
class TopK(_Ordering):
    """The k largest or smallest elements along an axis, in order. Whoever builds one keeps k within the axis."""

    k: Size
    largest: bool = True

    def _length(self, given: Size) -> Size:
        return self.k

    def _ordered(self, rows: Node, target: Target) -> tuple[Node, Node]:
        return _tournament(rows, self.k, Sorter(target, self.largest))


def _tournament(values: Node, k: Size, sorter: Sorter) -> tuple[Node, Node]:
    """Selects without a sort: a row's first k elements lie in the k groups whose own first elements come first.

    Those groups are selected in the same way. So the row is read once, and only a few candidates are ever ordered.
    """
    rows, length = values.shape
    group = _group_size(rows, length, k, sorter)
    if group is None:
        return sorter.first(values, k)
    order = sorter.order(values.dtype)
    groups = in_blocks(values, group, order.last_value)
    count = minimum(k, groups.shape[1])
    _, chosen = _tournament(_first_of_each(groups, order), count, sorter)
    if not sorter.compares_all_pairs(rows, count * group):
        chosen, _ = replace(sorter, descending=False).first(chosen, count)  # So the candidates keep their order.
    table = reshaped(groups, rows * groups.shape[1], group)
    wide = dtypes.int32 if vmax(table.shape[0]) < 2**31 else dtypes.int64
    candidates = apply(Gather(0), table, flat_indices(cast(chosen, wide), 1, groups.shape[1]))
    starts = repeated(call(Fn.MUL, chosen, group), 2, group)
    places = call(Fn.ADD, starts, positions(starts.shape, 2, dtypes.int32))
    return sorter.first(candidates, k, places)


def _group_size(rows: Size, length: Size, k: Size, sorter: Sorter) -> int | None:
    """The elements in a group of top-k's tournament, or None if the row is better ordered as it is."""
    most = max(vmax(k), 1)
    if sorter.compares_all_pairs(rows, most * _GROUP):
        return _GROUP if vmax(length) > most * _GROUP else None
    balanced = math.isqrt(vmax(length) // most)  # There are then as many groups as candidates.
    return 1 << balanced.bit_length() - 1 if balanced >= _LEAST_GROUP else None


def _first_of_each(groups: Node, order: Order) -> Node:
    """The value that comes first in each group. A maximum lets NaN win as it should, but a minimum must skip it."""
    if order.descending or groups.dtype not in dtypes.FLOATS:
        return apply(Reduce(order.earlier, 2), groups)
    least = apply(Reduce(Fn.MIN, 2), call(Fn.SELECT, is_nan(groups), math.inf, groups))
    has_number = apply(Reduce(Fn.MAX, 2), cast(call(Fn.EQ, groups, groups), groups.dtype))
    return call(Fn.SELECT, call(Fn.EQ, has_number, 0), math.nan, least)


@vjp(Sort)
@vjp(TopK)
def ordering_vjp(op: Sort | TopK, node: Node, cotangents: Gradients) -> Gradients:
    """Each value's gradient goes back to the position that it came from."""
    cotangent, _ = cotangents
    length = node.inputs[0].shape[op.axis]
    return (cotangent and scatter_along_axis(cotangent, results_of(node)[1], op.axis, length),)
