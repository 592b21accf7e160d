"""Layout propagation: chooses the order in memory of each tensor's axes, such as NHWC, for whole regions of a graph.

Implicit GEMM fixes the order of its images, and so does an input that arrives with its channels last. Orders spread
from those, forward and backward, through every operator that works in any order. Each such operator is then rewritten
in its order between two transposes, which cancel everywhere but at the region's edge.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from operator import mul
from typing import TypeAlias

from tandem.compiler.composites.rewriting import replace_nodes
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import reshaped
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order
from tandem.compiler.ir.im2col import Convolve, Patches
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Contraction,
    Elementwise,
    Gather,
    Hint,
    Input,
    MatMul,
    Overwrite,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Shape,
    Slice,
    Update,
    View,
    replace_axis,
)
from tandem.compiler.ir.symbolic import product, vmax
from tandem.compiler.ir.views import before_batching, merges_axes
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target

_LEAST_REUSE = 64
"""A stencil's operand counts as weights if the result has at least so many times its elements."""
_MOST_RECOMPUTED = 4
"""The longest chain of elementwise steps that a reduction takes over from the tensor that it reads."""

Order: TypeAlias = tuple[int, ...]
"""A tensor's axes from the outermost in memory to the innermost. Axes of one element are left out."""


def propagate_layouts(graph: Graph, target: Target) -> Graph:
    """The layout pass. The orders of implicit GEMM spread first, then those of attention, and last the inputs'."""
    gemms = [node for node in graph.nodes if isinstance(node.op, Convolve) or _is_im2col(node, graph)]
    if gemms or any(map(_moves_channels_first, graph.nodes)):
        orders = _Propagation(graph)
        orders.spread_from([*gemms, *(node.inputs[0] for node in gemms)])
        orders.spread_from(x for x in graph.nodes if _is_batched_matmul(x))
        orders.spread_from(x for x in graph.inputs if len(x.shape) >= 4)
        graph = simplify(_with_stencil_weights_transposed(_reordered(graph, orders.of)), target.precision)
        graph = _with_images_stored(_with_statistics_fused(graph, target))
    graph = _with_results_transposed(graph, target)
    return _with_crossing_operands_stored(graph, target) if target.caches_loads else graph


def _is_im2col(node: Node, graph: Graph) -> bool:
    """Whether a node is the patches that a matmul reads as a matrix."""
    return isinstance(node.op, Patches) and any(map(merges_axes, graph.users[node]))


def _is_batched_matmul(node: Node) -> bool:
    """Whether a node is a matmul for each of many heads, whose epilogue cannot have the heads last."""
    return isinstance(node.op, MatMul) and len(node.shape) >= 4 and len(before_batching(node.inputs[1]).shape) > 2


def _moves_channels_first(node: Node) -> bool:
    """Whether a node is an NHWC input, or its like, seen as NCHW."""
    if not isinstance(node.op, Permute) or not isinstance(node.inputs[0].op, Input) or len(node.shape) < 4:
        return False
    return node.op.axes == (0, len(node.shape) - 1, *range(1, len(node.shape) - 1))


def _long_axes(shape: Shape) -> Order:
    """The axes of more than one element. This is also the row-major order."""
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def _inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(axes.index, range(len(axes))))


