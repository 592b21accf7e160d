"""Finds what a streaming model keeps from one call to the next: its resource variables and its variable tensors.

Each becomes an input and an output of the graph. A state of all zeros is a fresh one, so a model whose variables start
at other values also keeps whether it has started.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import TensorType
from tandem.compiler.ir.signature import STATE_PREFIX
from tandem.tflite.schema import Operation, TensorInfo, distinct_names

STARTED = f"{STATE_PREFIX}started"
Variable: TypeAlias = TensorInfo | tuple[str, str]
"""A variable tensor, or the container and the name of a resource variable."""


@dataclass(frozen=True)
class State:
    names: dict[Variable, str]
    types: dict[str, TensorType]
    fills: dict[str, int]
    """The first value of every element, for the variable tensors where that is not 0."""


def resource_name(handle: Operation) -> tuple[str, str]:
    return handle.options.get("Container", ""), handle.options.get("SharedName", "")


def _held_type(info: TensorInfo) -> TensorType:
    """The int16 state of an LSTM or an SVDF is held as int32, since the chip has no int16."""
    return TensorType(dtypes.int32 if info.is_variable and info.dtype == dtypes.int16 else info.dtype, info.shape)


def find_state(operations: Sequence[Operation]) -> State:
    handles = {y: resource_name(x) for x in operations if x.name == "VAR_HANDLE" for y in x.outputs}
    found: dict[Variable, TensorInfo] = {}
    for operation in operations:
        tensors = [x for x in (*operation.inputs, *operation.outputs) if x is not None]
        is_access = operation.name in ("ASSIGN_VARIABLE", "READ_VARIABLE") and len(tensors) == 2
        if is_access and (name := handles.get(tensors[0])) and (name not in found or tensors[1].data is not None):
            found[name] = tensors[1]  # A constant is preferred, since it is sure to have the shape that it declares.
        found.update((x, x) for x in tensors if x.is_variable)
    wanted = (STATE_PREFIX + (x.name if isinstance(x, TensorInfo) else x[1]) for x in found)
    names = dict(zip(found, distinct_names([STARTED, *wanted])[1:], strict=True))
    types = {names[variable]: _held_type(info) for variable, info in found.items()}
    fills = {
        names[x]: x.params.zero
        for x in found
        if isinstance(x, TensorInfo) and x.is_quantized and x.dtype == dtypes.int8 and x.params.zero
    }
    if fills or any(x.name == "CALL_ONCE" for x in operations):
        types[STARTED] = TensorType(dtypes.bool_, ())
    return State(names, types, fills)
