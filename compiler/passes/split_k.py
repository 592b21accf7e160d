"""Split-K: a matmul with a long K and few results becomes parts that run side by side, and their sum."""

from functools import partial

from tandem.compiler.ir.builders import call, multiply_and_sum, reshaped
from tandem.compiler.ir.dtypes import FLOATS
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.kernel import SKINNY
from tandem.compiler.ir.primitives import Known, MatMul, Permute, Reduce, Slice
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import Size, evaluate, is_multiple, product, round_up, symbols, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.passes.two_stage_reductions import LEAST_PARTS, VECTOR, in_two_stages, shortest_part
from tandem.compiler.target import Target, pays

_LONG_K = 8
"""The least K that is split, in parts of the shortest length."""
_K_STEP = 64
"""The K that a matmul's main loop takes at a time."""
_BLOCK, _MOST_BLOCKS, _MOST_ROUNDED_BLOCKS = 1024, 8, 128
"""A K of more blocks than this is split for accuracy. The last is for operands of 16 bits or fewer."""
_FEW_RESULTS = 16
"""A matmul with no more than these is a few dot products, which a reduction kernel does better."""


def split_reductions(graph: Graph, target: Target) -> Graph:
    """Splits the long matmuls, and then the long reductions."""

    def split(node: Node) -> Node:
        return _split_k(node, target) or _blocked(node, target) if isinstance(node.op, MatMul) else node

    return in_two_stages(graph.rewrite(split), target)


def _split_k(node: Node, target: Target) -> Node | None:
    """Split-K that keeps every processor busy: equal parts of K as a batch, and one more matmul for any remainder."""
    k, (*batch, m, n), costs = node.inputs[0].shape[-1], node.shape, target.costs
    most = int(vmax(k) / shortest_part(target))
    if most < _LONG_K or unbacked(k) or min(vmax(m), vmax(n)) <= SKINNY:  # A GEMV splits K itself.
        return None
    most = min(most, costs.processors // max(costs.matmul_tiles(vmax(product(batch)), vmax(m), vmax(n)), 1))
    if not (counts := range(most, max(most // 2, LEAST_PARTS - 1), -1)):
        return None
    itemsize = min(node.inputs[0].dtype.itemsize, target.precision.itemsize if rounds_operands(node) else 8)
    aligned = max(target.row_alignment // itemsize, VECTOR)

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
    """The K of one block, which is so long that the partial products take little memory beside the operands."""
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
        return multiply_and_sum(node)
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
