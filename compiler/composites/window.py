"""Sliding windows, which convolution and pooling share: their geometry, im2col, and its transpose col2im."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import TypeAlias

import numpy as np

from tandem.compiler.ir.builders import overlap_add, permuted, reshaped
from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Shape, Slice, Update, Window, replace_axis
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, positive_part, vmax
from tandem.compiler.target import Target


@dataclass(frozen=True)
class WindowDim:
    """The windows along one axis. Tap k of window i reads `i * stride + k * dilation - padding`, if that exists."""

    width: int
    count: Size
    stride: int = 1
    dilation: int = 1
    padding: Size = 0
    """The padding before the axis. A negative number skips elements, and a dynamic size is never negative."""

    @property
    def span(self) -> Size:
        """The distance from the first window's first tap to just past the last window's last."""
        return positive_part((self.count - 1) * self.stride + (self.width - 1) * self.dilation + 1)

    @property
    def tiles(self) -> bool:
        """Whether the windows lie end to end."""
        return self.stride == self.width and self.dilation == 1

    def is_padded(self, size: Size) -> bool:
        """Whether a tap may fall outside an axis of this size."""
        return vmax(self.padding) > 0 or vmax(self.span - self.padding - size) > 0


WindowDims: TypeAlias = tuple[WindowDim, ...]
"""The windows along each of a tensor's last axes."""


def widths(window: WindowDims) -> tuple[int, ...]:
    return tuple(dim.width for dim in window)


def counts(window: WindowDims) -> Shape:
    return tuple(dim.count for dim in window)


def window_sizes(window: WindowDims) -> Shape:
    """The sizes among the windows' parameters."""
    return *counts(window), *(dim.padding for dim in window)


def shifted(x: Node, axis: int, start: Size, length: Size, fill: Array | float = 0) -> Node:
    """`length` elements of an axis from `start` on. Those outside the axis are `fill`."""
    before, after = positive_part(-start), positive_part(start + length - x.shape[axis])
    if (before, after) != (0, 0):
        room = filled(np.array(fill, x.dtype), replace_axis(x.shape, axis, before + x.shape[axis] + after))
        x = apply(Update.along(axis, len(x.shape), before), room, x)
    return apply(Slice(axis, start + before, 1, length), x)


def unfolded(x: Node, axis: int, dim: WindowDim, fill: Array | float = 0) -> Node:
    """Replaces an axis by two: the tap, and the window."""
    if dim.tiles:  # As a reshape, the gradient is a view too.
        x = shifted(x, axis, -dim.padding, dim.count * dim.width, fill)
        return _swapped(reshaped(x, *replace_axis(x.shape, axis, dim.count, dim.width)), axis)
    x = shifted(x, axis, -dim.padding, dim.span, fill)
    return apply(Window(axis, dim.width, dim.dilation, dim.count, dim.stride), x)


def im2col(x: Node, window: WindowDims, fill: Array | float = 0) -> Node:
    """Turns [..., *sizes] into [..., taps, *counts]."""
    first = len(x.shape) - len(window)
    for axis, dim in reversed(list(enumerate(window, first))):
        x = unfolded(x, axis, dim, fill)
    x = permuted(x, *range(first), *range(first, len(x.shape), 2), *range(first + 1, len(x.shape), 2))
    return reshaped(x, *x.shape[:first], prod(widths(window)), *counts(window))


def col2im(columns: Node, window: WindowDims, sizes: Sequence[Size]) -> Node:
    """Turns [..., taps, *counts] into [..., *sizes], by adding each element where `im2col` would read it."""
    first = len(columns.shape) - len(window) - 1
    x = reshaped(columns, *columns.shape[:first], *widths(window), *counts(window))
    x = permuted(x, *range(first), *(first + i + half for i in range(len(window)) for half in (0, len(window))))
    for axis, (dim, size) in enumerate(zip(window, sizes, strict=True), first):
        if dim.tiles:
            x = reshaped(_swapped(x, axis), *x.shape[:axis], dim.count * dim.width, *x.shape[axis + 2 :])
        else:
            op = Window(axis, dim.width, dim.dilation, dim.count, dim.stride)
            x = overlap_add(x, op, maximum(dim.span, dim.padding + size))
        x = shifted(x, axis, dim.padding, size)
    return x


def phases(dim: WindowDim, size: Size, axis: int) -> Iterator[tuple[int, Slice, WindowDim]]:
    """Splits a transposed convolution along one axis into ordinary ones.

    For each phase that some tap reaches, it gives the first element, those taps in reverse, and the windows.
    """
    common, padding = gcd(dim.stride, dim.dilation), int(dim.padding)
    for start in range(min(dim.stride, vmax(size))):
        if taps := [k for k in range(dim.width) if (start + padding - k * dim.dilation) % dim.stride == 0]:
            count = positive_part(ceil_div(size - start, dim.stride))
            before = (taps[-1] * dim.dilation - start - padding) // dim.stride
            flipped = Slice(axis, taps[-1], -dim.stride // common, len(taps))
            yield start, flipped, WindowDim(len(taps), count, dilation=dim.dilation // common, padding=before)


def _swapped(x: Node, axis: int) -> Node:
    return permuted(x, *range(axis), axis + 1, axis, *range(axis + 2, len(x.shape)))


def reads_in_place(target: Target, windows: Shape) -> bool:
    """Whether the target reads windows of this shape from the image itself, and stores no im2col buffer."""
    return target.convolves and 0 not in windows and (prod(map(vmax, windows)) >= target.least_windows)
