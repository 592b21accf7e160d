"""The contents of a TFLite file, as plain records whose indices have all been checked."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandem.compiler.composites.quantized_arithmetic import ClampedEncoding
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.errors import ModelError

_TYPES = {dtype.name.upper(): dtype for dtype in dtypes.ALL} | {"INT4": dtypes.int8}
_QUANTIZED_TYPES = ("INT4", "INT8", "UINT8", "INT16")


@dataclass(frozen=True)
class Sparsity:
    """How a sparse tensor is stored: as nested levels, each of which walks one axis, or one axis of a block."""

    order: tuple[int, ...]
    """The axis of each level. Those past the tensor's own are the axes of a block."""
    blocked: tuple[int, ...]
    """The tensor's axis for each axis of a block."""
    levels: tuple[int | tuple[Array, Array], ...]
    """The size of a dense level, or the segments and the indices of one in compressed sparse row form."""


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """A tensor as the file declares it."""

    name: str
    type_name: str
    shape: tuple[int, ...]
    dynamic_axes: frozenset[int]
    data: Array | None
    """The bytes of a constant."""
    scales: Array
    zeros: Array
    quantized_axis: int
    """The axis along which the scales and zero points lie, if there are several."""
    is_variable: bool
    sparsity: Sparsity | None

    @property
    def dtype(self) -> DType:
        if self.type_name not in _TYPES:
            raise ModelError(f"tensor {self.name!r} has element type {self.type_name}, which Tandem does not support")
        return _TYPES[self.type_name]

    @property
    def is_quantized(self) -> bool:
        return self.type_name in _QUANTIZED_TYPES and self.scales.size > 0

    def quantization(self, axis: int | None = None) -> tuple[Array, Array]:
        """The scales and the zero points: one of each, or one for each index of `axis`."""
        counts = {1} if axis is None or not 0 <= axis < len(self.shape) else {1, self.shape[axis]}
        if self.scales.size not in counts or self.zeros.size not in (1, self.scales.size):
            found = f"{self.scales.size} scales and {self.zeros.size} zero points"
            raise ModelError(f"tensor {self.name!r} has {found}, and needs {' or '.join(map(str, sorted(counts)))}")
        if self.scales.size > 1 and self.quantized_axis != axis:
            raise ModelError(f"tensor {self.name!r} has scales along axis {self.quantized_axis}, and not along {axis}")
        if not np.all(np.isfinite(self.scales) & (self.scales >= 0)) or (axis is None and not self.scales.all()):
            raise ModelError(f"tensor {self.name!r} has a scale that is not a positive number")
        if self.dtype not in dtypes.INTEGERS or not np.array_equal(self.zeros.astype(self.dtype), self.zeros):
            raise ModelError(f"tensor {self.name!r} has a zero point that is not of its type, {self.dtype}")
        return self.scales, self.zeros.astype(self.dtype)

    @property
    def params(self) -> ClampedEncoding:
        (scale,), (zero,) = self.quantization()
        return ClampedEncoding(float(scale), int(zero), self.dtype)


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    """The name of a builtin operator in the schema, or that of a custom one."""
    inputs: tuple[TensorInfo | None, ...]
    outputs: tuple[TensorInfo, ...]
    intermediates: tuple[TensorInfo, ...]
    options: Mapping[str, Any]
    """The builtin options, by the names that the schema's bindings give them."""
    custom_options: bytes

    @property
    def label(self) -> str:
        """The name of its layer. A TFLite operation has none of its own, and goes by that of its first output."""
        return self.outputs[0].name if self.outputs else self.name

    @property
    def subgraphs(self) -> list[int]:
        return [index for name, index in self.options.items() if name.endswith("SubgraphIndex")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    operations: tuple[Operation, ...]


@dataclass(frozen=True)
class TfliteModel:
    subgraphs: tuple[Subgraph, ...]
    """The first is the model, and the others are its branches, loops and initialisers."""
    input_names: Mapping[TensorInfo, str]
    output_names: Mapping[TensorInfo, str]
    """The names that the model's signature gives, if it has one."""


def distinct_names(names: Iterable[str]) -> list[str]:
    """The names, each with a number after it if it is taken. TFLite's own need not differ."""
    taken: dict[str, None] = {}
    repeats = Counter[str]()
    for name in names:
        fresh = name
        while fresh in taken:
            repeats[name] += 1
            fresh = f"{name}.{repeats[name]}"
        taken[fresh] = None
    return list(taken)
