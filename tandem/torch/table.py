"""The table of ATen's operators. PyTorch decomposes those that are not in it."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import torch
import torch._decomp

from tandem.operators.registry import REGISTERED

Operator: TypeAlias = Callable[..., Any]
"""Takes the type that PyTorch gives its result, or the first of them, and then every argument in the schema's order.

What it gives is cast to that type. A size that depends on data is None there.
"""

OPERATORS: dict[str, Operator] = {}
"""By `name.overload`, or by `name` for every other overload. Those of `prims` have that before them."""


def operator(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def name_of(target: Any) -> str:
    """As `td.register_operator` takes it."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name)
    return f"{getattr(target, 'namespace', None) or target.__module__}::{target.__name__}"


def find(target: Any) -> Operator | None:
    name = name_of(target).removeprefix("aten::")
    return OPERATORS.get(f"{name}.{getattr(target, '_overloadname', '')}") or OPERATORS.get(name)


def decompositions() -> dict[Any, Any]:
    return {op: rule for op, rule in _all_decompositions().items() if not find(op) and name_of(op) not in REGISTERED}


@cache
def _all_decompositions() -> dict[Any, Any]:
    rules = {**torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions()}
    return {op: rule for op, rule in rules.items() if name_of(op).startswith("aten::") and not op._schema.is_mutable}
