"""Long reductions and deep products with few results, as parts that run side by side and a reduction of those."""

import math

from tandem.compiler.ir.builders import call, multiply_and_sum, reshaped
from tandem.compiler.ir.dtypes import FLOATS
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Elementwise,
    Iota,
    MatMul,
    Permute,
    Reduce,
    Shape,
    Slice,
    Window,
)
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import Size, ceil_div, product, round_up, vmax
from tandem.compiler.ir.views import merges_axes
from tandem.compiler.target import Target

_LONG, _LEAST_PART, _LEAST_PARTS = 16384, 512, 4
_DEEP, _STEP = 4096, 64
_BLOCK, _MOST_BLOCKS, _MOST_ROUNDED_BLOCKS = 1024, 8, 128
"""A K of more blocks than this is split for accuracy. The last is for operands of 16 bits or fewer."""
_FEW_RESULTS = 16
"""A matmul with no more than these is a few dot products, which a reduction kernel does better."""
_VECTOR, _SIDE_BY_SIDE = 8, 64
"""The second is how many results a processor works on at once, where they are neighbours in memory."""


def split_reductions(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(lambda node: _split(node, target))


def _split(node: Node, target: Target) -> Node:
    """The parts are equally long, so that one view holds them all. Each overlaps the next by what is left over."""
    if isinstance(node.op, MatMul):
        return _product_in_parts(node, target) or _blocked(node, target)
    if not isinstance(op := node.op, Reduce):
        return node
    if (axes := _joined_axes(node, op, target)) is not None:
        node = node.inputs[0].inputs[0]
        for axis in reversed(axes):
            node = _split(apply(Reduce(op.fn, axis), node), target)
        return node
    length, across = node.inputs[0].shape[op.axis], vmax(product(node.shape[op.axis :]))
    busy = max(vmax(product(node.shape[: op.axis])) * -(-across // _SIDE_BY_SIDE), 1)
    parts = min(target.costs.processors * (1 + (across > 1)) // busy, vmax(length) // _LEAST_PART)
    parts = min(parts, math.isqrt(max(vmax(length), 0) // _VECTOR))  # Then less than a part is left over.
    if parts < _LEAST_PARTS or not (vmax(length) >= _LONG or target.is_large(node.inputs[0].shape)):
        return node
    own = length // (parts * _VECTOR) * _VECTOR
    x = apply(Window(op.axis, parts, own, length - (parts - 1) * own, 1), *node.inputs)
    if op.fn is Fn.ADD and length != parts * own:
        before_overlap = call(Fn.LT, _positions(x.shape, op.axis + 1), _positions(x.shape, op.axis + 1, own, 0))
        last = call(Fn.EQ, _positions(x.shape, op.axis), parts - 1)
        x = call(Fn.SELECT, call(Fn.OR, before_overlap, last), x, 0)
    return apply(op, apply(Reduce(op.fn, op.axis + 1), x))


def _product_in_parts(node: Node, target: Target) -> Node | None:
    """Split-K that keeps every processor busy. It takes only a fixed K that divides evenly into whole steps."""
    depth, (*batch, rows, columns) = node.inputs[0].shape[-1], node.shape
    if not isinstance(depth, int) or depth < _DEEP or min(vmax(rows), vmax(columns)) < _STEP // 4:
        return None
    tiles = vmax(product([*batch, ceil_div(rows, 128), ceil_div(columns, 256)]))
    counts = range(min(target.costs.processors // max(tiles, 1), depth // _LEAST_PART), _LEAST_PARTS - 1, -1)
    if not (parts := next((count for count in counts if depth % (count * _STEP) == 0), 0)):
        return None
    return apply(Reduce(Fn.ADD, len(batch)), _blocked(_partial_products(node, parts, depth // parts), target))


def _blocked(node: Node, target: Target) -> Node:
    """Split-K for accuracy: a float matmul whose accumulators would drift becomes a sum over blocks of K."""
    depth, rank = node.inputs[0].shape[-1], len(node.shape)
    rounded = node.inputs[0].dtype.itemsize < 4 or (target.precision.itemsize < 4 and rounds_operands(node))
    block = int(round_up(8 * min(map(vmax, node.shape[-2:])) + 1, _BLOCK))  # Then the parts take little memory.
    if node.dtype not in FLOATS or vmax(depth) <= block * (_MOST_ROUNDED_BLOCKS if rounded else _MOST_BLOCKS):
        return node
    if vmax(product(node.shape[-2:])) <= _FEW_RESULTS:
        return _split(multiply_and_sum(node), target)
    whole = apply(Reduce(Fn.ADD, rank - 2), _partial_products(node, depth // block, block))
    if (rest := depth % block) == 0:
        return whole
    return call(Fn.ADD, whole, apply(node.op, *_along_depth(node, depth - rest, rest)))


def _partial_products(node: Node, parts: Size, length: int) -> Node:
    """The matmuls of the first `parts` stretches of K, along a new last batch axis."""
    (a, b), (*batch, rows, columns), rank = _along_depth(node, 0, parts * length), node.shape, len(node.shape)
    a = apply(Permute((*range(rank - 2), rank - 1, rank - 2, rank)), reshaped(a, *batch, rows, parts, length))
    return apply(node.op, a, reshaped(b, *batch, parts, length, columns))


def _along_depth(node: Node, start: Size, length: Size) -> tuple[Node, ...]:
    """A matmul's operands, cut to a stretch of K."""
    if length == node.inputs[0].shape[-1]:
        return node.inputs
    return tuple(apply(Slice(len(node.shape) - 1 - side, start, 1, length), x) for side, x in enumerate(node.inputs))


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
