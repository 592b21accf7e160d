"""Serialises frozen dataclasses as JSON for the cache. They are read back by their annotations, without pickle."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import numpy as np

from tandem.compiler.ir.dtypes import DType, as_dtype
from tandem.compiler.ir.steps import ControlFlow, Step
from tandem.compiler.ir.symbolic import Dim, Expr, Size, Symbol, parse, show, symbols
from tandem.support.records import from_json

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
    read_size = cache(lambda text: parse(str(text), dims))
    steps = {step.__name__: step for step in (*Step.__subclasses__(), *ControlFlow.__subclasses__())}

    def read_step(value: dict[str, Any]) -> Any:
        return from_json(steps[value["step"]], {name: x for name, x in value.items() if name != "step"}, readers)

    readers: dict[Any, Callable[[Any], Any]] = {Size: read_size, Dim: read_size, DType: as_dtype, Step: read_step}
    record: Record = from_json(kind, data["record"], readers)
    return record
