"""Lowers pooling and depthwise convolution to stencils: direct kernels that load each tap from the image itself.

Axes stay in the operators' order, and the layout pass then has each stencil follow its image's order in memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product as combinations
from math import prod
from typing import TypeAlias

import numpy as np

from tandem.compiler.composites.axes import size_value
from tandem.compiler.composites.reduce_window import (
    NO_POSITION,
    ArgReduceWindow,
    ReduceWindow,
    ScatterWindow,
    flat_positions,
    positions_if_extreme,
)
from tandem.compiler.composites.window import WindowDim, WindowDims
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped
from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.im2col import Patches
from tandem.compiler.ir.primitives import Broadcast, Constant, Hint, Iota, Reduce, Shape, Slice, Update
from tandem.compiler.ir.symbolic import Size, ceil_div, is_multiple, positive_part, product, vmax
from tandem.compiler.target import Target

MOST_UNROLLED_LOADS = 32
"""A stencil with more loads than this has a reduction loop along its longest side, since they would spill registers."""
_LONGEST_RUN = 8
"""The pixels of a row that a weight gradient sums without a loop."""
_SERIAL_LENGTHS = range(7, 57)
"""A thread that sums fewer terms leaves too many partial sums, and one that sums more waits too long for its loads."""

Walk: TypeAlias = tuple[int, int]
"""The axis of a source that an axis of its patches moves along, and the step. A step of 0 broadcasts."""
Source: TypeAlias = tuple[Node, Patches]
"""A tensor, and the patches of it that a stencil reads: first the axes of the stencil's result, then its taps."""


def image_patches(
    image: Node, window: WindowDims, first: int, axes: Sequence[tuple[Size, Walk]], fill: float = 0
) -> Patches:
    """Patches with these sizes and walks, of an image whose windows lie on the axes from `first` on."""
    dims = dict(enumerate(window, first))
    starts = tuple(-dims[axis].padding if axis in dims else 0 for axis in range(len(image.shape)))
    padded = tuple(axis for axis, dim in dims.items() if dim.is_padded(image.shape[axis]))
    return Patches(tuple(size for size, _ in axes), tuple(walk for _, walk in axes), starts, padded, fill)


def pixel_axes(window: WindowDims, first: int) -> list[tuple[Size, Walk]]:
    return [(dim.count, (axis, dim.stride)) for axis, dim in enumerate(window, first)]


def tap_axes(window: WindowDims, first: int) -> list[tuple[Size, Walk]]:
    return [(dim.width, (axis, dim.dilation)) for axis, dim in enumerate(window, first)]


def whole_axes(x: Node, axes: Iterable[int]) -> list[tuple[Size, Walk]]:
    return [(x.shape[axis], (axis, 1)) for axis in axes]


def padded_in_memory(image: Node, patches: Patches) -> Source:
    """A copy of the image with its padding, and the same patches of that copy."""
    if not patches.padded:
        return image, patches
    lasts = patches.source_index(tuple(size - 1 for size in patches.shape))
    befores, shape = [], []
    for axis, (first, last, size) in enumerate(zip(patches.starts, lasts, image.shape, strict=True)):
        before, after = (positive_part(-first), positive_part(last + 1 - size)) if axis in patches.padded else (0, 0)
        befores.append(before)
        shape.append(before + size + after)
    room = filled(np.array(patches.fill, image.dtype), tuple(shape))
    starts = tuple(start + before for start, before in zip(patches.starts, befores, strict=True))
    return apply(Update(tuple(befores), (1,) * len(shape)), room, image), Patches(patches.shape, patches.walks, starts)


def _taps(sources: Sequence[Source], rank: int, target: Target) -> list[list[Node]]:
    """For each unrolled tap, its value in each source. A side with a loop is one more axis after the first `rank`."""
    if not target.pads:
        sources = [padded_in_memory(*source) for source in sources]
    sides = [int(size) for size in sources[0][1].shape[rank:]]
    kept = list(range(rank))
    if prod(sides) * len(sources) > MOST_UNROLLED_LOADS and target.caches_loads:
        longest = max(reversed(range(len(sides))), key=sides.__getitem__)
        kept.append(rank + longest)
        sides[longest] = 1

    def read(x: Node, patches: Patches, tap: tuple[int, ...]) -> Node:
        shape, walks = tuple(patches.shape[i] for i in kept), tuple(patches.walks[i] for i in kept)
        op = replace(patches, shape=shape, walks=walks, starts=patches.source_index((0,) * rank + tap))
        return cast(apply(op, x), dtypes.arithmetic_type(x.dtype))

    return [[read(*source, tap) for source in sources] for tap in combinations(*map(range, sides))]


