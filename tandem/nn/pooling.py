"""Pooling layers and functions. Strided windows emit the graph's `ReduceWindow`, and others are gathered."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, Literal

from tandem import functions as F
from tandem import random
from tandem.compiler.composites.reduce_window import NO_POSITION, ArgReduceWindow, ReduceWindow
from tandem.compiler.composites.window import WindowDims
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, product
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import promoted
from tandem.functions.creation import TensorLike, build
from tandem.functions.custom import with_gradient
from tandem.nn.module import Stateless
from tandem.nn.windows import PerAxis, Windows, patches, per_axis, window_dims

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AvgPool1d", "AvgPool2d",
    "FractionalMaxPool2d", "MaxPool1d", "MaxPool2d",
]  # fmt: skip


def pool(x: TensorLike, windows: Sequence[Windows], reduction: Literal["max", "mean", "padded_mean"]) -> Tensor:
    """Reduces windows on the last axes. The gradient of a maximum goes to the first element that has it."""
    require(reduction in ("max", "mean", "padded_mean"), f"{reduction!r} is not a way to pool")
    if reduction == "max":
        return _window_maxima(F.asarray(x), windows)
    (x,) = promoted(x, real=True)
    return F.astype(window_sums(x, windows) / window_sizes(x, windows, padded=reduction != "mean"), x.dtype)


def sliding(x: Tensor, windows: Sequence[Windows]) -> WindowDims | None:
    """The windows for `ReduceWindow`. None if they are irregular, or are the one window of a plain reduction."""
    is_global = all(
        (w.count, w.width, w.dilation) == (1, n, 1) for w, n in zip(windows, x.raw_shape[-len(windows) :], strict=True)
    )
    return None if is_global else window_dims(windows)


def _as_number(x: Tensor) -> Tensor:
    return F.astype(x, dtypes.int8) if x.dtype == dtypes.bool_ else x


def window_sums(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    """The sum of each window. Floats are summed in the type of arithmetic, and integers in 64 bits."""
    if x.dtype in dtypes.FLOATS and (window := sliding(x, windows)):
        return build(ReduceWindow(window, Fn.ADD), x)
    return F.sum(patches(F.astype(x, dtypes.arithmetic_type(x.dtype)), windows), -len(windows) - 1)


def _window_maxima(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    if window := sliding(x, windows):
        return F.astype(build(ReduceWindow(window, Fn.MAX), _as_number(x)), x.dtype)
    values, axis = patches(x, windows, identity(Fn.MAX, x.dtype)), -len(windows) - 1

    def gradient(cotangent: Tensor, _: Tensor, values: Tensor) -> Tensor:
        taps = F.reshape(F.arange(values.raw_shape[axis]), (values.raw_shape[axis],) + (1,) * len(windows))
        return F.where(taps == F.argmax(values, axis, keepdims=True), F.expand_dims(cotangent, axis), 0)

    return with_gradient(F.max(values, axis), gradient, values)


def window_argmax(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    """Where in its image, counted row by row, each window first has its maximum or a NaN."""
    if window := sliding(x, windows):
        return F.astype(build(ArgReduceWindow(window, Fn.MAX), _as_number(x)), dtypes.int64)
    image, axis = x.raw_shape[-len(windows) :], -len(windows) - 1
    values = patches(x, windows, identity(Fn.MAX, x.dtype))
    positions = patches(F.reshape(F.arange(product(image)), image), windows, NO_POSITION)
    found = (values == F.max(values, axis, keepdims=True)) | F.isnan(values)
    return F.min(F.where(found, positions, NO_POSITION), axis)


def window_sizes(x: Tensor, windows: Sequence[Windows], *, padded: bool) -> Tensor:
    """The number of elements in each window, with its padding or without."""
    sizes = [None] * len(windows) if padded else x.raw_shape[-len(windows) :]
    elements = F.ones((), "int64")
    for i, (along, size) in enumerate(zip(windows, sizes, strict=True)):
        elements = elements * along.lengths(size)[(..., *[None] * i, slice(None), *[None] * (len(windows) - 1 - i))]
    return elements


def _sizes(x: TensorLike, axes: int) -> tuple[Size, ...]:
    shape = F.asarray(x).raw_shape
    require(len(shape) - axes in (1, 2), f"{axes}-D pooling takes [batch, channels] and {axes} more, not {list(shape)}")
    return shape[-axes:]


def _strided(
    axes: int, x: TensorLike, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, ceil: bool
) -> list[Windows]:
    widths, margins = per_axis(size, axes, "kernel_size"), per_axis(padding, axes, "padding", 0)
    steps, gaps = per_axis(size if stride is None else stride, axes, "stride"), per_axis(dilation, axes, "dilation")
    require(all(2 * a <= b for a, b in zip(margins, widths, strict=True)), "padding is at most half of kernel_size")
    pairs = zip(margins, margins, strict=True)
    return list(map(partial(Windows.strided, ceil_mode=ceil), _sizes(x, axes), widths, steps, pairs, gaps))


def _max_pool(
    axes: int,
    x: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    ceil_mode: bool = False,
) -> Tensor:
    return pool(x, _strided(axes, x, kernel_size, stride, padding, dilation, ceil_mode), "max")


def _avg_pool(
    axes: int,
    x: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    windows = _strided(axes, x, kernel_size, stride, padding, 1, ceil_mode)
    return pool(x, windows, "padded_mean" if count_include_pad else "mean")


def _adaptive_pool(reduction: Literal["max", "mean"], axes: int, x: TensorLike, output_size: Any) -> Tensor:
    """Adaptive pooling. An output size of None leaves its axis as it is."""
    counts = list(output_size) if isinstance(output_size, Iterable) else [output_size] * axes
    per_axis([1 if count is None else count for count in counts], axes, "output_size")
    pairs = zip(_sizes(x, axes), counts * (axes // len(counts)), strict=True)
    return pool(x, [Windows.adaptive(size, size if count is None else count) for size, count in pairs], reduction)


def fractional_max_pool2d(
    x: TensorLike,
    kernel_size: PerAxis,
    output_size: PerAxis | None = None,
    output_ratio: float | Sequence[float] | None = None,
    *,
    _random_samples: TensorLike = None,
) -> Tensor:
    """Fractional max pooling, with windows for each channel of each image. The samples are for width, then height."""
    x, sizes = F.asarray(x), _sizes(x, 2)
    require((output_size is None) != (output_ratio is None), "give either output_size or output_ratio")
    if output_ratio is None:
        counts: Sequence[Size] = per_axis(output_size or 0, 2, "output_size")
    else:
        ratios = list(output_ratio) if isinstance(output_ratio, Iterable) else [output_ratio] * 2
        require(len(ratios) == 2 and all(0 < r < 1 for r in ratios), f"output_ratio is between 0 and 1, not {ratios}")
        shares = (Fraction(ratio).limit_denominator(1000) for ratio in ratios)
        counts = [size * share.numerator // share.denominator for size, share in zip(sizes, shares, strict=True)]
    shape = (*x.raw_shape[:-2], 2)
    samples = random.uniform(shape) if _random_samples is None else F.reshape(_random_samples, shape)
    widths = per_axis(kernel_size, 2, "kernel_size")
    return pool(x, list(map(Windows.fractional, sizes, widths, counts, F.unstack(samples, axis=-1)[::-1])), "max")


max_pool1d, max_pool2d = partial(_max_pool, 1), partial(_max_pool, 2)
avg_pool1d, avg_pool2d = partial(_avg_pool, 1), partial(_avg_pool, 2)
adaptive_max_pool1d, adaptive_max_pool2d = partial(_adaptive_pool, "max", 1), partial(_adaptive_pool, "max", 2)
adaptive_avg_pool1d, adaptive_avg_pool2d = partial(_adaptive_pool, "mean", 1), partial(_adaptive_pool, "mean", 2)


class MaxPool1d(Stateless, of=max_pool1d): ...


class MaxPool2d(Stateless, of=max_pool2d): ...


class AvgPool1d(Stateless, of=avg_pool1d): ...


class AvgPool2d(Stateless, of=avg_pool2d): ...


class AdaptiveMaxPool1d(Stateless, of=adaptive_max_pool1d): ...


class AdaptiveMaxPool2d(Stateless, of=adaptive_max_pool2d): ...


class AdaptiveAvgPool1d(Stateless, of=adaptive_avg_pool1d): ...


class AdaptiveAvgPool2d(Stateless, of=adaptive_avg_pool2d): ...


class FractionalMaxPool2d(Stateless, of=fractional_max_pool2d): ...
