"""An operation as its operator sees it, and the tables of operators."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from tflite import ActivationFunctionType

from tandem import functions as td
from tandem.compiler.composites.quantized_arithmetic import ClampedEncoding, round_away
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import Concat, require
from tandem.compiler.ir.shape_values import ShapeValues
from tandem.compiler.ir.symbolic import Size, vmax
from tandem.errors import ProgramError
from tandem.frontend.tensor import Tensor
from tandem.functions.shape_guards import with_shape
from tandem.importers.building import MOST_AXES
from tandem.importers.quantization import Quantized
from tandem.tflite.schema import Operation, Subgraph, TensorInfo
from tandem.tflite.state import Variable

Value: TypeAlias = Any
"""A tensor; the name of a resource variable; or None for an input that is left out."""
Operator: TypeAlias = Callable[..., Value]
"""An operator takes the node and its inputs, and gives its one output or a list of them."""
Limits: TypeAlias = tuple[float | None, float | None]

OPERATORS: dict[str, Operator] = {}
"""The operators on floats, booleans and plain integers."""
QUANTIZED: dict[str, Operator] = {}
"""The operators on quantised tensors. One that is the same in both tables takes any codes, and others only bytes."""

CLAMPS: dict[str, Limits] = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_FUSED = {getattr(ActivationFunctionType, name): CLAMPS.get(name) for name in ("RELU", "RELU6", "RELU_N1_TO_1")}


@dataclass(frozen=True)
class TfliteNode:
    operation: Operation
    shapes: ShapeValues
    subgraphs: Sequence[Subgraph]
    run: Callable[..., list[Value]]
    """Imports a subgraph, given its index, the variables that it sees, and its inputs."""
    variables: dict[str, Tensor]
    """The current value of each resource variable and variable tensor."""
    variable_names: Mapping[Variable, str]

    def __getitem__(self, option: str) -> Any:
        """An option. As in LiteRT, those of an operation that has no table of them are 0."""
        return self.operation.options.get(option, 0)

    def subgraph(self, option: str) -> int:
        """The index of a subgraph. It has no default, since 0 would be the model itself."""
        require(option in self.operation.options, "it does not name its subgraphs")
        return int(self[option])

    def input(self, index: int) -> TensorInfo:
        if (info := self.operation.inputs[index]) is None:
            raise ProgramError(f"it lacks input {index}")
        return info

    @property
    def output(self) -> TensorInfo:
        return self.operation.outputs[0]

    def assign(self, name: str, value: Tensor) -> None:
        kept = self.variables[name]
        message = f"variable {name!r} is {kept.type}, and cannot become {value.type}"
        require(value.dtype == kept.dtype, message)
        self.variables[name] = with_shape(value, kept.raw_shape, message)

    def store(self, index: int, value: Tensor) -> None:
        """Gives new elements to an input that is a variable tensor."""
        info = self.input(index)
        require(info.is_variable, f"its state, {info.name!r}, is not a variable tensor")
        self.assign(self.variable_names[info], td.reshape(value, info.shape))

    def sizes(self, tensor: Tensor) -> list[Size]:
        require(tensor.dtype in dtypes.INTEGERS, f"it needs integers, not {tensor.type}")
        return list(self.shapes(tensor.node).reshape(-1).tolist())

    def ints(self, tensor: Tensor) -> list[int]:
        return [int(size) for size in self.sizes(tensor)]

    def pairs(self, tensor: Tensor) -> list[tuple[Size, Size]]:
        """The rows of a table of widths before and after each axis."""
        sizes = self.sizes(tensor)
        return list(zip(sizes[::2], sizes[1::2], strict=True))

    def elements(self, vector: Tensor) -> list[Size | Tensor]:
        """Each element of a short vector: as a size if that is known while compiling, and otherwise as a tensor."""
        is_short = vector.ndim == 1 and vmax(vector.raw_size) <= 2 * MOST_AXES
        require(is_short and vector.dtype in dtypes.INTEGERS, f"{vector.type} is not one integer for each axis")
        with suppress(ProgramError):
            return [*self.sizes(vector)]
        if isinstance(vector.node.op, Concat):
            return [x for part in vector.node.inputs for x in self.elements(Tensor(part))]
        return [*td.unstack(vector)]

    def real(self, index: int, x: Tensor) -> Tensor:
        """An input as real numbers. That of an operator on floats may be quantised, as a hybrid model's weights are."""
        if not (info := self.input(index)).is_quantized:
            return x
        axis = info.quantized_axis if info.scales.size > 1 else None
        shape = () if axis is None else (-1,) + (1,) * (x.ndim - 1 - axis)
        return Quantized(x, *(td.asarray(y.reshape(shape)) for y in info.quantization(axis))).dequantize()

    @property
    def _limits(self) -> Limits:
        if (code := self["FusedActivationFunction"]) == ActivationFunctionType.NONE:
            return None, None
        if (limits := _FUSED.get(code)) is None:
            raise ProgramError(f"its fused activation, number {code}, is not supported")
        return limits

    def activated(self, x: Tensor) -> Tensor:
        """Applies the fused activation to real numbers."""
        return td.tanh(x) if self["FusedActivationFunction"] == ActivationFunctionType.TANH else clamp(x, self._limits)

    @property
    def result(self) -> ClampedEncoding:
        """The quantisation of the output, with the limits of the fused activation."""
        return limited(self.output.params, self._limits)


def clamp(x: Tensor, limits: Limits) -> Tensor:
    low, high = limits
    x = x if low is None else td.maximum(x, low)
    return x if high is None else td.minimum(x, high)


def limited(params: ClampedEncoding, limits: Limits) -> ClampedEncoding:
    """Narrows the codes to those between two real numbers."""
    low, high = (None if x is None else int(nearest_codes(np.float32(x) / params.scale, params)) for x in limits)
    return replace(params, low=low, high=high)


def nearest_codes(steps: Any, params: ClampedEncoding) -> dtypes.Array:
    """The codes for multiples of a scale, with ties away from 0."""
    bounds = np.iinfo(params.dtype)
    codes = round_away(np.clip(np.nan_to_num(steps), -(2**20), 2**20)) + params.zero
    return np.asarray(np.clip(codes, bounds.min, bounds.max), params.dtype)


def _registering(tables: Sequence[dict[str, Operator]], names: Sequence[str]) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        for table in tables:
            table.update(dict.fromkeys(names, function))
        return function

    return register


def operator(*names: str) -> Callable[[Operator], Operator]:
    return _registering([OPERATORS], names)


def quantized(*names: str) -> Callable[[Operator], Operator]:
    return _registering([QUANTIZED], names)


def any_type(*names: str) -> Callable[[Operator], Operator]:
    """Registers an operator that takes quantised tensors as well as others."""
    return _registering([OPERATORS, QUANTIZED], names)


def plain(function: Callable[..., Tensor]) -> Operator:
    return lambda node, *inputs: function(*inputs)
