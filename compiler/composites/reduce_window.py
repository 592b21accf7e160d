"""Pooling: the reduction of each window, the position of its extreme, and the scatter that is their gradient."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from tandem.compiler.composites.window import (
    WindowDim,
    WindowDims,
    col2im,
    counts,
    im2col,
    reads_in_place,
    widths,
    window_sizes,
)
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped
from tandem.compiler.ir.composite import Composite, SharedAxis
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Broadcast, Iota, Reduce, Shape, TensorType
from tandem.compiler.ir.symbolic import product
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.compiler.target import Target
from tandem.errors import ProgramError

NO_POSITION = int(np.iinfo(np.int32).max)
"""The position of a tap that falls in the padding."""
_MOST_DMA_TAPS = 16
"""The largest window that a DMA engine pools in place, with one transfer for each tap."""


@dataclass(frozen=True)
class Pooling(Composite):
    """The base of the operators that work on windows over a tensor's last axes."""

    window: tuple[WindowDim, ...]

    @property
    def sizes(self) -> Shape:
        return window_sizes(self.window)

    def leading(self, shape: Shape) -> Shape:
        """The axes of a shape that have no windows."""
        return shape[: len(shape) - len(self.window)]

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        return ((axis,) * len(shapes) for axis in range(len(self.leading(shapes[0]))))

    def is_native(self, node: Node, target: Target) -> bool:
        """64-bit integers are decomposed, so that the overflow checks see their sums."""
        windows = (*self.leading(node.shape), *widths(self.window), *counts(self.window))
        is_wide = node.inputs[0].dtype in (dtypes.int64, dtypes.uint64)
        suits = target.caches_loads or prod(widths(self.window)) <= _MOST_DMA_TAPS
        return (
            suits and not is_wide and 0 not in (*node.shape, *node.inputs[0].shape) and reads_in_place(target, windows)
        )

    def pooled_type(self, x: TensorType) -> TensorType:
        if len(x.shape) < len(self.window) or x.dtype == dtypes.bool_:
            raise ProgramError(f"{self} cannot take {x}")
        return TensorType(dtypes.arithmetic_type(x.dtype), (*self.leading(x.shape), *counts(self.window)))


@dataclass(frozen=True)
class ReduceWindow(Pooling):
    """The sum, maximum or minimum of each window, in the type of arithmetic. The padding does not count."""

    fn: Fn

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.pooled_type(*inputs)

    def is_native(self, node: Node, target: Target) -> bool:
        return (target.cascades is not None and node.dtype.itemsize <= 4) or super().is_native(node, target)

    def decompose(self, *inputs: Node) -> Node:
        (x,) = inputs
        return apply(Reduce(self.fn, len(self.leading(x.shape))), _taps(x, self.window, self.fn))


@dataclass(frozen=True)
class ArgReduceWindow(Pooling):
    """The position of each window's first maximum or minimum, or of its first NaN, as in `flat_positions`."""

    fn: Fn

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(dtypes.int32, self.pooled_type(*inputs).shape)

    def decompose(self, *inputs: Node) -> Node:
        (x,) = inputs
        values, axis = _taps(x, self.window, self.fn), len(self.leading(x.shape))
        extremes = _for_each_tap(apply(Reduce(self.fn, axis), values), self.window)
        positions = apply(Broadcast(values.shape), _tap_positions(x.shape[axis:], self.window))
        return apply(Reduce(Fn.MIN, axis), positions_if_extreme(values, extremes, positions))


@dataclass(frozen=True)
class ScatterWindow(Pooling):
    """The transpose of pooling: adds each value to every element of its window in an image of zeros.

    With positions from `ArgReduceWindow` as a second operand, it adds each value only there, as XLA's
    select-and-scatter does.
    """

    image: Shape
    """The sizes of the result's last axes."""

    @property
    def sizes(self) -> Shape:
        return *super().sizes, *self.image

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        values, *positions = inputs
        pooled = self.pooled_type(values)
        if values.shape != pooled.shape or positions not in ([], [TensorType(dtypes.int32, values.shape)]):
            raise ProgramError(f"{self} cannot take {list(inputs)}")
        return TensorType(pooled.dtype, (*self.leading(values.shape), *self.image))

    def is_native(self, node: Node, target: Target) -> bool:
        return target.caches_loads and super().is_native(node, target)

    def decompose(self, *inputs: Node) -> Node:
        values, *positions = inputs
        columns = _for_each_tap(cast(values, dtypes.arithmetic_type(values.dtype)), self.window)
        if positions:
            columns = self.selected(columns, *positions)
        return col2im(columns, self.window, self.image)

    def selected(self, columns: Node, positions: Node) -> Node:
        """Sets to zero all but the tap that each position names."""
        own = apply(Broadcast(columns.shape), _tap_positions(self.image, self.window))
        return call(Fn.SELECT, call(Fn.EQ, own, _for_each_tap(positions, self.window)), columns, 0)


def flat_positions(image: Shape) -> Node:
    """The number of each element of an image, counted row by row."""
    return reshaped(cast(apply(Iota(0, 1, product(image))), dtypes.int32), *image)


def positions_if_extreme(values: Node, extremes: Node, positions: Node) -> Node:
    """The position of each value that is its window's extreme or NaN, and `NO_POSITION` for the others."""
    found = call(Fn.SELECT, call(Fn.EQ, values, extremes), positions, NO_POSITION)
    return call(Fn.SELECT, call(Fn.EQ, values, values), found, positions) if values.dtype in dtypes.FLOATS else found


def _taps(x: Node, window: WindowDims, fn: Fn) -> Node:
    return cast(im2col(x, window, identity(fn, x.dtype)), dtypes.arithmetic_type(x.dtype))


def _tap_positions(image: Shape, window: WindowDims) -> Node:
    return im2col(flat_positions(image), window, NO_POSITION)


def _for_each_tap(x: Node, window: WindowDims) -> Node:
    """Broadcasts [..., *counts] to [..., taps, *counts]."""
    leading = x.shape[: len(x.shape) - len(window)]
    shape = (*leading, prod(widths(window)), *counts(window))
    return apply(Broadcast(shape), reshaped(x, *leading, 1, *counts(window)))


@vjp(ReduceWindow)
def _reduce_window_vjp(op: ReduceWindow, node: Node, cotangent: Node) -> Gradients:
    """The gradient of a maximum goes to the first element that has it, as in PyTorch."""
    (x,) = node.inputs
    scatter = ScatterWindow(op.window, x.shape[len(op.leading(x.shape)) :])
    if op.fn is Fn.ADD:
        return (apply(scatter, cotangent),)
    return (apply(scatter, cotangent, apply(ArgReduceWindow(op.window, op.fn), x)),)


@vjp(ScatterWindow)
def _scatter_window_vjp(op: ScatterWindow, node: Node, cotangent: Node) -> Gradients:
    if len(node.inputs) == 1:
        return (apply(ReduceWindow(op.window, Fn.ADD), cotangent),)
    columns = op.selected(im2col(cotangent, op.window), node.inputs[1])
    return apply(Reduce(Fn.ADD, len(op.leading(node.shape))), columns), None