class _Propagation:
    """The orders that have reached the nodes of a graph. A node keeps the first that reaches it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.of: dict[Node, Order] = {}

    def spread_from(self, seeds: Iterable[Node]) -> None:
        """Takes the seeds as row-major. The forward sweep is first, so that a tensor follows its producer if it can."""
        for node in seeds:
            self.of.setdefault(node, _long_axes(node.shape))
        known = -1
        while known < len(self.of):
            known = len(self.of)
            for node in self._graph.nodes:
                if node not in self.of:
                    self._follow_operands(node)
            for node in reversed(self._graph.nodes):
                if node in self.of:
                    self._lead_operands(node)

    def _follow_operands(self, node: Node) -> None:
        """Where operands disagree, one that was reordered wins over one that is merely row-major."""
        offers = [_result_order(node, self.of[x]) for x in _aligned_operands(node) if x in self.of]
        if orders := [order for order in offers if order is not None]:
            self._assign(node, max(orders, key=lambda order: order != _long_axes(node.shape)))

    def _lead_operands(self, node: Node) -> None:
        for x in _aligned_operands(node):
            if x not in self.of and (order := _operand_order(node, x, self.of[node])) is not None:
                self._assign(x, order)

    def _assign(self, node: Node, order: Order) -> None:
        """A tensor that is changed in place keeps its buffer's order, unless it starts out as one repeated value."""
        base = node
        while isinstance(base.op, Overwrite):
            base = base.inputs[0]
        is_free = base is node or uniform_value(base) is not None or self.of.get(base) == order
        if is_free and len(order) > 1 and not isinstance(node.op, Input) and uniform_value(node) is None:
            self.of[node] = order


def _aligned_operands(node: Node) -> Sequence[Node]:
    """The operands whose order is tied to the result's. An operator that needs a fixed order has none."""
    match node.op:
        case Elementwise() | Cast() | Hint() | Concat() | Update():
            return node.inputs
        case Permute() | Reshape() | Slice() | Broadcast() | Reduce() | Patches() | Gather():
            return node.inputs[:1]
        case Scatter():
            return node.inputs[::2]
    return ()


def _source_axes(node: Node) -> Sequence[int | None]:
    """For each axis of the result, the axis of an aligned operand that it runs along, if there is one."""
    rank, source = len(node.shape), node.inputs[0].shape
    match node.op:
        case Permute(axes):
            return axes
        case Broadcast():
            return [axis if axis >= 0 else None for axis in range(len(source) - rank, len(source))]
        case Reduce(_, reduced):
            return [axis for axis in range(len(source)) if axis != reduced]
        case Patches(_, walks):
            walked = {axis for axis, step in walks if step != 0}  # An axis of step 0 goes beside the one that it names.
            return [axis if axis in walked else None for axis, _ in walks]
        case Gather(axis):
            return [*range(axis), *[axis] * len(node.inputs[1].shape), *range(axis + 1, len(source))]
    return range(rank)


def _result_order(node: Node, order: Order) -> Order | None:
    """The result's order, given an operand's. None if that does not settle it."""
    if isinstance(node.op, Reshape):
        return _reshaped_order(order, node.inputs[0].shape, node.shape)
    sources, axes = _source_axes(node), _long_axes(node.shape)
    if any(sources[axis] not in order for axis in axes):
        return None
    return tuple(sorted(axes, key=lambda axis: order.index(sources[axis])))


def _operand_order(node: Node, operand: Node, order: Order) -> Order | None:
    """An operand's order, given the result's. None if that does not settle it."""
    if isinstance(node.op, Reshape):
        return _reshaped_order(order, node.shape, operand.shape)
    sources, axes = _source_axes(node), _long_axes(operand.shape)
    found = tuple(dict.fromkeys(source for axis in order if (source := sources[axis]) in axes and source is not None))
    return found if len(found) == len(axes) else None


def _reshaped_order(order: Order, old: Shape, new: Shape) -> Order | None:
    """The order in which a reshape moves no data. There is none if it joins axes that are apart in memory."""
    old_axes, new_axes = _long_axes(old), _long_axes(new)
    new_ends = list(accumulate((new[axis] for axis in new_axes), mul))
    blocks: dict[Order, Order] = {}  # The shortest runs of axes that have as many elements in both shapes.
    old_start = new_start = 0
    for old_end, elements in enumerate(accumulate((old[axis] for axis in old_axes), mul), 1):
        if elements in new_ends[new_start:]:
            new_end = new_ends.index(elements, new_start) + 1
            blocks[old_axes[old_start:old_end]] = new_axes[new_start:new_end]
            old_start, new_start = old_end, new_end
    ordered = sorted(blocks, key=lambda block: order.index(block[0]))
    if tuple(axis for block in ordered for axis in block) != order or new_start < len(new_axes):
        return None
    return tuple(axis for block in ordered for axis in blocks[block])


