"""The seeds of sharding propagation along one mesh axis: the user's annotations, or data or tensor parallelism."""

from collections import Counter
from collections.abc import Container, Iterable

from tandem.compiler.composites.attention import Attention
from tandem.compiler.composites.convolution import Convolution
from tandem.compiler.composites.integer_ops import IntegerConv, IntegerMatMul
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Contraction, Elementwise, Gather, MatMul, Shard
from tandem.compiler.ir.symbolic import is_multiple, vmax
from tandem.compiler.sharding.costs import CONTRACTIONS, elements
from tandem.compiler.sharding.placements import Partial, Split
from tandem.compiler.sharding.propagation import Propagation
from tandem.compiler.sharding.roles import underlying, weight_slot
from tandem.compiler.sharding.rules import Strategy

_ALIGNED = 16
"""Columns are sharded in blocks of this many where there are enough, so that every shard's rows are aligned."""
_WORTH_SHARDING = 1 << 12
"""An embedding table or a partial sum is sharded only if it has at least this many elements."""


def seed_from_annotations(propagation: Propagation, name: str) -> bool:
    """Follows the `td.shard` annotations that name this mesh axis, and tells whether there are any."""
    annotations = [(x, x.op.axis) for x in propagation.nodes if isinstance(x.op, Shard) and x.op.over == name]
    for node, axis in annotations:
        split = None if axis is None else Split.of(node.shape, axis, propagation.shard_count)
        propagation.decide(node, Strategy(split, (split,)))
    propagation.propagate()
    return bool(annotations)


def seed_data_parallel(propagation: Propagation, batch: Iterable[Node]) -> None:
    """Shards the batch axis of these tensors, or of their users where the tensor itself cannot be sharded."""
    for node in batch:
        propagation.request(node, 0, split := Split.of(node.shape, 0, propagation.shard_count))
        if node not in propagation.strategies:
            for user, slot in propagation.users[node]:
                propagation.request(user, 1 + slot, split)
    propagation.propagate()


def seed_tensor_parallel(propagation: Propagation, activations: Container[Node]) -> None:
    """Seeds Megatron-style tensor parallelism, with sequence parallelism between the matmuls.

    It shards attention's heads, the rows of embedding tables, and the outputs of each linear layer whose input is not
    sharded already. The layer after such a one gives partial sums. These are reduce-scattered, and each rank works on
    its rows until the next matmul needs them all.
    """
    shard_count = propagation.shard_count

    def request(node: Node, slot: int, axis: int, unit: int = 1) -> None:
        propagation.request(node, slot, Split.of((node, *node.inputs)[slot].shape, axis, shard_count, unit))
        propagation.propagate()

    weighted = {node: slot for node in propagation.nodes if (slot := weight_slot(node, activations)) is not None}
    for node in propagation.nodes:
        if isinstance(node.op, MatMul | IntegerMatMul | Attention) and node not in weighted and len(node.shape) > 3:
            request(node, 0, 1)
    for node in weighted:
        if isinstance(node.op, Gather) and elements(node.inputs[0]) >= _WORTH_SHARDING:
            request(node, 1, node.op.axis)
    for node, slot in weighted.items():
        if isinstance(node.op, CONTRACTIONS):
            axis = len(node.shape) - 2 + slot
            if isinstance(node.op, Convolution | IntegerConv):
                axis = 2 if node.shape[1] == 1 else 1  # Its groups if it has several, and else its channels.
            length = node.shape[axis]
            aligned = is_multiple(length, _ALIGNED) and vmax(length) > 8 * _ALIGNED * shard_count
            request(node, 0, axis, _ALIGNED if aligned else 1)
    for node in propagation.nodes:
        sums = isinstance(node.op, Elementwise) and any(propagation.placement(x) == Partial() for x in node.inputs)
        if sums and len(node.shape) > 1 and elements(node) >= _WORTH_SHARDING:
            request(node, 0, max(range(len(node.shape) - 1), key=lambda axis: vmax(node.shape[axis])))


def reassociate_matmul_sums(graph: Graph) -> Graph:
    """Rewrites (x + a) + b as x + (a + b) for matmuls a and b, whose partial sums then need only one all-reduce."""
    uses, new = Counter(source for node in graph.nodes for source in node.inputs), dict[Node, Node]()
    sums: set[Node] = set()

    def is_matmul(x: Node) -> bool:
        return x in sums or isinstance(underlying(x).op, Contraction)

    for node in graph.nodes:
        new[node] = node.over(new)
        if node.op == (add := Elementwise(Fn.ADD)) and new[node].inputs[0].op == add and uses[node.inputs[0]] == 1:
            (x, a), b = new[node].inputs[0].inputs, new[node].inputs[1]
            if is_matmul(a) and is_matmul(b):
                sums.add(both := Node(add, (a, b), node.type, node.layer))
                new[node] = Node(add, (x, both), node.type, node.layer)
    return graph.renewed(new)
