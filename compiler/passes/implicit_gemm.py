"""Lowers convolutions to implicit GEMM, in which a matmul reads its im2col operand from the image itself.

Pooling and convolutions with small groups become stencils instead. Each matmul takes and gives its tensors with the
channels last (NHWC), through transposes that the layout pass then cancels against each other.
"""

from dataclasses import replace
from itertools import product as combinations
from math import prod

from tandem.compiler.composites.convolution import Conv, Convolution, ConvTranspose, ConvWeightGradient
from tandem.compiler.composites.reduce_window import ArgReduceWindow, Pooling, ReduceWindow, ScatterWindow
from tandem.compiler.composites.window import WindowDim, counts, phases, widths
from tandem.compiler.ir.builders import cast, permuted, reshaped, transposed, zeros
from tandem.compiler.ir.constants import constant_array
from tandem.compiler.ir.dtypes import DType, float32
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order
from tandem.compiler.ir.im2col import Convolve, Patches, zero_padded
from tandem.compiler.ir.primitives import (
    Cast,
    Constant,
    Elementwise,
    MatMul,
    Permute,
    Reshape,
    Slice,
    Update,
    View,
    replace_axis,
)
from tandem.compiler.ir.symbolic import Size, product, round_up, vmax
from tandem.compiler.ir.views import merges_axes
from tandem.compiler.passes import stencils
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.passes.stencils import image_patches, padded_in_memory, pixel_axes, tap_axes, whole_axes
from tandem.compiler.target import Target

_LEAST_CHANNELS = 8
"""An image with fewer channels is padded in memory, so that a whole row of a window is contiguous."""
_MOST_DMA_TERMS = 49
"""The most taps times input channels of a stencil on a device without a cache, where each is a transfer of its own."""
_MOST_DIRECT_CHANNELS = 4
"""The most input channels in a group for which a grouped convolution is a stencil."""
_MERGED_CHANNELS = 32


def lower_convolutions(graph: Graph, target: Target) -> Graph:
    """Lowers the convolutions and the pooling that the target keeps whole."""
    if not any(isinstance(node.op, Convolution | Pooling) for node in graph.nodes):
        return graph
    graph = _with_epilogues_in_groups(graph)
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        node = old.over(new)
        with layer(old.layer):
            match node.op:
                case Conv() as op:
                    node = cast(_forward(op, *node.inputs, dtype=_type_needed(graph, old), target=target), node.dtype)
                case ConvTranspose() as op:
                    dtype = _type_needed(graph, old)
                    node = cast(_data_gradient(op, *node.inputs, dtype=dtype, target=target), node.dtype)
                case ConvWeightGradient() as op:
                    node = _weight_gradient(op, *node.inputs, target=target)
                case ReduceWindow() as op:
                    node = stencils.lower_reduce_window(op, node.inputs[0], target)
                case ArgReduceWindow() as op:
                    node = stencils.lower_arg_reduce_window(op, node.inputs[0], target)
                case ScatterWindow() as op:
                    node = stencils.lower_scatter_window(op, node.inputs, target)
        new[old] = node
    return simplify(graph.renewed(new), target.precision)


def _with_epilogues_in_groups(graph: Graph) -> Graph:
    """Joins a grouped convolution's groups and channels after its epilogue, since no kernel fuses across that."""

    def is_read_elementwise(node: Node) -> bool:
        return node not in graph.outputs and all(isinstance(x.op, Elementwise | Cast) for x in graph.users[node])

    new: dict[Node, Node] = {}
    in_groups: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if merges_axes(node) and isinstance((x := node.inputs[0]).op, Conv) and node.shape[2:] == x.shape[3:]:
            in_groups[node] = new[node.inputs[0]]
        elif shape := next(
            (in_groups[y].shape for y in node.inputs if y in in_groups and is_read_elementwise(y)), None
        ):
            widens = isinstance(node.op, Cast) and node.dtype.itemsize > node.inputs[0].dtype.itemsize
            if is_read_elementwise(node) or not widens:
                with layer(node.layer):
                    in_groups[node] = apply(node.op, *(reshaped(new[x], *shape) for x in node.inputs))
                    new[node] = reshaped(in_groups[node], *node.shape)
    return graph.renewed(new)


def _is_stencil(groups: Size, inputs: Size) -> bool:
    return groups != 1 and isinstance(inputs, int) and inputs <= _MOST_DIRECT_CHANNELS


