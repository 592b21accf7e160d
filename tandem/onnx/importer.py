"""Builds a graph from an ONNX model, by running its nodes through the table of operators."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableSequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tandem.compiler.graph import Graph, apply, layer
from tandem.compiler.primitives import Input, TensorType
from tandem.compiler.shape_values import ShapeValues
from tandem.compiler.symbolic import Dim, Size
from tandem.errors import ConfigError, FileError, ModelError, TandemError
from tandem.onnx.operators import OPERATORS, OnnxNode, constant, element_type
from tandem.tensor import Tensor, tracing

DEFAULT_LEADING_RANGE = (1, 32)
DEFAULT_RANGE = (1, 512)
"""For a dynamic dimension that is given no range: the first if it is the leading axis of its input, as a batch is."""

_STANDARD_DOMAINS = ("", "ai.onnx")


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        _check_names(model.graph)
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror or error}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model ({error})") from error
    if not model.graph.output or not model.opset_import:
        raise FileError(f"{path} is truncated, corrupt or not an ONNX model (it has no graph or no operator set)")
    return model


def _check_names(message: Any) -> None:
    """Where a string is not UTF-8, protobuf raises nothing and hands over bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in ("doc_string", "metadata_props"):
            continue
        value = getattr(message, field.name)
        for item in value if isinstance(value, MutableSequence) else [value] * message.HasField(field.name):
            if isinstance(item, bytes):
                raise ValueError(f"the name {item[:40]!r} is not text")
            if not isinstance(item, str):
                _check_names(item)


def import_model(model: onnx.ModelProto, ranges: Mapping[str, tuple[int, int] | str]) -> Graph:
    """`ranges` gives the least and the greatest size of dynamic dimensions, or the name of an equal one."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), default=0)
    _check_operators(model.graph.node)
    with tracing():
        values = {proto.name: constant(proto) for proto in model.graph.initializer}
        dims: dict[str, Size] = {}
        inputs = [apply(_input(proto, ranges, dims)) for proto in model.graph.input if proto.name not in values]
        _check_ranges(ranges, list(dims))
        values |= {node.op.name: Tensor(node) for node in inputs if isinstance(node.op, Input)}
        shapes = ShapeValues()
        for proto in model.graph.node:
            values.update(_run(OnnxNode(proto, opset, shapes), values))
        names = tuple(dict.fromkeys(proto.name for proto in model.graph.output))
        outputs = tuple(_lookup(values, name, "the model's output").node for name in names)
    return Graph(tuple({dim: None for dim in dims.values() if isinstance(dim, Dim)}), tuple(inputs), outputs, names)


def _check_operators(nodes: Iterable[onnx.NodeProto]) -> None:
    missing: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        name = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        if name not in OPERATORS:
            missing[name].append(repr(OnnxNode.label(node)))
    if missing:
        rows = (
            f"\n  {name}: {', '.join(users[:3])}" + f" and {len(users) - 3} more" * (len(users) > 3)
            for name, users in sorted(missing.items())
        )
        raise ModelError("the model uses operators that Tandem does not support, in these nodes:" + "".join(rows))


def _check_ranges(ranges: Mapping[str, tuple[int, int] | str], names: list[str]) -> None:
    others = [other for other in ranges.values() if isinstance(other, str)]
    if unknown := sorted({*ranges, *others} - set(names)):
        raise ConfigError(f"the model has no dynamic dimension {unknown[0]!r}; it has {names or 'none'}")
    if chained := [other for other in others if isinstance(ranges.get(other), str)]:
        raise ConfigError(f"dimension {chained[0]!r} stands for another, so no dimension can stand for it")


def _input(proto: onnx.ValueInfoProto, ranges: Mapping[str, tuple[int, int] | str], dims: dict[str, Size]) -> Input:
    tensor = proto.type.tensor_type
    if not tensor.HasField("shape"):
        raise ModelError(f"input {proto.name!r} is not a tensor with a known number of axes")
    shape: list[Size] = []
    for axis, size in enumerate(tensor.shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
            continue
        name = size.dim_param or f"{proto.name}_{axis}"
        chief = other if isinstance(other := ranges.get(name), str) else name
        default = DEFAULT_RANGE if axis else DEFAULT_LEADING_RANGE
        low, high = given if isinstance(given := ranges.get(chief), tuple) else default
        equals = (dim for dim in dims.values() if isinstance(dim, Dim) and dim.name == chief)
        dim = next(equals, Dim(chief, min=low, max=high))
        shape.append(dims.setdefault(name, low if low == high else dim))
    return Input(proto.name, TensorType(element_type(tensor.elem_type, f"input {proto.name!r}"), tuple(shape)))


def _lookup(values: Mapping[str, Tensor], name: str, user: str) -> Tensor:
    if name not in values:
        raise ModelError(f"the model is malformed: {user} needs {name!r}, which nothing before it produces")
    return values[name]


def _run(node: OnnxNode, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    label = OnnxNode.label(node.proto)
    where = f"{node.proto.op_type} node {label!r}"
    inputs = [_lookup(values, name, where) if name else None for name in node.proto.input]
    try:
        node.check()
        with layer(label):
            results = OPERATORS[node.proto.op_type](node, *inputs)
    except TandemError as error:
        raise ModelError(f"{where}: {error}") from error
    return dict(zip(node.proto.output, [results] if isinstance(results, Tensor) else results, strict=False))
