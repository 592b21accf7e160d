"""Finds the nodes of a graph that a cascade can compute, and gives each its term."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from tandem.compiler.composites.convolution import Conv, ConvTranspose
from tandem.compiler.composites.integer_ops import BYTES, IntegerConv, IntegerMatMul, Lookup
from tandem.compiler.composites.reduce_window import ReduceWindow
from tandem.compiler.composites.resize import Ratio, Resize
from tandem.compiler.composites.window import WindowDim, phases
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.cascade import Span, Taps, WindowKind, WindowLayer
from tandem.compiler.ir.constants import constant_array, uniform_value
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Contraction,
    Elementwise,
    MatMul,
    Permute,
    Reduce,
    Reshape,
    Shape,
    Slice,
    Update,
)
from tandem.compiler.ir.storage_types import sensitive
from tandem.compiler.ir.symbolic import Size, symbols, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.passes.cascades import output_stage, windows
from tandem.compiler.passes.cascades.terms import (
    Geometry,
    Import,
    Strides,
    Table,
    Term,
    TermOp,
    Upsample,
    Windows,
    channel_vector,
    constant_value,
    reshaped_strides,
    sizes_of,
    strides_for,
)
from tandem.compiler.passes.cascades.windows import along_both
from tandem.compiler.target import Target

MOST_OPERANDS = 3
"""A pointwise layer reads at most this many feature maps, each of which takes a tile."""
_MOST_CONSTANTS, _MOST_OPERATIONS = 4, 24
_MOST_TAPS, _MOST_DOUBLINGS, _MOST_ROWS = 256, 3, 1 << 24
_SHORT_FLOATS = (dtypes.bfloat16, dtypes.float16)
_TYPES = (*BYTES, *_SHORT_FLOATS, dtypes.float32, dtypes.int32, dtypes.bool_)
_LONG_FUNCTIONS = (Fn.SIN, Fn.COS, Fn.ATAN, Fn.POW, Fn.FMOD, Fn.ERFC, Fn.FLOOR_DIV)
"""These take more temporaries than a pointwise layer has room for."""
_POOLS = {Fn.ADD: WindowKind.SUM, Fn.MAX: WindowKind.MAX}


class View(NamedTuple):
    """A node as a rearrangement of a term."""

    term: Term
    strides: Strides


class _Unsuitable(Exception):
    """A node cannot be part of a cascade."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unsuitable


def _static(*sizes: Size) -> list[int]:
    _require(all(isinstance(size, int) for size in sizes))
    return list(map(int, sizes))


def match(graph: Graph, target: Target) -> dict[Node, View]:
    """Returns the view of each node that a cascade can compute."""
    matcher, excluded = _Matcher(target), sensitive(graph)
    floor = 0
    for node in (*graph.inputs, *graph.nodes):
        stage = max((matcher.stages[x] for x in node.inputs), default=floor)
        if node.op.has_effect:  # A cascade with layers from both sides of an effect could move others across it.
            stage = floor = max(matcher.stages.values(), default=0)
        matcher.floor = floor
        if node.dtype in _TYPES and node not in excluded and 0 not in node.shape and not unbacked(*node.shape):
            try:
                matcher.views[node] = view = matcher.view_of(node)
                stage = view.term.stage + 1
            except _Unsuitable:
                pass
        matcher.stages[node] = stage
    return matcher.views


