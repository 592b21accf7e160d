"""Products to the accuracy of float32, on an array that rounds each element to 17 bits of its largest neighbour."""

from tandem.compiler import dtypes
from tandem.compiler.builders import call, reshaped
from tandem.compiler.elementwise import Fn
from tandem.compiler.graph import Node, apply
from tandem.compiler.primitives import Broadcast, MatMul, Reduce


def in_three_passes(node: Node) -> Node:
    """The array takes the heads exactly, and its error on the tails is small as they are."""
    if not isinstance(node.op, MatMul) or node.inputs[0].dtype != dtypes.float32:
        return node
    (a, b), rank = node.inputs, len(node.shape)
    a_head, b_head = _head(a, rank - 1), _head(b, rank - 2)
    tails = apply(node.op, a_head, call(Fn.SUB, b, b_head)), apply(node.op, call(Fn.SUB, a, a_head), b)
    return call(Fn.ADD, apply(node.op, a_head, b_head), call(Fn.ADD, *tails))


def _head(x: Node, depth: int) -> Node:
    """Rounded to 14 bits of the largest along the depth, by adding a number 2**10 times that and taking it away."""
    peak = call(Fn.MIN, apply(Reduce(Fn.MAX, depth), call(Fn.ABS, x)), 2.0**116)
    large = reshaped(call(Fn.MUL, peak, 2.0**10), *x.shape[:depth], 1, *x.shape[depth + 1 :])
    large = apply(Broadcast(x.shape), large)
    return call(Fn.SUB, call(Fn.ADD, x, large), large)
