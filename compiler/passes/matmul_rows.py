"""Gives a matmul the axes of the elementwise work that follows it, so that fusion can make that its epilogue.

PyTorch and ONNX flatten a linear layer's batch and positions into rows, and split them again for its activation.
"""

from tandem.compiler.composites.axes import broadcast
from tandem.compiler.ir.builders import reshaped
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.primitives import Broadcast, Cast, Elementwise, MatMul, Reshape, Shape
from tandem.compiler.ir.views import merges_axes


def split_matmul_rows(graph: Graph) -> Graph:
    """Returns the graph itself if no matmul needs this."""
    shapes: dict[Node, Shape] = {}  # The finer shape that is wanted of each matrix.
    for node in reversed(graph.nodes):
        if _splits_rows(node) and any(isinstance(x.op, Elementwise | Cast) for x in graph.users[node]):
            shapes.setdefault(node.inputs[0], node.shape)
        elif node in shapes and isinstance(node.op, Elementwise | Cast):
            shapes |= {x: shapes[node] for x in node.inputs if x not in shapes}

    new, split = dict[Node, Node](), dict[Node, Node]()
    for node in graph.nodes:
        new[node] = node.over(new)
        with layer(node.layer):
            if node in shapes and node.op == MatMul():
                (*batch, rows, _), (a, b) = shapes[node], new[node].inputs
                split[node] = apply(node.op, reshaped(a, *batch, rows, a.shape[-1]), broadcast(b, (*batch, *b.shape)))
            elif isinstance(node.op, Elementwise | Cast) and (followed := [x for x in node.inputs if x in split]):
                split[node] = apply(node.op, *(_in_shape(new[x], split[followed[0]].shape) for x in node.inputs))
            if node in split:
                new[node] = reshaped(split[node], *node.shape)
    return graph.renewed(new) if split else graph


def _splits_rows(node: Node) -> bool:
    if not isinstance(node.op, Reshape) or len(source := node.inputs[0].shape) != 2 or merges_axes(node):
        return False
    return len(node.shape) > 2 and node.shape[-1] == source[-1] and 0 not in source


def _in_shape(x: Node, shape: Shape) -> Node:
    """Splits an operand's rows. A bias stays a broadcast, which fusion can see is small."""
    if isinstance(x.op, Broadcast) and x.inputs[0].shape[:-1] in ((), (1,)):
        return broadcast(x.inputs[0], shape)
    return reshaped(x, *shape)
