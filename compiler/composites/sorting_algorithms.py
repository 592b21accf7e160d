"""The algorithms that sort and top-k decompose into: a rank sort for short rows, and a bitonic network for long ones.

They order the rows of a matrix of keys, which holds no NaN, together with a matrix of int32 tie-breakers. No two
elements of a row have the same tie-breaker, so the order is total, and any algorithm is stable.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tandem.compiler.composites.axes import is_nan, narrow, positions, repeated, size_value
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, transposed, zeros
from tandem.compiler.ir.control import Loop, Match, results_of
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Constant, Gather, Hint, Input, Reduce
from tandem.compiler.ir.symbolic import Size, minimum, vmax, vmin
from tandem.compiler.target import Target

LONGEST = 2**31 - 1
"""The most elements in a row, since positions are sorted as int32."""
_SIGN_BIT = -(2**31)

_SHORT_ROW, _LONGEST_SHORT_ROW = 32, 512
"""A rank sort beats the network's trips through memory up to the first length for each processor, and the second."""
_FEW_PAIRS = 1 << 14
"""So many comparisons, times the square of the processors, take less time than starting the network's kernels."""


class Elements(NamedTuple):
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

    @classmethod
    def of(cls, dtype: DType, descending: bool, target: Target) -> Self:
        last = identity(Fn.MAX if descending else Fn.MIN, target.storage_dtype(dtype)).item()
        return cls(descending, last, math.nan if last == math.inf else last)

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

    def precedes(self, a: Elements, b: Elements) -> Node:
        by_key = call(Fn.LT, b.keys, a.keys) if self.descending else call(Fn.LT, a.keys, b.keys)
        return call(Fn.OR, by_key, call(Fn.AND, call(Fn.EQ, a.keys, b.keys), call(Fn.LT, a.ties, b.ties)))


@dataclass(frozen=True)
class Sorter:
    """Chooses the algorithm that suits a target and a size."""

    order: Order
    target: Target

    def first(self, values: Node, places: Node, count: Size) -> tuple[Node, Node]:
        """The first `count` values of each row in order, and the `places` that go with them."""
        rows, length = values.shape
        elements = self.order.encode(values, places)
        if self.compares_all_pairs(rows, length):
            return self.order.decode(rank_sort(elements, self.order, count))
        long_sort = bitonic_sort if vmin(length) > _SHORT_ROW else _by_actual_length
        return self.order.decode(long_sort(elements, self.order).map(lambda x: narrow(x, 1, 0, count)))

    def compares_all_pairs(self, rows: Size, length: Size) -> bool:
        """Whether rows of this length take the rank sort, whose work is quadratic, but which is only a few kernels."""
        processors, length = self.target.costs.processors, vmax(length)
        is_short = length <= min(_SHORT_ROW * processors, _LONGEST_SHORT_ROW)
        return is_short or vmax(rows) * length**2 <= _FEW_PAIRS * processors**2


def rank_sort(elements: Elements, order: Order, count: Size) -> Elements:
    """The first `count` elements. Each one's rank is the number that precede it, and each place takes that rank's."""
    length = elements.keys.shape[1]
    others, own = elements.map(lambda x: repeated(x, 1, length)), elements.map(lambda x: repeated(x, 2, length))
    ranks = repeated(apply(Reduce(Fn.ADD, 2), cast(order.precedes(others, own), dtypes.int32)), 1, count)
    belongs = apply(Hint(stored=False), call(Fn.EQ, ranks, positions(ranks.shape, 1, dtypes.int32)))

    def placed(x: Node, fn: Fn, filler: float) -> Node:
        return apply(Reduce(fn, 2), call(Fn.SELECT, belongs, repeated(x, 1, count), filler))

    return Elements(placed(elements.keys, order.earlier, order.last_key), placed(elements.ties, Fn.MIN, LONGEST))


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
