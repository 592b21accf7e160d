"""Split-K and split reductions: a long sum with few results becomes parts that run side by side, and their sum."""

import math
from functools import partial

from tandem.compiler.ir.builders import call, multiply_and_sum, reshaped
from tandem.compiler.ir.dtypes import FLOATS
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, post_order
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Elementwise,
    Input,
    Iota,
    Known,
    MatMul,
    Permute,
    Reduce,
    Shape,
    Slice,
    Window,
)
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import Size, evaluate, is_multiple, product, round_up, symbols, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.views import merges_axes
from tandem.compiler.target import Target, pays

_LEAST_PARTS = 4
"""Fewer gain no more than smaller tiles would."""
_PARTS_IN_LARGE = 1024
"""A part is no shorter than a large tensor divided by this, which is 512 elements on a GPU."""
_LONG_K, _LONG_REDUCTION = 8, 32
"""The least lengths that are split, in parts of that length."""
_K_STEP, _NARROW = 64, 16
"""The K that a matmul's main loop takes at a time, and the M or N below which its own schedule splits K."""
_BLOCK, _MOST_BLOCKS, _MOST_ROUNDED_BLOCKS = 1024, 8, 128
"""A K of more blocks than this is split for accuracy. The last is for operands of 16 bits or fewer."""
_MOST_RESHAPED = 16
_FEW_RESULTS = 16
"""A matmul with no more than these is a few dot products, which a reduction kernel does better."""
_VECTOR, _SIDE_BY_SIDE = 8, 64
"""The elements of a vector load, and the neighbouring results that a processor reduces at once."""


def split_reductions(graph: Graph, target: Target) -> Graph:
    def split(node: Node) -> Node:
        if isinstance(node.op, MatMul):
            return _split_k(node, target) or _blocked(node, target)
        return _split_reduction(node, target)

    return graph.rewrite(split)


def _shortest_part(target: Target) -> float:
    return max(target.costs.large_elements / _PARTS_IN_LARGE, 1)


