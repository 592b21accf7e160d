"""Matmuls and convolutions, and the quantisation that lets them run on integers."""

import onnx

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.functions.shapes import as_axis
from tandem.importers import spatial
from tandem.importers.integers import scaled_by
from tandem.importers.quantization import Quantized, integer_convolution, integer_matmul, quantize
from tandem.nn.convolution import convolve
from tandem.onnx.node import OPERATORS, OnnxNode, element_type, operator
from tandem.onnx.operators.networks import windows_of


def _along_axis(node: OnnxNode, values: Tensor | None, x: Tensor) -> Tensor:
    """A scale or a zero point, which is one number, one for each index of an axis, or one for each block of it."""
    if values is None or values.raw_size == 1:
        return td.asarray(0) if values is None else td.reshape(values, ())
    axis = as_axis(node.get("axis", 1), x.ndim)
    if block := node.get("block_size"):
        return td.take(values, td.arange(x.raw_shape[axis]) // block, axis)
    return td.reshape(values, values.raw_shape + (1,) * (x.ndim - 1 - axis))


@operator("QuantizeLinear")
def _quantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = (
        element_type(node.get("output_dtype") or onnx.TensorProto.UINT8, "its result") if zero is None else zero.dtype
    )
    precision = element_type(node.get("precision"), "its division") if node.get("precision") else scale.dtype
    real = td.astype(x, precision if precision in dtypes.FLOATS else dtypes.float32)
    return quantize(real, _along_axis(node, scale, x), _along_axis(node, zero, x), dtype)


@operator("DequantizeLinear")
def _dequantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = element_type(node.get("output_dtype"), "its result") if node.get("output_dtype") else scale.dtype
    return td.astype(_quantized(node, x, scale, zero).dequantize(), dtype)


def _quantized(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Quantized:
    return Quantized(x, _along_axis(node, scale, x), _along_axis(node, zero, x))


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode, x: Tensor) -> list[Tensor]:
    low, high = td.minimum(td.min(x), 0), td.maximum(td.max(x), 0)
    scale = td.where(high == low, 1, (high - low) / 255)
    zero = quantize(-low, scale, 0, dtypes.uint8)
    return [quantize(x, scale, zero, dtypes.uint8), scale, zero]


def _operand(codes: Tensor, scale: TensorLike, zero: TensorLike, later: int = 0) -> Quantized:
    """Shapes a scale and a zero point to broadcast. A vector of them lies along the axis with `later` axes after it."""

    def shaped(values: TensorLike) -> Tensor:
        x = td.asarray(0 if values is None else values)
        if x.raw_size == 1:
            return td.reshape(x, ())
        return td.reshape(x, x.raw_shape + (1,) * later) if x.ndim == 1 else x

    return Quantized(codes, shaped(scale), shaped(zero))


def _multiplied(a: Quantized, b: Quantized) -> Quantized:
    scale = td.astype(a.scale, dtypes.float32) * td.astype(b.scale, dtypes.float32)
    return Quantized(integer_matmul(a.codes, a.zero, b.codes, b.zero), scale, td.asarray(0))


def _convolved(node: OnnxNode, x: Quantized, weight: Quantized, bias: Tensor | None = None) -> Quantized:
    windows, ones = windows_of(node, x.codes, weight.codes.raw_shape[2:]), (1,) * (x.codes.ndim - 2)
    sums = integer_convolution(x, weight, windows, node.get("group", 1))
    if bias is not None:
        sums = sums + spatial.per_channel(bias, sums)
    scale = td.astype(x.scale, dtypes.float32) * td.astype(td.reshape(weight.scale, (-1, *ones)), dtypes.float32)
    return Quantized(sums, scale, td.asarray(0))


def _requantized(sums: Quantized, scale: Tensor, zero: Tensor) -> Tensor:
    result = _operand(zero, scale, zero, 1)
    return sums.requantize(result.scale, result.zero)


@operator("MatMulInteger")
def _matmul_integer(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _multiplied(_operand(a, 1, a_zero, 1), _operand(b, 1, b_zero)).codes


@operator("ConvInteger")
def _conv_integer(
    node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return _convolved(node, _operand(x, 1, x_zero), _operand(w, 1, w_zero)).codes


@operator("QLinearMatMul")
def _linear_matmul(node: OnnxNode, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    return _requantized(_multiplied(_operand(a, a_scale, a_zero, 1), _operand(b, b_scale, b_zero)), scale, zero)


@operator("QLinearConv")
def _linear_conv(node: OnnxNode, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    return _requantized(
        _convolved(node, _operand(x, x_scale, x_zero), _operand(w, w_scale, w_zero), *bias), scale, zero
    )


def _codes(node: OnnxNode, x: Tensor, *, transposed: bool = False) -> Quantized | None:
    """The bytes that a tensor was dequantised from."""
    if not (maker := node.made_by("DequantizeLinear", x)) or maker[1][0].dtype.itemsize > 1:
        return None
    found = _quantized(maker[0], *maker[1])
    parts = (td.reshape(y, (1,) * (2 - y.ndim) + y.raw_shape).T for y in (found.codes, found.scale, found.zero))
    return Quantized(*parts) if transposed else found


def _matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    flips = [bool(node.get(name)) and x.ndim > 1 for name, x in (("transA", a), ("transB", b))]
    left, right = (_codes(node, x, transposed=flip) for x, flip in zip((a, b), flips, strict=True))
    if left and right and a.ndim > 1 < b.ndim and not (left.varies(-1) or right.varies(-2)):
        return td.astype(_multiplied(left, right).dequantize(), a.dtype)
    return (a.mT if flips[0] else a) @ (b.mT if flips[1] else b)


OPERATORS["MatMul"] = _matmul


@operator("Gemm")
def _gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    result, beta = scaled_by(_matmul(node, a, b), node.get("alpha", 1)), node.get("beta", 1)
    return td.astype(result if c is None or beta == 0 else result + scaled_by(c, beta), a.dtype)


@operator("Conv")
def _conv(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    image, kernel = _codes(node, x), _codes(node, weight)
    if image and kernel and image.scale.raw_size == 1 and not any(map(kernel.varies, range(1 - x.ndim, 0))):
        y = td.astype(_convolved(node, image, kernel).dequantize(), x.dtype)
        return y if bias is None else y + spatial.per_channel(bias, y)
    return convolve(x, weight, bias, windows_of(node, x, weight.raw_shape[2:]), node.get("group", 1))
