"""The ONNX operators, each a function of tensors.

Sizes are tensors like any other. Where an operator needs numbers while compiling, such as the target of a Reshape, it
asks for them with `node.sizes`, which works the tensor out symbolically; the nodes that built it are then dead code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tandem import functions as td
from tandem.compiler import dtypes
from tandem.compiler.dtypes import DType
from tandem.compiler.primitives import Constant, require
from tandem.compiler.rewrites import uniform_value
from tandem.compiler.shape_values import ShapeValues
from tandem.compiler.symbolic import Size, ceil_div, minimum, product, total
from tandem.errors import ModelError, ProgramError
from tandem.functions.creation import build
from tandem.functions.indexing import slice_axis
from tandem.functions.shapes import as_axis, broadcast_shapes
from tandem.tensor import Tensor

_OLDEST_OPSET = 7


@dataclass(frozen=True)
class OnnxNode:
    proto: onnx.NodeProto
    opset: int
    shapes: ShapeValues

    @staticmethod
    def label(proto: onnx.NodeProto) -> str:
        return str(proto.name or next(iter(proto.output), ""))

    def check(self) -> None:
        """Holds the node against its operator's schema, so that the functions below can trust their arguments."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {self.proto.domain: self.opset}
        try:
            onnx.checker.check_node(self.proto, context)
        except onnx.checker.ValidationError as error:
            raise ModelError(str(error).splitlines()[0]) from error
        if self.opset < onnx.defs.get_schema(self.proto.op_type, max(self.opset, _OLDEST_OPSET)).since_version:
            raise ModelError(f"its form in opset {self.opset} is not supported; convert to {_OLDEST_OPSET} or newer")

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def sizes(self, tensor: Tensor) -> list[Size]:
        return list(self.shapes(tensor.node).reshape(-1).tolist())

    def ints(self, name: str, tensor: Tensor | None) -> list[int] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        return self.get(name) if tensor is None else [int(size) for size in self.sizes(tensor)]


def element_type(code: int, user: str) -> DType:
    try:
        return dtypes.as_dtype(helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, ProgramError):
        name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
        raise ModelError(f"{user} has element type {name}, which Tandem does not support") from None


def constant(proto: onnx.TensorProto) -> Tensor:
    element_type(proto.data_type, f"tensor {proto.name!r}")
    try:
        return build(Constant(numpy_helper.to_array(proto)))
    except ValueError as error:
        raise ModelError(f"tensor {proto.name!r} is corrupt: {error}") from error


Operator: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]


