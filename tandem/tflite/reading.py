"""Reads a TFLite file through the schema's bindings, which check nothing themselves."""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tflite

from tandem.compiler.ir.dtypes import Array
from tandem.errors import FileError
from tandem.tflite.schema import Operation, Sparsity, Subgraph, TensorInfo, TfliteModel

T = TypeVar("T")

_VERSION = 3
_MOST_REREADING = 4
"""Offsets may point at shared parts, so that a small file could describe a vast model. One that takes more than this
many times its own size to read is refused."""
_TABLE_BYTES = 16
"""What reading one table counts for."""


def read_model(path: Path) -> TfliteModel:
    try:
        return _Reader(path.read_bytes()).model()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except _Corrupt as error:
        raise FileError(f"{path} is truncated, corrupt or not a TFLite model ({error})") from error
    except (struct.error, IndexError, OverflowError, TypeError, ValueError) as error:
        raise FileError(f"{path} is truncated, corrupt or not a TFLite model (it points outside itself)") from error


class _Corrupt(Exception):
    pass


class _Bytes(bytes):
    """A file's bytes. The bindings read a string as a slice, which would otherwise be cut short without an error."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop >= len(self):  # A string has a zero byte after it.
            raise IndexError(key)
        return super().__getitem__(key)


@cache
def _enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if isinstance(value, int) and name[0] != "_"}


def _fields(table: type) -> list[str]:
    """The names of a table's fields, for each of which the bindings have a function that adds it."""
    return [name for name in vars(table) if hasattr(tflite, f"{table.__name__}Add{name}")]


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise _Corrupt(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content, self._allowance = _Bytes(content), _MOST_REREADING * len(content)

    def model(self) -> TfliteModel:
        if len(self._content) < 8 or not tflite.Model.ModelBufferHasIdentifier(self._content, 0):
            raise _Corrupt("it lacks the identifier TFL3")
        root = tflite.Model.GetRootAs(self._content)
        if root.Version() != _VERSION:
            raise _Corrupt(f"its schema has version {root.Version()}, and not {_VERSION}")
        root.Description()
        buffers = [self._buffer(x) for x in self._tables(root, "Buffers")]
        names = [self._operator_name(x) for x in self._tables(root, "OperatorCodes")]
        tables = list(self._tables(root, "Subgraphs"))
        tensors = [[self._tensor(x, buffers) for x in self._tables(table, "Tensors")] for table in tables]
        subgraphs = tuple(self._subgraph(table, own, names) for table, own in zip(tables, tensors, strict=True))
        if not subgraphs or not subgraphs[0].outputs:
            raise _Corrupt("it has no graph with outputs")
        for index in (i for graph in subgraphs for operation in graph.operations for i in operation.subgraphs):
            _item(subgraphs, index, "subgraph")
        signature = next((x for x in self._tables(root, "SignatureDefs") if x.SubgraphIndex() == 0), None)
        return TfliteModel(subgraphs, *(self._aliases(signature, side, tensors[0]) for side in ("Inputs", "Outputs")))

    def _spend(self, count: int) -> None:
        self._allowance -= count
        if self._allowance < 0:
            raise _Corrupt("it describes more than its size can hold")

    def _tables(self, parent: Any, field: str) -> Iterator[Any]:
        count = getattr(parent, f"{field}Length")()
        self._spend(count * _TABLE_BYTES)
        return map(getattr(parent, field), range(count))

    def _vector(self, parent: Any, field: str) -> Array:
        if parent is None or not getattr(parent, f"{field}Length")():
            return np.zeros(0, np.int32)
        vector: Array = getattr(parent, f"{field}AsNumpy")()
        self._spend(vector.size)
        return vector

    def _numbers(self, parent: Any, field: str) -> tuple[int, ...]:
        return tuple(self._vector(parent, field).tolist())

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _buffer(self, table: Any) -> Array | None:
        if table.Offset() > 1:  # A model of over 2 GB keeps its weights after the flatbuffer.
            return np.frombuffer(self._content, np.uint8, table.Size(), table.Offset())
        return self._vector(table, "Data") if table.DataLength() else None

    def _operator_name(self, table: Any) -> str:
        if (code := table.BuiltinCode()) == tflite.BuiltinOperator.CUSTOM:
            return self._text(table.CustomCode()) or "CUSTOM"
        return _enum_names(tflite.BuiltinOperator).get(code, f"builtin operator {code}")

    def _tensor(self, table: Any, buffers: Sequence[Array | None]) -> TensorInfo:
        name, shape, quantization = self._text(table.Name()), self._numbers(table, "Shape"), table.Quantization()
        if min(shape, default=0) < 0:
            raise _Corrupt(f"tensor {name!r} has a negative size")
        zeros = self._vector(quantization, "ZeroPoint")
        return TensorInfo(
            name=name,
            type_name=_enum_names(tflite.TensorType).get(table.Type(), str(table.Type())),
            shape=shape,
            dynamic_axes=frozenset(np.flatnonzero(self._vector(table, "ShapeSignature") < 0).tolist()),
            data=_item(buffers, table.Buffer(), "buffer") if table.Buffer() else None,
            scales=self._vector(quantization, "Scale"),
            zeros=zeros if zeros.size else np.zeros(1, np.int64),
            quantized_axis=quantization.QuantizedDimension() if quantization else 0,
            is_variable=bool(table.IsVariable()),
            sparsity=self._sparsity(table.Sparsity()) if table.Sparsity() else None,
        )

    def _sparsity(self, table: Any) -> Sparsity:
        def indices(level: Any, field: str) -> Array:
            vector = _union(level, field, tflite.SparseIndexVector)
            return self._vector(vector, "Values").astype(np.int64)

        levels = tuple(
            x.DenseSize()
            if x.Format() == tflite.DimensionType.DENSE
            else (indices(x, "ArraySegments"), indices(x, "ArrayIndices"))
            for x in self._tables(table, "DimMetadata")
        )
        return Sparsity(self._numbers(table, "TraversalOrder"), self._numbers(table, "BlockMap"), levels)

    def _listed(self, parent: Any, field: str, tensors: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
        return tuple(_item(tensors, index, "tensor") for index in self._numbers(parent, field))

    def _subgraph(self, table: Any, tensors: Sequence[TensorInfo], names: Sequence[str]) -> Subgraph:
        operations = tuple(
            Operation(
                name=_item(names, x.OpcodeIndex(), "operator code"),
                inputs=tuple(None if i == -1 else _item(tensors, i, "tensor") for i in self._numbers(x, "Inputs")),
                outputs=self._listed(x, "Outputs", tensors),
                intermediates=self._listed(x, "Intermediates", tensors),
                options=self._options(
                    _union(x, "BuiltinOptions", tflite.BuiltinOptions)
                    or _union(x, "BuiltinOptions2", tflite.BuiltinOptions2)
                ),
                custom_options=self._vector(x, "CustomOptions").tobytes(),
            )
            for x in self._tables(table, "Operators")
        )
        return Subgraph(self._listed(table, "Inputs", tensors), self._listed(table, "Outputs", tensors), operations)

    def _options(self, table: Any) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for field in _fields(type(table)) if table else []:
            if hasattr(table, f"{field}AsNumpy"):
                options[field] = self._numbers(table, field)
            elif not hasattr(table, f"{field}Length"):
                value = getattr(table, field)()
                options[field] = self._text(value) if isinstance(value, bytes | None) else value
        return options

    def _aliases(self, signature: Any, side: str, tensors: Sequence[TensorInfo]) -> dict[TensorInfo, str]:
        entries = self._tables(signature, side) if signature else ()
        return {_item(tensors, x.TensorIndex(), "tensor"): self._text(x.Name()) for x in entries}


def _union(parent: Any, field: str, enum: type) -> Any:
    """The table in a union, or None if it is empty or of a kind that the bindings do not know."""
    kind = getattr(tflite, _enum_names(enum).get(getattr(parent, f"{field}Type")(), "NONE"), None)
    if kind is None or (place := getattr(parent, field)()) is None:
        return None
    table = kind()
    table.Init(place.Bytes, place.Pos)
    return table
