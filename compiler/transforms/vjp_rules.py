"""The gradient rules of the primitives that have one result. Those of composite operators are beside them."""

import math
from collections.abc import Callable, Sequence

from tandem.compiler.composites.axes import reduce_axes, unreduced
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, overlap_add, reshaped, transposed, zeros
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Elementwise,
    Gather,
    Hint,
    Iota,
    MatMul,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Shape,
    Shard,
    Slice,
    Update,
    Window,
    replace_axis,
)
from tandem.compiler.ir.symbolic import Size, product, vmin
from tandem.compiler.ir.views import update_chain, update_windows
from tandem.compiler.ir.vjp_registry import Gradients, vjp


def summed(total: Node | None, part: Node) -> Node:
    """The sum of two gradients. A part that is zero outside a slice, or a few rows, is added only there."""
    if total is None or _is_zero(total):
        return part
    match part.op:
        case Scatter(adds=True) if _is_zero(part.inputs[0]):
            return apply(part.op, total, *part.inputs[1:])
        case Update() if _is_zero(part.inputs[0]) and _is_zero_under(total, part):
            return apply(part.op, total, part.inputs[1])
        case Update() if _is_zero(part.inputs[0]):
            return apply(part.op, total, summed(_updated_part(part.op, total, part.inputs[1].shape), part.inputs[1]))
    return call(Fn.ADD, total, part)


def _is_zero(node: Node) -> bool:
    return bool(uniform_value(node) == 0)


def _is_zero_under(total: Node, part: Node) -> bool:
    """Whether a total is zeros with a few updates, none of which overlaps the update `part`."""
    base, earlier = update_chain(total)
    windows = [update_windows(x) for x in (*earlier, part)]
    return _is_zero(base) and all(
        any(vmin(a - d) >= 0 or vmin(c - b) >= 0 for (a, b), (c, d) in zip(other, windows[-1], strict=False))
        for other in windows[:-1]
    )


def _updated_part(op: Update, whole: Node, shape: Shape) -> Node:
    for axis, window in enumerate(zip(op.starts, op.steps, shape, strict=True)):
        whole = apply(Slice(axis, *window), whole)
    return whole


def _times(cotangent: Node, slope: Node | float) -> Node:
    """A zero cotangent stays zero even where the slope is not finite, as in the arm that a `where` did not take."""
    return call(Fn.SCALE, cotangent, slope)


def _sign(x: Node) -> Node:
    return call(Fn.SUB, cast(call(Fn.LT, 0, x), x.dtype), cast(call(Fn.LT, x, 0), x.dtype))


def _share(wins: Node, tie: Node, cotangent: Node) -> Node:
    return call(Fn.SELECT, wins, cotangent, call(Fn.SELECT, tie, call(Fn.MUL, cotangent, 0.5), 0))


_SLOPES: dict[Fn, Callable[[Node, Node], Node]] = {
    Fn.ABS: lambda x, y: _sign(x),
    Fn.EXP: lambda x, y: y,
    Fn.EXP2: lambda x, y: call(Fn.MUL, y, math.log(2)),
    Fn.LOG: lambda x, y: call(Fn.DIV, 1, x),
    Fn.LOG2: lambda x, y: call(Fn.DIV, 1 / math.log(2), x),
    Fn.LOG10: lambda x, y: call(Fn.DIV, 1 / math.log(10), x),
    Fn.SQRT: lambda x, y: call(Fn.DIV, 0.5, y),
    Fn.RSQRT: lambda x, y: call(Fn.MUL, call(Fn.MUL, y, y), call(Fn.MUL, y, -0.5)),
    Fn.TANH: lambda x, y: call(Fn.SUB, 1, call(Fn.MUL, y, y)),
    Fn.ERF: lambda x, y: call(Fn.MUL, call(Fn.EXP, call(Fn.NEG, call(Fn.MUL, x, x))), 2 / math.sqrt(math.pi)),
    Fn.ERFC: lambda x, y: call(Fn.NEG, _SLOPES[Fn.ERF](x, y)),
    Fn.SIN: lambda x, y: call(Fn.COS, x),
    Fn.COS: lambda x, y: call(Fn.NEG, call(Fn.SIN, x)),
    Fn.ATAN: lambda x, y: call(Fn.DIV, 1, call(Fn.ADD, call(Fn.MUL, x, x), 1)),
}
"""The derivative of each unary function, in terms of its operand x and its result y."""


