"""Long reductions with few results, as two: one of parts that run side by side, and one of those parts' results."""

from tandem.compiler.builders import call, reshaped
from tandem.compiler.elementwise import Fn
from tandem.compiler.graph import Node, apply
from tandem.compiler.primitives import Broadcast, Iota, Reduce, Shape, Window
from tandem.compiler.symbolic import Size, highest, product

_LONG, _LEAST_PART, _LEAST_PARTS = 16384, 512, 4
_VECTOR = 8


def in_parts(node: Node, processors: int) -> Node:
    """The parts are equally long and overlap a little, so that one view holds them all whatever the length."""
    if type(op := node.op) is not Reduce or highest(length := node.inputs[0].shape[op.axis]) < _LONG:
        return node
    parts = min(processors // max(highest(product(node.shape)), 1), highest(length) // _LEAST_PART)
    if parts < _LEAST_PARTS:
        return node
    own = length // (parts * _VECTOR) * _VECTOR
    x = apply(Window(op.axis, parts, own, length - (parts - 1) * own, 1), *node.inputs)
    if op.fn is Fn.ADD and length != parts * own:
        before_overlap = call(Fn.LT, _positions(x.shape, op.axis + 1), _positions(x.shape, op.axis + 1, own, 0))
        last = call(Fn.EQ, _positions(x.shape, op.axis), parts - 1)
        x = call(Fn.SELECT, call(Fn.OR, before_overlap, last), x, 0)
    return apply(op, apply(Reduce(op.fn, op.axis + 1), x))


def _positions(shape: Shape, axis: int, start: Size = 0, step: int = 1) -> Node:
    ramp = apply(Iota(start, step, shape[axis]))
    return apply(Broadcast(shape), reshaped(ramp, shape[axis], *(1 for _ in shape[axis + 1 :])))
