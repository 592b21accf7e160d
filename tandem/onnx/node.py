"""A node as its operator sees it, and the table of operators."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import onnx
from onnx import helper, numpy_helper

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Constant
from tandem.compiler.ir.shape_values import ShapeValues
from tandem.compiler.ir.symbolic import Size
from tandem.errors import ModelError, ProgramError
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import build
from tandem.importers.building import check_shape

Value: TypeAlias = Any
"""A tensor; a tuple of them for a sequence; or None for an optional that is empty, or an input that is left out."""
Operator: TypeAlias = Callable[..., Tensor | Sequence[Value] | None]
"""An operator takes the node and its inputs, and gives its one output or a list of them."""

OPERATORS: dict[str, Operator] = {}
_OLDEST_OPSET = 7


@dataclass(frozen=True)
class OnnxNode:
    proto: onnx.NodeProto
    opset: int
    shapes: ShapeValues
    run: Callable[..., list[Value]]
    """Imports a graph among its attributes, given that and its inputs."""
    makers: dict[Node, tuple["OnnxNode", Sequence[Value]]]
    """For the model's tensors so far, the node that made each, and its inputs."""

    @staticmethod
    def label(proto: onnx.NodeProto) -> str:
        return str(proto.name or next(iter(proto.output), ""))

    def check(self) -> None:
        """Checks the node against its operator's schema, so that operators can trust their arguments."""
        proto, context = self.proto, onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {proto.domain: self.opset}
        if any(x.HasField("g") for x in proto.attribute):  # Their nodes are checked as they are imported.
            proto = onnx.NodeProto(op_type=proto.op_type, domain=proto.domain, input=proto.input, output=proto.output)
            for x in self.proto.attribute:
                proto.attribute.append(
                    helper.make_attribute(x.name, onnx.GraphProto(name="body")) if x.HasField("g") else x
                )
        try:
            onnx.checker.check_node(proto, context)
        except onnx.checker.ValidationError as error:
            raise ModelError(str(error).splitlines()[0]) from error
        if (
            not proto.domain
            and self.opset < onnx.defs.get_schema(proto.op_type, max(self.opset, _OLDEST_OPSET)).since_version
        ):
            raise ModelError(f"its form in opset {self.opset} is not supported; convert to {_OLDEST_OPSET} or newer")

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def sizes(self, tensor: Tensor) -> list[Size]:
        return list(self.shapes(tensor.node).reshape(-1).tolist())

    def known(self, tensor: Tensor) -> list[Size] | None:
        """A tensor's elements as sizes, or None if they are not known until the program runs."""
        try:
            return self.sizes(tensor)
        except ProgramError:
            return None

    def made_by(self, kind: str, tensor: Tensor) -> tuple["OnnxNode", Sequence[Value]] | None:
        maker = self.makers.get(tensor.node)
        return maker if maker and maker[0].proto.op_type == kind else None

    def ints(self, name: str, tensor: Tensor | None) -> list[int] | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        return self.get(name) if tensor is None else [int(size) for size in self.sizes(tensor)]


def element_type(code: int, user: str) -> DType:
    """Converts an element type. 8-bit floats are refused, since the table does not follow ONNX's rules for them."""
    with suppress(KeyError, ProgramError):
        if (dtype := dtypes.as_dtype(helper.tensor_dtype_to_np_dtype(code))) not in dtypes.FLOAT8:
            return dtype
    name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
    raise ModelError(f"{user} has element type {name}, which Tandem does not support")


def constant(proto: onnx.TensorProto) -> Tensor:
    element_type(proto.data_type, f"tensor {proto.name!r}")
    check_shape(proto.dims, f"tensor {proto.name!r}")
    if proto.data_location == proto.EXTERNAL:
        raise ModelError(f"the data of tensor {proto.name!r} is in a file that has not been loaded")
    try:
        return build(Constant(numpy_helper.to_array(proto)))
    except ValueError as error:
        raise ModelError(f"tensor {proto.name!r} is corrupt: {error}") from error


def operator(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def plain(function: Callable[..., Tensor]) -> Operator:
    return lambda node, *inputs: function(*inputs)
