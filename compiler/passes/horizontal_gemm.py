"""Horizontal GEMM fusion: matmuls of one tensor with several weights, as Q, K and V are, become slices of one."""

from collections import defaultdict
from collections.abc import Sequence

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import transposed
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Contraction,
    Elementwise,
    Input,
    Known,
    MatMul,
    Permute,
    Primitive,
    Reshape,
    Slice,
    View,
)
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import is_multiple, product, total
from tandem.compiler.ir.views import base_of, before_batching, merges_axes
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target, pays

_ALIGNMENT = 8
"""A slice must start at a multiple of this many elements, or its readers would need a copy of it."""


def fuse_horizontal_gemms(graph: Graph, target: Target) -> Graph:
    """Fuses the matmuls that share an lhs, where the cost model finds that it pays.

    A bias or a cast that all the matmuls have is fused too. Other epilogues could not follow a slice.
    """
    families: dict[tuple[object, ...], list[list[Node]]] = defaultdict(list)
    outputs = set(map(base_of, graph.outputs))
    for node in graph.nodes:
        if isinstance(node.op, MatMul) and _parameter(node.inputs[1], rank=2):
            chain = _with_epilogue(node, graph, outputs)
            if is_multiple(node.shape[-1], _ALIGNMENT) and _is_materialized(chain[-1], graph, outputs):
                families[node.inputs[0], *_pattern(chain)].append(chain)
    fused = {chains[0][0]: chains for chains in families.values() if len(chains) > 1 and _pays(chains, graph, target)}
    if not fused:
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in fused:
            with layer(node.layer):
                new |= _slices(new[node.inputs[0]], fused[node])
        new.setdefault(node, node.over(new))
    return simplify(graph.renewed(new), target.precision)


def _parameter(node: Node, rank: int) -> Node | None:
    """The weight matrix or the bias vector that a node broadcasts, if that comes from an input or a constant alone."""
    source = node.inputs[0] if isinstance(node.op, Broadcast) else node
    return source if isinstance(_origin(source).op, Constant | Input) and source.shape == node.shape[-rank:] else None


def _origin(node: Node) -> Node:
    while isinstance(node.op, View | Cast):
        (node,) = node.inputs
    return node


def _with_epilogue(matmul: Node, graph: Graph, outputs: set[Node]) -> list[Node]:
    """A matmul, and the chain of its only users that need nothing else but vectors along N."""
    chain = [matmul]
    while chain[-1] not in outputs and len(users := graph.users[chain[-1]]) == 1:
        (user,) = users
        if not isinstance(user.op, Cast | Elementwise):
            break
        if not all(x is chain[-1] or _parameter(x, rank=1) for x in user.inputs):
            break
        chain.append(user)
    return chain


def _pattern(chain: Sequence[Node]) -> list[tuple[Primitive, tuple[bool, ...]]]:
    """What the chains of a family have in common: each operator, and which of its operands is the chain's own."""
    return [(node.op, tuple(x in chain for x in node.inputs)) for node in chain]


def _is_materialized(node: Node, graph: Graph, outputs: set[Node]) -> bool:
    """Whether a node ends its kernel anyway, and all that reads it can read a slice of a wider tensor as well."""

    def reads_in_place(user: Node) -> bool:
        if merges_axes(user):
            return False
        if isinstance(user.op, Permute | Broadcast):
            return all(map(reads_in_place, graph.users[user]))
        return isinstance(user.op, Contraction | Reshape | Slice)

    return node not in outputs and all(map(reads_in_place, graph.users[node]))


def _pays(chains: Sequence[Sequence[Node]], graph: Graph, target: Target) -> bool:
    """Whether one fused matmul is faster than these, counting the copies of their weights.

    Constants are concatenated now. Other weights are copied in every run, unless they need rounding anyway.
    """
    first, costs = chains[0][0], target.costs
    lhs, widths = first.inputs[0], [chain[0].shape[-1] for chain in chains]
    rounded = lhs.dtype == dtypes.float32 and rounds_operands(first)
    itemsize = target.precision.itemsize if rounded else lhs.dtype.itemsize
    parameters = [
        source
        for chain in chains
        for source in (before_batching(chain[0].inputs[1]), *(x for node in chain[1:] for x in node.inputs))
        if source not in chain
    ]

    def matmul(known: Known, width: int) -> float:
        return costs.matmul_cycles(1, known(product(lhs.shape[:-1])), width, known(lhs.shape[-1]), itemsize)

    def copy(known: Known, origin: Node) -> float:
        return costs.streaming_cycles(known(product(origin.shape)) * (origin.dtype.itemsize + itemsize))

    origins = list(map(_origin, parameters))
    copied = [] if all(isinstance(x.op, Constant) for x in origins) else origins
    narrowed = [x for x in copied if len(x.shape) > 1 and x.dtype.itemsize > itemsize and _has_one_reader(x, graph)]
    return pays(
        lambda known: sum(matmul(known, known(x)) for x in widths) + sum(copy(known, x) for x in narrowed),
        lambda known: matmul(known, known(total(widths))) + sum(copy(known, x) for x in copied),
        [*lhs.shape, *widths, *(size for x in copied for size in x.shape)],
    )


def _has_one_reader(node: Node, graph: Graph) -> bool:
    while len(users := graph.users[node]) == 1 and isinstance(users[0].op, View | Cast):
        (node,) = users
    return len(users) == 1


def _slices(lhs: Node, chains: Sequence[Sequence[Node]]) -> dict[Node, Node]:
    """The slice of the fused result that replaces the end of each chain."""
    matmuls, *epilogue = zip(*chains, strict=True)
    matrix = _side_by_side([before_batching(node.inputs[1]) for node in matmuls])
    whole = apply(matmuls[0].op, lhs, apply(Broadcast((*lhs.shape[:-2], *matrix.shape)), matrix))
    for nodes in epilogue:
        operands = []
        for sources in zip(*(node.inputs for node in nodes), strict=True):
            if sources[0] in chains[0]:
                operands.append(whole)
            else:
                vectors = filter(None, (_parameter(x, rank=1) for x in sources))
                operands.append(apply(Broadcast(whole.shape), apply(Concat(0), *vectors)))
        whole = apply(nodes[0].op, *operands)
    widths, axis = [node.shape[-1] for node in matmuls], len(lhs.shape) - 1
    return {chain[-1]: apply(Slice(axis, total(widths[:i]), 1, widths[i]), whole) for i, chain in enumerate(chains)}


def _side_by_side(matrices: Sequence[Node]) -> Node:
    """Weights that are stored transposed, as a linear layer's are, stay so."""
    if all(x.op == Permute((1, 0)) for x in matrices):
        return transposed(apply(Concat(0), *(x.inputs[0] for x in matrices)))
    return apply(Concat(1), *matrices)