def _reduced(fn: Fn, terms: Iterable[Node], rank: int) -> Node:
    result = reduce(partial(call, fn), terms)
    return apply(Reduce(fn, rank), result) if len(result.shape) > rank else result


def _along_loop(x: Node, tap: Shape) -> Node:
    """Broadcasts a tensor with the result's axes to a tap's shape, which has one more if the stencil has a loop."""
    return apply(Broadcast(tap), reshaped(x, *x.shape, *[1] * (len(tap) - len(x.shape))))


def _pooled(x: Node, window: WindowDims, fill: float) -> Source:
    first = len(x.shape) - len(window)
    axes = [*whole_axes(x, range(first)), *pixel_axes(window, first), *tap_axes(window, first)]
    return x, image_patches(x, window, first, axes, fill)


def _finished(result: Node, target: Target) -> Node:
    """A DMA engine can pad only the loads of a pointwise kernel, so there the stencil is a kernel of its own."""
    return result if target.caches_loads else apply(Hint(stored=True), result)


def lower_reduce_window(op: ReduceWindow, x: Node, target: Target) -> Node:
    source, rank = _pooled(x, op.window, identity(op.fn, x.dtype).item()), len(x.shape)
    taps = _taps([source], rank, target)
    return _finished(_reduced(op.fn, (value for (value,) in taps), rank), target)


def lower_arg_reduce_window(op: ArgReduceWindow, x: Node, target: Target) -> Node:
    leading, rank = op.leading(x.shape), len(x.shape)
    numbers, own = _pooled(flat_positions(x.shape[len(leading) :]), op.window, NO_POSITION)
    own = replace(own, shape=(*leading, *own.shape), walks=((0, 0),) * len(leading) + own.walks)
    sources = [_pooled(x, op.window, identity(op.fn, x.dtype).item()), (numbers, own)]
    taps = _taps(sources, rank, target)
    # In reverse order this is not the pooled value itself, which is stored and may be rounded on the way.
    extremes = _along_loop(_reduced(op.fn, (value for value, _ in reversed(taps)), rank), taps[0][0].shape)
    found = (positions_if_extreme(value, extremes, position) for value, position in taps)
    return _finished(_reduced(Fn.MIN, found, rank), target)


def lower_scatter_window(op: ScatterWindow, inputs: Sequence[Node], target: Target) -> Node:
    """Lowers the gradient of pooling to a stencil.

    Each element gathers from the windows that cover it, so nothing is scattered.

    An axis is read as blocks of one stride. An element in block j is covered only by window j and a few before it.
    """
    leading, first = op.leading(inputs[0].shape), len(op.leading(inputs[0].shape))
    covering, blocks, block_axes = [], [], []
    for axis, (dim, size) in enumerate(zip(op.window, op.image, strict=True), first):
        reach = (dim.width - 1) * dim.dilation // dim.stride
        blocks.append(count := positive_part(ceil_div(dim.padding + size, dim.stride)))
        covering.append(WindowDim(reach + 1, count, padding=reach))
        block_axes += [(count, (axis, 1)), (dim.stride, (axis, 0))]
    axes = [*whole_axes(inputs[0], range(first)), *block_axes, *tap_axes(tuple(covering), first)]
    rank, patches = first + len(block_axes), image_patches(inputs[0], tuple(covering), first, axes)
    sources = [(x, patches) for x in inputs]
    if len(inputs) > 1:
        own, taps = _block_positions(op, blocks), _taps(sources, rank, target)
        own = _along_loop(reshaped(own, *[1] * first, *own.shape), taps[0][0].shape)
        terms = (call(Fn.SELECT, call(Fn.EQ, position, own), value, 0) for value, position in taps)
    else:
        taps = _taps([*sources, _coverage(op.window, patches, first)], rank, target)
        terms = (call(Fn.SELECT, covers, value, 0) for value, covers in taps)
    x = _reduced(Fn.ADD, terms, rank)
    x = reshaped(x, *leading, *(count * dim.stride for count, dim in zip(blocks, op.window, strict=True)))
    for axis, (dim, size) in enumerate(zip(op.window, op.image, strict=True), first):
        x = apply(Slice(axis, dim.padding, 1, size), x)
    return x


