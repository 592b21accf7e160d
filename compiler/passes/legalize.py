"""Legalisation: inserts the copies that a target needs where a view will not do."""

from collections.abc import Sequence
from dataclasses import replace

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.buffer_layout import Layouts
from tandem.compiler.ir.builders import multiply_and_sum, transposed
from tandem.compiler.ir.constants import constant_array
from tandem.compiler.ir.control import Loop, Outfeed
from tandem.compiler.ir.flash_attention import Attend, Scores
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.im2col import Convolve
from tandem.compiler.ir.kernel import SKINNY, Access, Axis, new_axis
from tandem.compiler.ir.primitives import (
    Broadcast,
    Constant,
    Contraction,
    Copy,
    Input,
    MatMul,
    Overwrite,
    Permute,
    Reshape,
)
from tandem.compiler.ir.prologue import FusedMatMul
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import is_multiple, product, symbols, vmax, vmin
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.views import base_of, before_batching, merges_axes, reshaped_broadcast
from tandem.compiler.target import Target

_SHORT_RUN = 128


def legalize(graph: Graph, target: Target) -> Graph:
    """Gives outputs and whatever is overwritten tensors of their own, and matmuls operands that they can read."""
    graph = _separate_outputs(graph.rewrite(lambda node: _own_operands(_expand_matmul(_unmerged(node), target))))
    return with_readable_operands(_with_narrow_bases(graph, target), target)


def _unmerged(node: Node) -> Node:
    """Reshapes what a broadcast repeats, where to reshape the broadcast would store it whole."""
    if merges_axes(node) and isinstance(node.inputs[0].op, Broadcast):
        return reshaped_broadcast(node.inputs[0], node.shape) or node
    return node


def with_readable_operands(graph: Graph, target: Target) -> Graph:
    """Copies each operand of a matmul whose type, strides or alignment the target cannot read."""
    layouts, copies = Layouts(graph, target), dict[tuple[Node, bool], Node]()

    def copied(operand: Node, *, k_major: bool) -> Node:
        if (operand, k_major) not in copies:
            if before_batching(operand) is not operand:
                copy = apply(operand.op, copied(operand.inputs[0], k_major=k_major))
            else:
                copy = transposed(_copy(_untransposed(operand))) if k_major else _copy(operand)
            copies[operand, k_major] = copy
        return copies[operand, k_major]

    new = {node: node for node in graph.inputs}
    for node in graph.nodes:
        new[node] = node.over(new)
        if isinstance(node.op, Contraction):
            inputs = list(new[node].inputs)
            for side in (side for side in (0, 1) if not _is_readable(node, side, layouts, target)):
                with layer(node.layer):
                    inputs[side] = copied(inputs[side], k_major=side == 1 and _needs_k_major(node, side, target))
                new[node] = replace(node, inputs=tuple(inputs))
    return graph.renewed(new)


def _with_narrow_bases(graph: Graph, target: Target) -> Graph:
    """Rounds a large float32 operand to the precision in its own layout, once for all the matmuls that view it."""
    if target.precision == dtypes.float32:
        return graph
    layouts, copies = Layouts(graph, target), dict[Node, Node]()
    wide = {x for node in graph.nodes if rounds_operands(node) for x in map(base_of, node.inputs[:2])}
    wide = {x for x in wide if layouts[x].dtype == dtypes.float32 and target.is_large(x.shape)}

    def rounded(view: Node, base: Node) -> Node:
        if view is base:
            return copies.get(base) or copies.setdefault(base, apply(Copy(base.dtype), new[base]))
        return replace(view, inputs=(rounded(view.inputs[0], base),))

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if rounds_operands(node):
            whole = [x for x in node.inputs[:2] if base_of(x) in wide and _size(base_of(x)) <= _size(x)]
            inputs = (rounded(x, base_of(x)) if x in whole else new[x] for x in node.inputs)
            new[node] = replace(node, inputs=tuple(inputs))
    return graph.renewed(new)


def _size(node: Node) -> int:
    return vmax(product(node.shape))


def _untransposed(node: Node) -> Node:
    transpose = transposed(node)
    return node.inputs[0] if node.op == transpose.op else transpose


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


def _needs_k_major(node: Node, side: int, target: Target) -> bool:
    """Whether an operand of a matmul must be contiguous along K."""
    dtype, skinny = node.inputs[side].dtype, min(map(vmax, node.shape[-2:])) <= SKINNY
    untransposable = dtype in dtypes.FLOAT8 or (dtype.itemsize != 2 and not skinny)
    return isinstance(node.op, Scores) or (dtype in target.aligned_operands and untransposable)


def _is_readable(node: Node, side: int, layouts: Layouts, target: Target) -> bool:
    """Whether the target can read a matmul's operand where it lies."""
    if (isinstance(node.op, Attend) and side == 0) or (isinstance(node.op, FusedMatMul) and node.op.prologues[side]):
        return True
    operand = node.inputs[side]
    axes = [new_axis(f"i{i}", size) for i, size in enumerate(operand.shape)]
    base, offset = layouts.locate(operand, tuple(0 if axis.extent == 1 else axis for axis in axes))
    held, stored = target.storage_dtype(operand.dtype), layouts[base].dtype
    if stored != (target.precision if held == dtypes.float32 and rounds_operands(node) else held):
        return False
    access = Access(0, offset)
    if side == 0 and target.caches_loads and _is_batch_of_short_runs(node, access, axes):
        return False
    step = target.row_alignment // stored.itemsize if stored in target.aligned_operands else 1
    runs = axes[-2:]
    if isinstance(node.op, Attend) or _needs_k_major(node, side, target):
        features, positions = runs if _needs_k_major(node, side, target) and side == 1 else runs[::-1]
        forward = all(vmin(access.stride(axis)) >= 0 for axis in axes) and (
            access.stride(positions) != 0 or positions.extent == 1
        )
        # A TMA descriptor takes whole rows, one after another, from an offset that the host knows.
        runs = [features] if forward and not unbacked(offset) else []
    elif side == 0 and (isinstance(node.op, Convolve) or not target.transposes_lhs):
        runs = axes[-1:]
    return any(access.is_contiguous(axis) and is_multiple(offset - axis * access.stride(axis), step) for axis in runs)


def _is_batch_of_short_runs(node: Node, lhs: Access, axes: Sequence[Axis]) -> bool:
    """Whether a copy of the lhs would turn a batch of matmuls that leave most of each tile empty into one matmul."""
    if node.op != MatMul() or len(axes) < 3 or len(before_batching(node.inputs[1]).shape) > 2:
        return False
    batch, rows, depth = axes[-3:]
    is_one_run = lhs.stride(batch) == lhs.stride(rows) * rows.extent or 1 in (batch.extent, rows.extent)
    return not is_one_run and lhs.stride(depth) == 1 and vmax(rows.extent) < _SHORT_RUN <= vmax(node.shape[-1]) // 4


def _expand_matmul(node: Node, target: Target) -> Node:
    if not isinstance(node.op, Contraction) or target.storage_dtype(node.inputs[0].dtype) in target.matrix_types:
        return node
    return multiply_and_sum(node)
