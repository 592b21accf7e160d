"""Finds convolutions and pooling, and has them read their windows where they lie, with the channels last in memory.

The library writes both as a reshape that joins the axes of some windows, which would otherwise be stored. Where that
has other users, as in a gradient, it stays. A convolution's result keeps its order through elementwise work.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product as combinations
from math import prod

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, reshaped
from tandem.compiler.ir.constants import constant_array, filled, is_constant, uniform_value
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.im2col import Convolve, Patches
from tandem.compiler.ir.kernel import new_axis
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Elementwise,
    Hint,
    MatMul,
    Permute,
    Reduce,
    Reshape,
    Shape,
    Slice,
    Update,
    View,
    replace_axis,
)
from tandem.compiler.ir.symbolic import (
    Size,
    coefficient,
    is_multiple,
    positive_part,
    product,
    round_up,
    substitute,
    vmax,
)
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.views import merges_axes
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target

_LEAST_CHANNELS = 8
"""An image with fewer is padded in memory, so that a whole row of a window is one run."""
_MOST_TAPS = 16
"""Of pooling that becomes one elementwise step for each."""


def with_windows_in_place(graph: Graph, target: Target) -> Graph:
    finder = _Finder(graph, target)
    return simplify(graph.renewed(finder.new), target.precision) if finder.turned else graph


class _Finder:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.target, self.uses = target, Counter(x for node in graph.nodes for x in node.inputs)
        self.multiplied = Counter(node.inputs[1] for node in graph.nodes if type(node.op) is MatMul)
        self.new: dict[Node, Node] = {}
        self.turned: set[Node] = set()
        """Permutations of tensors that have their channels last."""
        for old in graph.nodes:
            node = old.over(self.new)
            with layer(old.layer):
                found = self._pays(old) and (self._convolution(node) or self._pooling(node))
                self.new[old] = found or self._in_turned_order(node)

    def _pays(self, node: Node) -> bool:
        """Not if its windows are few, or are stored anyway for a user of another kind."""
        if not node.inputs:
            return False
        windows = node.inputs[-1]
        unshared = self.uses[windows] == max(self.multiplied[windows], 1)
        return unshared and prod(map(vmax, windows.shape)) >= self.target.least_windows

    def _turn(self, x: Node, order: Sequence[int], shape: Shape) -> Node:
        """`x` has the result's axes in this order. `shape` is the result's, but for axes of one element."""
        long = [i for i, size in enumerate(shape) if size != 1]
        ranks = [axis for axis, size in zip(order, x.shape, strict=True) if size != 1]
        order = [*(i for i in range(len(shape)) if i not in long), *(long[sorted(ranks).index(i)] for i in ranks)]
        x = reshaped(x, *(shape[i] for i in order))
        self.turned.add(result := apply(Permute(_inverse(order)), x))
        return result

    def _in_turned_order(self, node: Node) -> Node:
        if isinstance(node.op, Reshape):
            (source,) = node.inputs[0].inputs if isinstance(node.inputs[0].op, Reshape) else node.inputs
            if source in self.turned and isinstance(source.op, Permute) and _long(source.shape) == _long(node.shape):
                return self._turn(source.inputs[0], _inverse(source.op.axes), node.shape)
        model = next((x.op for x in node.inputs if x in self.turned), None)
        if not isinstance(model, Permute) or not isinstance(node.op, Elementwise | Cast | Concat):
            return node
        order = _inverse(model.axes)
        inputs = (x.inputs[0] if x.op == model else apply(Permute(order), x) for x in node.inputs)
        op = Concat(model.axes[node.op.axis]) if isinstance(node.op, Concat) else node.op
        return self._turn(apply(op, *inputs), order, node.shape)

    def _convolution(self, node: Node) -> Node | None:
        """Weights [..., outputs, depth] that serve every image, times [..., channels × taps, places]."""
        if (
            type(node.op) is not MatMul
            or self.target.storage_dtype(node.inputs[0].dtype) not in self.target.matrix_types
        ):
            return None
        weights, (*batch, depth, places) = node.inputs[0], node.inputs[1].shape
        weights = weights.inputs[0] if isinstance(weights.op, Broadcast) else weights
        if weights.shape[-2:] != node.inputs[0].shape[-2:] or product(weights.shape[:-2]) != 1:
            return None
        if not (found := _windows(node.inputs[1], (product(batch), depth, places))):
            return None
        image, patches, (images, window, spots) = found
        shape, outputs, slides = patches.shape, weights.shape[-2], {patches.walks[i][0] for i in spots}
        taps = [i for i in window if patches.walks[i][0] in slides]
        deep = [*taps, *(i for i in window if i not in taps)]
        if not (window and (taps or len(spots) > 1) and len(deep) <= len(taps) + 1):
            return None
        channels, step = patches.walks[deep[-1]]
        if step != 1 or not all(isinstance(shape[i], int) for i in window):
            return None
        if self.target.channels > 1 and (channels in slides or len(deep) == len(taps)):
            return None
        image, patches = _with_axis_last(image, _with_axes(patches, [*images, *spots, *deep]), channels)
        run = round_up(patches.shape[-1], self.target.channels)
        if (
            vmax(run) < _LEAST_CHANNELS
            or len(image.shape) - 1 in patches.padded
            or patches.fill
            or not self.target.pads
        ):
            image, patches = _padded_in_memory(image, patches)
        order = (*(1 + window.index(i) for i in deep), 0)
        matrix = apply(Permute(order), reshaped(weights, outputs, *(shape[i] for i in window)))
        if run != patches.shape[-1] or not is_multiple(patches.starts[-1], self.target.channels):
            image = apply(Slice(len(image.shape) - 1, patches.starts[-1], 1, patches.shape[-1]), image)
            image, matrix = _lengthened(image, -1, run), _lengthened(matrix, -2, run)
            patches = replace(patches, shape=(*patches.shape[:-1], run), starts=(*patches.starts[:-1], 0))
        if is_constant(weights):
            matrix = apply(Constant(constant_array(matrix)))
        op = Convolve(patches, len(deep), full_precision=node.op.full_precision)
        result = apply(op, image, reshaped(matrix, product(matrix.shape[:-1]), outputs))
        first, sizes = len(images), result.shape
        order = (*range(first), *range(first + 1, len(sizes)), first)
        return reshaped(self._turn(result, order, (*sizes[:first], outputs, *sizes[first:-1])), *node.shape)

    def _pooling(self, node: Node) -> Node | None:
        if type(node.op) is not Reduce or node.dtype in (dtypes.int64, dtypes.uint64):
            return None
        (x,), axis = node.inputs, node.op.axis
        if not (found := _windows(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))):
            return None
        image, patches, (before, window, after) = found
        widths, kept = [vmax(patches.shape[i]) for i in window], [*before, *after]
        walked = [patches.walks[i][0] for i in kept]
        if prod(widths) != x.shape[axis] or not 1 < prod(widths) <= _MOST_TAPS or len(set(walked)) < len(walked):
            return None
        if not any(patches.walks[i][0] in walked for i in window):
            return None
        if not self.target.pads:
            image, patches = _padded_in_memory(image, patches)
        order, taps = sorted(range(len(kept)), key=walked.__getitem__), []
        for tap in combinations(*map(range, widths)):
            index = tuple(dict(zip(window, tap, strict=True)).get(i, 0) for i in range(len(patches.shape)))
            op = replace(_with_axes(patches, [kept[i] for i in order]), starts=patches.source_index(index))
            taps.append(apply(op, image))
        result = apply(Hint(stored=True), reduce(partial(call, node.op.fn), taps))
        return reshaped(self._turn(result, order, tuple(patches.shape[i] for i in kept)), *node.shape)


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _long(shape: Shape) -> list[Size]:
    return [size for size in shape if size != 1]


def _lengthened(x: Node, axis: int, length: Size) -> Node:
    """With zeros."""
    axes = range(len(x.shape))
    shape, walks = replace_axis(x.shape, axes[axis], length), tuple((i, 1) for i in axes)
    return apply(Patches(shape, walks, (0,) * len(axes), (axes[axis],)), x)


def _windows(joined: Node, parts: Shape) -> tuple[Node, Patches, list[list[int]]] | None:
    """What a reshape joins, as patches of some tensor, and which of their axes make up each part of the reshape."""
    if not merges_axes(joined) or unbacked(*joined.inputs[0].shape):
        return None
    view, groups = joined.inputs[0], []
    rest = [i for i, size in enumerate(view.shape) if size != 1]
    for part in parts:
        counts = [n for n in range(len(rest) + 1) if product(view.shape[i] for i in rest[:n]) == part]
        if not counts:
            return None
        groups.append(rest[: counts[0]])
        rest = rest[counts[0] :]
    axes = [new_axis(f"i{i}", size) for i, size in enumerate(view.shape)]
    image, index, edges, fills = _followed(view, tuple(0 if axis.extent == 1 else axis for axis in axes))
    walks = [[(i, step) for i, x in enumerate(index) if (step := coefficient(x, axis)) != 0] for axis in axes]
    regular = (
        axis.extent == 1 or (len(walk) == 1 and isinstance(walk[0][1], int) and walk[0][1] > 0)
        for axis, walk in zip(axes, walks, strict=True)
    )
    ends = list(zip(index, image.shape, strict=True))
    if not all(regular) or len(fills) > 1 or not edges <= set(ends) or not index:
        return None
    starts = tuple(substitute(x, dict.fromkeys(axes, 0)) for x in index)
    steps = tuple((walk[0][0], int(walk[0][1])) if walk else (0, 0) for walk in walks)
    padded = tuple(i for i, end in enumerate(ends) if end in edges)
    return image, Patches(view.shape, steps, starts, padded, *fills), groups


def _followed(node: Node, index: Shape) -> tuple[Node, Shape, set[tuple[Size, Size]], set[float]]:
    """Down through views and padding: the tensor, the index in it, each padded position with its limit, the fills."""
    edges, fills = set[tuple[Size, Size]](), set[float]()
    while True:
        if isinstance(node.op, View) and (inner := node.op.source_index(index, node.inputs[0].shape)) is not None:
            node, index = node.inputs[0], inner
        elif (
            isinstance(node.op, Update)
            and {*node.op.steps} == {1}
            and (fill := uniform_value(node.inputs[0])) is not None
        ):
            index = tuple(i - start for i, start in zip(index, node.op.starts, strict=True))
            sizes = zip(index, node.inputs[1].shape, node.shape, strict=True)
            edges |= {(i, size) for i, size, whole in sizes if size != whole}
            fills.add(fill.item())
            node = node.inputs[1]
        else:
            return node, index, edges, fills


def _with_axes(patches: Patches, axes: Sequence[int]) -> Patches:
    return replace(patches, shape=tuple(patches.shape[i] for i in axes), walks=tuple(patches.walks[i] for i in axes))


def _with_axis_last(image: Node, patches: Patches, last: int) -> tuple[Node, Patches]:
    order = (*(i for i in range(len(image.shape)) if i != last), last)
    walks = tuple((order.index(axis), step) for axis, step in patches.walks)
    starts, padded = tuple(patches.starts[i] for i in order), tuple(map(order.index, patches.padded))
    return apply(Permute(order), image), replace(patches, walks=walks, starts=starts, padded=padded)


def _padded_in_memory(image: Node, patches: Patches) -> tuple[Node, Patches]:
    if not patches.padded:
        return image, patches
    lasts = patches.source_index(tuple(size - 1 for size in patches.shape))
    befores = tuple(positive_part(-start) * (i in patches.padded) for i, start in enumerate(patches.starts))
    afters = (positive_part(last + 1 - image.shape[i]) * (i in patches.padded) for i, last in enumerate(lasts))
    shape = tuple(a + b + c for a, b, c in zip(befores, image.shape, afters, strict=True))
    room = filled(np.array(patches.fill, image.dtype), shape)
    starts = tuple(start + before for start, before in zip(patches.starts, befores, strict=True))
    return apply(Update(befores, (1,) * len(shape)), room, image), Patches(patches.shape, patches.walks, starts)
