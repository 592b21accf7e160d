"""The sharding rule of each primitive: which axes of its result and its operands are the same axis."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.composite import Decomposable, SharedAxis
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.control import Result
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Elementwise,
    Gather,
    Hint,
    Input,
    MatMul,
    Permute,
    Primitive,
    Reduce,
    Reshape,
    Scatter,
    Shape,
    Shard,
    Slice,
    Update,
    Window,
    replace_axis,
)
from tandem.compiler.ir.symbolic import Size, exact_quotient, product, vmax
from tandem.compiler.sharding.placements import AllGather, AllReduce, Partial, Placement, Split

Rule = TypeVar("Rule", bound=Callable[..., Iterator[SharedAxis]])

RULES: dict[type[Primitive], Callable[[Any, Sequence[Shape]], Iterator[SharedAxis]]] = {}


@dataclass(frozen=True)
class Strategy:
    """Placements of a node's operands and result under which each rank runs the op on its own shards."""

    result: Placement
    operands: tuple[Placement, ...]


def sharding_rule(*kinds: type[Primitive]) -> Callable[[Rule], Rule]:
    """Registers a rule, which takes the shapes of the result and the operands and yields their shared axes."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


@sharding_rule(Elementwise, Cast, Hint, Shard, AllReduce, Input, Result, Concat)
def _elementwise(op: Primitive, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    return ((axis,) * len(shapes) for axis in range(len(shapes[0])))


@sharding_rule(AllGather)
def _all_gather(op: AllGather, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    return (shared for shared in _elementwise(op, shapes) if shared[0] != op.axis)


@sharding_rule(Slice)
def _slice(op: Slice, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    return (shared for shared in _elementwise(op, shapes) if shared[0] != op.axis or op.step == 1)


@sharding_rule(Update)
def _update(op: Update, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    return (shared for shared, step in zip(_elementwise(op, shapes), op.steps, strict=True) if step == 1)


@sharding_rule(Permute)
def _permute(op: Permute, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    return enumerate(op.axes)


@sharding_rule(Broadcast)
def _broadcast(op: Broadcast, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    result, source = shapes
    for axis, size in enumerate(result):
        kept = axis + len(source) - len(result)
        yield axis, kept if kept >= 0 and source[kept] == size else None


@sharding_rule(Window)
def _window(op: Window, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    return ((axis + (axis > op.axis), axis) for axis in range(len(shapes[1])) if axis != op.axis)


@sharding_rule(Reduce)
def _reduce(op: Reduce, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    return ((None if axis == op.axis else axis - (axis > op.axis), axis) for axis in range(len(shapes[1])))


@sharding_rule(MatMul)
def _matmul(op: MatMul, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    row, column = len(shapes[0]) - 2, len(shapes[0]) - 1
    yield from ((axis,) * 3 for axis in range(row))
    yield from ((row, row, None), (column, None, column), (None, column, row))


@sharding_rule(Gather)
def _gather(op: Gather, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    _, table, indices = map(len, shapes)
    yield from ((i, i, None) for i in range(op.axis))
    yield None, op.axis, None
    yield from ((i + indices - 1, i, None) for i in range(op.axis + 1, table))
    yield from ((op.axis + i, None, i) for i in range(indices))


@sharding_rule(Scatter)
def _scatter(op: Scatter, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    for axis in range(len(shapes[0])):
        if axis != op.axis or op.adds:
            yield axis, axis, None, None if axis == op.axis else axis
    if op.adds and math.prod(map(vmax, shapes[1])) <= math.prod(map(vmax, shapes[3])):
        yield None, None, 0, op.axis


def _shared_axes(op: Primitive, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
    if isinstance(op, Decomposable):
        yield from op.shared_axes(shapes)
    elif type(op) in RULES:
        yield from RULES[type(op)](op, shapes)


def strategy_with(node: Node, sources: Sequence[Node], slot: int, split: Split) -> Strategy | None:
    """Returns the strategy that shards the result (slot 0) or an operand (from slot 1) in this way, if one exists."""
    op, shapes = node.op, [x.shape for x in (node, *sources)]
    if isinstance(op, Reshape):
        other = _reshaped(split, shapes[slot], shapes[1 - slot])
        if not other:
            return None
        return Strategy(other, (split,)) if slot else Strategy(split, (other,))
    if not (shared := next((shared for shared in _shared_axes(op, shapes) if shared[slot] == split.axis), None)):
        return None
    result, *operands = splits = [None if i is None else split.onto(x, i) for i, x in zip(shared, shapes, strict=True)]
    if splits.count(None) > shared.count(None) or exact_quotient(_start(op, split.axis), split.period) is None:
        return None
    strategy = Strategy(result or Partial(op.fn if isinstance(op, Reduce) else Fn.ADD), tuple(operands))
    if isinstance(op, Scatter) and not result and uniform_value(sources[0]) != 0:
        return None  # Each rank would add the table's old contents.
    if table := split_table(op, strategy):
        return strategy if table.outer == 1 and node.dtype in dtypes.FLOATS else None
    return strategy


def split_table(op: Primitive, strategy: Strategy) -> Split | None:
    """Returns the split of a gather's or a scatter's table, if it is sharded along the indexed axis."""
    table = strategy.operands[0] if isinstance(op, Gather | Scatter) else None
    return table if isinstance(op, Gather | Scatter) and isinstance(table, Split) and table.axis == op.axis else None


def is_linear(op: Primitive) -> bool:
    """Tells whether an op may run on partial sums, and gives no more elements than it takes."""
    sums = isinstance(op, Elementwise | Reduce) and op.fn in (Fn.ADD, Fn.SUB, Fn.NEG)
    return sums or isinstance(op, Reshape | Permute)


def _start(op: Primitive, axis: int) -> Size:
    if isinstance(op, Update):
        return op.starts[axis]
    return op.start if isinstance(op, Slice) and op.axis == axis else 0


def _reshaped(split: Split, old: Shape, new: Shape) -> Split | None:
    """Carries a split through a reshape, which is possible if the sharded elements lie within one new axis."""
    before, after = product(old[: split.axis]) * split.outer, split.unit * product(old[split.axis + 1 :])
    if 0 in new:
        return None
    for axis, size in enumerate(new):
        outer, unit = exact_quotient(before, product(new[:axis])), exact_quotient(after, product(new[axis + 1 :]))
        if outer is not None and unit is not None and outer * split.count * unit == size:
            return replace(split, axis=axis, outer=outer, unit=unit)
    return None


def local_op(node: Node, strategy: Strategy, shard: int) -> Primitive:
    """Returns the op that one rank runs on its shards."""
    op, split = node.op, strategy.result
    if not isinstance(split, Split):
        return op
    shape, periods = split.local(node.shape, shard), exact_quotient(_start(op, split.axis), split.period)
    assert periods is not None
    start = periods * split.length(shard)
    match op:
        case Reshape() | Broadcast():
            return replace(op, shape=shape)
        case Input(_, kind):
            return replace(op, type=replace(kind, shape=shape))
        case Slice(split.axis):
            return replace(op, start=start, length=shape[split.axis])
        case Update(starts):
            return replace(op, starts=replace_axis(starts, split.axis, start))
    return op
