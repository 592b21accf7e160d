"""Decomposition: replaces the composite operators that a target has no lowering for by primitives."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tandem.compiler.composites.attention import Attention
from tandem.compiler.composites.convolution import Convolution
from tandem.compiler.composites.reduce_window import Pooling
from tandem.compiler.composites.rewriting import decompose_nodes
from tandem.compiler.ir.composite import Composite, Decomposable, MultiComposite
from tandem.compiler.ir.control import RegionOp, Result
from tandem.compiler.ir.graph import Graph, Node, layer, topological
from tandem.compiler.ir.primitives import MatMul
from tandem.compiler.target import Target


def decompose_unsupported(graph: Graph, target: Target, *, regions: bool = True) -> Graph:
    """Decomposes the composites that are not native to a target, each in the way that suits it.

    One convolution that reads its windows in place already rules a megakernel out, so then the small ones do too.
    """
    if any(isinstance(x.op, Convolution | Pooling) and x.op.is_native(x, target) for x in graph.nodes):
        target = replace(target, least_windows=0)
    return decompose(graph, lambda op, node: op.is_native(node, target), target, regions=regions)


def decompose_for_sharding(graph: Graph) -> Graph:
    """Decomposes the composites whose primitives can be split in more ways than they can."""
    return decompose(_with_shared_scores(graph), lambda op, node: op.shards_whole(node))


def _with_shared_scores(graph: Graph) -> Graph:
    """Decomposes each attention whose query a matmul reads too, as its gradient's does.

    Simplification can then merge the two softmaxes. Once they are sharded, each may have its own copy of the keys.
    """

    def in_regions(node: Node) -> Node:
        return replace(node, op=node.op.map_regions(_with_shared_scores)) if isinstance(node.op, RegionOp) else node

    graph = graph.rewrite(in_regions)
    queries = {node.inputs[0] for node in graph.nodes if isinstance(node.op, MatMul)}
    shared = {node for node in graph.nodes if isinstance(node.op, Attention) and node.inputs[0] in queries}
    return decompose_nodes(graph, shared) if shared else graph


def decompose(
    graph: Graph,
    keeps: Callable[[Decomposable, Node], bool] = lambda op, node: False,
    target: Target | None = None,
    *,
    regions: bool = True,
) -> Graph:
    """Decomposes every composite that is not to be kept, also inside other decompositions and by default regions."""
    if not any(isinstance(node.op, Decomposable | RegionOp) for node in graph.nodes):
        return graph
    new = {node: node for node in graph.inputs}
    results: dict[Node, Sequence[Node]] = {}

    def expanded(roots: Sequence[Node]) -> list[Node]:
        for old in topological(roots, new):
            node = old.over(new)
            match op := node.op:
                case RegionOp() if regions:
                    node = replace(node, op=op.map_regions(lambda region: decompose(region, keeps, target)))
                case Result(index) if node.inputs[0] in results:
                    node = results[node.inputs[0]][index]
                case Decomposable() if keeps(op, node):
                    pass
                case Composite():
                    with layer(node.layer):
                        (node,) = expanded([op.lower(target, *node.inputs) if target else op.decompose(*node.inputs)])
                case MultiComposite():
                    with layer(node.layer):
                        values = op.lower(target, *node.inputs) if target else op.decompose(*node.inputs)
                        results[node] = expanded(values)
            new[old] = new[node] = node
        return [new[root] for root in roots]

    expanded([*graph.effects, *graph.outputs])
    return graph.renewed(new)
