"""Decomposition: replaces the composite operators that a target has no lowering for by primitives."""

from collections.abc import Callable
from dataclasses import replace

from tandem.compiler.ir.composite import Composite
from tandem.compiler.ir.control import RegionOp
from tandem.compiler.ir.graph import Graph, Node, layer, topological
from tandem.compiler.target import Target


def decompose_unsupported(graph: Graph, target: Target) -> Graph:
    return decompose(graph, lambda op, node: op.is_native(node, target))


def decompose(graph: Graph, keeps: Callable[[Composite, Node], bool] = lambda op, node: False) -> Graph:
    """Decomposes every composite that is not to be kept, also inside regions and inside other decompositions."""
    if not any(isinstance(node.op, Composite | RegionOp) for node in graph.nodes):
        return graph
    new = {node: node for node in graph.inputs}

    def expand(roots: list[Node]) -> None:
        for old in topological(roots, new):
            node = old.over(new)
            if isinstance(node.op, RegionOp):
                node = replace(node, op=node.op.map_regions(lambda region: decompose(region, keeps)))
            elif isinstance(node.op, Composite) and not keeps(node.op, node):
                with layer(node.layer):
                    expansion = node.op.decompose(*node.inputs)
                expand([expansion])
                node = new[expansion]
            new[old] = new[node] = node

    expand([*graph.effects, *graph.outputs])
    return graph.renewed(new)