def _permutation(shape: Shape, order: Order) -> tuple[int, ...]:
    """All of a tensor's axes in an order, with those of one element first."""
    return *(axis for axis, size in enumerate(shape) if size == 1), *order


def _transposed(x: Node, axes: Sequence[int]) -> Node:
    """A transpose that moves only axes of one element is a reshape, which no later reshape has to store."""
    if isinstance(x.op, Permute):
        axes, x = [x.op.axes[axis] for axis in axes], x.inputs[0]
    if isinstance(x.op, Broadcast):
        source = reshaped(x.inputs[0], *_aligned_shape(x))
        return apply(Broadcast(tuple(x.shape[axis] for axis in axes)), _transposed(source, axes))
    if tuple(axis for axis in axes if x.shape[axis] != 1) == _long_axes(x.shape):
        return reshaped(x, *(x.shape[axis] for axis in axes))
    return apply(Permute(tuple(axes)), x)


def _aligned_shape(broadcast: Node) -> Shape:
    """The shape of a broadcast's source, with as many axes as its result."""
    source = broadcast.inputs[0].shape
    return (1,) * (len(broadcast.shape) - len(source)) + source


def _reordered(graph: Graph, orders: dict[Node, Order]) -> Graph:
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        node = old.over(new)
        with layer(old.layer):
            if isinstance(node.op, Permute):
                node = _transposed(node.inputs[0], node.op.axes)
            elif old in orders:
                node = _in_order(node, orders[old], orders.get(old.inputs[0]) if old.inputs else None)
        new[old] = node
    return graph.renewed(new)


def _in_order(node: Node, order: Order, source_order: Order | None) -> Node:
    """The node computed in an order, and transposed back. `source_order` is that of its first operand."""
    axes, op = _permutation(node.shape, order), node.op
    if isinstance(op, Reshape):
        return _reshape_in_order(node, order)
    reduces_reordered = isinstance(op, Reduce) and source_order not in (None, _long_axes(node.inputs[0].shape))
    if order == _long_axes(node.shape) and not reduces_reordered:
        return node
    inputs = [_transposed(x, axes) if len(x.shape) == len(axes) else x for x in node.inputs]
    match op:
        case Elementwise() | Cast() | Hint():
            pass
        case Concat(axis) | Slice(axis):
            op = replace(op, axis=axes.index(axis))
        case Scatter(axis):
            op, inputs[1] = replace(op, axis=axes.index(axis)), node.inputs[1]
        case Update(starts, steps):
            op = Update(tuple(starts[axis] for axis in axes), tuple(steps[axis] for axis in axes))
        case Patches(shape, walks):
            op = replace(op, shape=tuple(shape[axis] for axis in axes), walks=tuple(walks[axis] for axis in axes))
            inputs = list(node.inputs)
        case Reduce(fn, reduced):
            kept = [axis + (axis >= reduced) for axis in axes]
            inner = source_order[source_order.index(reduced) :] if source_order and reduced in source_order else ()
            position = next((i for i, axis in enumerate(kept) if axis in inner), len(kept))
            op, inputs = (
                Reduce(fn, position),
                [_transposed(node.inputs[0], (*kept[:position], reduced, *kept[position:]))],
            )
        case Gather(axis):
            return _gather_in_order(node, op, order)
        case _:
            return node
    return _transposed(apply(op, *inputs), _inverse(axes))


