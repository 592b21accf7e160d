"""Builds a graph from a TFLite model, by running its operations through the tables of operators."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.primitives import Constant, Input, TensorType
from tandem.compiler.ir.shape_guards import Solution
from tandem.compiler.ir.shape_values import ShapeValues
from tandem.compiler.ir.symbolic import Size, product, vmin
from tandem.errors import ModelError
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import where
from tandem.functions.creation import asarray, build
from tandem.importers.building import (
    DEFAULT_RANGE,
    Dimensions,
    Ranges,
    check_nodes,
    check_results,
    importing,
    model_graph,
)
from tandem.importers.registry import REGISTERED, refuse_missing
from tandem.tflite.constants import constant_value
from tandem.tflite.node import Operator, TfliteNode, Value
from tandem.tflite.operators import OPERATORS, QUANTIZED
from tandem.tflite.schema import Operation, TensorInfo, TfliteModel, distinct_names
from tandem.tflite.state import STARTED, find_state

_MOST_UNDECLARED = 1 << 22
"""LiteRT works out shapes anew, so a file's may be stale. A result with this many elements more is from corruption."""


def import_model(model: TfliteModel, ranges: Ranges) -> Graph:
    importer, main = Importer(model), model.subgraphs[0]
    named = dict(zip(_port_names(main.inputs, model.input_names, "input"), main.inputs, strict=True))
    dims = Dimensions(ranges, [f"{name}_{axis}" for name, x in named.items() for axis in sorted(x.dynamic_axes)])
    inputs = [_input(name, info, dims) for name, info in named.items()]
    inputs += [Input(name, kind) for name, kind in importer.state.types.items()]
    outputs = _port_names(main.outputs, model.output_names, "output")
    graph = model_graph(importer.outputs, dims.finish(), inputs, [*outputs, *importer.state.types], ranges)
    ports = [*named.items(), *zip(outputs, main.outputs, strict=True)]
    coded = [(name, x) for name, x in ports if x.is_quantized and x.scales.size == x.zeros.size == 1]
    encodings = [(name, float(x.scales.item()), int(x.zeros.item())) for name, x in coded]
    return replace(graph, quantized_ports=tuple(x for x in encodings if 0 < x[1] < math.inf))


def _port_names(tensors: Iterable[TensorInfo], aliases: Mapping[TensorInfo, str], default: str) -> list[str]:
    return distinct_names(aliases.get(info) or info.name or default for info in tensors)


def _input(name: str, info: TensorInfo, dims: Dimensions) -> Input:
    """An input. The converter marks nearly every batch as dynamic, so that keeps the file's size if it has no range."""
    shape: list[Size] = list(info.shape)
    for axis, size in enumerate(info.shape):
        if axis in info.dynamic_axes:
            default = (size, size) if axis == 0 else (DEFAULT_RANGE[0], max(DEFAULT_RANGE[1], size))
            shape[axis] = dims(f"{name}_{axis}", default)
    return Input(name, TensorType(info.dtype, tuple(shape)))


def _operator(operation: Operation) -> Operator | str:
    """The operator for an operation, or else a description of what Tandem lacks."""
    name = operation.name
    ends = [x for x in (*operation.inputs[:1], *operation.outputs[:1]) if x is not None and x.is_quantized]
    if name not in OPERATORS or not ends:
        return OPERATORS.get(name, name)
    takes_bytes = all(x.dtype.itemsize == 1 for x in ends)
    if name in QUANTIZED and (takes_bytes or QUANTIZED[name] is OPERATORS[name]):
        return QUANTIZED[name]
    return f"{name} of quantised {max(ends, key=lambda x: x.dtype.itemsize).dtype}"


