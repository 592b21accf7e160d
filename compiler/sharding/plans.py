"""The first choices along one axis of the mesh: the user's annotations, or those of a ready-made plan."""

from collections import Counter
from collections.abc import Container, Iterable

from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Elementwise, Gather, MatMul, Shard
from tandem.compiler.ir.symbolic import is_multiple, vmax
from tandem.compiler.sharding.costs import elements
from tandem.compiler.sharding.placements import Partial, Split
from tandem.compiler.sharding.propagation import Propagation
from tandem.compiler.sharding.roles import underlying, weight_slot
from tandem.compiler.sharding.rules import Strategy

_ALIGNED = 16
"""Columns that stay together where there are enough, so that every member's rows are aligned."""
_WORTH_SHARING = 1 << 12
"""Elements of a sum from which each member goes on with only its share."""


def as_annotated(chosen: Propagation, name: str) -> bool:
    """False if there are no annotations for this axis."""
    annotations = [(x, x.op.axis) for x in chosen.nodes if isinstance(x.op, Shard) and x.op.over == name]
    for node, axis in annotations:
        split = None if axis is None else Split.of(node.shape, axis, chosen.members)
        chosen.decide(node, Strategy(split, (split,)))
    chosen.settle()
    return bool(annotations)


def by_batch(chosen: Propagation, batch: Iterable[Node]) -> None:
    for node in batch:
        chosen.ask(node, 0, split := Split.of(node.shape, 0, chosen.members))
        for user, slot in chosen.users[node] if node not in chosen.ways else ():
            chosen.ask(user, 1 + slot, split)
    chosen.settle()


def side_by_side(chosen: Propagation, active: Container[Node]) -> None:
    """Heads, the rows of tables, and the outputs of each layer that does not already take a split input.

    The layer after it then gives partial sums. Each member adds up some of their rows, and does the work on those until
    the next product needs them all.
    """
    members = chosen.members

    def ask(node: Node, slot: int, axis: int, unit: int = 1) -> None:
        chosen.ask(node, slot, Split.of((node, *node.inputs)[slot].shape, axis, members, unit))
        chosen.settle()

    weighted = {node: slot for node in chosen.nodes if (slot := weight_slot(node, active)) is not None}
    for node in chosen.nodes:
        if isinstance(node.op, MatMul) and node not in weighted and len(node.shape) > 3:
            ask(node, 0, 1)
    for node in weighted:
        if isinstance(node.op, Gather) and elements(node.inputs[0]) >= _WORTH_SHARING:
            ask(node, 1, node.op.axis)
    for node, slot in weighted.items():
        if isinstance(node.op, MatMul):
            length = node.shape[axis := len(node.shape) - 2 + slot]
            ask(
                node,
                0,
                axis,
                _ALIGNED if is_multiple(length, _ALIGNED) and vmax(length) > 8 * _ALIGNED * members else 1,
            )
    for node in chosen.nodes:
        sums = isinstance(node.op, Elementwise) and any(chosen.spread(x) == Partial() for x in node.inputs)
        if sums and len(node.shape) > 1 and elements(node) >= _WORTH_SHARING:
            ask(node, 0, max(range(len(node.shape) - 1), key=lambda axis: vmax(node.shape[axis])))


def with_products_added_first(graph: Graph) -> Graph:
    """(x + a) + b becomes x + (a + b) for products a and b, whose partial sums then cross the links only once."""
    uses, new = Counter(source for node in graph.nodes for source in node.inputs), dict[Node, Node]()
    sums: set[Node] = set()

    def is_product(x: Node) -> bool:
        return x in sums or isinstance(underlying(x).op, MatMul)

    for node in graph.nodes:
        new[node] = node.over(new)
        if node.op == (add := Elementwise(Fn.ADD)) and new[node].inputs[0].op == add and uses[node.inputs[0]] == 1:
            (x, a), b = new[node].inputs[0].inputs, new[node].inputs[1]
            if is_product(a) and is_product(b):
                sums.add(both := Node(add, (a, b), node.type, node.layer))
                new[node] = Node(add, (x, both), node.type, node.layer)
    return graph.renewed(new)
