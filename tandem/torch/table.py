"""The table of ATen's operators. PyTorch decomposes those that are not in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch
import torch._decomp

from tandem.importers.registry import REGISTERED, Function

Operator: TypeAlias = Callable[..., Any]
"""Takes the type that PyTorch gives its result, or the first of them, and then every argument in the schema's order.

What it gives is cast to that type. A size that depends on data is None there.
"""

OPERATORS: dict[str, Operator] = {}
"""By `name.overload`, or by `name` for every other overload. Those of `prims` have that before them."""
UNREAD = object()
"""A result that is only for the operator's own gradient, which does without it here."""
BY_LAYOUT = ("aten::as_strided", "aten::as_strided_scatter")
"""Their last two arguments are the order of their tensor's axes in PyTorch's memory, and its offset there."""


def operator(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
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


@contextmanager
def without_libraries() -> Iterator[None]:
    """Otherwise tracing asks which of them would run a convolution, and then holds only for sizes that answer alike."""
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
