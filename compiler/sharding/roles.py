"""Infers which tensors of a graph are its batch, and which its weights."""

from collections.abc import Container, Iterable, Sequence

from tandem.compiler.composites.convolution import WEIGHTS, Convolution
from tandem.compiler.ir.control import Infeed, RegionOp, Result
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Cast, Gather, Input, MatMul, Shard, Slice, View
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.sharding.costs import CONTRACTIONS, elements
from tandem.compiler.sharding.placed import all_nodes


def underlying(node: Node) -> Node:
    """Looks through views, casts and annotations."""
    while isinstance(node.op, View | Cast | Shard):
        (node,) = node.inputs
    return node


def data_inputs(graph: Graph, arguments: int) -> list[int]:
    """Returns the arguments that are data: all but the matrices first used as a matmul's rhs or an embedding table."""
    weights: dict[Node, bool] = {}
    for node in graph.nodes:
        if isinstance(node.op, Convolution):
            for role, x in zip(node.op.roles[1:], node.inputs, strict=True):
                weights.setdefault(underlying(x), role == WEIGHTS)
        operands = list(map(underlying, node.inputs)) if isinstance(node.op, MatMul | Gather) else []
        for slot, x in enumerate(operands):
            is_table = slot == 0 and isinstance(node.op, Gather) and isinstance(operands[1].op, Input)
            weights.setdefault(x, len(x.shape) == 2 and (is_table or (slot == 1 and isinstance(node.op, MatMul))))
    return [i for i, x in enumerate(graph.inputs[:arguments]) if not weights.get(x)]


def _is_fed(node: Node) -> bool:
    return isinstance(node.op, Result) and isinstance(node.inputs[0].op, Infeed)


def fed_tensors(graph: Graph) -> list[Node]:
    """Returns the tensors from infeeds. A batch that may be short comes padded, and counts from where it is sliced."""
    nodes = list(all_nodes(graph))
    fed = list(filter(_is_fed, nodes))
    kinds = {x.type for x in fed}
    slices = (x for x in nodes if isinstance(x.op, Slice) and x.op.axis == 0 and unbacked(x.op.length))
    return [x for x in slices if x.inputs[0].type in kinds] or fed


def batch_of(tensors: Sequence[Node]) -> list[Node]:
    """Returns the tensors whose first axis is the batch: a dynamic axis if there is any, and else the largest's."""
    tensors = [x for x in tensors if x.shape and vmax(x.shape[0]) > 1]
    first_choice = max(tensors, key=lambda x: (not isinstance(x.shape[0], int), elements(x)), default=None)
    return [x for x in tensors if first_choice and x.shape[0] == first_choice.shape[0]]


def depending_on(graph: Graph, data: Iterable[Node]) -> set[Node]:
    """Returns the activations: the nodes that depend on this data, on an infeed, or on a loop or a branch."""
    found = set(data)

    def visit(region: Graph) -> None:
        for node in region.nodes:
            if _is_fed(node) or isinstance(node.op, RegionOp) or not found.isdisjoint(node.inputs):
                found.add(node)
            if not isinstance(node.op, RegionOp):
                continue
            for inner in node.op.regions:
                pairs = zip(reversed(inner.inputs), reversed(node.inputs), strict=False)
                found.update(x for x, operand in pairs if operand in found)
                visit(inner)

    visit(graph)
    return found


def weight_slot(node: Node, activations: Container[Node]) -> int | None:
    """Returns which operand is a weight, if the node multiplies data by a weight or looks data up in one."""
    if isinstance(node.op, (*CONTRACTIONS, Gather)) and node in activations:
        operands = node.inputs[:1] if isinstance(node.op, Gather) else node.inputs[:2]
        return next((slot for slot, x in enumerate(operands) if x not in activations), None)
    return None