def _forward(op: Conv, image: Node, weights: Node, *, dtype: DType, target: Target) -> Node:
    """Picks implicit GEMM for one group, a stencil for small groups, and otherwise a batched matmul over im2col.

    That matmul rounds its result to `dtype` itself, since no work fuses with it once its rows are split into pixels.
    """
    groups, _, inputs = weights.shape[:3]
    if groups == 1 and isinstance(inputs, int) and (inputs > 1 or _rows_are_runs(op, target)):
        return _implicit_gemm(op, image, weights, target)
    is_short = prod(widths(op.window)) * vmax(inputs) <= _MOST_DMA_TERMS
    if _is_stencil(groups, inputs) and (target.caches_loads or is_short):
        return stencils.direct_conv(op.window, image, weights, target)
    if not target.caches_loads:
        return op.decompose(image, weights)
    rank = len(image.shape)
    matrix = permuted(weights, 0, *range(3, rank), 2, 1)
    matrix = _folded(reshaped(matrix, groups, product(matrix.shape[1:-1]), matrix.shape[-1]))
    result = cast(apply(MatMul(full_precision=op.full_precision), _im2col(op, image), matrix), dtype)
    result = reshaped(result, groups, image.shape[0], *counts(op.window), weights.shape[1])
    return permuted(result, 1, 0, rank - 1, *range(2, rank - 1))


def _rows_are_runs(op: Conv, target: Target) -> bool:
    """Whether an image of one channel suits implicit GEMM, with a row of taps in place of the channels."""
    return not target.caches_loads and op.window[-1].width > 1 and op.window[-1].dilation == 1


def _implicit_gemm(op: Conv, image: Node, weights: Node, target: Target) -> Node:
    """A convolution of one group. M is the pixels of the whole batch, N the outputs, and K the taps and the inputs."""
    (batch, _, inputs, *sizes), outputs = image.shape, weights.shape[1]
    taps = [axis for axis in tap_axes(op.window, 1) if axis[0] != 1]
    matrix = permuted(reshaped(weights, *weights.shape[1:]), *range(2, 2 + len(sizes)), 1, 0)
    if inputs == 1:
        image = reshaped(image, batch, *sizes)
    else:
        image = _lengthened(_channels_last(image), len(sizes) + 1, round_up(inputs, target.channels))
        matrix = _lengthened(matrix, len(sizes), image.shape[-1])
        taps += whole_axes(image, [len(sizes) + 1])
    patches = image_patches(image, op.window, 1, [*whole_axes(image, [0]), *pixel_axes(op.window, 1), *taps])
    if inputs == 1 or vmax(image.shape[-1]) < _LEAST_CHANNELS or not target.pads:
        image, patches = padded_in_memory(image, patches)
    matrix = _folded(reshaped(matrix, product(matrix.shape[:-1]), outputs))
    result = apply(Convolve(patches, len(taps), full_precision=op.full_precision), image, matrix)
    result = permuted(result, 0, len(sizes) + 1, *range(1, len(sizes) + 1))
    return reshaped(result, batch, 1, *result.shape[1:])


def _channels_last(x: Node) -> Node:
    """Turns [batch, groups, channels, *sizes] into [batch, *sizes, groups × channels]."""
    x = reshaped(x, x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])
    return permuted(x, 0, *range(2, len(x.shape)), 1)


def _lengthened(x: Node, axis: int, length: Size) -> Node:
    """Appends zeros to an axis."""
    if x.shape[axis] == length:
        return x
    return zero_padded(x, replace_axis(x.shape, axis, length), (0,) * len(x.shape))


def _folded(x: Node) -> Node:
    """Weights that are known are rearranged now, and others when the program runs."""
    nodes = post_order([x], lambda node: node.inputs if isinstance(node.op, View | Patches) else ())
    is_known = isinstance(nodes[0].op, Constant) and not any(node.dims for node in nodes)
    return apply(Constant(constant_array(x))) if is_known else x


def _im2col(op: Convolution, image: Node, channels: Size | None = None) -> Node:
    """The im2col matrices [groups, batch × pixels, taps × channels]. One group may be padded to more `channels`."""
    batch, groups, inputs = image.shape[:3]
    image, last = _channels_last(image), len(op.window) + 1
    if channels is not None:
        image, inputs = _lengthened(image, last, channels), channels
    if groups == 1 and all(dim == WindowDim(1, size) for dim, size in zip(op.window, image.shape[1:], strict=False)):
        return reshaped(image, 1, product(image.shape[:-1]), inputs)
    image = reshaped(image, *image.shape[:-1], groups, inputs) if groups != 1 else image
    axes = [*whole_axes(image, [0]), *pixel_axes(op.window, 1), *tap_axes(op.window, 1)]
    axes += whole_axes(image, [len(image.shape) - 1])
    if groups != 1:
        axes.insert(0, (groups, (last, 1)))
    patches = apply(image_patches(image, op.window, 1, axes), image)
    return reshaped(patches, groups, batch * product(counts(op.window)), prod(widths(op.window)) * inputs)


