"""Builds a graph from an ONNX model, by running its nodes through the table of operators."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat, zip_longest
from typing import Any

import onnx
from onnx import helper

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Constant, Input, TensorType
from tandem.compiler.ir.shape_guards import Solution
from tandem.compiler.ir.shape_values import ShapeValues
from tandem.errors import ModelError
from tandem.frontend.tensor import Tensor
from tandem.functions import asarray
from tandem.importers.building import DEFAULT_LEADING_RANGE as DEFAULT_LEADING_RANGE
from tandem.importers.building import DEFAULT_RANGE as DEFAULT_RANGE
from tandem.importers.building import Dimensions, Ranges, check_nodes, check_results, importing, model_graph
from tandem.importers.registry import REGISTERED, refuse_missing
from tandem.onnx.node import OnnxNode, Value, constant, element_type
from tandem.onnx.operators import OPERATORS
from tandem.onnx.reading import read_model as read_model


def import_model(model: onnx.ModelProto, ranges: Ranges) -> Graph:
    importer, given = Importer(model), {proto.name for proto in model.graph.initializer}
    shapes = [(proto, _declared(proto)) for proto in model.graph.input if proto.name not in given]
    names = dict.fromkeys(size for _, shape in shapes for size in shape if isinstance(size, str))
    dims = Dimensions(ranges, names)
    inputs = [_input(proto, shape, dims) for proto, shape in shapes]
    return model_graph(partial(importer.outputs, inputs, {}), dims.finish(), inputs, importer.output_names, ranges)


def _declared(proto: onnx.ValueInfoProto) -> list[int | str]:
    if not (tensor := proto.type.tensor_type).HasField("shape"):
        raise ModelError(f"input {proto.name!r} is not a tensor with a known number of axes")
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or f"{proto.name}_{axis}"
        for axis, x in enumerate(tensor.shape.dim)
    ]


def _input(proto: onnx.ValueInfoProto, declared: Sequence[int | str], dims: Dimensions) -> Input:
    dtype = element_type(proto.type.tensor_type.elem_type, f"input {proto.name!r}")
    defaults = chain([DEFAULT_LEADING_RANGE], repeat(DEFAULT_RANGE))
    shape = (dims(x, default) if isinstance(x, str) else x for x, default in zip(declared, defaults, strict=False))
    return Input(proto.name, TensorType(dtype, tuple(shape)))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in sorted(entries, key=lambda entry: entry.version)}


@dataclass(frozen=True)
class _Context:
    """What the nodes of one graph or function can see."""

    values: MutableMapping[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    caller: str = ""
    """This is the prefix of the names of its layers."""
    whole: bool = False
    """Whether all its nodes belong to one layer, as those of the standard's definition of an operator do."""


