"""Convolutions and matmuls, on floats and on bytes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tandem import functions as td
from tandem.compiler.composites.axes import narrow
from tandem.compiler.composites.quantized_arithmetic import rounded_product
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import constant_array, is_constant
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, ceil_div, vmax
from tandem.frontend.tensor import Tensor
from tandem.importers.quantization import Quantized, integer_convolution, integer_matmul
from tandem.importers.rearranging import depth_to_space
from tandem.nn.convolution import convolve, convolve_transposed
from tandem.nn.layers import linear
from tandem.nn.windows import Windows
from tandem.tflite.node import TfliteNode, operator, quantized
from tandem.tflite.operators.pooling import channels_first, channels_last, margins, strides, windows_of

_WEIGHT_ORDERS = {"CONV_2D": (0, 3, 1, 2), "CONV_3D": (4, 3, 0, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
"""For each convolution, the axes of its weights in the order [output, input, *taps]."""
_MOST_PHASES = 1024
"""The most pixels of a quantised transposed convolution's output for each pixel of its input."""


def _geometry(node: TfliteNode, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, list[Windows], int]:
    """A convolution's image and weights with their channels first, its windows and its groups.

    Zeros that a PAD has put around the image become the convolution's own padding.
    """
    weights, added = td.permute_dims(weights, _WEIGHT_ORDERS[node.operation.name]), None
    if (padding := node.paddings.get(x.node)) and padding[1][0] == padding[1][-1] == (0, 0):
        x, added = padding[0], padding[1][1:-1]
    windows = windows_of(node, x, weights.raw_shape[2:], added)
    return channels_first(x), weights, windows, int(x.raw_shape[-1]) // int(weights.raw_shape[1])


