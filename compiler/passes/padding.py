"""Folds a padding with zeros into the convolution that reads it, as models with TensorFlow's SAME padding need."""

from dataclasses import replace

from tandem.compiler.composites.convolution import Conv
from tandem.compiler.composites.integer_ops import IntegerConv
from tandem.compiler.ir.builders import reshaped
from tandem.compiler.ir.constants import constant_array, is_constant
from tandem.compiler.ir.control import in_regions
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Broadcast, Cast, Permute, Reshape, Shape, Update


def fold_padding(graph: Graph) -> Graph:
    graph = in_regions(graph, fold_padding)
    if not any(isinstance(node.op, Conv | IntegerConv) for node in graph.nodes):
        return graph
    return graph.rewrite(_with_folded_padding)


def _with_folded_padding(node: Node) -> Node:
    if not isinstance(op := node.op, Conv | IntegerConv):
        return node
    image, *others = node.inputs
    zero = 0 if isinstance(op, Conv) else _number(others[1])
    if zero is None or not (found := _unpadded(image, zero)) or any(x != 0 for x in found[1][:3]):
        return node
    image, margins = found
    window = (replace(dim, padding=dim.padding + before) for dim, before in zip(op.window, margins[3:], strict=True))
    is_spatial = image.shape[:3] == node.inputs[0].shape[:3] and 0 not in image.shape
    return apply(replace(op, window=tuple(window)), image, *others) if is_spatial else node


def _unpadded(x: Node, zero: float) -> tuple[Node, Shape] | None:
    """What a node would be without its padding, and how much of that there is before each axis."""
    if isinstance(x.op, Update) and set(x.op.steps) == {1} and all(isinstance(start, int) for start in x.op.starts):
        return (x.inputs[1], x.op.starts) if _number(x.inputs[0]) == zero else None
    keeps_zero = isinstance(x.op, Permute | Reshape) or (isinstance(x.op, Cast) and zero == 0)
    if not keeps_zero or not (found := _unpadded(x.inputs[0], zero)):
        return None
    (inner, margins), outer = found, x.inputs[0].shape
    if isinstance(x.op, Permute):
        return apply(x.op, inner), tuple(margins[axis] for axis in x.op.axes)
    if isinstance(x.op, Cast):
        return apply(x.op, inner), margins
    first = next((axis for axis, size in enumerate(inner.shape) if size != outer[axis]), len(outer))
    if (kept := len(x.shape) - len(outer) + first) < 0 or x.shape[kept:] != outer[first:]:
        return None
    return reshaped(inner, *x.shape[:kept], *inner.shape[first:]), (0,) * kept + margins[first:]


def _number(node: Node) -> float | None:
    """The one value that all elements of a node are known to have."""
    if isinstance(node.op, Broadcast | Reshape):
        return _number(node.inputs[0])
    if isinstance(node.op, Cast):
        return number if (number := _number(node.inputs[0])) is not None and node.dtype.type(number) == number else None
    return array.item() if is_constant(node) and (array := constant_array(node)).size == 1 else None
