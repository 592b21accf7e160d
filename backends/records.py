"""Serialises frozen dataclasses as JSON for the cache. They are read back by their annotations, without pickle."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeVar, get_type_hints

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

    hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)

    def read_step(value: dict[str, Any]) -> Any:
        step = steps[value["step"]]
        return step(**{name: from_json(hints(step)[name], x, readers) for name, x in value.items() if name != "step"})

    readers: dict[Any, Callable[[Any], Any]] = {Size: read_size, Dim: read_size, DType: as_dtype, Step: read_step}
    readers |= dict.fromkeys(steps.values(), read_step)  # A step has its tag also where a field names its exact class.
    record: Record = from_json(kind, data["record"], readers)
    return record
