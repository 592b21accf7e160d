"""Serialises frozen dataclasses as JSON for the cache. They are read back by their annotations, without pickle."""

from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from tandem.compiler.ir.dtypes import as_dtype
from tandem.compiler.ir.steps import ControlFlow, Step
from tandem.compiler.ir.symbolic import Dim, Expr, Size, Symbol, parse, show, symbols

Record = TypeVar("Record")


def encode(record: object) -> dict[str, Any]:
    names: dict[Symbol, str] = {}

    def write(value: Any) -> Any:
        if isinstance(value, Expr):
            for dim in symbols(value):
                names.setdefault(dim, f"d{len(names)}")
            return show(value, names)
        if is_dataclass(value):
            tag = {"step": type(value).__name__} if isinstance(value, Step) else {}
            return tag | {field.name: write(getattr(value, field.name)) for field in fields(value)}
        if isinstance(value, tuple):
            return [write(item) for item in value]
        return value.name if isinstance(value, Enum | np.dtype) else value

    return {"record": write(record), "dims": {name: [dim.name, dim.min, dim.max] for dim, name in names.items()}}


def decode(kind: type[Record], data: dict[str, Any]) -> Record:
    dims = {key: Dim(name, min=low, max=high) for key, (name, low, high) in data["dims"].items()}
    read_size, hints = cache(lambda text: parse(text, dims)), cache(get_type_hints)
    steps = {step.__name__: step for step in (*Step.__subclasses__(), *ControlFlow.__subclasses__())}

    def read(kind: Any, value: Any) -> Any:
        if kind in (Size, Dim):
            return read_size(str(value))
        if kind is Step:
            kind = steps[value["step"]]
        if is_dataclass(kind) and isinstance(kind, type):
            return kind(**{name: read(hint, value[name]) for name, hint in hints(kind).items()})
        if get_origin(kind) is tuple:
            return tuple(read(get_args(kind)[0], item) for item in value)
        if get_origin(kind) is np.dtype:
            return as_dtype(value)
        return kind[value] if issubclass(kind, Enum) else value

    return read(kind, data["record"])  # type: ignore[no-any-return]
