"""The windows along one axis that convolution and pooling work on: strided, adaptive or fractional."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tandem import functions as F
from tandem.compiler.composites.window import WindowDim, WindowDims, unfolded
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.primitives import replace_axis, require
from tandem.compiler.ir.symbolic import Size, ceil_div, exact_quotient, maximum, minimum, positive_part, product, vmax
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike

PerAxis: TypeAlias = int | Sequence[int]


def per_axis(value: PerAxis, axes: int, name: str, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Iterable) else (value,)
    valid = len(values) in (1, axes) and all(isinstance(x, int | np.integer) and x >= least for x in values)
    require(valid, f"{name} must be an integer of at least {least}, or {axes} of them, not {value!r}")
    return tuple(map(int, values * (axes // len(values))))


@dataclass(frozen=True)
class Windows:
    """Element k of window i is `starts[i] + k * dilation`, if that is in the axis and before `ends[i]`."""

    width: Size
    count: Size
    starts: Tensor
    """The first element of each window. Leading axes, if it has any, are those of the tensor with the windows."""
    ends: TensorLike
    dilation: int = 1
    spacing: tuple[Size, Size] | None = None
    """The first start and the stride, if the starts are evenly spaced."""

    @staticmethod
    def strided(
        size: Size, width: int, step: int, padding: tuple[Size, Size], dilation: int = 1, ceil_mode: bool = False
    ) -> Windows:
        size, width, padding = unwrap(size), unwrap(width), unwrap(padding)
        before, after = padding
        slack = size + before + after - dilation * (width - 1) - 1
        # In ceil mode the last window may overhang, but it does not start in the padding after the axis.
        count = ceil_div(minimum(slack + step, size + before), step) if ceil_mode else slack // step + 1
        require(vmax(count) > 0, f"a window of {width} with dilation {dilation} does not fit an axis of {size}")
        starts = F.arange(count := positive_part(count)) * step - before
        return Windows(width, count, starts, size + after, dilation, (-before, step))

    @staticmethod
    def adaptive(size: Size, count: Size) -> Windows:
        """Windows that cover the axis, and are as even as they can be."""
        size, count = unwrap(size), unwrap(count)
        numbers, width = F.arange(count), exact_quotient(size, count)
        starts, ends = numbers * size // count, ((numbers + 1) * size + (count - 1)) // count
        if width is not None:
            return Windows(width, count, starts, ends, spacing=(0, width))
        return Windows(minimum(size // count + 2, size), count, starts, ends)

    @staticmethod
    def fractional(size: Size, width: int, count: Size, samples: Tensor) -> Windows:
        """Windows spread from one end of the axis to the other, in a way that a sample from [0, 1) picks."""
        size, width, count = unwrap(size), unwrap(width), unwrap(count)
        require(vmax(size - width - count + 1) >= 0, f"{count} windows of {width} do not fit an axis of {size}")
        numbers, samples = F.arange(count), samples[..., None]
        step = F.asarray(size - width, samples.dtype) / maximum(count - 1, 1)
        starts = F.astype(F.floor((numbers + samples) * step) - F.floor(samples * step), numbers.dtype)
        return Windows(width, count, F.where(numbers == count - 1, size - width, starts), size)

    @property
    def positions(self) -> Tensor:
        return self.starts[..., None, :] + F.arange(self.width)[:, None] * self.dilation

    def lengths(self, size: Size | None = None) -> Tensor:
        """How many elements each window has: with its padding, or within an axis of this size."""
        ends = self.ends if size is None else F.minimum(self.ends, size)
        first = 0 if size is None else F.maximum(-(self.starts // self.dilation), 0)
        return F.maximum(F.minimum(-((self.starts - ends) // self.dilation), self.width) - first, 0)

    @property
    def dim(self) -> WindowDim | None:
        """The windows as the graph's operators take them, if they have a fixed width and stride."""
        if self.spacing is None or not isinstance(self.width, int) or not isinstance(stride := self.spacing[1], int):
            return None
        return WindowDim(self.width, self.count, stride, self.dilation, padding=-self.spacing[0])

    def take(self, x: Tensor, axis: int, fill: Array | float) -> Tensor:
        """Replaces an axis by two: the tap, and the window."""
        if self.dim is not None:
            return Tensor(unfolded(x.node, axis, self.dim, fill))
        if self.spacing is None:
            return self._looked_up(x, axis, fill, (1,) * (x.ndim - 1 - axis))
        return F.swapaxes(F.reshape(x, replace_axis(x.raw_shape, axis, self.count, self.width)), axis, axis + 1)

    def _looked_up(self, x: Tensor, axis: int, fill: Array | float, later: tuple[int, ...]) -> Tensor:
        positions = self.positions
        places, leading = F.minimum(positions, x.raw_shape[axis] - 1), positions.raw_shape[:-2]
        leading += (1,) * (axis - len(leading))
        if positions.ndim == 2:
            found = F.take(x, places, axis)
        else:
            found = F.take_along_axis(x, F.reshape(places, (*leading, self.width * self.count, *later)), axis)
            found = F.reshape(found, replace_axis(x.raw_shape, axis, self.width, self.count))
        return F.where(F.reshape(positions < self.ends, (*leading, self.width, self.count, *later)), found, fill)


def window_dims(windows: Sequence[Windows]) -> WindowDims | None:
    """None unless the windows along every axis have a fixed width and stride."""
    dims = tuple(along.dim for along in windows if along.dim is not None)
    return dims if len(dims) == len(windows) else None


def patches(x: Tensor, windows: Sequence[Windows], fill: Array | float = 0) -> Tensor:
    """im2col for any windows on the last axes: turns [..., *sizes] into [..., taps, *counts]."""
    first = x.ndim - len(windows)
    for axis, along in reversed(list(enumerate(windows, first))):
        x = along.take(x, axis, fill)
    x = F.permute_dims(x, [*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)])
    return F.reshape(x, (*x.raw_shape[:first], product(w.width for w in windows), *(w.count for w in windows)))
