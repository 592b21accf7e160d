"""The table of ATen's operators. PyTorch decomposes those that are not in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch
import torch._decomp

from tandem.importers.registry import REGISTERED, Function

Operator: TypeAlias = Callable[..., Any]
"""An operator takes the type of its first result in PyTorch, and then every argument in the schema's order.

What it gives is cast to that type. A size that depends on data is None there.
"""

OPERATORS: dict[str, Operator] = {}
"""The keys are `name.overload`, or `name` for every other overload. Those from `prims` start with `prims::`."""
UNREAD = object()
"""A result that is only for the operator's own gradient, which does without it here."""
BY_LAYOUT = ("aten::as_strided", "aten::as_strided_scatter")
"""The last two arguments of these operators are the order of a tensor's axes in PyTorch's memory, and its offset."""


def operator(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def name_of(target: Any) -> str:
    """The name of an operator, as `td.register_operator` takes it."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name)
    return f"{getattr(target, 'namespace', None) or target.__module__}::{target.__name__}"


def find(target: Any) -> Operator | None:
    name = name_of(target).removeprefix("aten::")
    return OPERATORS.get(f"{name}.{getattr(target, '_overloadname', '')}") or OPERATORS.get(name)


@contextmanager
def without_libraries() -> Iterator[None]:
    """Turns off oneDNN and NNPACK.

    Tracing would ask which runs a convolution, and guard on the sizes that decide it.
    """
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch.backends.nnpack.flags(enabled=False):
        yield


def decompositions() -> dict[Any, Any]:
    return {op: rule for op, rule in _all_decompositions().items() if not find(op) and name_of(op) not in REGISTERED}


@cache
def _all_decompositions() -> dict[Any, Any]:
    rules = {**torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions()}
    kept = {op: rule for op, rule in rules.items() if name_of(op).startswith("aten::") and not op._schema.is_mutable}
    return kept | {
        (op := torch.ops.aten._native_batch_norm_legit.default): rules[op]
    }  # The rules for inference lead to it.
