"""Moves each reshape that joins axes past the work after it, which the kernel before it can then take over.

No kernel fuses across such a reshape. A transpose or a concatenation after one would be a copy of its own.
"""

from collections.abc import Callable
from itertools import accumulate
from operator import mul

from tandem.compiler.ir.builders import permuted, reshaped
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.primitives import (
    Cast,
    Concat,
    Contraction,
    Elementwise,
    Permute,
    Reduce,
    Reshape,
    Shape,
    View,
    replace_axis,
)
from tandem.compiler.ir.symbolic import product
from tandem.compiler.ir.views import merges_axes


def sink_reshapes(graph: Graph) -> Graph:
    """Does not simplify, since that would join what flash attention has rematerialised."""
    if not any(map(merges_axes, graph.nodes)):
        return graph
    for rule in (_past_transpose, _past_concat):
        graph = _rewritten(graph, rule)
    return _rewritten(_past_elementwise(graph), lambda *_: None)


def _rewritten(graph: Graph, rule: Callable[[Node, Node, Graph], Node | None]) -> Graph:
    """Offers the rule each node as it was and as it is now, and makes one reshape of two."""
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        node = old.over(new)
        with layer(old.layer):
            if isinstance(node.op, Reshape) and isinstance(node.inputs[0].op, Reshape):
                node = reshaped(node.inputs[0].inputs[0], *node.shape)
            new[old] = rule(old, node, graph) or node
    return graph.renewed(new)


def _only_user(node: Node, graph: Graph) -> Node | None:
    return graph.users[node][0] if len(graph.users[node]) == 1 and node not in graph.outputs else None


def _joined_runs(reshape: Node) -> list[range] | None:
    """For each axis of a reshape that only joins axes, the axes of its source that it is made of."""
    if not merges_axes(reshape):
        return None
    source, runs = [1, *accumulate(reshape.inputs[0].shape, mul)], [range(0)]
    for elements in accumulate(reshape.shape, mul):
        if elements not in source:
            return None
        runs.append(range(runs[-1].stop, len(source) - 1 - source[::-1].index(elements)))
    return runs[1:]


def _past_transpose(old: Node, node: Node, graph: Graph) -> Node | None:
    """Moves a transpose that must be stored, as that of attention's heads must, above a reshape or a concatenation."""
    if not isinstance(node.op, Permute) or node.op.axes[-1] != len(node.shape) - 1:
        return None
    if not _only_user(old.inputs[0], graph) or not (old in graph.outputs or any(map(merges_axes, graph.users[old]))):
        return None
    (x,), axes = node.inputs, node.op.axes
    if isinstance(x.op, Concat):
        return apply(Concat(axes.index(x.op.axis)), *(permuted(part, *axes) for part in x.inputs))
    if runs := _joined_runs(x):
        return reshaped(permuted(x.inputs[0], *(i for axis in axes for i in runs[axis])), *node.shape)
    return None


def _past_concat(old: Node, node: Node, graph: Graph) -> Node | None:
    if not isinstance(node.op, Concat) or not all(_only_user(x, graph) for x in old.inputs):
        return None
    joined = node.op.axis

    def layout(part: Node) -> tuple[int, Shape] | None:
        """The axis of its source that the concatenation would run along, and the other axes."""
        if not (runs := _joined_runs(part)) or not runs[joined]:
            return None
        return runs[joined][0], replace_axis(part.inputs[0].shape, runs[joined][0])

    if len(layouts := set(map(layout, node.inputs))) > 1 or not (common := layouts.pop()):
        return None
    whole = apply(Concat(common[0]), *(part.inputs[0] for part in node.inputs))
    return reshaped(whole, *node.shape) if product(whole.shape) == product(node.shape) else None


def _past_elementwise(graph: Graph) -> Graph:
    earlier: dict[Node, Node] = {}  # For each step that a reshape passes, the one before it.
    for node in filter(merges_axes, graph.nodes):
        chain = _chain(node, graph, earlier)
        earlier |= dict(zip(chain, [node, *chain], strict=False))
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if node in earlier:
            with layer(node.layer):
                (apart,) = new[earlier[node]].inputs
                operands = (apart if x is earlier[node] else reshaped(new[x], *apart.shape) for x in node.inputs)
                new[node] = reshaped(apply(node.op, *operands), *node.shape)
    return graph.renewed(new)


def _chain(reshape: Node, graph: Graph, taken: dict[Node, Node]) -> list[Node]:
    """The steps that the kernel before a reshape can take over, without storing anything wider than it does."""
    (source,), chain = reshape.inputs, [reshape]
    if not isinstance(source.op, View | Elementwise | Cast | Contraction | Reduce) or not _only_user(source, graph):
        return []
    while (user := _only_user(chain[-1], graph)) and isinstance(user.op, Elementwise | Cast) and user not in taken:
        others = (x for x in user.inputs if x is not chain[-1] and uniform_value(x) is None)
        if any(merges_axes(reshaped(x, *source.shape)) for x in others):
            break
        chain.append(user)
    while len(chain) > 1 and chain[-1].dtype.itemsize > source.dtype.itemsize:
        chain.pop()
    return chain[1:]
