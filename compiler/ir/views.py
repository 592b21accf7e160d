"""Analyses of chains of views and of in-place updates."""

from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Broadcast, Reshape, Shape, Update, View
from tandem.compiler.ir.symbolic import Size, product, total, vmax

_MOST_UPDATES = 8


def merges_axes(node: Node) -> bool:
    """Whether a node is a reshape that only a dense source can serve without division."""
    return isinstance(node.op, Reshape) and node.op.source_index((0,) * len(node.shape), node.inputs[0].shape) is None


def reshaped_broadcast(broadcast: Node, shape: Shape) -> Node | None:
    """Reshapes what a broadcast repeats instead, if no axis of the new shape joins repeated axes and others."""
    (source,) = broadcast.inputs
    own = (1,) * (len(broadcast.shape) - len(source.shape)) + source.shape
    axes, small = iter(zip(broadcast.shape, own, strict=True)), []
    for wanted in shape:
        covered: Size = 1
        held: Size = 1
        while covered != wanted and (axis := next(axes, None)):
            covered, held = covered * axis[0], held * axis[1]
        if covered != wanted or held not in (1, wanted):
            return None
        small.append(held)
    if product(small) != product(source.shape):
        return None
    return apply(Broadcast(shape), apply(Reshape(tuple(small)), source))


def unravelled(flat: Size, shape: Shape) -> Shape:
    """Splits a row-major position. It takes no remainders, so the divisions cancel wherever axes are walked as one."""
    passed = [0, *(flat // product(shape[i + 1 :]) for i in range(len(shape)))]
    return tuple(passed[i + 1] - passed[i] * size for i, size in enumerate(shape))


def divided_index(view: Node, index: Shape) -> Shape:
    """Returns the index in a view's source, even if that takes division."""
    assert isinstance(view.op, View)
    source = view.inputs[0].shape
    if (plain := view.op.source_index(index, source)) is not None:
        return plain
    ends = {product(source[:i]): i for i in range(len(source) + 1)}
    result: Shape = ()
    flat: Size = 0
    for axis, (position, size) in enumerate(zip(index, view.shape, strict=True)):
        flat = flat * size + position
        if (end := ends.get(product(view.shape[: axis + 1]), 0)) > len(result):
            result, flat = (*result, *unravelled(flat, source[len(result) : end])), 0
    return result


def before_batching(operand: Node) -> Node:
    """A matmul's operand before it was broadcast over the batch, if it was."""
    repeated = isinstance(operand.op, Broadcast) and operand.inputs[0].shape[-2:] == operand.shape[-2:]
    return operand.inputs[0] if repeated else operand


def base_of(node: Node) -> Node:
    """The tensor that a chain of views reads."""
    while isinstance(node.op, View):
        if merges_axes(node):
            return node.inputs[0]
        (node,) = node.inputs
    return node


def update_chain(node: Node) -> tuple[Node, list[Node]]:
    """Up to a few updates that end with the node, the last first, and what the first of them changes."""
    chain: list[Node] = []
    while isinstance(node.op, Update) and len(chain) < _MOST_UPDATES:
        chain.append(node)
        node = node.inputs[0]
    return node, chain


def interleaves(chain: list[Node]) -> bool:
    """Whether updates write every element once between them, as the phases of a strided convolution's gradient do."""
    ops = [x.op for x in chain if isinstance(x.op, Update)]
    is_phase = all(vmax(start) < step for op in ops for start, step in zip(op.starts, op.steps, strict=True))
    are_distinct = (
        len({op.steps for op in ops}) == 1 and len({op.starts for op in ops}) == len(ops) and not chain[0].dims
    )
    return is_phase and are_distinct and total(product(x.inputs[1].shape) for x in chain) == product(chain[0].shape)


def update_windows(node: Node) -> list[tuple[Size, Size]]:
    """Where an update starts and ends along each axis. The list is empty if it has gaps or runs backward."""
    assert isinstance(node.op, Update)
    spans = zip(node.op.starts, node.inputs[1].shape, strict=True)
    return [(start, start + size) for start, size in spans] if set(node.op.steps) == {1} else []
