"""The windows along one axis that convolutions and pooling work on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tandem import functions as F
from tandem.compiler.ir.primitives import Slice, Window, replace_axis, require
from tandem.compiler.ir.symbolic import Size, ceil_div, exact_quotient, maximum, minimum, positive_part, product, vmax
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, build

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
    """Leading axes, if it has any, are those of the tensor that the windows are taken from."""
    ends: TensorLike
    dilation: int = 1
    spacing: tuple[Size, Size] | None = None
    """The first start and the step, if the starts are evenly spaced. The windows are then a view."""

    @staticmethod
    def strided(
        size: Size, width: int, step: int, padding: tuple[Size, Size], dilation: int = 1, ceil_mode: bool = False
    ) -> Windows:
        before, after = padding
        slack = size + before + after - dilation * (width - 1) - 1
        count = minimum(ceil_div(slack, step) + 1, ceil_div(size + before, step)) if ceil_mode else slack // step + 1
        require(vmax(count) > 0, f"a window of {width} with dilation {dilation} does not fit an axis of {size}")
        starts = F.arange(count := positive_part(count)) * step - before
        return Windows(width, count, starts, size + after, dilation, (-before, step))

    @staticmethod
    def adaptive(size: Size, count: Size) -> Windows:
        """As even as they can be, and covering the axis."""
        numbers, width = F.arange(count), exact_quotient(size, count)
        starts, ends = numbers * size // count, ((numbers + 1) * size + (count - 1)) // count
        if width is not None:
            return Windows(width, count, starts, ends, spacing=(0, width))
        return Windows(minimum(size // count + 2, size), count, starts, ends)

    @staticmethod
    def fractional(size: Size, width: int, count: Size, samples: Tensor) -> Windows:
        """Spread from one end of the axis to the other, in a way that a sample from [0, 1) picks."""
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
        within = self.positions < self.ends
        return F.sum(within if size is None else within & (self.positions >= 0) & (self.positions < size), -2)

    def take(self, x: Tensor, axis: int, fill: TensorLike) -> Tensor:
        """The axis as two: the place in a window, and the window."""
        size, later = x.shape[axis], (1,) * (x.ndim - 1 - axis)
        if self.spacing is None:
            return self._looked_up(x, axis, fill, later)
        first, step = self.spacing
        span = positive_part((self.count - 1) * step + (self.width - 1) * self.dilation + 1)
        if (widths := (-first, positive_part(first + span - size))) != (0, 0):
            x = F.pad(x, [widths if i == axis else (0, 0) for i in range(x.ndim)], fill)
        if step == self.width and self.dilation == 1:  # They tile the axis, so the gradient is a view too.
            tiled = build(Slice(axis, 0, 1, self.count * step), x)
            return F.swapaxes(F.reshape(tiled, replace_axis(x.shape, axis, self.count, step)), axis, axis + 1)
        return build(Window(axis, int(self.width), self.dilation, self.count, int(step)), x)

    def _looked_up(self, x: Tensor, axis: int, fill: TensorLike, later: tuple[int, ...]) -> Tensor:
        positions = self.positions
        places, leading = F.minimum(positions, x.shape[axis] - 1), positions.shape[:-2]
        leading += (1,) * (axis - len(leading))
        if positions.ndim == 2:
            found = F.take(x, places, axis)
        else:
            found = F.take_along_axis(x, F.reshape(places, (*leading, self.width * self.count, *later)), axis)
            found = F.reshape(found, replace_axis(x.shape, axis, self.width, self.count))
        return F.where(F.reshape(positions < self.ends, (*leading, self.width, self.count, *later)), found, fill)


def patches(x: Tensor, windows: Sequence[Windows], fill: TensorLike = 0) -> Tensor:
    """For windows on the last axes: the other axes, then the place in a window as one axis, then the windows."""
    first = x.ndim - len(windows)
    for axis, along in reversed(list(enumerate(windows, first))):
        x = along.take(x, axis, fill)
    x = F.permute_dims(x, [*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)])
    return F.reshape(x, (*x.shape[:first], product(w.width for w in windows), *(w.count for w in windows)))