@operator(*_WEIGHT_ORDERS)
def _conv(node: TfliteNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    image, weights, windows, groups = _geometry(node, x, node.real(1, weights))
    return node.activated(channels_last(convolve(image, weights, _bias(bias, weights, 0), windows, groups)))


def _bias(bias: Tensor | None, weights: Tensor, axis: int) -> Tensor | None:
    return None if bias is None else td.reshape(bias, weights.raw_shape[axis])


def _factors(node: TfliteNode, image: int, axis: int) -> Array:
    """The factors from the sums of products to the output's steps. For uint8, two scales are multiplied in float32."""
    scales, _ = node.input(1).quantization(axis)
    params = node.input(image).params
    products = np.multiply(
        scales, params.scale, dtype=dtypes.float32 if params.dtype == dtypes.uint8 else dtypes.float64
    )
    return np.asarray(products.astype(np.float64) / node.output.params.scale)


def _with_zero(codes: Tensor, zero: Array | int) -> Quantized:
    return Quantized(codes, td.asarray(1.0), td.asarray(zero, codes.dtype))


def _biased(sums: Tensor, bias: Tensor | None, later: int) -> Tensor:
    """Adds a bias along the axis that has `later` axes after it."""
    if bias is None:
        return sums
    require(bias.dtype == dtypes.int32, f"its bias must be int32, not {bias.type}")
    return sums + td.reshape(bias, (sums.raw_shape[-1 - later],) + (1,) * later)


def _requantized_image(node: TfliteNode, sums: Tensor, bias: Tensor | None, factors: Array) -> Tensor:
    column = factors.reshape((-1, 1, 1) if factors.size > 1 else ())
    return channels_last(Tensor(node.result.requantized(_biased(sums, bias, 2).node, column)))


@quantized("CONV_2D", "DEPTHWISE_CONV_2D")
def _quantized_conv(node: TfliteNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    image, weights, windows, groups = _geometry(node, x, weights)
    axis = _WEIGHT_ORDERS[node.operation.name][0]
    operands = _with_zero(image, node.input(0).params.zero), _with_zero(weights, node.input(1).quantization(axis)[1])
    return _requantized_image(node, integer_convolution(*operands, windows, groups), bias, _factors(node, 0, axis))


def _crops(node: TfliteNode, shape: Tensor, weights: Tensor, x: Tensor) -> list[tuple[int, Size]]:
    """For each spatial axis of a transposed convolution, the first element of its result to keep, and how many."""
    require(x.ndim == weights.ndim == 4, f"it cannot take {x.type} and weights {weights.type}")
    columns = zip(node.sizes(shape)[1:-1], weights.raw_shape[1:3], strides(node, 2), strict=True)
    return [(int(margins(node, size, int(width), step)[0]), size) for size, width, step in columns]


@operator("TRANSPOSE_CONV")
def _transpose_conv(node: TfliteNode, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    steps, crops = strides(node, 2), _crops(node, shape, weights, x)
    cuts = [
        (first, int((count - 1) * step + width - first - size))
        for (first, size), count, width, step in zip(
            crops, x.raw_shape[1:3], weights.raw_shape[1:3], steps, strict=True
        )
    ]
    weights = td.permute_dims(node.real(1, weights), (3, 0, 1, 2))
    y = convolve_transposed(channels_first(x), weights, _bias(bias, weights, 1), steps, cuts, (1, 1), 1)
    return node.activated(channels_last(y))


def _subpixel_weights(weights: Array, zeros: Array, steps: Sequence[int]) -> Array:
    """Turns a transposed convolution's [output, *taps, input] into a plain one's [phase × output, input, *taps]."""
    outputs, height, width, inputs = weights.shape
    rows, columns = -(-height // steps[0]), -(-width // steps[1])
    whole = np.empty((outputs, rows * steps[0], columns * steps[1], inputs), weights.dtype)
    whole[:] = zeros.reshape(-1, 1, 1, 1)
    whole[:, :height, :width] = weights
    phases = whole.reshape(outputs, rows, steps[0], columns, steps[1], inputs)[:, ::-1, :, ::-1]
    return phases.transpose(2, 4, 0, 5, 1, 3).reshape(-1, inputs, rows, columns)


@quantized("TRANSPOSE_CONV")
def _quantized_transpose_conv(
    node: TfliteNode, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Imports TRANSPOSE_CONV as a sub-pixel convolution: one with outputs for each phase, and then depth-to-space."""
    steps, crops = strides(node, 2), _crops(node, shape, weights, x)
    require(is_constant(weights.node), "its weights must be constant")
    require((phases := prod(steps)) <= _MOST_PHASES, f"its stride of {list(steps)} is too large")
    zeros = node.input(1).quantization(0)[1]
    kernel = _subpixel_weights(constant_array(weights.node), zeros, steps)
    windows = []
    for (first, size), count, taps, step in zip(crops, x.raw_shape[1:3], kernel.shape[2:], steps, strict=True):
        padding = taps - 1 - first // step, ceil_div(first + size, step) - count
        windows.append(Windows.strided(count, taps, 1, padding))

    def per_phase(values: Array) -> Array:
        return np.tile(values, phases) if values.size > 1 else values

    image = _with_zero(channels_first(x), node.input(2).params.zero)
    sums = integer_convolution(image, _with_zero(td.asarray(kernel), per_phase(zeros)), windows, 1)
    if bias is not None:
        require(is_constant(bias.node), "its bias must be constant")
        bias = td.asarray(np.tile(constant_array(bias.node).reshape(-1), phases))
    y = depth_to_space(_requantized_image(node, sums, bias, per_phase(_factors(node, 2, 0))), steps)
    for axis, ((first, size), step) in enumerate(zip(crops, steps, strict=True), 1):
        y = Tensor(narrow(y.node, axis, first % step, size))
    return y


def _rows(node: TfliteNode, x: Tensor, weights: Tensor) -> Tensor:
    """The input of a fully connected layer, as a matrix unless the layer keeps its axes."""
    require(weights.ndim == 2 and not node["WeightsFormat"], "its weights must be a matrix in the default format")
    return x if node["KeepNumDims"] else td.reshape(x, (-1, weights.raw_shape[1]))


@operator("FULLY_CONNECTED")
def _fully_connected(node: TfliteNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return node.activated(linear(_rows(node, x, weights), node.real(1, weights), _bias(bias, weights, 0)))


@quantized("FULLY_CONNECTED")
def _quantized_fully_connected(node: TfliteNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Imports FULLY_CONNECTED, whose reference kernel alone multiplies its sums by their factor in float64."""
    x, params, (scales, zeros) = _rows(node, x, weights), node.input(0).params, node.input(1).quantization(0)
    matrix = td.flatten(x, 0, -2) if x.ndim > 1 else x[None]
    sums = _biased(integer_matmul(matrix, td.asarray(params.zero), weights.T, td.asarray(zeros)), bias, 0)
    middle: Array = np.zeros((), np.int64)
    spread = 255 * 255 * vmax(weights.raw_shape[1])
    if bias is not None and is_constant(bias.node):
        middle = constant_array(bias.node).astype(np.int64).reshape(-1)
    elif bias is not None:
        spread = 2**31
    factors = params.scale * scales.astype(np.float64) / node.output.params.scale
    codes = Tensor(rounded_product(sums.node, factors, node.result, (middle - spread, middle + spread)))
    return td.reshape(codes, (*x.raw_shape[:-1], weights.raw_shape[0]))


def _adjoints(node: TfliteNode, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.mT if node["AdjX"] else a, b.mT if node["AdjY"] else b


@operator("BATCH_MATMUL")
def _batch_matmul(node: TfliteNode, a: Tensor, b: Tensor) -> Tensor:
    return td.matmul(*_adjoints(node, a, node.real(1, b)))


@quantized("BATCH_MATMUL")
def _quantized_batch_matmul(node: TfliteNode, a: Tensor, b: Tensor) -> Tensor:
    (a, b), left, right = _adjoints(node, a, b), node.input(0).params, node.input(1).params
    sums = integer_matmul(a, td.asarray(left.zero), b, td.asarray(right.zero))
    if node.output.dtype == dtypes.int32:
        return sums
    factor = float(np.float32(left.scale) * np.float32(right.scale)) / node.result.scale
    return Tensor(node.result.requantized(sums.node, factor))
