"""Recognises, builds and evaluates the nodes whose values are known at compile time."""

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Node, apply, topological
from tandem.compiler.ir.primitives import Broadcast, Constant, Shape
from tandem.compiler.ir.views import base_of


def uniform_value(node: Node) -> Array | None:
    """The one value that every element of a node has, where that is plain to see."""
    if isinstance(node.op, Broadcast):
        (node,) = node.inputs
    return node.op.array.reshape(()) if isinstance(node.op, Constant) and node.op.array.size == 1 else None


def filled(value: Array, shape: Shape) -> Node:
    return apply(Broadcast(shape), apply(Constant(value)))


def is_constant(node: Node) -> bool:
    """Whether a node is a view of a constant, with no dynamic size."""
    return isinstance(base_of(node).op, Constant) and not any(x.dims for x in topological([node]))


def constant_array(node: Node) -> Array:
    """The value of a node that is made from constants alone, with no dynamic size."""
    return node.op.compute([constant_array(source) for source in node.inputs], int)
