"""The algorithms that sort and top-k decompose into. All of them order the rows of a matrix, and are stable.

Short rows take a rank sort. Long rows take a merge sort where a kernel can run a binary search, else a bitonic network.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tandem.compiler.composites.axes import broadcast, is_nan, narrow, positions, repeated, size_value
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, transposed, zeros
from tandem.compiler.ir.control import Loop, Match, results_of
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Constant, Gather, Hint, Input, Reduce
from tandem.compiler.ir.symbolic import Size, minimum, product, vmax, vmin
from tandem.compiler.target import Target

LONGEST = 2**31 - 1
"""The most elements in a row, since positions are sorted as int32."""
_SIGN_BIT = -(2**31)
_MOST_MERGED = 2**29
"""The most elements of a merge sort, which adds their positions as int32."""

_SHORT_ROW = 32
"""Rows of up to this length always take the rank sort."""
_PAIR_OPERATIONS = 12
"""The operations that the rank sort takes for a pair of elements: half to rank them, and half to place them."""
_MERGE_OPERATIONS, _EXCHANGE_OPERATIONS = 80, 32
"""The operations on an element in a typical merge pass, and in a stage of the network, whose loads count too."""


class Elements(NamedTuple):
    """Keys, which hold no NaN, and int32 tie-breakers. No two in a row have the same one, so their order is total."""

    keys: Node
    ties: Node

    def map(self, change: Callable[[Node], Node]) -> "Elements":
        return Elements(change(self.keys), change(self.ties))


@dataclass(frozen=True)
class Order:
    """An ascending or descending order in which NaN is the largest value.

    A NaN has the key +inf. The sign bit of the tie-breaker tells the two apart, and its other bits are the position.
    """

    descending: bool
    last_key: float
    """No key comes after this one."""
    last_value: float
    """No value comes after this one, so it pads rows."""

    @property
    def earlier(self) -> Fn:
        """The function that gives the earlier of two keys."""
        return Fn.MAX if self.descending else Fn.MIN

    def encode(self, values: Node, places: Node) -> Elements:
        if values.dtype not in dtypes.FLOATS:
            return Elements(values, places)
        nan, ahead = is_nan(values), call(Fn.OR, places, _SIGN_BIT)
        ties = call(Fn.SELECT, nan, ahead, places) if self.descending else call(Fn.SELECT, nan, places, ahead)
        return Elements(call(Fn.SELECT, nan, math.inf, values), ties)

    def decode(self, elements: Elements) -> tuple[Node, Node]:
        """The values and their positions."""
        keys, ties = elements
        if keys.dtype not in dtypes.FLOATS:
            return keys, ties
        nan = call(Fn.LT, ties, 0) if self.descending else call(Fn.LE, 0, ties)
        return call(Fn.SELECT, nan, math.nan, keys), call(Fn.AND, ties, LONGEST)

    def may_precede(self, a: Node, b: Node) -> Node:
        """Whether the value a comes before the value b or ties with it."""
        low, high = (b, a) if self.descending else (a, b)
        in_order = call(Fn.LE, low, high)
        return call(Fn.SELECT, call(Fn.EQ, high, high), in_order, True) if a.dtype in dtypes.FLOATS else in_order

    def precedes(self, a: Elements, b: Elements) -> Node:
        by_key = call(Fn.LT, b.keys, a.keys) if self.descending else call(Fn.LT, a.keys, b.keys)
        return call(Fn.OR, by_key, call(Fn.AND, call(Fn.EQ, a.keys, b.keys), call(Fn.LT, a.ties, b.ties)))


@dataclass(frozen=True)
class Sorter:
    """Chooses the algorithm that suits a target and a size."""

    target: Target
    descending: bool

    def order(self, dtype: DType) -> Order:
        last = identity(Fn.MAX if self.descending else Fn.MIN, self.target.storage_dtype(dtype)).item()
        return Order(self.descending, last_key=last, last_value=math.nan if last == math.inf else last)

    def first(self, values: Node, count: Size, places: Node | None = None) -> tuple[Node, Node]:
        """The first `count` values of each row in order, and their places, which by default are their positions.

        A row may be several axes, which are joined as late as possible so that the kernels before that can be fused.
        The places break ties. They must increase along a row, unless the sorter `compares_all_pairs` of it.
        """
        rows, length, order = values.shape[0], product(values.shape[1:]), self.order(values.dtype)
        places = places or positions(values.shape, 1, dtypes.int32)
        elements = order.encode(values, places).map(lambda x: reshaped(x, rows, length))
        if self.compares_all_pairs(rows, length):
            return order.decode(rank_sort(elements, order, count))
        if self.target.computes_indices and vmax(rows * length) <= _MOST_MERGED:
            values, places = merge_sort(reshaped(values, rows, length), reshaped(places, rows, length), order)
        else:
            network = bitonic_sort if vmin(length) > _SHORT_ROW else _by_actual_length
            values, places = order.decode(network(elements, order))
        return narrow(values, 1, 0, count), narrow(places, 1, 0, count)

    def compares_all_pairs(self, rows: Size, length: Size) -> bool:
        """Whether rows of this length take the rank sort, whose work is quadratic, but which is only a few kernels."""
        costs, rows, length = self.target.costs, vmax(rows), vmax(length)
        if length <= _SHORT_ROW:
            return True
        bits = (length - 1).bit_length()
        if self.target.computes_indices:
            launches, operations = 2 * bits, _MERGE_OPERATIONS * bits
        else:
            launches = bits * (bits + 1) // 2
            operations = _EXCHANGE_OPERATIONS * launches
        extra_operations = rows * length * (_PAIR_OPERATIONS * length - operations)
        return extra_operations / costs.operations_per_cycle <= launches * costs.launch_cycles


def rank_sort(elements: Elements, order: Order, count: Size) -> Elements:
    """The first `count` elements. Each one's rank is the number that precede it, and each place takes that rank's."""
    length = elements.keys.shape[1]
    others, own = elements.map(lambda x: repeated(x, 1, length)), elements.map(lambda x: repeated(x, 2, length))
    ranks = repeated(apply(Reduce(Fn.ADD, 2), cast(order.precedes(others, own), dtypes.int32)), 1, count)
    belongs = apply(Hint(stored=False), call(Fn.EQ, ranks, positions(ranks.shape, 1, dtypes.int32)))

    def placed(x: Node, fn: Fn, filler: float) -> Node:
        return apply(Reduce(fn, 2), call(Fn.SELECT, belongs, repeated(x, 1, count), filler))

    return Elements(placed(elements.keys, order.earlier, order.last_key), placed(elements.ties, Fn.MIN, LONGEST))


def merge_sort(values: Node, places: Node, order: Order) -> Sequence[Node]:
    """A bottom-up merge sort, with one pass for each bit of the length. A loop runs those that a row may not need."""
    length = values.shape[1]
    sure, most = (max(bound - 1, 0).bit_length() for bound in (vmin(length), vmax(length)))
    for level in range(sure):
        values, places = _merge_runs(values, places, size_value(1 << level, (), dtypes.int32), level + 1, order)
    if sure == most:
        return values, places

    def left_after(run: Node) -> Node:
        return call(Fn.SUB, size_value(length, (), dtypes.int32), run)

    def merge_pass(_: Node, run: Node, values: Node, places: Node) -> Sequence[Node]:
        doubled = call(Fn.ADD, run, run)
        return left_after(doubled), doubled, *_merge_runs(values, places, run, most, order)

    run = size_value(1 << sure, (), dtypes.int32)
    state = left_after(run), run, values, places
    return results_of(apply(Loop((_region(merge_pass, state),), most=most - sure), *state))[2:]


def _merge_runs(values: Node, places: Node, run: Node, steps: int, order: Order) -> tuple[Node, Node]:
    """Merges each pair of sorted runs, a left and a right one. `run` is their length, and has at most `steps` bits.

    Each element of the result finds its own source, by a binary search along its diagonal of the merge path. So a pass
    needs no scatter and no communication. All positions here are in the flattened matrix.
    """
    shape, (rows, length) = values.shape, values.shape
    row_length, run = size_value(length, shape, dtypes.int32), broadcast(run, shape)
    row, column = call(Fn.MUL, positions(shape, 0, dtypes.int32), row_length), positions(shape, 1, dtypes.int32)
    # Every pass needs these, and each should compute them and not load them.
    own, row_end = (apply(Hint(stored=False), call(Fn.ADD, row, x)) for x in (column, row_length))
    left = call(Fn.ADD, row, call(Fn.AND, column, call(Fn.MUL, run, -2)))
    right = call(Fn.MIN, call(Fn.ADD, left, run), row_end)
    end = call(Fn.MIN, call(Fn.ADD, right, run), row_end)
    table, place_table = (reshaped(x, rows * length) for x in (values, places))

    def at(source: Node, indices: Node) -> Node:
        return apply(Gather(0), source, indices)

    def left_goes_first(from_left: Node, from_right: Node) -> Node:
        return order.may_precede(at(table, from_left), at(table, from_right))

    # If `taken` is the last left element that is merged before `own`, the next right element is `diagonal - taken`.
    diagonal = call(Fn.SUB, call(Fn.ADD, own, right), 1)
    taken = call(Fn.MAX, call(Fn.SUB, left, 1), call(Fn.SUB, diagonal, end))
    highest = call(Fn.SUB, call(Fn.MIN, own, right), 1)
    probed = call(Fn.SUB, diagonal, cast(call(Fn.EQ, taken, highest), dtypes.int32))  # An empty search stays in range.
    for step in reversed(range(steps)):
        trial = call(Fn.MIN, call(Fn.ADD, taken, 1 << step), highest)
        taken = call(Fn.SELECT, left_goes_first(trial, call(Fn.SUB, probed, trial)), trial, taken)
    next_left, next_right = call(Fn.ADD, taken, 1), call(Fn.SUB, diagonal, taken)
    # Where one run is used up, both candidates are the other's.
    next_left = call(Fn.SELECT, call(Fn.LT, next_left, right), next_left, next_right)
    next_right = call(Fn.SELECT, call(Fn.LT, next_right, end), next_right, next_left)
    source = call(Fn.SELECT, left_goes_first(next_left, next_right), next_left, next_right)
    return at(table, source), at(place_table, source)


def _by_actual_length(elements: Elements, order: Order) -> Elements:
    """A branch that gives a short row the rank sort, however long its range would let it be."""
    length = elements.keys.shape[1]

    def if_short(keys: Node, ties: Node) -> Elements:
        short = Elements(keys, ties).map(lambda x: narrow(x, 1, 0, minimum(length, _SHORT_ROW)))
        return rank_sort(short, order, length)

    arms = _region(if_short, elements), _region(lambda *x: bitonic_sort(Elements(*x), order), elements)
    is_long = call(Fn.LT, _SHORT_ROW, size_value(length, (), dtypes.int64))
    return Elements(*results_of(apply(Match(arms), cast(is_long, dtypes.int32), *elements)))


def bitonic_sort(elements: Elements, order: Order) -> Elements:
    """A loop over the stages of a bitonic network, of which it runs only those that the actual length needs."""
    length = elements.keys.shape[1]
    masks = np.array(list(_partner_masks(min(vmax(length), LONGEST))), np.int32)

    def compare_exchange(left: Node, stage: Node, keys: Node, ties: Node) -> Sequence[Node]:
        own, rows = Elements(keys, ties), keys.shape[1]
        places = positions((length,), 0, dtypes.int32)
        partners = call(Fn.XOR, places, repeated(apply(Gather(0), apply(Constant(masks)), stage), 0, length))
        partners = call(Fn.SELECT, call(Fn.LT, partners, size_value(length, (length,), dtypes.int32)), partners, places)
        other = own.map(lambda x: apply(Gather(0), x, partners))
        stays = call(Fn.XOR, order.precedes(other, own), repeated(call(Fn.LT, places, partners), 1, rows))
        exchanged = (call(Fn.SELECT, stays, *pair) for pair in zip(own, other, strict=True))
        return call(Fn.SUB, left, 1), call(Fn.ADD, stage, 1), *exchanged

    # With the rows side by side, each partner is a run of neighbours in memory.
    state = _stage_count(length), zeros((), dtypes.int32), *elements.map(transposed)
    loop = Loop((_region(compare_exchange, state),), most=len(masks), counted=isinstance(length, int))
    return Elements(*results_of(apply(loop, *state))[2:]).map(transposed)


def _partner_masks(length: int) -> Iterator[int]:
    """What each stage XORs a place with to find its partner. The lesser always goes first, so any length will do."""
    for level in range(max(length - 1, 0).bit_length()):
        yield (2 << level) - 1
        yield from (1 << bit for bit in reversed(range(level)))


def _stage_count(length: Size) -> Node:
    """The number of stages that the actual length needs. They come first among those of any longer one."""
    levels = range((min(vmax(length), LONGEST) - 1).bit_length())
    if isinstance(length, int):
        return size_value(sum(level + 1 for level in levels), (), dtypes.int32)
    runs = apply(Constant(np.array([1 << level for level in levels], np.int32)))
    needed = call(Fn.LT, runs, size_value(length, runs.shape, dtypes.int32))
    stages = apply(Constant(np.array([level + 1 for level in levels], np.int32)))
    return apply(Reduce(Fn.ADD, 0), call(Fn.SELECT, needed, stages, 0))


def _region(function: Callable[..., Sequence[Node]], operands: Sequence[Node]) -> Graph:
    inputs = [apply(Input(str(i), x.type)) for i, x in enumerate(operands)]
    return Graph.region(inputs, function(*inputs))