def _reshape_in_order(node: Node, order: Order) -> Node:
    (x,), axes = node.inputs, _permutation(node.shape, order)
    wanted = _operand_order(node, x, order)
    if wanted is None or (wanted, order) == (_long_axes(x.shape), _long_axes(node.shape)):
        return node
    result = reshaped(_transposed(x, _permutation(x.shape, wanted)), *(node.shape[axis] for axis in axes))
    return _transposed(result, _inverse(axes))


def _gather_in_order(node: Node, op: Gather, order: Order) -> Node:
    """The axes of the indices stay together, where the outermost of them is."""
    (table, indices), sources = node.inputs, _source_axes(node)
    walked = dict.fromkeys(source for axis in order if (source := sources[axis]) is not None)
    table_axes = (*(axis for axis in range(len(table.shape)) if axis not in walked), *walked)
    result = apply(replace(op, axis=table_axes.index(op.axis)), _transposed(table, table_axes), indices)
    axes = [axis for source in table_axes for axis, own in enumerate(sources) if own == source]
    return _transposed(result, _inverse(axes))


def _with_stencil_weights_transposed(graph: Graph) -> Graph:
    """Copies a stencil's weights into the stencil's own order where that lets it load them as vectors."""

    @cache
    def copied(x: Node, inner: Order) -> Node:
        axes = (*(axis for axis in range(len(x.shape)) if axis not in inner), *inner)
        return _transposed(apply(Hint(stored=True), _transposed(x, axes)), _inverse(axes))

    def rewritten(node: Node) -> Node:
        if not isinstance(node.op, Patches) or not (axes := _long_axes(node.shape)):
            return node
        (x,), walks = node.inputs, [node.op.walks[axis] for axis in axes]
        is_reused = vmax(product(node.shape)) >= _LEAST_REUSE * vmax(product(x.shape))
        if not is_reused or walks[-1][1] == 0 or _is_innermost(x, walks[-1][0]):
            return node
        inner = dict.fromkeys(axis for axis, step in reversed(walks) if step != 0)
        return apply(node.op, copied(x, tuple(reversed(inner))))

    return graph.rewrite(rewritten)


def _is_innermost(x: Node, axis: int) -> bool:
    """Whether an axis of a view runs along the innermost axis of the tensor that it reads."""
    indices = [(0,) * len(x.shape), replace_axis((0,) * len(x.shape), axis, 1)]
    while isinstance(view := x.op, View) and not merges_axes(x):
        (x,) = x.inputs
        indices = [view.source_index(index, x.shape) or () for index in indices]
    moved = [i for i, (first, second) in enumerate(zip(*indices, strict=True)) if first != second]
    return moved in ([], list(_long_axes(x.shape)[-1:]))


def _with_statistics_fused(graph: Graph, target: Target) -> Graph:
    """Lets reductions over an image's pixels recompute their operands.

    A reduction over an image's pixels joins their axes, which only a stored tensor allows.

    So that batch norm stores no widened or squared copy, the joining moves up to the tensors that are stored anyway.
    """
    new: dict[Node, Node] = {}

    @cache
    def joined(node: Node, axis: int, end: int, steps: int) -> Node:
        shape = (*node.shape[:axis], product(node.shape[axis:end]), *node.shape[end:])
        if isinstance(node.op, Broadcast) and product((own := _aligned_shape(node))[axis:end]) == 1:
            return apply(Broadcast(shape), reshaped(new[node.inputs[0]], *own[:axis], 1, *own[end:]))
        if steps == 0 or not _is_recomputable(node, graph, steps):
            return reshaped(new[node], *shape)
        with layer(node.layer):
            return apply(node.op, *(joined(x, axis, end, steps - 1) for x in node.inputs))

    def operand(node: Node, axis: int, end: int) -> Node:
        result = joined(node, axis, end, _MOST_RECOMPUTED)
        if isinstance(result.op, Reshape) and isinstance(node.op, Elementwise | Cast) and len(graph.users[node]) == 1:
            return replace(result, inputs=(apply(Hint(stored=True), new[node]),))  # It stays its matmul's epilogue.
        return result

    for node in graph.nodes:
        new[node] = node.over(new)
        if isinstance(node.op, Reduce) and merges_axes(x := node.inputs[0]) and target.is_large(x.shape):
            (source,), axis = x.inputs, node.op.axis
            end = axis + 1 + len(source.shape) - len(x.shape)
            if end > axis + 1 and (*source.shape[:axis], *source.shape[end:]) == node.shape:
                new[node] = replace(node, inputs=(operand(source, axis, end),))
    return graph.renewed(new)


