"""Which tensors of a graph are its batch, and which its weights."""

from collections.abc import Container, Iterable, Sequence

from tandem.compiler.ir.control import Infeed, RegionOp, Result
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Cast, Gather, Input, MatMul, Shard, Slice, View
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.sharding.costs import elements
from tandem.compiler.sharding.placed import all_nodes


def underlying(node: Node) -> Node:
    while isinstance(node.op, View | Cast | Shard):
        (node,) = node.inputs
    return node


def data_inputs(graph: Graph, arguments: int) -> list[int]:
    """The function's own arguments, but for matrices that first serve as the second operand of a product or a table."""
    weights: dict[Node, bool] = {}
    for node in graph.nodes:
        operands = list(map(underlying, node.inputs)) if isinstance(node.op, MatMul | Gather) else []
        for slot, x in enumerate(operands):
            is_table = slot == 0 and isinstance(node.op, Gather) and isinstance(operands[1].op, Input)
            weights.setdefault(x, len(x.shape) == 2 and (is_table or (slot == 1 and isinstance(node.op, MatMul))))
    return [i for i, x in enumerate(graph.inputs[:arguments]) if not weights.get(x)]


def _is_fed(node: Node) -> bool:
    return isinstance(node.op, Result) and isinstance(node.inputs[0].op, Infeed)


def fed_tensors(graph: Graph) -> list[Node]:
    """A batch that may be short comes padded, and counts from where it is cut to size, which may be in a loop."""
    nodes = list(all_nodes(graph))
    fed = list(filter(_is_fed, nodes))
    kinds = {x.type for x in fed}
    cuts = (x for x in nodes if isinstance(x.op, Slice) and x.op.axis == 0 and unbacked(x.op.length))
    return [x for x in cuts if x.inputs[0].type in kinds] or fed


def batch_of(tensors: Sequence[Node]) -> list[Node]:
    """Those whose first axis is the batch, which is a dynamic one if there is any, and else that of the largest."""
    tensors = [x for x in tensors if x.shape and vmax(x.shape[0]) > 1]
    leader = max(tensors, key=lambda x: (not isinstance(x.shape[0], int), elements(x)), default=None)
    return [x for x in tensors if leader and x.shape[0] == leader.shape[0]]


def depending_on(graph: Graph, data: Iterable[Node]) -> set[Node]:
    """Or on a feeder, or on what a loop or a branch gives."""
    found = set(data)

    def sweep(region: Graph) -> None:
        for node in region.nodes:
            if _is_fed(node) or isinstance(node.op, RegionOp) or not found.isdisjoint(node.inputs):
                found.add(node)
            for inner in node.op.regions if isinstance(node.op, RegionOp) else ():
                pairs = zip(reversed(inner.inputs), reversed(node.inputs), strict=False)
                found.update(x for x, operand in pairs if operand in found)
                sweep(inner)

    sweep(graph)
    return found


def weight_slot(node: Node, active: Container[Node]) -> int | None:
    """Which operand is a weight, if the node is a product of one with data or a lookup in one."""
    if isinstance(node.op, MatMul | Gather) and node in active:
        slots = (slot for slot, x in enumerate(node.inputs[: 1 + isinstance(node.op, MatMul)]) if x not in active)
        return next(slots, None)
    return None
