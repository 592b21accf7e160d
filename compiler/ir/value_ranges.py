"""Range analysis: the least and the greatest value that each integer tensor of a graph can hold."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeAlias

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Identity,
    Iota,
    MatMul,
    Reduce,
    Scatter,
    Update,
    View,
)
from tandem.compiler.ir.symbolic import Size, bounds, positive_part, vmax, vmin

Interval: TypeAlias = tuple[int, int]


def limits(dtype: DType) -> Interval:
    return (0, 1) if dtype == dtypes.bool_ else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def is_remainder(node: Node) -> bool:
    """Whether a node is `a - a // b * b`, which is right even where its product wraps."""
    if node.op != Elementwise(Fn.SUB) or node.inputs[1].op != Elementwise(Fn.MUL):
        return False
    quotient, divisor = node.inputs[1].inputs
    return quotient.op == Elementwise(Fn.FLOOR_DIV) and quotient.inputs == (node.inputs[0], divisor)


class ValueRanges:
    """The interval of each integer or boolean node. `storage_dtype` gives the type that a device has for each type."""

    def __init__(self, nodes: Sequence[Node], storage_dtype: Callable[[DType], DType] = lambda dtype: dtype) -> None:
        self._intervals: dict[Node, Interval] = {}
        self.overflowing: set[Node] = set()
        """The nodes whose exact result may not fit. Their interval is the whole of the type."""
        for node in nodes:
            if node.dtype not in dtypes.FLOATS:
                whole = limits(storage_dtype(node.dtype))
                exact = whole if node.dtype == dtypes.bool_ else self._exact(node) or whole
                self._intervals[node] = exact if within(exact, whole) else whole
                if not within(exact, whole):
                    self.overflowing.add(node)

    def __getitem__(self, node: Node) -> Interval:
        return self._intervals[node]

    def _is_never_true(self, condition: Node) -> bool:
        """Whether a condition is `a < b` of integers that cannot be so, as that of wrapping an index often is."""
        if condition.op != Elementwise(Fn.LT) or condition.inputs[0].dtype in dtypes.FLOATS:
            return False
        return self[condition.inputs[0]][0] >= self[condition.inputs[1]][1]

    def _exact(self, node: Node) -> Interval | None:
        """The interval if nothing wrapped, or None for a node that computes nothing, such as an input."""
        given = [self._intervals.get(x, limits(dtypes.int64)) for x in node.inputs]
        match node.op:
            case Constant(array):
                return (int(array.min()), int(array.max())) if array.size else (0, 0)
            case Iota(start, step, length):
                return _union(bounds(start), bounds(start + step * positive_part(length - 1)))
            case Elementwise() if is_remainder(node):
                low, high = self._intervals[node.inputs[1].inputs[1]]
                return _union((min(low + 1, 0), max(high - 1, 0)), given[0] if low <= 0 <= high else (0, 0))
            case Elementwise(Fn.SELECT) if self._is_never_true(node.inputs[0]):
                return given[2]
            case Elementwise(fn):
                return _elementwise(fn, given[-1], given[-2:][0])
            case Reduce(Fn.ADD, axis):
                return _sum(given[0], node.inputs[0].shape[axis])
            case Reduce(_, axis):
                return given[0] if vmin(node.inputs[0].shape[axis]) > 0 else None
            case MatMul():
                return _sum(_corners(int.__mul__, *given), node.inputs[0].shape[-1])
            case Scatter(adds=True):
                return _corners(int.__add__, given[0], _sum(given[2], node.inputs[1].shape[0]))
            case Scatter() | Update():
                return _union(given[0], given[-1])
            case Concat():
                return _union(*given)
            case Cast() | View() | Gather() | Identity():
                return given[0]
        return None


def _union(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x, y in product(a, b)]
    return min(values), max(values)


def _sum(term: Interval, count: Size) -> Interval:
    return _corners(int.__mul__, term, (0, vmax(count)))


def _elementwise(fn: Fn, b: Interval, a: Interval) -> Interval | None:
    """The interval of an elementwise result. `b` is that of the last operand, and `a` of the one before it."""
    size, counts = max(-a[0], a[1]), (min(max(b[0], 0), 64), min(max(b[1], 0), 64))
    match fn:
        case Fn.NEG:
            return -a[1], -a[0]
        case Fn.ABS:
            return 0, size
        case Fn.ADD | Fn.SUB | Fn.MUL | Fn.MAX | Fn.MIN:
            return _corners(_MONOTONIC[fn], a, b)
        case Fn.FLOOR_DIV if b[0] >= 0:
            return _union(a, (0, 0)) if b[0] == 0 else _corners(int.__floordiv__, a, b)
        case Fn.FLOOR_DIV:
            return -size, size
        case Fn.SHL | Fn.SHR:
            return _corners(int.__lshift__ if fn is Fn.SHL else int.__rshift__, a, counts)
        case Fn.AND if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case Fn.AND | Fn.OR | Fn.XOR:
            low, high = _union(a, b)
            end = 1 << max(high, -low - 1).bit_length()
            return (-end if low < 0 else 0), end - 1
        case Fn.SELECT:
            return _union(a, b)
    return None


_MONOTONIC: dict[Fn, Callable[[int, int], int]] = {
    Fn.ADD: int.__add__,
    Fn.SUB: int.__sub__,
    Fn.MUL: int.__mul__,
    Fn.MAX: max,
    Fn.MIN: min,
}