def _weight_gradient(op: ConvWeightGradient, image: Node, result: Node, *, target: Target) -> Node:
    """A matmul in which M is the outputs, N the taps and the inputs, and K the pixels of the whole batch."""
    (groups, inputs), outputs, rank = image.shape[1:3], result.shape[2], len(image.shape)
    if (merged := _groups_to_merge(groups, inputs, outputs)) > 1 and _has_tensor_cores(op, image.dtype, target):
        return _merged_weight_gradient(op, image, result, merged, target)
    if _is_stencil(groups, inputs):
        return stencils.direct_weight_gradient(op.window, image, result, target)
    channels = round_up(inputs, target.channels) if groups == 1 and inputs != 1 else inputs
    columns = _im2col(op, image, channels if groups == 1 else None)
    rows = reshaped(_channels_last(result), columns.shape[1], groups * outputs)
    if groups == 1:
        rows, columns = transposed(rows), reshaped(columns, *columns.shape[1:])
    else:
        rows = permuted(reshaped(rows, columns.shape[1], groups, outputs), 1, 2, 0)
    weights = apply(MatMul(full_precision=op.full_precision), rows, columns)
    weights = apply(Slice(rank - 1, 0, 1, inputs), reshaped(weights, groups, outputs, *widths(op.window), channels))
    return permuted(weights, 0, 1, rank - 1, *range(2, rank - 1))


def _groups_to_merge(groups: Size, inputs: Size, outputs: Size) -> int:
    """So many narrow groups of a weight gradient fill a tile of the tensor cores together."""
    if not (isinstance(groups, int) and isinstance(inputs, int) and isinstance(outputs, int)):
        return 1
    if min(inputs, outputs) < _MOST_DIRECT_CHANNELS:
        return 1
    return max((n for n in range(1, _MERGED_CHANNELS // min(inputs, outputs) + 1) if groups % n == 0), default=1)


def _has_tensor_cores(op: Convolution, dtype: DType, target: Target) -> bool:
    return (target.precision if dtype == float32 and not op.full_precision else dtype) in target.aligned_operands


def _merged_weight_gradient(op: ConvWeightGradient, image: Node, result: Node, merged: int, target: Target) -> Node:
    """Takes neighbouring groups as one, and keeps the diagonal blocks of that one's gradient."""
    groups, inputs, outputs, taps = image.shape[1] // merged, image.shape[2], result.shape[2], widths(op.window)
    image, result = (reshaped(x, x.shape[0], groups, merged * x.shape[2], *x.shape[3:]) for x in (image, result))
    blocks = reshaped(
        _weight_gradient(op, image, result, target=target), groups, merged, outputs, merged, inputs, *taps
    )
    blocks = reshaped(
        permuted(blocks, 0, 1, 3, 2, *range(4, len(blocks.shape))), groups, merged**2, outputs, inputs, *taps
    )
    return reshaped(apply(Slice(1, 0, merged + 1, merged), blocks), groups * merged, outputs, inputs, *taps)


def _type_needed(graph: Graph, node: Node) -> DType:
    """The narrower type that a value is rounded to at once, or else its own."""
    while node not in graph.outputs and len(users := graph.users[node]) == 1:
        if isinstance(users[0].op, Cast) and users[0].dtype.itemsize < node.dtype.itemsize:
            return users[0].dtype
        if not isinstance(users[0].op, Reshape | Permute):
            break
        node = users[0]
    return node.dtype


def _data_gradient(op: ConvTranspose, result: Node, weights: Node, *, dtype: DType, target: Target) -> Node:
    """One forward convolution for each phase of the stride, each with only the taps that reach that phase."""
    rank = len(result.shape)
    # Which taps reach a phase depends on the padding, so a dynamic padding is computed too, and then cut off.
    cuts = [0 if isinstance(dim.padding, int) else dim.padding for dim in op.window]
    window = [replace(dim, padding=dim.padding - cut) for dim, cut in zip(op.window, cuts, strict=True)]
    sizes = [size + cut for size, cut in zip(op.image, cuts, strict=True)]
    image = zeros((*result.shape[:2], weights.shape[2], *sizes), dtype)
    strides = (1, 1, 1, *(dim.stride for dim in window))
    for parts in combinations(*map(phases, window, sizes, range(3, rank))):
        starts, slices, dims = zip(*parts, strict=True)
        taps = permuted(weights, 0, 2, 1, *range(3, rank))
        for piece in slices:
            taps = apply(piece, taps)
        part = _forward(Conv(dims, full_precision=op.full_precision), result, taps, dtype=dtype, target=target)
        image = apply(Update((0, 0, 0, *starts), strides), image, cast(part, dtype))
    for axis, (cut, size) in enumerate(zip(cuts, op.image, strict=True), 3):
        image = apply(Slice(axis, cut, 1, size), image)
    return image
