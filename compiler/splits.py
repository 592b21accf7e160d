"""Long reductions and deep products with few results, as parts that run side by side and a reduction of those."""

import math

from tandem.compiler.builders import call, reshaped
from tandem.compiler.elementwise import Fn
from tandem.compiler.graph import Node, apply
from tandem.compiler.layout import merges_axes
from tandem.compiler.primitives import Broadcast, Cast, Elementwise, Iota, MatMul, Permute, Reduce, Shape, Window
from tandem.compiler.symbolic import Size, ceil_div, highest, product
from tandem.compiler.target import Target

_LONG, _LEAST_PART, _LEAST_PARTS = 16384, 512, 4
_DEEP, _STEP = 4096, 64
_VECTOR, _SIDE_BY_SIDE = 8, 64
"""The second is how many results a processor works on at once, where they are neighbours in memory."""


def in_parts(node: Node, target: Target) -> Node:
    """The parts are equally long, so that one view holds them all. Each overlaps the next by what is left over."""
    if type(node.op) is MatMul:
        return _product_in_parts(node, target)
    if type(op := node.op) is not Reduce:
        return node
    if (axes := _joined_axes(node, op, target)) is not None:
        node = node.inputs[0].inputs[0]
        for axis in reversed(axes):
            node = in_parts(apply(Reduce(op.fn, axis), node), target)
        return node
    length, across = node.inputs[0].shape[op.axis], highest(product(node.shape[op.axis :]))
    busy = max(highest(product(node.shape[: op.axis])) * -(-across // _SIDE_BY_SIDE), 1)
    parts = min(target.processors * (1 + (across > 1)) // busy, highest(length) // _LEAST_PART)
    parts = min(parts, math.isqrt(max(highest(length), 0) // _VECTOR))  # Then less than a part is left over.
    if parts < _LEAST_PARTS or not (highest(length) >= _LONG or target.is_large(node.inputs[0].shape)):
        return node
    own = length // (parts * _VECTOR) * _VECTOR
    x = apply(Window(op.axis, parts, own, length - (parts - 1) * own, 1), *node.inputs)
    if op.fn is Fn.ADD and length != parts * own:
        before_overlap = call(Fn.LT, _positions(x.shape, op.axis + 1), _positions(x.shape, op.axis + 1, own, 0))
        last = call(Fn.EQ, _positions(x.shape, op.axis), parts - 1)
        x = call(Fn.SELECT, call(Fn.OR, before_overlap, last), x, 0)
    return apply(op, apply(Reduce(op.fn, op.axis + 1), x))


def _product_in_parts(node: Node, target: Target) -> Node:
    """Only a fixed depth that divides evenly into whole steps."""
    (a, b), (*batch, rows, columns), rank = node.inputs, node.shape, len(node.shape)
    if not isinstance(depth := a.shape[-1], int) or depth < _DEEP or min(highest(rows), highest(columns)) < _STEP // 4:
        return node
    tiles = highest(product([*batch, ceil_div(rows, 128), ceil_div(columns, 256)]))
    counts = range(min(target.processors // max(tiles, 1), depth // _LEAST_PART), _LEAST_PARTS - 1, -1)
    if not (parts := next((count for count in counts if depth % (count * _STEP) == 0), 0)):
        return node
    a = apply(Permute((*range(rank - 2), rank - 1, rank - 2, rank)), reshaped(a, *batch, rows, parts, depth // parts))
    return apply(Reduce(Fn.ADD, rank - 2), apply(node.op, a, reshaped(b, *batch, parts, depth // parts, columns)))


def _joined_axes(node: Node, op: Reduce, target: Target) -> range | None:
    """The axes of a large computed tensor that were joined only to be reduced, for which it would have to be stored."""
    (x,) = node.inputs
    if not (merges_axes(x) and isinstance(x.inputs[0].op, Elementwise | Cast) and target.is_large(x.shape)):
        return None
    shape = x.inputs[0].shape
    end = op.axis + 1 + len(shape) - len(x.shape)
    return range(op.axis, end) if end > op.axis + 1 and (*shape[: op.axis], *shape[end:]) == node.shape else None


def _positions(shape: Shape, axis: int, start: Size = 0, step: int = 1) -> Node:
    ramp = apply(Iota(start, step, shape[axis]))
    return apply(Broadcast(shape), reshaped(ramp, shape[axis], *(1 for _ in shape[axis + 1 :])))
