"""Convolutions, pooling, norms and grid sampling, with their gradients. PyTorch leaves these operators whole."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tandem import functions as td
from tandem.compiler.composites.convolution import Conv, ConvTranspose, ConvWeightGradient
from tandem.compiler.composites.reduce_window import ScatterWindow
from tandem.compiler.composites.resize import LINEAR, cubic
from tandem.compiler.composites.window import WindowDim
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import TensorType
from tandem.compiler.ir.symbolic import Size
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.autodiff import grad
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import truncated_quotient
from tandem.functions.creation import build
from tandem.importers import sampling, spatial
from tandem.nn import functional
from tandem.nn.convolution import convolve, convolve_transposed, split_groups
from tandem.nn.pooling import sliding, window_argmax, window_sizes, window_sums
from tandem.nn.windows import Windows, per_axis
from tandem.torch.table import OPERATORS, Operator, operator


def pulled_back(function: Callable[..., Tensor], cotangent: Tensor, *inputs: Tensor) -> list[Tensor]:
    def weighted(inputs: Sequence[Tensor]) -> Tensor:
        return td.sum(function(*inputs) * cotangent)

    return list(grad(weighted)(list(inputs)))


@operator("convolution")
def _convolution(out: TensorType, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    strides, padding, dilation, transposed, extras, groups = geometry
    steps, pads, gaps, extras = (
        per_axis(y, weight.ndim - 2, "its geometry", 0) for y in (strides, padding, dilation, extras)
    )
    if transposed:
        cuts = [(pad, pad - extra) for pad, extra in zip(pads, extras, strict=True)]
        return convolve_transposed(x, weight, bias, steps, cuts, gaps, groups)
    margins, widths = zip(pads, pads, strict=True), map(int, weight.raw_shape[2:])
    return convolve(x, weight, bias, list(map(Windows.strided, x.raw_shape[2:], widths, steps, margins, gaps)), groups)


@operator("convolution_backward")
def _convolution_backward(
    out: TensorType, cotangent: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any
) -> list[Tensor]:
    """A transposed convolution's operand is a plain one's result, and its cotangent is the image."""
    strides, padding, dilation, transposed, _, groups, _ = rest
    image, result = (split_groups(y, 1, groups) for y in ((cotangent, x) if transposed else (x, cotangent)))
    geometry = (per_axis(y, weight.ndim - 2, "its geometry", 0) for y in (strides, dilation, padding))
    window, weights = (
        tuple(map(WindowDim, map(int, weight.raw_shape[2:]), result.raw_shape[3:], *geometry)),
        split_groups(weight, 0, groups),
    )
    if transposed:
        data_gradient = build(Conv(window), image, weights)
    else:
        data_gradient = build(ConvTranspose(window, image.raw_shape[3:]), result, weights)
    return [
        td.reshape(data_gradient, (x.raw_shape[0], x.raw_shape[1], *data_gradient.raw_shape[3:])),
        td.reshape(build(ConvWeightGradient(window), image, result), weight.raw_shape),
        td.sum(cotangent, [0, *range(2, cotangent.ndim)]),
    ]


def _windows(axes: int, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[Windows]:
    widths, steps, pads, gaps = (
        per_axis(y, axes, "its geometry", 0) for y in (size, stride or size, padding, dilation)
    )
    return list(
        map(
            partial(Windows.strided, ceil_mode=ceil),
            x.raw_shape[-axes:],
            widths,
            steps,
            zip(pads, pads, strict=True),
            gaps,
        )
    )


def _adaptive(x: Tensor, counts: Sequence[Size]) -> list[Windows]:
    return list(map(Windows.adaptive, x.raw_shape[-len(counts) :], counts))


def _maxima(x: Tensor, windows: Sequence[Windows]) -> list[Tensor]:
    return [functional.pool(x, windows, "max"), window_argmax(x, windows)]


def _average(
    axes: int, x: Tensor, size: Any, stride: Any, padding: Any, ceil: bool, padded: bool, divisor: Any
) -> Tensor:
    windows = _windows(axes, x, size, stride, padding, 1, ceil)
    if divisor is not None:
        divide = td.divide if x.dtype in dtypes.FLOATS else truncated_quotient
        return divide(window_sums(x, windows), divisor)
    if x.dtype in dtypes.FLOATS:
        return functional.pool(x, windows, "padded_mean" if padded else "mean")
    return truncated_quotient(window_sums(x, windows), window_sizes(x, windows, padded=padded))


def _max_pool_gradient(cotangent: Tensor, x: Tensor, positions: Tensor, windows: Sequence[Windows]) -> Tensor:
    if window := sliding(x, windows):
        return build(ScatterWindow(window, x.raw_shape[-len(window) :]), cotangent, td.astype(positions, dtypes.int32))
    images, positions, cotangent = (td.flatten(y, -len(windows)) for y in (td.zeros_like(x), positions, cotangent))
    return td.reshape(td.scatter_add(images, -1, positions, cotangent), x.raw_shape)


def _pooling(axes: int) -> dict[str, Operator]:
    def adaptive_mean(x: Tensor, counts: Sequence[Size]) -> Tensor:
        return functional.pool(x, _adaptive(x, counts), "mean")

    return {
        f"_adaptive_avg_pool{axes}d": lambda out, x, counts: adaptive_mean(x, out.shape[-axes:]),
        f"_adaptive_avg_pool{axes}d_backward": lambda out, g, x: pulled_back(
            lambda x: adaptive_mean(x, unwrap(g.shape)[-axes:]), g, x
        ),
        f"adaptive_max_pool{axes}d": lambda out, x, counts: _maxima(x, _adaptive(x, out.shape[-axes:])),
        f"adaptive_max_pool{axes}d_backward": lambda out, g, x, positions: _max_pool_gradient(
            g, x, positions, _adaptive(x, unwrap(g.shape)[-axes:])
        ),
        f"avg_pool{axes}d": lambda out, x, *geometry: _average(axes, x, *geometry),
        f"avg_pool{axes}d_backward": lambda out, g, x, *geometry: pulled_back(
            lambda x: _average(axes, x, *geometry), g, x
        ),
        f"max_pool{axes}d_with_indices": lambda out, x, *geometry: _maxima(x, _windows(axes, x, *geometry)),
        f"max_pool{axes}d_with_indices_backward": lambda out, g, x, *rest: _max_pool_gradient(
            g, x, rest[-1], _windows(axes, x, *rest[:-1])
        ),
    }


@operator("native_layer_norm")
def _layer_norm(out: TensorType, x: Tensor, shape: Sequence[Size], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    mean, variance = spatial.moments(x, axes := range(-len(shape), 0))
    return [td.layer_norm(x, weight, bias, axis=axes, eps=eps), mean, td.rsqrt(variance + eps)]


@operator("native_group_norm")
def _group_norm(out: TensorType, x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    *_, groups, eps = rest
    mean, variance = spatial.group_moments(x, groups)
    return [spatial.group_norm(x, groups, weight, bias, eps), mean, td.rsqrt(variance + eps)]


@operator("_weight_norm_interface_backward")
def _weight_norm_backward(out: TensorType, cotangent: Tensor, v: Tensor, g: Tensor, _: Any, axis: int) -> list[Tensor]:
    others = [i for i in range(v.ndim) if i != axis % v.ndim]
    return pulled_back(lambda v, g: v * g * td.rsqrt(td.sum(v * v, others, keepdims=True)), cotangent, v, g)


def _grid_sample(x: Tensor, grid: Tensor, kind: int, padding: int, corners: bool) -> Tensor:
    kernel = (LINEAR, None, cubic())[kind]
    return sampling.grid_sample(x, grid, kernel, ("zeros", "border", "reflection")[padding], corners=corners)


@operator(*(f"replication_pad{axes}d_backward" for axes in (1, 2, 3)))
def _replication_backward(out: TensorType, cotangent: Tensor, x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    return pulled_back(lambda x: OPERATORS["replication_pad1d"](out, x, widths), cotangent, x)


for _axes in (2, 3):
    OPERATORS.update(_pooling(_axes))
    OPERATORS[f"grid_sampler_{_axes}d"] = lambda out, *arguments: _grid_sample(*arguments)
    OPERATORS[f"grid_sampler_{_axes}d_backward"] = lambda out, g, x, grid, *rest: pulled_back(
        lambda x, grid: _grid_sample(x, grid, *rest[:3]), g, x, grid
    )
