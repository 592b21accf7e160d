"""The quantised operators, with those of `com.microsoft` that ONNX Runtime's quantiser writes.

An operator on codes is imported as its QDQ form: Dequantize, the float operator, and Quantize. The compiler folds those
into integer arithmetic.
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.functions.shapes import as_axis
from tandem.importers.quantization import Quantized, integer_convolution, integer_matmul, quantize
from tandem.onnx.node import OPERATORS, OnnxNode, Operator, Value, element_type, operator
from tandem.onnx.operators.networks import windows_of


def _along_axis(node: OnnxNode, values: Tensor | None, x: Tensor) -> Tensor:
    """A scale or a zero point, which is one number, one for each index of an axis, or one for each block of it."""
    if values is None or values.raw_size == 1:
        return td.asarray(0) if values is None else td.reshape(values, ())
    axis = as_axis(node.get("axis", 1), x.ndim)
    if block := node.get("block_size"):
        return td.take(values, td.arange(x.raw_shape[axis]) // block, axis)
    return td.reshape(values, values.raw_shape + (1,) * (x.ndim - 1 - axis))


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = (
        element_type(node.get("output_dtype") or onnx.TensorProto.UINT8, "its result") if zero is None else zero.dtype
    )
    precision = element_type(node.get("precision"), "its division") if node.get("precision") else scale.dtype
    real = td.astype(x, precision if precision in dtypes.FLOATS else dtypes.float32)
    return quantize(real, _along_axis(node, scale, x), _along_axis(node, zero, x), dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = element_type(node.get("output_dtype"), "its result") if node.get("output_dtype") else scale.dtype
    return td.astype(Quantized(x, _along_axis(node, scale, x), _along_axis(node, zero, x)).dequantize(), dtype)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode, x: Tensor) -> list[Tensor]:
    return _in_own_range(x)


def _in_own_range(x: Tensor) -> list[Tensor]:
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


def _padded(inputs: Sequence[Value], count: int) -> list[Value]:
    """The inputs, with None for the optional ones that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def _real(codes: Tensor, scale: Tensor, zero: Tensor | None, later: int = 0) -> Tensor:
    return _operand(codes, scale, zero, later).dequantize()


def _codes(x: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor, later: int = 0) -> Tensor:
    """Quantises a result. Without a zero point, it has the type of the operand `like`."""
    result = _operand(like, scale, zero, later)
    return quantize(x, result.scale, result.zero, like.dtype if zero is None else zero.dtype)


def _bias(codes: Tensor | None, a_scale: Tensor, b_scale: Tensor) -> Tensor | None:
    """A bias is in the units of the sums that it is added to."""
    scale = td.astype(a_scale, dtypes.float32) * td.astype(b_scale, dtypes.float32)
    return None if codes is None else _real(codes, scale, None)


@operator("MatMulInteger")
def _matmul_integer(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integer_matmul(a, _operand(a, 1, a_zero, 1).zero, b, _operand(b, 1, b_zero).zero)


@operator("ConvInteger")
def _conv_integer(
    node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    windows = windows_of(node, x, w.raw_shape[2:])
    return integer_convolution(_operand(x, 1, x_zero), _operand(w, 1, w_zero), windows, node.get("group", 1))


@operator("QLinearMatMul")
def _linear_matmul(node: OnnxNode, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    return _codes(_real(a, a_scale, a_zero, 1) @ _real(b, b_scale, b_zero), scale, zero, a, 1)


@operator("com.microsoft.QGemm")
def _quantized_gemm(node: OnnxNode, *inputs: Value) -> Tensor:
    """Without a scale for the result, that is float."""
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero = _padded(inputs, 9)
    left, right = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero, 1 if node.get("transB") else 0)
    bias = _bias(c, a_scale * node.get("alpha", 1.0), b_scale)
    y = _through("Gemm", node, left, right, bias)
    return y if scale is None else _codes(y, scale, zero, a)


@operator("QLinearConv", "com.microsoft.QLinearConv")
def _linear_conv(node: OnnxNode, *inputs: Value) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _padded(inputs, 9)
    image, weights = _real(x, x_scale, x_zero), _real(w, w_scale, w_zero, w.ndim - 1)
    return _codes(_through("Conv", node, image, weights, _bias(bias, x_scale, w_scale)), scale, zero, x)


def _through(kind: str, node: OnnxNode, x: Tensor, *others: Value) -> Tensor:
    """Applies a float operator with the node's attributes. Its first operand may have its channels last."""
    is_last = node.get("channels_last")
    y = OPERATORS[kind](replace(node, opset=node.get("opset", 17)), td.moveaxis(x, -1, 1) if is_last else x, *others)
    assert isinstance(y, Tensor)
    return td.moveaxis(y, 1, -1) if is_last else y


def _on_codes(kind: str, arity: int) -> Operator:
    """The operator that takes codes, a scale and a zero point for each operand, and then those of the result."""

    def run(node: OnnxNode, *inputs: Value) -> Tensor:
        *operands, scale, zero = _padded(inputs, 3 * arity + 2)
        reals = map(_real, operands[::3], operands[1::3], operands[2::3])
        return _codes(_through(kind, node, *reals), scale, zero, operands[0])

    return run


_ARITIES = {"Add": 2, "Mul": 2} | dict.fromkeys(
    ["AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax"], 1
)
OPERATORS.update({f"com.microsoft.QLinear{kind}": _on_codes(kind, arity) for kind, arity in _ARITIES.items()})


@operator("com.microsoft.QLinearConcat")
def _linear_concat(node: OnnxNode, scale: Tensor, zero: Tensor, *parts: Tensor) -> Tensor:
    require(len(parts) % 3 == 0, "each part needs its codes, a scale and a zero point")
    reals = map(_real, parts[::3], parts[1::3], parts[2::3])
    return _codes(_through("Concat", node, *reals), scale, zero, parts[0])


@operator("com.microsoft.QLinearWhere")
def _linear_where(node: OnnxNode, condition: Tensor, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    return _codes(td.where(condition, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero)), scale, zero, x)


@operator("com.microsoft.MatMulIntegerToFloat")
def _matmul_integer_to_float(node: OnnxNode, *inputs: Value) -> Tensor:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _padded(inputs, 7)
    y = _real(a, a_scale, a_zero) @ _real(b, b_scale, b_zero)
    return td.astype(y if bias is None else y + bias, a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(node: OnnxNode, a: Tensor, b: Tensor, b_scale: Tensor, *others: Value) -> Value:
    codes, scale, zero = _in_own_range(a)
    return _matmul_integer_to_float(node, codes, b, scale, b_scale, zero, *others)


@operator("com.microsoft.DynamicQuantizeLSTM")
def _dynamic_quantize_lstm(node: OnnxNode, x: Tensor, w: Tensor, r: Tensor, *inputs: Value) -> Value:
    """Only the weights are quantised. ONNX Runtime also rounds the activations at each step."""
    *others, w_scale, w_zero, r_scale, r_zero = inputs

    def weights(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        by_direction = (td.reshape(values, (values.raw_shape[0], 1, -1)) for values in (scale, zero))
        return Quantized(codes, *by_direction).dequantize().mT

    return OPERATORS["LSTM"](node, x, weights(w, w_scale, w_zero), weights(r, r_scale, r_zero), *others)