def _power_slopes(base: Node, exponent: Node, power: Node) -> tuple[Node, Node]:
    """The derivatives by the base and by the exponent. As in PyTorch, each is 0 where the power is constant."""
    by_base = call(Fn.SCALE, exponent, call(Fn.POW, base, call(Fn.SUB, exponent, 1)))
    constant = call(Fn.AND, call(Fn.EQ, base, 0), call(Fn.LE, 0, exponent))
    return by_base, call(Fn.SELECT, constant, 0, call(Fn.MUL, power, call(Fn.LOG, base)))


@vjp(Elementwise)
def _elementwise(op: Elementwise, node: Node, cotangent: Node) -> Gradients:
    a, b = node.inputs[0], node.inputs[-1]
    match op.fn:
        case Fn.FLOOR | Fn.ROUND:
            return (None,)
        case Fn.NEG:
            return (call(Fn.NEG, cotangent),)
        case Fn.ADD:
            return cotangent, cotangent
        case Fn.SUB:
            return cotangent, call(Fn.NEG, cotangent)
        case Fn.MUL | Fn.SCALE:
            return _times(cotangent, b), _times(cotangent, a)
        case Fn.DIV:
            share = _times(cotangent, call(Fn.DIV, 1, b))
            return share, call(Fn.NEG, _times(share, node))
        case Fn.FMOD:
            return cotangent, _times(cotangent, call(Fn.ROUND, call(Fn.DIV, call(Fn.SUB, node, a), b)))
        case Fn.POW:
            return tuple(_times(cotangent, slope) for slope in _power_slopes(a, b, node))
        case Fn.COPYSIGN:
            return _times(cotangent, call(Fn.MUL, call(Fn.COPYSIGN, 1, a), call(Fn.COPYSIGN, 1, b))), None
        case Fn.FMA:
            return _times(cotangent, node.inputs[1]), _times(cotangent, a), cotangent
        case Fn.RELAXED:
            return cotangent, None
        case Fn.MAX | Fn.MIN:
            low, high = (b, a) if op.fn is Fn.MAX else (a, b)
            tie = call(Fn.EQ, a, b)
            return _share(call(Fn.LT, low, high), tie, cotangent), _share(call(Fn.LT, high, low), tie, cotangent)
        case Fn.SELECT:
            return None, call(Fn.SELECT, a, cotangent, 0), call(Fn.SELECT, a, 0, cotangent)
    return (_times(cotangent, _SLOPES[op.fn](a, node)),)


@vjp(Cast)
def _cast(op: Cast, node: Node, cotangent: Node) -> Gradients:
    return (cast(cotangent, dtypes.arithmetic_type(node.inputs[0].dtype)),)


@vjp(Hint)
def _hint(op: Hint, node: Node, cotangent: Node) -> Gradients:
    return (cotangent,)


@vjp(Shard)
def _shard(op: Shard, node: Node, cotangent: Node) -> Gradients:
    return (apply(op, cotangent),)


@vjp(Reduce)
def _reduce(op: Reduce, node: Node, cotangent: Node) -> Gradients:
    """Equal extremes share the gradient."""
    (x,) = node.inputs
    if op.fn is Fn.ADD:
        return (unreduced(cotangent, x.shape, [op.axis]),)
    extreme = call(Fn.EQ, x, unreduced(node, x.shape, [op.axis]))
    ties = apply(Reduce(Fn.ADD, op.axis), cast(extreme, x.dtype))
    return (call(Fn.SELECT, extreme, unreduced(call(Fn.DIV, cotangent, ties), x.shape, [op.axis]), 0),)


@vjp(MatMul)
def _matmul(op: MatMul, node: Node, cotangent: Node) -> Gradients:
    (a, b), cotangent = node.inputs, cast(cotangent, node.inputs[0].dtype)
    return apply(op, cotangent, transposed(b)), apply(op, transposed(a), cotangent)