def _is_recomputable(node: Node, graph: Graph, steps: int) -> bool:
    """Whether a node is elementwise work that costs no more loads to compute again, and is no matmul's epilogue."""
    if isinstance(node.op, Cast):
        return dtypes.holds(node.dtype, node.inputs[0].dtype)
    if not isinstance(node.op, Elementwise) or steps == 0:
        return False
    images = {x for x in node.inputs if not isinstance(x.op, Broadcast)}
    if len(images) > 1 and len(graph.users[node]) > 1:
        return False
    return all(
        len(graph.users[x]) > 1 or isinstance(x.op, Input | Cast) or _is_recomputable(x, graph, steps - 1)
        for x in images
    )


def _with_images_stored(graph: Graph) -> Graph:
    """Stores an image that implicit GEMM reads through a transpose in that order, once for all of its readers."""
    images = (node.inputs[0] for node in graph.nodes if isinstance(node.op, Convolve) or _is_im2col(node, graph))
    crossing = {x for x in images if isinstance(x.op, Permute) and x.op.axes[-1] != len(x.shape) - 1}
    return replace_nodes(graph, crossing, lambda node: apply(Hint(stored=True), node))


def _with_crossing_operands_stored(graph: Graph, target: Target) -> Graph:
    """A reduction that reads one tensor along its rows and another across them gets the second as a transposed copy."""

    def operands(node: Node) -> list[Node]:
        is_step = isinstance(node.op, Elementwise | Cast) and node not in seen
        return [x for x in node.inputs if is_step and not isinstance(x.op, Broadcast)]

    crossing, seen = set[Node](), set[Node]()
    for node in graph.nodes:
        if isinstance(node.op, Reduce) and node.op.axis == len(node.shape) and target.is_large(node.inputs[0].shape):
            steps = post_order(node.inputs, operands)
            sources = [x for x in steps if not operands(x) and uniform_value(x) is None]
            across = {x for x in sources if _is_whole_transpose(x) and not _is_innermost(x, node.op.axis)}
            if len(across) < len(sources):
                crossing |= across
                seen.update(steps)
    return replace_nodes(graph, crossing, lambda node: apply(Hint(stored=True), node))


def _is_whole_transpose(x: Node) -> bool:
    """Whether a node transposes a tensor that is as large as it, as a stencil's broadcast weights are not."""
    base = x
    while isinstance(base.op, Permute | Reshape | Cast):
        (base,) = base.inputs
    return isinstance(x.op, Permute) and not isinstance(base.op, Broadcast | Patches)


def _with_results_transposed(graph: Graph, target: Target) -> Graph:
    """A tensor that one reader needs in another order is written in that order for all readers, which spares a copy.

    The last axis must stay the last, so that every access remains contiguous.
    """
    views: dict[Node, Node] = {}
    for view in (node.inputs[0] for node in graph.nodes if merges_axes(node)):
        if isinstance(view.op, Permute) and view.op.axes[-1] == len(view.shape) - 1 and target.is_large(view.shape):
            views.setdefault(view.inputs[0], view)
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new.setdefault(node, node.over(new))
        if isinstance(node.op, Contraction | Elementwise | Cast) and node in views and node not in graph.outputs:
            view = new[views[node]] = views[node].over(new)
            assert isinstance(view.op, Permute)
            new[node] = apply(Permute(_inverse(view.op.axes)), view)
    return graph.renewed(new)