def _block_positions(op: ScatterWindow, blocks: Sequence[Size]) -> Node:
    """The flat position of each element, with every axis as its blocks and the elements of one."""
    shape = tuple(size for count, dim in zip(blocks, op.window, strict=True) for size in (count, dim.stride))
    terms = []
    for i, dim in enumerate(op.window):
        pitch = size_value(product(op.image[i + 1 :]), shape, dtypes.int32)
        along = cast(apply(Iota(-dim.padding, 1, blocks[i] * dim.stride)), dtypes.int32)
        along = reshaped(along, blocks[i], dim.stride, *[1] * len(shape[2 * i + 2 :]))
        terms.append(call(Fn.MUL, apply(Broadcast(shape), along), pitch))
    return reduce(partial(call, Fn.ADD), terms)


def _coverage(window: WindowDims, patches: Patches, first: int) -> Source:
    """A table that says, for each element of a block and each nearby window, whether the window has a tap there."""
    table = np.ones((), np.bool_)
    for dim, nearby in zip(window, patches.shape[-len(window) :], strict=True):
        offsets = np.add.outer(np.arange(dim.stride), dim.stride * np.arange(int(nearby))[::-1])
        table = np.multiply.outer(table, np.isin(offsets, dim.dilation * np.arange(dim.width)))
    elements = (walk for i in range(len(window)) for walk in ((0, 0), (2 * i, 1)))
    walks = (*[(0, 0)] * first, *elements, *((2 * i + 1, 1) for i in range(len(window))))
    return apply(Constant(table)), Patches(patches.shape, walks, (0,) * table.ndim)


def direct_conv(window: WindowDims, image: Node, weights: Node, target: Target) -> Node:
    """A convolution whose groups are so small that a result is a short sum over its taps and input channels."""
    (batch, groups, inputs), outputs, rank = image.shape[:3], weights.shape[1], len(image.shape)
    axes = [(batch, (0, 1)), (groups, (1, 1)), (outputs, (1, 0)), *pixel_axes(window, 3), (inputs, (2, 1))]
    patches = image_patches(image, window, 3, [*axes, *tap_axes(window, 3)])
    repeated = (2, 0)  # It names an axis that the result lacks, so the weights have no say in the result's layout.
    walks = (repeated, (0, 1), (1, 1), *[repeated] * len(window), *((axis, 1) for axis in range(2, rank)))
    sources = [(image, patches), (weights, Patches(patches.shape, walks, (0,) * rank))]
    taps = _taps(sources, rank, target)
    return _finished(_reduced(Fn.ADD, (call(Fn.MUL, *tap) for tap in taps), rank), target)


def direct_weight_gradient(window: WindowDims, image: Node, result: Node, target: Target) -> Node:
    """Reduces the batch and the pixels one axis at a time. The first is the longest that one thread can sum.

    With a cache, short runs of a row's pixels are first summed as a stencil's taps are, so that neighbours share loads.
    """
    (batch, groups, inputs), outputs, rank = image.shape[:3], result.shape[2], len(image.shape)
    kept = [(groups, (1, 1)), (outputs, (1, 0)), (inputs, (2, 1)), *tap_axes(window, 3)]
    patches = image_patches(image, window, 3, [*kept, (batch, (0, 1)), *pixel_axes(window, 3)])
    spatial = range(3, rank)
    walks = ((1, 1), (2, 1), (1, 0), *((axis, 0) for axis in spatial), (0, 1), *((axis, 1) for axis in spatial))
    sources = [(image, patches), (result, Patches(patches.shape, walks, (0,) * rank))]
    longest = _LONGEST_RUN if target.pads and window else 1
    run = next(n for n in range(longest, 0, -1) if is_multiple(patches.shape[-1], n))
    taps = _taps([(x, _in_runs(own, run)) for x, own in sources], len(patches.shape), target)
    x = reduce(partial(call, Fn.ADD), (call(Fn.MUL, *tap) for tap in taps))
    while len(x.shape) > rank:
        lengths = [vmax(size) for size in x.shape[rank:]]
        is_first = len(x.shape) == len(patches.shape) and target.pads
        fitting = [n for n in lengths if is_first and n in _SERIAL_LENGTHS] or lengths
        x = apply(Reduce(Fn.ADD, rank + lengths.index(max(fitting))), x)
    return x


def _in_runs(patches: Patches, run: int) -> Patches:
    """Splits the last axis into its runs and the elements of one."""
    (*sizes, length), (*walks, (axis, step)) = patches.shape, patches.walks
    return replace(patches, shape=(*sizes, length // run, run), walks=(*walks, (axis, step * run), (axis, step)))