def _split_reduction(node: Node, target: Target) -> Node:
    """The parts are equally long, so that one view holds them all. Each overlaps the next by what is left over."""
    if not isinstance(op := node.op, Reduce):
        return node
    if (axes := _joined_axes(node, op, target)) is not None:
        node = node.inputs[0].inputs[0]
        for axis in reversed(axes):
            node = _split_reduction(apply(Reduce(op.fn, axis), node), target)
        return node
    if merges_axes(x := node.inputs[0]) and (flat := _reshaped_at_inputs(x)):
        node = apply(op, flat)
    length, across = node.inputs[0].shape[op.axis], vmax(product(node.shape[op.axis :]))
    busy = max(vmax(product(node.shape[: op.axis])) * -(-across // _SIDE_BY_SIDE), 1)
    most = int(vmax(length) / _shortest_part(target))
    parts = min(target.costs.processors * (2 if across > 1 else 1) // busy, most)
    parts = min(parts, math.isqrt(max(vmax(length), 0) // _VECTOR))  # Then less than a part is left over.
    if parts < _LEAST_PARTS or not (most >= _LONG_REDUCTION or target.is_large(node.inputs[0].shape)):
        return node
    own = length // (parts * _VECTOR) * _VECTOR
    x = apply(Window(op.axis, parts, own, length - (parts - 1) * own, 1), *node.inputs)
    if op.fn is Fn.ADD and length != parts * own:
        before_overlap = call(Fn.LT, _positions(x.shape, op.axis + 1), _positions(x.shape, op.axis + 1, own, 0))
        last = call(Fn.EQ, _positions(x.shape, op.axis), parts - 1)
        x = call(Fn.SELECT, call(Fn.OR, before_overlap, last), x, 0)
    return apply(op, apply(Reduce(op.fn, op.axis + 1), x))


def _split_k(node: Node, target: Target) -> Node | None:
    """Split-K that keeps every processor busy: equal parts of K as a batch, and one more matmul for any remainder."""
    k, (*batch, m, n), costs = node.inputs[0].shape[-1], node.shape, target.costs
    most = int(vmax(k) / _shortest_part(target))
    if most < _LONG_K or unbacked(k) or min(vmax(m), vmax(n)) < _NARROW:
        return None
    most = min(most, costs.processors // max(costs.matmul_tiles(vmax(product(batch)), vmax(m), vmax(n)), 1))
    if not (counts := range(most, max(most // 2, _LEAST_PARTS - 1), -1)):
        return None
    itemsize = min(node.inputs[0].dtype.itemsize, target.precision.itemsize if rounds_operands(node) else 8)
    aligned = max(target.row_alignment // itemsize, _VECTOR)

    def length(parts: int) -> Size:
        return k // (parts * aligned) * aligned

    def matmul(known: Known, parts: int, depth: Size) -> float:
        return costs.matmul_cycles(parts * known(product(batch)), known(m), known(n), known(depth), itemsize)

    def cycles(parts: int, known: Known) -> float:
        rest = k - parts * length(parts)
        adding = costs.streaming_cycles(parts * known(product(node.shape)) * node.dtype.itemsize)
        return matmul(known, parts, length(parts)) + adding + (0 if rest == 0 else matmul(known, 1, rest))

    even = (count for count in counts if is_multiple(k, count * _K_STEP))
    parts = next(even, 0) or min(counts, key=lambda count: cycles(count, _at_largest))
    if not _drifts(node, target) and not pays(lambda x: matmul(x, 1, k), partial(cycles, parts), [*node.shape, k]):
        return None
    return _sum_of_parts(node, _blocked(_partial_products(node, parts, length(parts)), target), parts * length(parts))


def _at_largest(size: Size) -> int:
    return evaluate(size, {symbol: symbol.max for symbol in symbols(size)})


def _block_length(node: Node) -> int:
    """It is long enough for the partial products to take little memory beside the operands."""
    return int(round_up(8 * min(map(vmax, node.shape[-2:])) + 1, _BLOCK))


def _drifts(node: Node, target: Target) -> bool:
    """Whether a float matmul's K is so long that one accumulator would lose accuracy."""
    rounded = node.inputs[0].dtype.itemsize < 4 or (target.precision.itemsize < 4 and rounds_operands(node))
    most = _block_length(node) * (_MOST_ROUNDED_BLOCKS if rounded else _MOST_BLOCKS)
    return node.dtype in FLOATS and vmax(node.inputs[0].shape[-1]) > most


def _blocked(node: Node, target: Target) -> Node:
    """Split-K for accuracy: a matmul that would drift becomes a sum over blocks of K."""
    if not _drifts(node, target):
        return node
    depth, block = node.inputs[0].shape[-1], _block_length(node)
    if vmax(product(node.shape[-2:])) <= _FEW_RESULTS:
        return _split_reduction(multiply_and_sum(node), target)
    return _sum_of_parts(node, _partial_products(node, depth // block, block), depth // block * block)


def _partial_products(node: Node, parts: Size, length: Size) -> Node:
    """The matmuls of the first `parts` stretches of K, along a new last batch axis."""
    (a, b), (*batch, rows, columns), rank = _along_depth(node, 0, parts * length), node.shape, len(node.shape)
    a = apply(Permute((*range(rank - 2), rank - 1, rank - 2, rank)), reshaped(a, *batch, rows, parts, length))
    return apply(node.op, a, reshaped(b, *batch, parts, length, columns))


def _sum_of_parts(node: Node, partial_products: Node, covered: Size) -> Node:
    """Adds up the partial products, and the matmul of whatever K has beyond the `covered` that they took."""
    whole = apply(Reduce(Fn.ADD, len(node.shape) - 2), partial_products)
    if (rest := node.inputs[0].shape[-1] - covered) == 0:
        return whole
    return call(Fn.ADD, whole, apply(node.op, *_along_depth(node, covered, rest)))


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


def _reshaped_at_inputs(reshape: Node) -> Node | None:
    """A reshape of a few operations on inputs and scalars, as those operations on reshaped inputs.

    The reshape would otherwise have its operand stored. None if that comes from anything else.
    """
    (root,), new = reshape.inputs, dict[Node, Node]()
    if not isinstance(root.op, Elementwise | Cast):
        return None
    for node in post_order([root], lambda x: x.inputs if isinstance(x.op, Elementwise | Cast) else ()):
        if isinstance(node.op, Elementwise | Cast) and len(new) < _MOST_RESHAPED:
            new[node] = apply(node.op, *(new[x] for x in node.inputs))
        elif isinstance(node.op, Input):
            new[node] = apply(reshape.op, node)
        elif isinstance(node.op, Broadcast) and product(node.inputs[0].shape) == 1:
            new[node] = apply(Broadcast(reshape.shape), reshaped(node.inputs[0]))
        else:
            return None
    return new[root]


def _positions(shape: Shape, axis: int, start: Size = 0, step: int = 1) -> Node:
    ramp = apply(Iota(start, step, shape[axis]))
    return apply(Broadcast(shape), reshaped(ramp, shape[axis], *(1 for _ in shape[axis + 1 :])))
