"""The copies that a target needs where a view will not do."""

from dataclasses import replace

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.buffer_layout import Layouts
from tandem.compiler.ir.builders import multiply_and_sum, transposed
from tandem.compiler.ir.constants import constant_array
from tandem.compiler.ir.control import Loop, Outfeed
from tandem.compiler.ir.flash_attention import Attend, Scores
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.im2col import Convolve
from tandem.compiler.ir.kernel import SKINNY, Access, new_axis
from tandem.compiler.ir.primitives import (
    Constant,
    Contraction,
    Copy,
    Input,
    Overwrite,
    Permute,
    Reshape,
)
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import is_multiple, product, symbols, vmax, vmin
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.views import base_of, before_batching
from tandem.compiler.target import Target


def legalize(graph: Graph, target: Target) -> Graph:
    """Gives outputs and whatever is overwritten tensors of their own, and products operands that they can read."""
    graph = _separate_outputs(graph.rewrite(lambda node: _own_operands(_expand_product(node, target))))
    layouts = Layouts(graph := _with_narrow_bases(graph, target), target)
    unreadable = {
        (position, side)
        for position, node in enumerate(n for n in graph.nodes if isinstance(n.op, Contraction))
        for side in (0, 1)
        if not _is_readable(node, side, layouts, target)
    }
    positions = iter(range(len(graph.nodes)))
    copies: dict[tuple[Node, bool], Node] = {}

    def copied(operand: Node, *, turned: bool) -> Node:
        if (operand, turned) not in copies:
            if before_batching(operand) is not operand:
                copy = apply(operand.op, copied(operand.inputs[0], turned=turned))
            else:
                copy = transposed(_copy(_untransposed(operand))) if turned else _copy(operand)
            copies[operand, turned] = copy
        return copies[operand, turned]

    def fix(node: Node) -> Node:
        if not isinstance(node.op, Contraction):
            return node
        position = next(positions)
        inputs = list(node.inputs)
        for side in (side for side in (0, 1) if (position, side) in unreadable):
            inputs[side] = copied(inputs[side], turned=side == 1 and _runs_deep(node, target))
        return replace(node, inputs=tuple(inputs))

    return graph.rewrite(fix)


def _with_narrow_bases(graph: Graph, target: Target) -> Graph:
    """A large operand that is stored too wide is rounded as it lies, once for all the products that view it."""
    if target.precision == dtypes.float32:
        return graph
    layouts, copies = Layouts(graph, target), dict[Node, Node]()
    wide = {x for node in graph.nodes if rounds_operands(node) for x in map(base_of, node.inputs)}
    wide = {x for x in wide if layouts[x].dtype == dtypes.float32 and target.is_large(x.shape)}

    def rounded(view: Node, base: Node) -> Node:
        if view is base:
            return copies.get(base) or copies.setdefault(base, apply(Copy(base.dtype), new[base]))
        return replace(view, inputs=(rounded(view.inputs[0], base),))

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if rounds_operands(node):
            whole = [x for x in node.inputs if base_of(x) in wide and _size(base_of(x)) <= _size(x)]
            inputs = (rounded(x, base_of(x)) if x in whole else new[x] for x in node.inputs)
            new[node] = replace(node, inputs=tuple(inputs))
    return graph.renewed(new)


def _size(node: Node) -> int:
    return vmax(product(node.shape))


def _untransposed(node: Node) -> Node:
    turned = transposed(node)
    return node.inputs[0] if node.op == turned.op else turned


def _copy(node: Node) -> Node:
    """A constant is copied now, and anything else when the program runs."""
    chain = [node]
    while isinstance(chain[-1].op, Permute | Reshape):
        chain.append(chain[-1].inputs[0])
    if not isinstance(chain[-1].op, Constant) or symbols(*node.shape):
        return apply(Copy(node.dtype), node)
    return apply(Constant(constant_array(node)))


def _own_operands(node: Node) -> Node:
    match node.op:
        case Overwrite():
            count = 1
        case Loop():
            count = node.op.carried
        case Outfeed():
            count = len(node.inputs)
        case _:
            return node
    return replace(node, inputs=(*(apply(Copy(x.dtype), x) for x in node.inputs[:count]), *node.inputs[count:]))


def _separate_outputs(graph: Graph) -> Graph:
    """An output's buffer is dense, so a final reshape changes only its declared shape, and is dropped."""
    outputs: dict[Node, None] = {}
    for node in graph.outputs:
        if isinstance(node.op, Reshape):
            (node,) = node.inputs
        taken = node in outputs or isinstance(node.op, Input | Constant)
        outputs[apply(Copy(node.dtype), node) if taken else node] = None
    return replace(graph, outputs=tuple(outputs))


def _runs_deep(node: Node, target: Target) -> bool:
    """Whether both operands of a product must be contiguous along its depth."""
    dtype, skinny = node.inputs[1].dtype, min(map(vmax, node.shape[-2:])) <= SKINNY
    untransposable = dtype in dtypes.FLOAT8 or (dtype == dtypes.float32 and not skinny)
    return isinstance(node.op, Scores) or (dtype in target.aligned_operands and untransposable)


def _is_readable(node: Node, side: int, layouts: Layouts, target: Target) -> bool:
    """Attention reads whole rows of features, which lie one after another from a place that the host knows."""
    if isinstance(node.op, Attend) and side == 0:
        return True
    operand = node.inputs[side]
    axes = [new_axis(f"i{i}", size) for i, size in enumerate(operand.shape)]
    base, offset = layouts.locate(operand, tuple(0 if axis.extent == 1 else axis for axis in axes))
    held, stored = target.storage_dtype(operand.dtype), layouts[base].dtype
    if stored != (target.precision if held == dtypes.float32 and rounds_operands(node) else held):
        return False
    access = Access(0, offset)
    step = target.row_alignment // stored.itemsize if stored in target.aligned_operands else 1
    runs = axes[-2:]
    if isinstance(node.op, Attend) or _runs_deep(node, target):
        features, positions = runs if _runs_deep(node, target) and side == 1 else runs[::-1]
        forward = all(vmin(access.stride(axis)) >= 0 for axis in axes) and (
            access.stride(positions) != 0 or positions.extent == 1
        )
        runs = [features] * (forward and not unbacked(offset))
    elif side == 0 and (isinstance(node.op, Convolve) or not target.turns_lhs):
        runs = axes[-1:]
    return any(access.is_contiguous(axis) and is_multiple(offset - axis * access.stride(axis), step) for axis in runs)


def _expand_product(node: Node, target: Target) -> Node:
    if not isinstance(node.op, Contraction) or target.storage_dtype(node.inputs[0].dtype) in target.matrix_types:
        return node
    return multiply_and_sum(node)