@vjp(Broadcast)
def _broadcast(op: Broadcast, node: Node, cotangent: Node) -> Gradients:
    (x,) = node.inputs
    given = (1,) * (len(op.shape) - len(x.shape)) + x.shape
    axes = [axis for axis, size in enumerate(op.shape) if given[axis] != size]
    if isinstance(cotangent.op, MatMul) and axes and axes[-1] < len(given) - 2:
        return (reshaped(_matmul_summed_over(axes, *cotangent.inputs), *x.shape),)
    return (reshaped(reduce_axes(Fn.ADD, cotangent, axes), *x.shape),)


def _matmul_summed_over(axes: Sequence[int], a: Node, b: Node) -> Node:
    """`a @ b` summed over these batch axes, as one matmul with a longer K, so that no partial result is stored."""
    rank = len(a.shape)
    kept = [axis for axis in range(rank - 2) if axis not in axes]

    def folded_into_k(x: Node) -> Node:
        x = apply(Permute((*kept, *axes, rank - 2, rank - 1)), x)
        return reshaped(x, *x.shape[: len(kept)], product(x.shape[len(kept) : -1]), x.shape[-1])

    return apply(MatMul(), transposed(folded_into_k(transposed(a))), folded_into_k(b))


@vjp(Reshape)
def _reshape(op: Reshape, node: Node, cotangent: Node) -> Gradients:
    return (reshaped(cotangent, *node.inputs[0].shape),)


@vjp(Permute)
def _permute(op: Permute, node: Node, cotangent: Node) -> Gradients:
    rank = len(op.axes)
    if isinstance(cotangent.op, MatMul) and op.axes == (*range(rank - 2), rank - 1, rank - 2):
        return (apply(MatMul(), *map(transposed, reversed(cotangent.inputs))),)
    return (apply(Permute(tuple(map(op.axes.index, range(rank)))), cotangent),)


@vjp(Slice)
def _slice(op: Slice, node: Node, cotangent: Node) -> Gradients:
    blank = zeros(node.inputs[0].shape, cotangent.dtype)
    return (apply(Update.along(op.axis, len(node.shape), op.start, op.step), blank, cotangent),)


@vjp(Window)
def _window(op: Window, node: Node, cotangent: Node) -> Gradients:
    return (overlap_add(cotangent, op, node.inputs[0].shape[op.axis]),)


@vjp(Concat)
def _concat(op: Concat, node: Node, cotangent: Node) -> Gradients:
    parts: list[Node] = []
    start: Size = 0
    for x in node.inputs:
        parts.append(apply(Slice(op.axis, start, 1, x.shape[op.axis]), cotangent))
        start += x.shape[op.axis]
    return parts


@vjp(Update)
def _update(op: Update, node: Node, cotangent: Node) -> Gradients:
    shape = node.inputs[1].shape
    return apply(op, cotangent, zeros(shape, cotangent.dtype)), _updated_part(op, cotangent, shape)


@vjp(Gather)
def _gather(op: Gather, node: Node, cotangent: Node) -> Gradients:
    table, indices = node.inputs
    count = product(indices.shape)
    rows = reshaped(cotangent, *replace_axis(table.shape, op.axis, count))
    blank = zeros(table.shape, cotangent.dtype)
    return apply(Scatter(op.axis, adds=True, site=op.site), blank, reshaped(indices, count), rows), None


@vjp(Scatter)
def _scatter(op: Scatter, node: Node, cotangent: Node) -> Gradients:
    """A value that a later one replaced has no gradient."""
    _, indices, values = node.inputs
    taken = apply(Gather(op.axis, op.site), cotangent, indices)
    if op.adds:
        return cotangent, None, taken
    writers = apply(Iota(0, 1, indices.shape[0]))
    last = apply(Scatter(0, adds=False, site=op.site), zeros((node.shape[op.axis],), writers.dtype), indices, writers)
    survives = call(Fn.EQ, apply(Gather(0, op.site), last, indices), writers)
    survives = apply(
        Broadcast(values.shape), reshaped(survives, *survives.shape, *[1] * len(values.shape[op.axis + 1 :]))
    )
    return (
        apply(op, cotangent, indices, zeros(values.shape, cotangent.dtype)),
        None,
        call(Fn.SELECT, survives, taken, 0),
    )
