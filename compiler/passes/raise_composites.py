"""Raising: replaces hand-written softmax and attention by the composite operators that mean the same."""

from tandem.compiler.composites.attention import as_attention
from tandem.compiler.composites.scalar_functions import is_pointwise, pointwise_sources
from tandem.compiler.composites.softmax import LogSumExp, Softmax
from tandem.compiler.composites.softmax_patterns import raise_softmax
from tandem.compiler.ir.control import in_regions
from tandem.compiler.ir.graph import Graph, Node, layer
from tandem.compiler.ir.primitives import MatMul


def raise_composites(graph: Graph) -> Graph:
    """Raises the graph and its regions."""
    graph = raise_softmax(in_regions(graph, raise_composites))
    along_keys = (x for x in graph.nodes if isinstance(x.op, Softmax) and x.op.axis == len(x.shape) - 1)
    found = dict(filter(None, (_attention_around(x, graph) for x in along_keys)))
    if not found:
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if node in found:
            with layer(node.layer):
                new[node] = as_attention(*(new[x] for x in (*found[node], node)))
    return graph.renewed(new)


def _attention_around(softmax: Node, graph: Graph) -> tuple[Node, tuple[Node, Node]] | None:
    """The matmul that the softmax's weights go into, with the matmul that makes its scores and the softmax itself."""
    if any(isinstance(x.op, LogSumExp) for x in graph.users[softmax.inputs[0]]):
        return None  # Flash attention must see that both read the same logits.
    weights = softmax
    while len(users := graph.users[weights]) == 1 and is_pointwise(users[0]):
        (weights,) = users
    if len(users) != 1 or not isinstance((result := users[0]).op, MatMul) or result.inputs[0] is not weights:
        return None
    scores = [x for x in pointwise_sources(*softmax.inputs) if isinstance(x.op, MatMul)]
    if len(scores) != 1:
        return None
    # An imported model names each step, and a profile should still show those names.
    return (result, (scores[0], softmax)) if scores[0].layer == softmax.layer == result.layer else None