class Importer:
    """Imports one model. It refuses the model at once if operators are missing, or if it is past the limits."""

    def __init__(self, model: TfliteModel) -> None:
        self._model = model
        self._extents: dict[int, tuple[int, int]] = {}
        self._survey(0, 0)
        operations = [x for index in sorted(self._extents) for x in model.subgraphs[index].operations]
        found = ((_operator(x), x.label) for x in operations if x.name not in REGISTERED)
        refuse_missing((lack, label) for lack, label in found if isinstance(lack, str))
        self.state = find_state(operations)
        self._constants: dict[TensorInfo, Constant] = {}

    def _survey(self, index: int, depth: int) -> tuple[int, int]:
        """The count of a subgraph's operations with those that it calls written out, and how deep they nest."""
        if index not in self._extents:
            operations = self._model.subgraphs[index].operations
            check_nodes(len(operations), depth)
            inner = [self._survey(i, depth + 1) for operation in operations for i in operation.subgraphs]
            count, nesting = len(operations) + sum(x for x, _ in inner), max((x + 1 for _, x in inner), default=0)
            check_nodes(count, depth + nesting)
            self._extents[index] = count, nesting
        return self._extents[index]

    def outputs(self, _: Solution, *tensors: Tensor) -> list[Tensor]:
        self._shapes = ShapeValues()
        count = len(self._model.subgraphs[0].inputs)
        variables = dict(zip(self.state.types, tensors[count:], strict=True))
        for name, fill in self.state.fills.items():
            variables[name] = where(variables[STARTED], variables[name], fill)
        results = self._run(0, variables, *tensors[:count])
        if not all(isinstance(x, Tensor) for x in results):
            raise ModelError("an output of the model is a resource, and only tensors can be outputs")
        if STARTED in variables:
            variables[STARTED] = asarray(True)
        return [*results, *(variables[name] for name in self.state.types)]

    def _run(self, index: int, variables: dict[str, Tensor], *inputs: Value) -> list[Value]:
        graph = self._model.subgraphs[index]
        if len(inputs) != len(graph.inputs):
            raise ModelError(f"subgraph {index} takes {len(graph.inputs)} inputs, not {len(inputs)}")
        values = dict(zip(graph.inputs, inputs, strict=True))
        for operation in graph.operations:
            node = TfliteNode(operation, self._shapes, self._model.subgraphs, self._run, variables, self.state.names)
            with importing(operation.name, operation.label, operation.label):
                operands = [None if x is None else self._read(x, values, variables) for x in operation.inputs]
                values.update(zip(operation.outputs, _results(node, operands), strict=True))
        return [self._read(x, values, variables) for x in graph.outputs]

    def _read(self, info: TensorInfo, values: Mapping[TensorInfo, Value], variables: Mapping[str, Tensor]) -> Value:
        if info in values:
            return values[info]
        if info in self.state.names:
            return variables[self.state.names[info]]
        if info.data is None and 0 not in info.shape and info.sparsity is None:
            raise ModelError(f"the model is malformed: nothing produces tensor {info.name!r} before it is needed")
        if info not in self._constants:
            self._constants[info] = Constant(constant_value(info))
        return build(self._constants[info])


def _results(node: TfliteNode, operands: Sequence[Value]) -> list[Value]:
    """Imports an operation, and checks its results against what the file declares."""
    operation = node.operation
    if operation.name in REGISTERED:
        options = {"options": operation.custom_options} if operation.custom_options else {}
        results = REGISTERED[operation.name](*operands, **options)
        results = list(map(asarray, results if isinstance(results, tuple | list) else [results]))
    else:
        operator = _operator(operation)
        assert not isinstance(operator, str), "the survey refuses missing operators"
        with np.errstate(all="ignore"):  # An overflow in a scale is refused where that is used.
            results = operator(node, *operands)
    results = results if isinstance(results, list) else [results]
    if len(results) != len(operation.outputs):
        raise ModelError(f"it gives {len(results)} outputs, not {len(operation.outputs)}")
    check_results(results)
    for result, info in zip(results, operation.outputs, strict=True):
        if not isinstance(result, Tensor):
            continue
        is_stated = info.shape and not info.dynamic_axes
        is_vast = is_stated and vmin(product(result.raw_shape)) > prod(info.shape) + _MOST_UNDECLARED
        if result.dtype != info.dtype or is_vast:
            raise ModelError(f"it gives {result.type}, where the file has {TensorType(info.dtype, info.shape)}")
    return results
