"""Convolution layers and functions, which emit the graph's `Conv` and `ConvTranspose`."""

import math
from collections.abc import Sequence
from functools import partial

from tandem import functions as F
from tandem.compiler.composites.convolution import Conv, Convolution, ConvTranspose
from tandem.compiler.composites.window import WindowDim
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import positive_part, vmax
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import promoted
from tandem.functions.creation import TensorLike, build
from tandem.nn import init
from tandem.nn.layers import as_operand
from tandem.nn.module import Module
from tandem.nn.windows import PerAxis, Windows, per_axis, window_dims

__all__ = ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"]

_SPACES = {1: "length", 2: "height, width"}


def _operands(axes: int, x: TensorLike, weight: TensorLike, groups: int, *, transposed: bool) -> tuple[Tensor, Tensor]:
    weight = F.asarray(weight)
    x = as_operand(x, weight)
    require_convolvable(axes, x, weight, groups, transposed=transposed)
    x, weight = promoted(x, weight)
    return x, weight


def require_convolvable(axes: int, x: Tensor, weight: Tensor, groups: int, *, transposed: bool) -> None:
    require(weight.ndim == axes + 2, f"a {axes}-D convolution needs a weight with {axes + 2} axes, not {weight.type}")
    require(groups > 0 and weight.raw_shape[0] % groups == 0, f"{groups} groups do not divide the weight {weight.type}")
    channels = weight.raw_shape[0] if transposed else weight.raw_shape[1] * groups
    require(
        x.ndim - axes in (1, 2) and x.raw_shape[-axes - 1] == channels,
        f"this convolution takes [batch, {channels}, {_SPACES.get(axes, '...')}], not {x.type}",
    )


def _with_bias(y: Tensor, bias: TensorLike, axes: int) -> Tensor:
    return y if bias is None else y + F.reshape(bias, (-1,) + (1,) * axes)


def _convolve(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    x, weight = _operands(axes, x, weight, groups, transposed=False)
    widths = [int(size) for size in weight.raw_shape[2:]]
    steps, gaps = per_axis(stride, axes, "stride"), per_axis(dilation, axes, "dilation")
    if isinstance(padding, str):
        require(padding in ("same", "valid"), f"padding is 'same', 'valid' or a number, not {padding!r}")
        require(padding == "valid" or set(steps) == {1}, "padding='same' needs a stride of 1")
        totals = [gap * (width - 1) if padding == "same" else 0 for gap, width in zip(gaps, widths, strict=True)]
    else:
        totals = [2 * width for width in per_axis(padding, axes, "padding", 0)]
    margins = [(total // 2, total - total // 2) for total in totals]
    return convolve(
        x, weight, bias, list(map(Windows.strided, x.raw_shape[-axes:], widths, steps, margins, gaps)), groups
    )


def convolve(x: Tensor, weight: Tensor, bias: TensorLike, windows: Sequence[Windows], groups: int) -> Tensor:
    """A convolution over strided windows on the last axes."""
    x, weight = _operands(len(windows), x, weight, groups, transposed=False)
    window = window_dims(windows)
    assert window is not None, "a convolution's windows are strided"
    return _with_bias(F.astype(_in_groups(Conv(window), x, weight, groups), x.dtype), bias, len(windows))


def _in_groups(op: Convolution, x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Applies an operator to tensors whose groups lie along their channels. `x` need not have a batch axis."""
    if x.dtype == dtypes.bool_:
        x, weight = F.astype(x, dtypes.int8), F.astype(weight, dtypes.int8)
    batch = x.raw_shape[: -len(op.window) - 1]
    y = build(op, split_groups(x if batch else x[None], 1, groups), split_groups(weight, 0, groups))
    return F.reshape(y, (*batch, groups * y.raw_shape[2], *y.raw_shape[3:]))


def split_groups(x: Tensor, axis: int, groups: int) -> Tensor:
    """Replaces an axis of channels by two: the group, and the channel within it."""
    return F.reshape(x, (*x.raw_shape[:axis], groups, x.raw_shape[axis] // groups, *x.raw_shape[axis + 1 :]))


def _convolve_transposed(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    steps, gaps = per_axis(stride, axes, "stride"), per_axis(dilation, axes, "dilation")
    cuts, extras = per_axis(padding, axes, "padding", 0), per_axis(output_padding, axes, "output_padding", 0)
    fits = all(extra < max(step, gap) for extra, step, gap in zip(extras, steps, gaps, strict=True))
    require(fits, "output_padding must be less than the stride or the dilation")
    margins = [(cut, cut - extra) for cut, extra in zip(cuts, extras, strict=True)]
    return convolve_transposed(x, weight, bias, steps, margins, gaps, groups)


def convolve_transposed(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    steps: Sequence[int],
    cuts: Sequence[tuple[int, int]],
    gaps: Sequence[int],
    groups: int,
) -> Tensor:
    """A transposed convolution. `cuts` are cropped from the two ends of each axis, and a negative one adds zeros."""
    x, weight = _operands(axes := len(steps), x, weight, groups, transposed=True)
    window, sizes = [], []
    for count, width, step, gap, (before, after) in zip(
        x.raw_shape[-axes:], weight.raw_shape[2:], steps, gaps, cuts, strict=True
    ):
        window.append(dim := WindowDim(int(width), count, stride=step, dilation=gap, padding=before))
        require(vmax(dim.span) > before + after, f"a padding of {before} leaves nothing of an axis of {dim.span}")
        sizes.append(positive_part(dim.span - before - after))
    y = _in_groups(ConvTranspose(tuple(window), tuple(sizes)), x, weight, groups)
    return _with_bias(F.astype(y, x.dtype), bias, axes)


conv1d, conv2d = partial(_convolve, 1), partial(_convolve, 2)
conv_transpose1d, conv_transpose2d = partial(_convolve_transposed, 1), partial(_convolve_transposed, 2)


class _Convolution(Module):
    axes: int

    def _make_parameters(self, rows: int, columns: int, outputs: int, size: PerAxis, groups: int, bias: bool) -> None:
        require(groups > 0 and rows % groups == columns % groups == 0, f"{groups} groups must divide both channels")
        self.kernel_size, self.groups = per_axis(size, self.axes, "kernel_size"), groups
        fan_in = columns // groups * math.prod(self.kernel_size)
        self.weight = init.fan_in_uniform(fan_in, rows, columns // groups, *self.kernel_size)
        self.bias = init.fan_in_uniform(fan_in, outputs) if bias else None


class Conv1d(_Convolution):
    axes = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self._make_parameters(out_channels, in_channels, out_channels, kernel_size, groups, bias)

    def forward(self, x: TensorLike) -> Tensor:
        return _convolve(self.axes, x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv2d(Conv1d):
    axes = 2


class ConvTranspose1d(_Convolution):
    axes = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
    ) -> None:
        self.stride, self.padding, self.output_padding, self.dilation = stride, padding, output_padding, dilation
        self._make_parameters(in_channels, out_channels, out_channels, kernel_size, groups, bias)

    def forward(self, x: TensorLike) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _convolve_transposed(self.axes, x, self.weight, self.bias, *geometry)


class ConvTranspose2d(ConvTranspose1d):
    axes = 2