class Importer:
    """Imports one model. It refuses the model at once if operators are missing, or if it is past the limits."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._opsets = model, _opsets(model.opset_import)
        self.output_names = tuple(dict.fromkeys(proto.name for proto in model.graph.output))
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._extents: dict[tuple[str, str, str], tuple[int, int]] = {}
        self._missing: list[tuple[str, str]] = []
        self._survey(model.graph.node, self._opsets, 0)
        refuse_missing(self._missing)

    def _survey(self, nodes: Sequence[onnx.NodeProto], opsets: Mapping[str, int], depth: int) -> tuple[int, int]:
        """The count of nodes with every function written out, and how deep they nest."""
        count, nesting = len(nodes), 0
        check_nodes(count, depth)
        for node in nodes:
            inner = [self._survey(x.g.node, opsets, depth + 1) for x in node.attribute if x.HasField("g")]
            if _name(node) in REGISTERED:
                continue
            if function := self._functions.get(key := (node.domain, node.op_type, node.overload)):
                if key not in self._extents:
                    self._extents[key] = self._survey(
                        function.node, {**opsets, **_opsets(function.opset_import)}, depth + 1
                    )
                inner.append(self._extents[key])
            elif _name(node) not in OPERATORS and not _defined(node, opsets):
                self._missing.append((_name(node), OnnxNode.label(node)))
            count, nesting = count + sum(x for x, _ in inner), max([nesting, *(x + 1 for _, x in inner)])
            check_nodes(count, depth + nesting)
        return count, nesting

    def outputs(
        self, inputs: Sequence[Input], constants: Mapping[str, Array], _: Solution, *tensors: Tensor
    ) -> list[Tensor]:
        """Builds the model on tensors for the inputs. `constants` are the values of others."""
        self._shapes = ShapeValues()
        self._makers: dict[Node, tuple[OnnxNode, Sequence[Value]]] = {}
        self._origins: dict[Tensor, Node] = {}
        context = _Context({}, self._opsets)
        given = {op.name: x for op, x in zip(inputs, tensors, strict=True)} | {
            name: asarray(x) for name, x in constants.items()
        }
        self._run(self._model.graph, given, context)
        self._makers.clear()  # They refer to this importer, and would keep the model's bytes in memory.
        results = [self._read(context, name, "the model's output") for name in self.output_names]
        for name, result in zip(self.output_names, results, strict=True):
            if not isinstance(result, Tensor):
                raise ModelError(f"output {name!r} is a sequence or an optional, and only tensors can be outputs")
        return results

    def _run(self, graph: onnx.GraphProto, inputs: Mapping[str, Value], context: _Context) -> None:
        self._write(context, [(proto.name, constant(proto)) for proto in graph.initializer if proto.name not in inputs])
        self._write(context, inputs.items())
        for proto in graph.node:
            self._node(proto, context)

    def _subgraph(self, outer: _Context, graph: onnx.GraphProto, *inputs: Value) -> list[Value]:
        context = replace(outer, values=ChainMap({}, outer.values))
        self._run(graph, {proto.name: x for proto, x in zip(graph.input, inputs, strict=True)}, context)
        return [self._read(context, proto.name, "its graph's output") for proto in graph.output]

    def _write(self, context: _Context, values: Iterable[tuple[str, Value]]) -> None:
        for name, value in values:
            context.values[name] = value
            if isinstance(value, Tensor):
                self._origins.setdefault(value, value.node)

    def _read(self, context: _Context, name: str, user: str) -> Value:
        """Looks up a value.

        Inside a branch or a loop, an outer constant stays a constant, and an outer size stays known.
        """
        if name not in context.values:
            raise ModelError(f"the model is malformed: {user} needs {name!r}, which nothing before it produces")
        if not isinstance(value := context.values[name], Tensor):
            return value
        if isinstance((origin := self._origins[value]).op, Constant):
            return Tensor(origin)
        self._shapes.equate(value.node, origin)
        return value

    def _node(self, proto: onnx.NodeProto, context: _Context) -> None:
        name, label = _name(proto), OnnxNode.label(proto)
        layer = context.caller if context.whole else context.caller + label
        inputs = [self._read(context, x, f"{name} node {label!r}") if x else None for x in proto.input]
        opset = context.opsets.get(_domain(proto.domain), 0)
        run = partial(self._subgraph, context)
        node = OnnxNode(_resolved(proto, context.attributes), opset, self._shapes, run, self._makers)
        with importing(name, label, layer):
            if name in REGISTERED:
                results = REGISTERED[name](*inputs, **{key: _plain(node.get(key)) for key in node.attributes})
                results = list(map(asarray, results if isinstance(results, tuple | list) else [results]))
            elif function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                defaults = {x.name: x for x in function.attribute_proto}
                results = self._call(function, node, inputs, _Context({}, context.opsets, defaults, f"{layer}/"))
            else:
                node.check()
                results = (
                    OPERATORS[name](node, *inputs)
                    if name in OPERATORS
                    else self._defined_call(node, inputs, context, layer)
                )
                if isinstance(results, Tensor):
                    self._makers.setdefault(results.node, (node, inputs))
            results = results if isinstance(results, list) else [results]
            check_results(results)
            if any(proto.output[len(results) :]):
                raise ModelError(f"it gives {len(results)} outputs, not {len(proto.output)}")
        self._write(context, zip(proto.output, results, strict=False))

    def _call(
        self, function: onnx.FunctionProto, node: OnnxNode, inputs: Sequence[Value], context: _Context
    ) -> list[Value]:
        attributes = {**context.attributes, **{x.name: x for x in node.proto.attribute}}
        context = replace(context, opsets={**context.opsets, **_opsets(function.opset_import)}, attributes=attributes)
        self._write(context, zip_longest(function.input, inputs))
        for proto in function.node:
            self._node(proto, context)
        wanted = zip(function.output, node.proto.output, strict=False)
        return [self._read(context, name, "its output") if used else None for name, used in wanted]

    def _defined_call(self, node: OnnxNode, inputs: Sequence[Value], outer: _Context, layer: str) -> list[Value]:
        """Imports a node through the function that the standard defines its operator as."""
        if not (schema := _defined(node.proto, outer.opsets)):
            raise ModelError("Tandem does not support it")
        versions = schema.all_function_opset_versions
        version = max((x for x in versions if x <= node.opset), default=min(versions))
        if schema.has_context_dependent_function:
            given = node.proto.SerializeToString(), [_type_of(x).SerializeToString() for x in inputs]
            text = schema.get_context_dependent_function_with_opset_version(version, *given)
        else:
            text = schema.get_function_with_opset_version(version)
        if not (function := onnx.FunctionProto.FromString(text)).node:
            raise ModelError("the standard does not define it for these inputs and attributes")
        defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.name}
        return self._call(
            function, node, inputs, _Context(ChainMap({}, outer.values), outer.opsets, defaults, layer, whole=True)
        )


def _defined(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    """The node's schema, if that holds a function."""
    domain = _domain(node.domain)
    try:
        schema: Any = onnx.defs.get_schema(node.op_type, min(max(opsets.get(domain, 0), 0), 1 << 20), domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.all_function_opset_versions else None


def _type_of(value: Value) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.raw_shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _resolved(proto: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """The node, with the attributes that it takes from the call of its function."""
    if not any(x.ref_attr_name for x in proto.attribute):
        return proto

    def attributes() -> Iterator[onnx.AttributeProto]:
        for x in proto.attribute:
            if source := given.get(x.ref_attr_name) if x.ref_attr_name else x:
                (copy := onnx.AttributeProto()).CopyFrom(source)
                copy.name = x.name
                yield copy

    same = {name: getattr(proto, name) for name in ("op_type", "domain", "name", "input", "output")}
    return onnx.NodeProto(attribute=attributes(), **same)


def _plain(attribute: Any) -> Any:
    return constant(attribute) if isinstance(attribute, onnx.TensorProto) else attribute