def _plain(function: Callable[..., Tensor]) -> Operator:
    return lambda node, *inputs: function(*inputs)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda node, *inputs: reduce(function, inputs)


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def run(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
        listed = node.ints("axes", axes) or ([] if node.get("noop_with_empty_axes") else None)
        return td.astype(function(x, listed, keepdims=bool(node.get("keepdims", 1))), x.dtype)

    return run


def _arg_reduction(function: Callable[..., Tensor]) -> Operator:
    def run(node: OnnxNode, x: Tensor) -> Tensor:
        axis, keepdims = as_axis(node.get("axis", 0), x.ndim), bool(node.get("keepdims", 1))
        if node.get("select_last_index"):
            return -function(td.flip(x, axis), axis, keepdims=keepdims) + (x.shape[axis] - 1)
        return function(x, axis, keepdims=keepdims)

    return run


def _normalisation(function: Callable[..., Tensor]) -> Operator:
    def run(node: OnnxNode, x: Tensor) -> Tensor:
        if node.opset >= 13:
            return function(x, node.get("axis", -1))
        return function(x, range(as_axis(node.get("axis", 1), x.ndim), x.ndim))

    return run


OPERATORS: dict[str, Operator] = {
    "Abs": _plain(td.abs),
    "Add": _plain(td.add),
    "And": _plain(td.logical_and),
    "ArgMax": _arg_reduction(td.argmax),
    "ArgMin": _arg_reduction(td.argmin),
    "CastLike": lambda node, x, like: td.astype(x, like.dtype),
    "Ceil": _plain(td.ceil),
    "Concat": lambda node, *parts: td.concat(parts, node.get("axis")),
    "Equal": _plain(td.equal),
    "Erf": _plain(td.erf),
    "Exp": _plain(td.exp),
    "Expand": lambda node, x, shape: td.broadcast_to(x, broadcast_shapes(x.shape, tuple(node.sizes(shape)))),
    "Floor": _plain(td.floor),
    "Gelu": lambda node, x: td.gelu(x, node.get("approximate", "none")),
    "Greater": _plain(td.greater),
    "GreaterOrEqual": _plain(td.greater_equal),
    "Identity": _plain(td.asarray),
    "IsNaN": _plain(td.isnan),
    "LeakyRelu": lambda node, x: td.where(x < 0, x * node.get("alpha", 0.01), x),
    "Less": _plain(td.less),
    "LessOrEqual": _plain(td.less_equal),
    "Log": _plain(td.log),
    "LogSoftmax": _normalisation(td.log_softmax),
    "MatMul": _plain(td.matmul),
    "Max": _variadic(td.maximum),
    "Mean": lambda node, *inputs: reduce(td.add, inputs) / len(inputs),
    "Min": _variadic(td.minimum),
    "Mul": _plain(td.multiply),
    "Neg": _plain(td.negative),
    "Not": _plain(td.logical_not),
    "Or": _plain(td.logical_or),
    "Pow": lambda node, x, y: td.astype(td.pow(x, y), x.dtype),
    "Reciprocal": _plain(td.reciprocal),
    "ReduceL2": _reduction(lambda x, axes, keepdims: td.sqrt(td.sum(x * x, axes, keepdims=keepdims))),
    "ReduceMax": _reduction(td.max),
    "ReduceMean": _reduction(td.mean),
    "ReduceMin": _reduction(td.min),
    "ReduceSum": _reduction(td.sum),
    "Relu": _plain(td.relu),
    "Sigmoid": _plain(td.sigmoid),
    "Sign": _plain(td.sign),
    "Size": lambda node, x: td.asarray(x.size),
    "Softmax": _normalisation(td.softmax),
    "Sqrt": _plain(td.sqrt),
    "Squeeze": lambda node, x, axes=None: td.squeeze(x, node.ints("axes", axes)),
    "Sub": _plain(td.subtract),
    "Sum": _variadic(td.add),
    "Tanh": _plain(td.tanh),
    "Transpose": lambda node, x: td.transpose(x, node.get("perm")),
    "Unsqueeze": lambda node, x, axes=None: td.expand_dims(x, node.ints("axes", axes) or []),
    "Where": _plain(td.where),
    "Xor": _plain(td.logical_xor),
}


def operator(name: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS[name] = function
        return function

    return register


@operator("Cast")
def _cast(node: OnnxNode, x: Tensor) -> Tensor:
    return td.astype(x, element_type(node.get("to"), "its result"))


@operator("Clip")
def _clip(node: OnnxNode, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return td.clip(x, node.get("min", low), node.get("max", high))


@operator("Constant")
def _constant(node: OnnxNode) -> Tensor:
    require(len(node.attributes) == 1, "it needs exactly one value")
    ((kind, value),) = node.attributes.items()
    require("string" not in kind and "sparse" not in kind, f"a constant given as {kind} is not supported")
    return constant(value) if kind == "value" else td.asarray(value, dtypes.int64 if "int" in kind else dtypes.float32)


@operator("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Tensor) -> Tensor:
    value = constant(node.get("value", numpy_helper.from_array(np.zeros(1, np.float32))))
    return td.full(node.sizes(shape), td.reshape(value, ()))


@operator("Div")
def _div(node: OnnxNode, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in dtypes.FLOATS:
        return x / y
    return td.where(x < 0, td.where(y < 0, x // y, -(-x // y)), td.where(y < 0, -(x // -y), x // y))  # Towards zero.


@operator("Dropout")
def _dropout(node: OnnxNode, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    require(training is None or not any(node.sizes(training)), "training mode is not supported")
    return [x, td.ones_like(x, dtypes.bool_)]


@operator("Flatten")
def _flatten(node: OnnxNode, x: Tensor) -> Tensor:
    axis = node.get("axis", 1)
    return td.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Gather")
def _gather(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    axis = as_axis(node.get("axis", 0), x.ndim)
    if indices.ndim == 0 and (position := uniform_value(indices.node)) is not None:
        return x[(slice(None),) * axis + (int(position),)]
    return td.take(x, indices, axis)


@operator("Gemm")
def _gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = a.mT if node.get("transA") and a.ndim > 1 else a, b.T if node.get("transB") else b
    result, beta = a @ b * node.get("alpha", 1), node.get("beta", 1)
    return td.astype(result if c is None or beta == 0 else result + c * beta, a.dtype)


@operator("LayerNormalization")
def _layer_normalization(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes, eps = range(as_axis(node.get("axis", -1), x.ndim), x.ndim), node.get("epsilon", 1e-5)
    wide = td.astype(x, dtypes.float32)
    statistics = [td.mean(wide, axes, keepdims=True), td.rsqrt(td.var(wide, axes, keepdims=True) + eps)]
    return [td.layer_norm(x, scale, bias, axis=axes, eps=eps), *statistics]


@operator("Range")
def _range(node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    (first,), (end,), (step,) = node.sizes(start), node.sizes(limit), node.sizes(delta)
    return td.arange(first, end, step if isinstance(step, float) else int(step), start.dtype)


@operator("Reshape")
def _reshape(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    sizes, copies = node.sizes(shape), not node.get("allowzero")
    return td.reshape(x, [x.shape[i] if size == 0 and copies and i < x.ndim else size for i, size in enumerate(sizes)])


@operator("Shape")
def _shape(node: OnnxNode, x: Tensor) -> Tensor:
    sizes = x.shape[node.get("start") : node.get("end")]
    return td.stack(sizes) if sizes else td.zeros(0, dtypes.int64)


@operator("Slice")
def _slice(
    node: OnnxNode,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = node.get("starts") if starts is None else node.sizes(starts)
    lasts = node.get("ends") if ends is None else node.sizes(ends)
    columns = (node.ints("axes", axes) or range(len(firsts)), firsts, lasts, node.ints("", steps) or [1] * len(firsts))
    require(len(set(map(len, columns))) == 1, "its starts, ends, axes and steps must have one length")
    for axis, first, last, step in zip(*columns, strict=True):
        x = slice_axis(x, as_axis(axis, x.ndim), slice(first, last, step))
    return x


@operator("Split")
def _split(node: OnnxNode, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    axis, count = as_axis(node.get("axis", 0), x.ndim), len(node.proto.output)
    size = x.shape[axis]
    if lengths := (node.get("split") if split is None else node.sizes(split)):
        require(total(lengths) == size, f"its parts {lengths} do not add up to {size}")
        cuts = [0, *accumulate(lengths)]
    else:
        cuts = [minimum(ceil_div(size, count) * i, size) for i in range(count + 1)]
    return [slice_axis(x, axis, slice(*window)) for window in pairwise(cuts)]
