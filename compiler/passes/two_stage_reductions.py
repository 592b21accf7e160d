"""Two-stage reductions: a long reduction with few results becomes parts that run side by side, and a merge of those.

All reductions of one tensor along the same axes get the same parts, so that multi-output fusion makes one kernel of the
parts and one of the merges. A variance and an argmax would still have to wait for the merged mean and maximum, so each
part uses its own mean and maximum instead, and the merge corrects for that.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from tandem.compiler.composites.axes import broadcast, is_nan, narrow, positions, repeated, size_value, unreduced
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, reshaped
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Input,
    Permute,
    Reduce,
    Reshape,
    Shape,
    View,
    Window,
    replace_axis,
)
from tandem.compiler.ir.symbolic import product, vmax, vmin
from tandem.compiler.ir.views import merges_axes
from tandem.compiler.target import Target

LEAST_PARTS = 4
"""Fewer gain no more than smaller tiles would."""
VECTOR = 8
"""The elements of a vector load. Parts start at multiples of it."""
_PARTS_IN_LARGE = 1024
"""A part is no shorter than a large tensor divided by this, which is 512 elements on a GPU."""
_LONG = 32
"""The least length that is split, in parts of the shortest length."""
_SIDE_BY_SIDE = 64
"""The neighbouring results that a processor reduces at once."""
_MOST_RESHAPED, _MOST_COMPARED = 16, 6
"""The nodes that a reshape is moved past, and the depth to which two expressions are compared."""


def shortest_part(target: Target) -> float:
    return max(target.costs.large_elements / _PARTS_IN_LARGE, 1)


def in_two_stages(graph: Graph, target: Target) -> Graph:
    return _Splitter(graph, target).rewritten()


@dataclass(frozen=True)
class _Split:
    """A reduction in two stages: along the last of its axes or along parts of that one, and then along the rest."""

    fn: Fn
    source: Node
    axes: tuple[int, ...]
    target: Target

    @cached_property
    def window(self) -> Window | None:
        """The parts are equally long, so that one view holds them all. Each overlaps the next by what is left over."""
        shape, axis, target = self.source.shape, self.axes[-1], self.target
        length, across = shape[axis], vmax(product(shape[axis + 1 :]))
        busy = max(vmax(product(shape[:axis])) * -(-across // _SIDE_BY_SIDE), 1)
        most = int(vmax(length) / shortest_part(target))
        parts = min(target.costs.processors * (2 if across > 1 else 1) // busy, most)
        parts = min(parts, math.isqrt(max(vmax(length), 0) // VECTOR))  # Then less than a part is left over.
        if parts < LEAST_PARTS or not (most >= _LONG or target.is_large(shape)):
            return None
        own = length // (parts * VECTOR) * VECTOR
        return Window(axis, parts, own, length - (parts - 1) * own, 1)

    @property
    def axis(self) -> int:
        """The axis of `parts` that the first stage reduces."""
        return self.axes[-1] + 1 if self.window else self.axes[-1]

    @property
    def merged_axes(self) -> tuple[int, ...]:
        return self.axes if self.window else self.axes[:-1]

    @cached_property
    def parts(self) -> Node:
        return self.in_parts(self.source)

    @cached_property
    def partials(self) -> Node:
        return self.reduced(self.fn, self.parts)

    def in_parts(self, x: Node) -> Node:
        """A tensor as the first stage reads it. The axes of the merge are moved together, to be joined later."""
        x, first = reshaped(x, *self.source.shape), self.axes[0]
        x = apply(self.window, x) if self.window else x
        others = [axis for axis in range(len(x.shape)) if axis not in self.merged_axes]
        order = [*others[:first], *self.merged_axes, *others[first:]]
        return x if order == sorted(order) else apply(Permute(tuple(order)), x)

    def reduced(self, fn: Fn, x: Node) -> Node:
        """The first stage. A sum leaves out what each part shares with the next."""
        if fn is Fn.ADD and self.window and self.window.count != self.window.dilation:
            own = size_value(self.window.dilation, x.shape, dtypes.int64)
            before_overlap = call(Fn.LT, positions(x.shape, self.axis), own)
            x = call(Fn.SELECT, call(Fn.OR, before_overlap, self._is_last(x.shape, joined=False)), x, 0)
        return apply(Reduce(fn, self.axis), x)

    def joined(self, partials: Node) -> Node:
        """Results of the first stage, with the axes of the merge as one."""
        shape, start, end = partials.shape, self.axes[0], self.axes[0] + len(self.merged_axes)
        return reshaped(partials, *shape[:start], product(shape[start:end]), *shape[end:])

    def merged(self, fn: Fn, joined: Node) -> Node:
        return _Split(fn, joined, self.axes[:1], self.target).result()

    def result(self) -> Node:
        if len(self.merged_axes) > 1 and not self.target.caches_loads:  # Short rows fit on-chip memory.
            return _Split(self.fn, self.partials, self.merged_axes, self.target).result()
        return self.merged(self.fn, self.joined(self.partials)) if self.merged_axes else self.partials

    def counts(self, like: Node, *, joined: bool) -> Node:
        """The number of elements in each part of a sum, in the type and the shape of its results."""
        longest = size_value(self.parts.shape[self.axis], like.shape, like.dtype)
        if not self.window or self.window.count == self.window.dilation:
            return longest
        own = size_value(self.window.dilation, like.shape, like.dtype)
        return call(Fn.SELECT, self._is_last(like.shape, joined=joined), longest, own)

    def _is_last(self, shape: Shape, *, joined: bool) -> Node:
        assert self.window
        if joined and len(self.axes) > 1:
            position, parts = positions(shape, self.axes[0], dtypes.int32), self.window.size
            part = call(Fn.SUB, position, call(Fn.MUL, call(Fn.FLOOR_DIV, position, parts), parts))
        else:
            part = positions(shape, self.axes[0] + len(self.axes) - 1)
        return call(Fn.EQ, part, self.window.size - 1)


def _squared_deviations(total: _Split, mean: Node) -> Node:
    """The sum of `(x - mean)²`, where `total` sums x.

    For a part of n elements and any c, it is `Σ(x - c)² + (c - mean)(2Σ(x - c) + n(c - mean))`. With the part's own
    mean as c, nothing large cancels, and `Σ(x - c)` makes up for the rounding of c. Nodes are built again for each of
    their users, since fusion would store one that has two.

    Elements of 16 bits take one pass. About a part's first element, float32 loses to cancellation only bits they lack.
    """
    x, sums = total.parts, total.partials

    def deviations(centre: Node) -> Node:
        return call(Fn.SUB, x, repeated(centre, total.axis, x.shape[total.axis]))

    def squares(centre: Node) -> Node:
        return total.reduced(Fn.ADD, call(Fn.MUL, deviation := deviations(centre), deviation))

    def own_means(sums: Node, *, joined: bool) -> Node:
        return call(Fn.DIV, sums, call(Fn.MAX, total.counts(sums, joined=joined), 1))

    if not total.merged_axes:
        return squares(mean)
    means = own_means(total.joined(sums), joined=True)
    offsets = call(Fn.SUB, means, unreduced(mean, means.shape, total.axes[:1]))
    # The mean of no elements is NaN, which `SCALE` by their count of 0 drops.
    factors = call(Fn.SCALE, total.counts(means, joined=True), offsets)
    is_narrow = _is_widened(x) or (total.target.precision.itemsize == 2 and merges_axes(total.source))
    if is_narrow and vmin(x.shape[total.axis]) > 0:
        firsts = reshaped(narrow(x, total.axis, 0, 1), *sums.shape)
        residues = total.reduced(Fn.ADD, deviations(firsts))
        within = total.joined(call(Fn.SUB, squares(firsts), call(Fn.MUL, residues, own_means(residues, joined=False))))
    else:
        within = total.joined(squares(own_means(sums, joined=False)))
        residues = total.joined(total.reduced(Fn.ADD, deviations(own_means(sums, joined=False))))
        factors = call(Fn.ADD, call(Fn.MUL, residues, 2), factors)
    return total.merged(Fn.ADD, call(Fn.MAX, call(Fn.ADD, within, call(Fn.SCALE, factors, offsets)), 0))


def _is_widened(x: Node) -> bool:
    while isinstance(x.op, View):
        (x,) = x.inputs
    return isinstance(x.op, Cast) and x.inputs[0].dtype in (dtypes.bfloat16, dtypes.float16)


class _Splitter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._new: dict[Node, Node] = {}
        self._splits: dict[Node, _Split] = {}

    def rewritten(self) -> Graph:
        for node in self._graph.nodes:
            self._new[node] = node.over(self._new)
            if isinstance(node.op, Reduce):
                with layer(node.layer):
                    second_pass = self._target.caches_loads and (self._variance(node) or self._argmax(node))
                    self._new[node] = second_pass or self._reduction(node, node.op.fn)
        return self._graph.renewed(self._new)

    def _operand(self, node: Node) -> tuple[Node, tuple[int, ...]]:
        """The tensor and the axes of a reduction, with the like reductions of later axes that only it reads."""
        op = node.op
        assert isinstance(op, Reduce)
        (x,), axes = node.inputs, [op.axis]
        while self._target.caches_loads and isinstance(x.op, Reduce) and x.op.fn is op.fn and x.op.axis > axes[-1]:
            if len(self._graph.users[x]) > 1 or x in self._graph.outputs:
                break
            axes.append(x.op.axis)
            (x,) = x.inputs
        return x, tuple(axes)

    def _reduction(self, node: Node, fn: Fn) -> Node:
        x, axes = self._operand(node)
        source = self._new[x]
        if merges_axes(x) and self._is_better_unstored(x.inputs[0]):
            apart = _axes_before_reshape(x, axes) if self._target.is_large(x.shape) else None
            if flat := self._reshaped_at_inputs(x, only_shared=apart is not None):
                source = flat
            elif apart is not None:
                source, axes = source.inputs[0], apart
        self._splits[node] = _Split(fn, source, axes, self._target)
        return self._splits[node].result()

    def _is_better_unstored(self, x: Node) -> bool:
        """Whether a tensor would be stored only so that its axes can be joined."""
        if isinstance(x.op, Elementwise):
            return (
                len(self._graph.users[x]) == 1 or self._target.precision.itemsize > 2 or not self._target.caches_loads
            )
        return isinstance(x.op, Cast)

    def _reshaped_at_inputs(self, reshape: Node, *, only_shared: bool) -> Node | None:
        """A reshape of a few operations on inputs and scalars, as those operations on reshaped inputs.

        A stored tensor that the graph already reshapes alike counts as an input, and with `only_shared` no other does.
        """
        (root,), users, new = reshape.inputs, self._graph.users, dict[Node, Node]()

        def is_shared(x: Node) -> bool:
            widened = (y for y in users[x] if isinstance(y.op, Cast) and dtypes.holds(y.dtype, x.dtype))
            return self._target.caches_loads and any(z.op == reshape.op for y in (x, *widened) for z in users[y])

        for node in post_order([root], lambda x: x.inputs if isinstance(x.op, Elementwise | Cast) else ()):
            if isinstance(node.op, Elementwise | Cast):
                if len(new) >= _MOST_RESHAPED:
                    return None
                new[node] = apply(node.op, *(new[x] for x in node.inputs))
            elif _is_scalar(node):
                new[node] = broadcast(reshaped(self._new[node.inputs[0]]), reshape.shape)
            elif (isinstance(node.op, Input) and not only_shared) or is_shared(node):
                new[node] = apply(reshape.op, self._new[node])
            else:
                return None
        return new[root]

    def _earlier(self, node: Node, x: Node, statistic: Node) -> _Split | None:
        """The split of another reduction of x like `node`, if `statistic` is its result, perhaps scaled, beside x."""
        if not isinstance(statistic.op, Broadcast):
            return None
        other = source = statistic.inputs[0]
        while isinstance(other.op, Reshape) or other.op in (Elementwise(Fn.MUL), Elementwise(Fn.DIV)):
            other = other.inputs[0]
        if other not in self._splits:
            return None
        (ours, axes), (theirs, their_axes) = self._operand(node), self._operand(other)
        if (ours.shape, axes) != (theirs.shape, their_axes):
            return None
        if x.shape != ours.shape:
            if not isinstance(theirs.op, Reshape) or (apart := _axes_before_reshape(ours, axes)) is None:
                return None
            theirs, axes = theirs.inputs[0], apart
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        is_aligned = (1,) * (len(kept) - len(source.shape)) + source.shape == kept
        return self._splits[other] if is_aligned and _are_equal(x, theirs) else None

    def _variance(self, node: Node) -> Node | None:
        """Rewrites `sum((x - mean)²)`, whether `td.var` or the user wrote it."""
        operand, _ = self._operand(node)
        square = operand.inputs[0] if isinstance(operand.op, Reshape) else operand
        if not _reduces(node, Fn.ADD) or node.dtype not in dtypes.FLOATS:
            return None
        if square.op != Elementwise(Fn.MUL) or (deviation := square.inputs[0]) is not square.inputs[1]:
            return None
        if deviation.op != Elementwise(Fn.SUB) or not (total := self._earlier(node, *deviation.inputs)):
            return None
        if total.fn is not Fn.ADD or not (total.merged_axes or merges_axes(operand)):
            return None
        return _squared_deviations(total, reshaped(self._new[deviation.inputs[1].inputs[0]], *node.shape))

    def _argmax(self, node: Node) -> Node | None:
        """Rewrites `min(where((x == extreme) | isnan(x), indices, limit))`, which is what an argmax decomposes to."""
        choice, axes = self._operand(node)
        if not _reduces(node, Fn.MIN) or choice.op != Elementwise(Fn.SELECT) or not _is_scalar(choice.inputs[2]):
            return None
        found, indices, limit = choice.inputs
        equal = found.inputs[0] if found.op == Elementwise(Fn.OR) else found
        if equal.op != Elementwise(Fn.EQ) or not (split := self._earlier(node, *equal.inputs)):
            return None
        x, extreme = equal.inputs
        while isinstance(extreme.op, Broadcast | Reshape):
            (extreme,) = extreme.inputs
        if split.fn is Fn.ADD or extreme not in self._splits:
            return None
        if found is not equal and not _are_equal(found.inputs[1], is_nan(x)):
            return None

        def candidates(values: Node, best: Node, axis: int, indices: Node) -> Node:
            is_best = call(Fn.EQ, values, repeated(best, axis, values.shape[axis]))
            is_best = is_best if found is equal else call(Fn.OR, is_best, is_nan(values))
            return call(Fn.SELECT, is_best, indices, broadcast(reshaped(self._new[limit.inputs[0]]), values.shape))

        within = candidates(split.parts, split.partials, split.axis, split.in_parts(self._new[indices]))
        firsts = split.reduced(Fn.MIN, within)
        if not split.merged_axes:
            return firsts  # It has its own test for NaN, which fusion would store if an argmin shared it.
        among = candidates(split.joined(split.partials), self._new[extreme], axes[0], split.joined(firsts))
        return split.merged(Fn.MIN, among)


def _axes_before_reshape(reshape: Node, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """The reduced axes in a reshape's operand, if the reshape only joins several axes into the last of them."""
    shape, last = reshape.inputs[0].shape, axes[-1]
    end = last + 1 + len(shape) - len(reshape.shape)
    only_joins = end > last + 1 and (*shape[:last], *shape[end:]) == replace_axis(reshape.shape, last)
    return (*axes[:-1], *range(last, end)) if only_joins else None


def _reduces(node: Node, fn: Fn) -> bool:
    return isinstance(node.op, Reduce) and node.op.fn is fn


def _is_scalar(node: Node) -> bool:
    return isinstance(node.op, Broadcast) and product(node.inputs[0].shape) == 1


def _are_equal(a: Node, b: Node, depth: int = _MOST_COMPARED) -> bool:
    """Whether two nodes are one expression. The layout pass gives each reduction its own copy of a short one."""
    if a is b or not depth or a.op != b.op or not isinstance(a.op, View | Elementwise | Cast | Constant):
        return a is b
    return all(_are_equal(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs, strict=True))
