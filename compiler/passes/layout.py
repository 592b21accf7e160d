"""The order in which a stored tensor's axes lie in memory."""

from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Cast, Contraction, Elementwise, Permute
from tandem.compiler.ir.views import merges_axes
from tandem.compiler.target import Target


def propagate_layouts(graph: Graph, target: Target) -> Graph:
    """A tensor that one reader needs in another order is written in it, and all read that, which spares a copy.

    The last axis must stay the last, so that every access still runs along it.
    """
    orders: dict[Node, Node] = {}
    for view in (node.inputs[0] for node in graph.nodes if merges_axes(node)):
        if isinstance(view.op, Permute) and view.op.axes[-1] == len(view.shape) - 1 and target.is_large(view.shape):
            orders.setdefault(view.inputs[0], view)
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new.setdefault(node, node.over(new))
        if isinstance(node.op, Contraction | Elementwise | Cast) and node in orders and node not in graph.outputs:
            view = new[orders[node]] = orders[node].over(new)
            assert isinstance(view.op, Permute)
            new[node] = apply(Permute(tuple(map(view.op.axes.index, range(len(node.shape))))), view)
    return graph.renewed(new)