class _Matcher:
    def __init__(self, target: Target) -> None:
        assert target.cascades
        self.target, self.lanes, self.tile_bytes = target, target.cascades.lanes, target.cascades.tile_bytes
        self.views: dict[Node, View] = {}
        self.stages: dict[Node, int] = {}
        """The first stage that can import each node."""
        self.floor = 0
        self._imports: dict[tuple[Node, Strides, Geometry, int], Term] = {}

    def view_of(self, node: Node) -> View:
        match op := node.op:
            case Conv() | IntegerConv():
                return self._convolution(node, op.window)
            case ConvTranspose():
                return self._transposed_convolution(node, op)
            case IntegerMatMul() if node.inputs[0] not in self.views:
                *leading, depth = _static(*node.inputs[0].shape)
                steps = [prod(leading[i + 1 :]) * depth for i in range(len(leading))]
                return self._matmul(node, Geometry(1, prod(leading), 1, depth), (*steps, 1))
            case ReduceWindow() if node.inputs[0] in self.views:
                return self._pooling(node, op)
            case Lookup() if node.inputs[0] in self.views:
                return self._lookup(node)
        sources = [x for x in node.inputs if x in self.views]
        _require(sources)
        term, strides = self.views[sources[0]]
        match op:
            case Permute(axes):
                return View(term, tuple(strides[axis] for axis in axes))
            case Reshape():
                return self._reshape(node, term, strides)
            case Elementwise() | Cast():
                return self._pointwise(node, op, term, strides)
            case MatMul() | IntegerMatMul() if sources[0] is node.inputs[0]:
                return self._matmul(node, term.geometry, strides)
            case Reduce():
                return self._reduction(node, op, term, strides)
            case Slice() if strides[op.axis] >= term.geometry.channels:
                return self._crop(node, op, term, strides)
            case Update() if sources[0] is node.inputs[1]:
                return self._padded_channels(node, op, term, strides)
            case Concat() | Slice():
                return self._channels(node, op, View(term, strides), sources[0].shape)
            case Resize():
                return self._resize(node, op, term, strides)
        raise _Unsuitable

    def _operand(self, node: Node, geometry: Geometry, strides: Sequence[int]) -> Term:
        """The term that has a node's value with these strides. Unless there is one already, it is an import."""
        strides, view = strides_for(node.shape, strides), self.views.get(node)
        if view and (view.term.geometry, view.strides) == (geometry, strides):
            return view.term
        _require(node.dtype in _TYPES and self._fits(geometry))
        return self._import(node, strides, geometry, self.stages[node])

    def _import(self, node: Node, strides: Strides, geometry: Geometry, stage: int) -> Term:
        key = node, strides, geometry, stage
        return self._imports.setdefault(key, Term(Import(), (), geometry, node, strides, stage))

    def _fits(self, geometry: Geometry) -> bool:
        """Whether a tile holds a row of one chunk of channels in 32 bits."""
        return 4 * self.lanes * geometry.width <= self.tile_bytes and geometry.height <= _MOST_ROWS

    def _new(self, op: TermOp, inputs: Sequence[Term], geometry: Geometry, node: Node, strides: Sequence[int]) -> View:
        def in_stage(x: Term) -> Term:
            if x.stage == stage or isinstance(x.op, Constant):
                return x
            _require(not x.is_statistic)
            if x.is_alias:
                return replace(x, inputs=tuple(map(in_stage, x.inputs)), stage=stage)
            return self._import(x.origin, x.strides, x.geometry, stage)

        stage, strides = max(self.floor, *(x.stage for x in inputs)), strides_for(node.shape, strides)
        return View(Term(op, tuple(map(in_stage, inputs)), geometry, node, strides, stage), strides)

    def _image(self, node: Node, sizes: Shape, channels: int) -> tuple[Geometry, bool]:
        """The geometry of a node [batch, ..., *sizes], and whether a single row is to be taken for a single column."""
        _require(len(sizes) <= 2)
        height, width = _static(*(1, 1, *sizes)[-2:])
        row, column = Geometry(node.shape[0], height, width, channels), Geometry(node.shape[0], width, 1, channels)
        is_column = node in self.views and self.views[node].term.geometry == column
        turns = height == 1 < width and (is_column or not self._fits(row))
        return (column if turns else row), turns

    def _windows(
        self,
        node: Node,
        layers: Sequence[WindowLayer],
        image: Term,
        geometry: Geometry,
        strides: Sequence[int],
        *,
        has_output_stage: bool = False,
    ) -> View:
        """Makes the term of a convolution or a pooling."""
        _require(self._fits(geometry) and not image.is_statistic)
        for layer in layers:
            _require(all(max(x.width, x.stride, x.dilation) <= _MOST_TAPS for x in layer.window))
            _require(all(abs(x.padding) + x.width * x.dilation < 2**13 for x in layer.window))
            _require(4 * self.lanes**2 * layer.window[1].width <= self.tile_bytes or layer.weights is None)
        if layers[0].is_depthwise:
            image = self._aligned(image)
        weights = sum(layer.weights.array.size for layer in layers if layer.weights)
        # The weights are read again for each image, which takes longer than using them on very few pixels.
        _require(vmax(geometry.batch) == 1 or geometry.pixels >= 2 * self.lanes or weights <= self.tile_bytes)
        return self._new(Windows(tuple(layers), has_output_stage), [image], geometry, node, strides)

    def _aligned(self, term: Term) -> Term:
        """The term, or a copy of it if a part of its concatenation does not start on a chunk."""
        if not any(width % self.lanes for width in term.widths[:-1]):
            return term
        return self._gathered(term, np.arange(term.geometry.channels), term.origin, term.strides).term

    def _gathered(self, term: Term, indices: Array, node: Node, strides: Sequence[int], fill: float = 0) -> View:
        """Picks channels. A gather of a gather is one."""
        self._require_copyable(term)
        inner = term.op.layers[0] if isinstance(term.op, Windows) else WindowLayer()
        if inner.kind is WindowKind.GATHER and inner.weights and inner.weights.array.min() >= 0:
            (term,), indices = term.inputs, np.where(indices < 0, -1, inner.weights.array[indices])
        op = Windows((windows.gather(term.dtype, indices, fill),), has_output_stage=True)
        return self._new(op, [term], term.geometry._replace(channels=len(indices)), node, strides)

    def _require_copyable(self, term: Term) -> None:
        _require(term.dtype in (*BYTES, *dtypes.FLOATS) and self._is_short(term.origin) and not term.is_statistic)

    def _weights(self, node: Node) -> Array:
        """The weights of a contraction, which must be known and of a type that the array takes in one pass."""
        dtype, weights = node.inputs[0].dtype, constant_value(node.inputs[1])
        if isinstance(node.op, Contraction):
            _require(not node.op.full_precision and node.dtype in dtypes.FLOATS)
            _require((self.target.precision if dtype == dtypes.float32 else dtype) in _SHORT_FLOATS)
        if weights is None:
            raise _Unsuitable
        return weights

    def _zero_points(self, node: Node, layer: WindowLayer) -> WindowLayer:
        """Gives an integer layer its zero points, and weights of the image's type."""
        if isinstance(node.op, Contraction):
            return layer
        zeros = []
        for codes, zero in zip(node.inputs[:2], map(constant_value, node.inputs[2:]), strict=True):
            if zero is None or np.ptp(zero) or dtypes.first_misfit(zero, codes.dtype) is not None:
                raise _Unsuitable
            zeros.append(int(zero.flat[0]))
        assert layer.weights
        dtype, weights = node.inputs[0].dtype, layer.weights.array
        offset = int(np.iinfo(dtype).min) - int(np.iinfo(weights.dtype).min)
        weights = (weights.astype(np.int16) + offset).astype(dtype) if offset else weights
        return replace(layer, weights=Constant(weights), image_zero=zeros[0], weight_zero=zeros[1] + offset)

    def _convolution(self, node: Node, window: Sequence[WindowDim]) -> View:
        weights = self._weights(node)
        image, geometry, strides, turns = self._grouped_operands(node)
        layer = windows.convolution(weights, _taps(window, turns), turns)
        return self._windows(node, [self._zero_points(node, layer)], image, geometry, strides)

    def _transposed_convolution(self, node: Node, op: ConvTranspose) -> View:
        weights = self._weights(node).swapaxes(1, 2)
        image, geometry, strides, turns = self._grouped_operands(node)
        _static(*(dim.padding for dim in op.window))
        steps, layers = [dim.stride for dim in op.window], []
        for parts in product(*map(phases, op.window, op.image, range(3, weights.ndim))):
            starts, slices, dims = zip(*parts, strict=True)
            taps = weights
            for piece in slices:
                taps = piece.compute([taps], int)
            layer = windows.convolution(taps, _taps(dims, turns), turns)
            spans = [Span(start, step=step) for start, step in zip(starts, steps, strict=True)]
            layers.append(replace(layer, spans=along_both(spans, Span(), turns)))
        _require(len(layers) == prod(steps))
        return self._windows(node, layers, image, geometry, strides)

    def _grouped_operands(self, node: Node) -> tuple[Term, Geometry, Strides, bool]:
        """The image of a convolution, the geometry and the strides of its result, and whether it is turned."""
        x = node.inputs[0]
        groups, inputs, outputs = _static(*x.shape[1:3], node.shape[2])
        given, turns = self._image(x, x.shape[3:], groups * inputs)
        geometry = Geometry(given.batch, *along_both(_static(*node.shape[3:]), 1, turns), groups * outputs)
        image = self._operand(x, given, _channels_first(given, (inputs, 1), len(x.shape), turns))
        return image, geometry, _channels_first(geometry, (outputs, 1), len(x.shape), turns), turns

    def _matmul(self, node: Node, geometry: Geometry, strides: Strides) -> View:
        """A matmul with known weights along the channels is a 1×1 convolution."""
        weights, x = self._weights(node), node.inputs[0]
        _require(x.shape[-1] == geometry.channels and strides[-1] <= 1 and not symbols(node.shape[-1]))
        _require(not any(size != 1 and step for size, step in zip(weights.shape[:-2], weights.strides, strict=False)))
        matrix = weights[(0,) * (weights.ndim - 2)]
        layer = self._zero_points(node, WindowLayer(weights=Constant(matrix[None, None])))
        leading = (stride // geometry.channels * matrix.shape[1] for stride in strides[:-1])
        image, result = self._operand(x, geometry, strides), geometry._replace(channels=matrix.shape[1])
        return self._windows(node, [layer], image, result, (*leading, 1))

    def _pooling(self, node: Node, op: ReduceWindow) -> View:
        x, rank = node.inputs[0], len(node.shape)
        _require(op.fn in _POOLS and rank == len(op.window) + 2 and x.dtype != dtypes.int32)
        given, turns = self._image(x, x.shape[2:], *_static(x.shape[1]))
        geometry = Geometry(given.batch, *along_both(_static(*node.shape[2:]), 1, turns), given.channels)
        image = self._operand(x, given, _channels_first(given, (1,), rank, turns))
        _require(image is self.views[x].term and self._is_short(x))
        layer = WindowLayer(kind=_POOLS[op.fn], window=_taps(op.window, turns))
        return self._windows(node, [layer], image, geometry, _channels_first(geometry, (1,), rank, turns))

    def _is_short(self, node: Node) -> bool:
        """Whether the array's rounding of a node's elements is finer than the program's precision."""
        return node.dtype != dtypes.float32 or self.target.precision != dtypes.float32

    def _reduction(self, node: Node, op: Reduce, term: Term, strides: Strides) -> View:
        """A reduction over the channels is a statistic, and one over the rows or the columns a pooling."""
        given, size, stride = term.geometry, node.inputs[0].shape[op.axis], strides[op.axis]
        others = strides[: op.axis] + strides[op.axis + 1 :]
        _require(node.dtype == dtypes.float32 and not term.is_statistic)
        if (size, stride) == (given.channels, 1):
            _require(op.fn is not Fn.MUL and 32 * given.channels <= self.tile_bytes and term.widths == [size])
            strides = tuple(stride // given.channels for stride in others)
            return self._fused(self._new(op, [term], given._replace(channels=1), node, strides), is_statistic=True)
        extents = {
            (given.pixels, given.channels): (given.height, given.width),
            (given.height, given.width * given.channels): (given.height, 1),
            (given.width, given.channels): (1, given.width),
        }
        _require((size, stride) in extents and op.fn in _POOLS and self._is_short(node))
        rows, columns = extents[int(size), stride]
        layer = WindowLayer(kind=_POOLS[op.fn], window=(Taps(rows), Taps(columns)))
        geometry = given._replace(height=given.height // rows, width=given.width // columns)
        return self._windows(node, [layer], term, geometry, [x // int(size) if x > stride else x for x in others])

    def _reshape(self, node: Node, term: Term, strides: Strides) -> View:
        source = node.inputs[0]
        if (found := reshaped_strides(source.shape, strides, node.shape)) is not None:
            return View(term, found)
        inner = [
            axis
            for axis, size in enumerate(sizes_of(source.shape))
            if 0 < strides[axis] * size <= term.geometry.channels
        ]
        if inner and inner == list(range(inner[0], inner[-1] + 1)):  # A channel shuffle.
            sizes = _static(*(source.shape[axis] for axis in inner))
            dense = {axis: prod(sizes[i + 1 :]) for i, axis in enumerate(inner)}
            found = reshaped_strides(source.shape, tuple(dense.get(*x) for x in enumerate(strides)), node.shape)
            if found is not None and prod(sizes) == term.geometry.channels:
                indices = np.tensordot([strides[axis] for axis in inner], np.indices(sizes), 1).ravel()
                return self._gathered(term, indices, node, found)
        return self._depth_to_space(node, term, strides)

    def _depth_to_space(self, node: Node, term: Term, strides: Strides) -> View:
        """A convolution whose channels are moved to the rows and the columns writes each phase itself."""
        given, shape = term.geometry, node.inputs[0].shape
        fused = output_stage.with_output_stage(term)
        if (
            not fused
            or len(fused[1]) != 1
            or (layer := fused[1][0]).kind is not WindowKind.CONV
            or layer.groups != 1
            or layer.spans != (Span(), Span())
        ):
            raise _Unsuitable
        axes = [(axis, size, strides[axis]) for axis, size in enumerate(sizes_of(shape)) if size != 1]
        inner = [x for x in axes if x[1] * x[2] <= given.channels]
        blocks = []
        for extent in ((given.height, given.strides[1]), (given.width, given.channels)):
            following = [y for x, y in pairwise(axes) if x[1:] == extent and y in inner]
            blocks.append(following[0] if following else (-1, 1, 0))
        rest = [x for x in inner if x not in blocks]
        (_, rows, _), (_, columns, _) = blocks
        _require(len(rest) <= 1 and rows * columns > 1 and prod(x[1] for x in inner) == given.channels)
        geometry = Geometry(given.batch, given.height * rows, given.width * columns, given.channels // (rows * columns))
        image_stride, row_stride, pixel_stride, _ = geometry.strides
        moved = {blocks[0][0]: row_stride, blocks[1][0]: pixel_stride} | {x[0]: 1 for x in rest}
        outer = dict(zip(given.strides[2::-1], (columns * pixel_stride, rows * row_stride, image_stride), strict=True))
        found = reshaped_strides(shape, tuple(moved.get(i, outer.get(x, 0)) for i, x in enumerate(strides)), node.shape)
        if found is None or any(x[2] not in outer for x in axes if x not in inner):
            raise _Unsuitable
        channels = np.arange(geometry.channels) * (rest[0][2] if rest else 0)
        layers = tuple(
            windows.phase_of(
                layer, channels + y * blocks[0][2] + x * blocks[1][2], (Span(y, step=rows), Span(x, step=columns))
            )
            for y, x in product(range(rows), range(columns))
        )
        _require(self._fits(geometry))
        return self._new(Windows(layers, has_output_stage=True), fused[0].inputs, geometry, node, found)

    def _channels(self, node: Node, op: Concat | Slice, view: View, shape: Shape) -> View:
        given = view.term.geometry
        _require(shape[op.axis] == given.channels and view.strides[op.axis] <= 1)

        def with_channels(x: Node) -> tuple[Geometry, list[int]]:
            (channels,) = _static(x.shape[op.axis])
            strides = [1 if i == op.axis else step // given.channels * channels for i, step in enumerate(view.strides)]
            return given._replace(channels=channels), strides

        inputs = [self._operand(x, *with_channels(x)) for x in node.inputs]
        _require(not any(x.is_statistic for x in inputs))
        geometry, strides = with_channels(node)
        if isinstance(op, Slice):
            (first,), starts = _static(op.start), np.cumsum([0, *inputs[0].widths])
            if op.step != 1 or (first - starts[starts <= first][-1]) % self.lanes:
                return self._gathered(inputs[0], first + op.step * np.arange(geometry.channels), node, strides)
        return self._new(op, inputs, geometry, node, strides)

    def _padded_channels(self, node: Node, op: Update, term: Term, strides: Strides) -> View:
        given, part, fill = term.geometry.channels, node.inputs[1], uniform_value(node.inputs[0])
        axes = [axis for axis, size in enumerate(node.shape) if size != part.shape[axis]]
        if (
            fill is None
            or len(axes) != 1
            or set(op.steps) != {1}
            or (part.shape[axes[0]], strides[axes[0]]) != (given, 1)
        ):
            raise _Unsuitable
        channels, start = _static(node.shape[axes[0]], op.starts[axes[0]])
        indices = np.pad(np.arange(given), (start, channels - start - given), constant_values=-1)
        strides = tuple(x if x <= 1 else x // given * channels for x in strides)
        return self._gathered(term, indices, node, strides, fill.item())

    def _resampled(self, node: Node, axis: int, term: Term, strides: Strides) -> tuple[int, Geometry, list[int]]:
        """For a node that changes only its number of rows (0) or columns (1): which, its geometry and its strides."""
        given, (size, count) = term.geometry, _static(node.inputs[0].shape[axis], node.shape[axis])
        extents = [(given.height, given.strides[1]), (given.width, given.channels)]
        _require((size, strides[axis]) in extents and not term.is_statistic)
        which = extents.index((size, strides[axis]))
        geometry = given._replace(width=count) if which else given._replace(height=count)
        _require(self._fits(geometry))
        return which, geometry, [x // size * count if x > strides[axis] else x for x in strides]

    def _crop(self, node: Node, op: Slice, term: Term, strides: Strides) -> View:
        which, geometry, steps = self._resampled(node, op.axis, term, strides)
        self._require_copyable(term)
        _require(op.step > 0)
        window = along_both([Taps(stride=op.step, padding=-_static(op.start)[0])], Taps(), turns=which == 0)
        return self._windows(node, [windows.copy(term.dtype, window)], term, geometry, steps, has_output_stage=True)

    def _resize(self, node: Node, op: Resize, term: Term, strides: Strides) -> View:
        which, geometry, steps = self._resampled(node, op.axis, term, strides)
        _require(not symbols(*op.sizes))
        taps, weights = op.taps(node.inputs[0])
        indices, size = constant_array(taps), int(node.inputs[0].shape[op.axis])
        if weights is not None:
            _require(self._is_short(node.inputs[0]) and op.stretch == Ratio(1))
            layers = list(windows.resize(indices, constant_array(weights), which, geometry.channels))
            return self._windows(node, layers, term, geometry, steps)
        factor = len(indices) // size
        doublings = factor.bit_length() - 1
        repeats = factor.bit_count() == 1 and np.array_equal(indices, np.repeat(range(size), factor))
        if repeats and term.doublings[which] + doublings <= _MOST_DOUBLINGS:
            return self._new(Upsample(which, doublings), [term], geometry, node, steps)
        self._require_copyable(term)
        picks = windows.resize(indices[None], np.ones((1, len(indices))), which, geometry.channels)
        layers = [replace(windows.copy(term.dtype, x.window), spans=x.spans) for x in picks]
        return self._windows(node, layers, term, geometry, steps, has_output_stage=True)

    def _lookup(self, node: Node) -> View:
        (term, strides), table = self.views[node.inputs[0]], constant_value(node.inputs[1])
        if table is None or term.is_statistic:
            raise _Unsuitable
        return self._new(Table(Constant(table)), [self._stored(term)], term.geometry, node, strides)

    def _pointwise(self, node: Node, op: Elementwise | Cast, term: Term, strides: Strides) -> View:
        fn, geometry = op.fn if isinstance(op, Elementwise) else None, term.geometry
        inputs = [self._pointwise_operand(x, geometry, strides, term.is_statistic) for x in node.inputs]
        maps = [x for x in inputs if not isinstance(x.op, Constant)]
        # Few channels leave most lanes idle, where a kernel outside would take whole rows.
        is_free = len(maps) == 1 and fn in (None, *output_stage.FUNCTIONS)
        _require(fn not in _LONG_FUNCTIONS and (term.is_statistic or is_free or 2 * geometry.channels >= self.lanes))
        _require(all(x.is_statistic == term.is_statistic for x in maps if x.geometry == geometry))
        _require(len({x.reduced_channels for x in maps if x.is_statistic}) <= 1)
        return self._fused(self._new(op, inputs, geometry, node, strides), is_statistic=term.is_statistic)

    def _pointwise_operand(self, node: Node, geometry: Geometry, strides: Strides, is_statistic: bool) -> Term:
        if (value := constant_value(node)) is not None and (
            vector := channel_vector(value, strides, geometry.channels)
        ) is not None:
            return Term(Constant(vector), (), geometry, node, strides, stage=0)
        if not isinstance(node.op, Broadcast):
            return self._stored(self._operand(node, geometry, strides))
        source, sizes, (image, _, pixel, _) = node.inputs[0], sizes_of(node.shape), geometry.strides
        shape = (1,) * (len(sizes) - len(source.shape)) + sizes_of(source.shape)
        _require(not is_statistic)
        if all(size == (1 if 0 < x < pixel else whole) for size, whole, x in zip(shape, sizes, strides, strict=True)):
            narrow, steps = geometry._replace(channels=1), [x // pixel for x in strides]
            found = self._operand(source, narrow, steps[len(sizes) - len(source.shape) :])
            _require(found.is_statistic and found.reduced_channels == geometry.channels)
            return found
        kept = [x * size <= pixel or x >= image for size, x in zip(sizes, strides, strict=True)]
        _require(shape == tuple(size if keeps else 1 for size, keeps in zip(sizes, kept, strict=True)))
        _require(prod(shape) == prod(sizes) // geometry.pixels)
        steps = [x // geometry.pixels if x >= image else x for x in strides][len(sizes) - len(source.shape) :]
        return self._stored(self._operand(source, geometry._replace(height=1, width=1), steps))

    def _stored(self, term: Term) -> Term:
        """The term in a form that the vector unit can read: an upsampled one is copied by a window of one tap."""
        if not any((term := self._aligned(term)).doublings):
            return term
        self._require_copyable(term)
        return replace(term, op=Windows((windows.copy(term.dtype),), has_output_stage=True), inputs=(term,))

    def _fused(self, view: View, *, is_statistic: bool) -> View:
        """Fuses a pointwise term with those that it reads, unless one layer could not hold them all."""
        term = view.term
        term.is_statistic = is_statistic
        statistics = [x for x in term.inputs if x.is_statistic]
        maps = [x for x in term.inputs if x.is_pointwise and x.geometry.pixels == term.geometry.pixels]
        for fused in (maps, statistics):
            vectors = (x for x in term.inputs if not isinstance(x.op, Constant) or x.op.array.ndim)
            term.leaves = frozenset(leaf for x in vectors for leaf in (x.leaves if x in fused else [x]))
            term.fused = frozenset([term]).union(*(x.fused for x in fused))
            constants = sum(isinstance(x.op, Constant) for x in term.leaves)
            operands = len(term.leaves) - constants
            if operands <= MOST_OPERANDS and constants <= _MOST_CONSTANTS and len(term.fused) <= _MOST_OPERATIONS:
                return view
        raise _Unsuitable


def _taps(window: Sequence[WindowDim], turns: bool) -> tuple[Taps, Taps]:
    return along_both([Taps(x.width, x.stride, x.dilation, *_static(x.padding)) for x in window], Taps(), turns)


def _channels_first(geometry: Geometry, channels: Strides, rank: int, turns: bool) -> Strides:
    """The strides of a node [batch, *channels, *sizes], given those of its axes of channels."""
    image, row, pixel, _ = geometry.strides
    sizes = rank - 1 - len(channels)
    return image, *channels, *((pixel, row) if turns else (row, pixel))[2 - sizes :]
