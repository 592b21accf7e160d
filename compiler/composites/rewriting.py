"""Rewrites chosen nodes of a graph, as raising and selective decomposition do."""

from collections.abc import Callable, Container

from tandem.compiler.ir.composite import Composite
from tandem.compiler.ir.graph import Graph, Node, layer


def replace_nodes(graph: Graph, chosen: Container[Node], rule: Callable[[Node], Node]) -> Graph:
    """Replaces each chosen node by `rule(node)`. The rule sees its node over the replaced inputs."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if node in chosen:
            with layer(node.layer):
                new[node] = rule(new[node])
    return graph.renewed(new)


def decompose_nodes(graph: Graph, composites: Container[Node]) -> Graph:
    """Replaces these composites by their decompositions, and leaves the composites within those whole."""

    def decomposed(node: Node) -> Node:
        assert isinstance(node.op, Composite)
        return node.op.decompose(*node.inputs)

    return replace_nodes(graph, composites, decomposed)
