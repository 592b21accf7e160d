"""The table of ATen's operators. PyTorch decomposes those that are not in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch
import torch._decomp

from tandem.errors import ModelError
from tandem.operators.registry import REGISTERED
from tandem.torch.values import memory_order

Operator: TypeAlias = Callable[..., Any]
"""Takes the type that PyTorch gives its result, or the first of them, and then every argument in the schema's order.

What it gives is cast to that type. A size that depends on data is None there.
"""

aten = torch.ops.aten
OPERATORS: dict[str, Operator] = {}
"""By `name.overload`, or by `name` for every other overload. Those of `prims` have that before them."""
UNREAD = object()
"""A result that is only for the operator's own gradient, which does without it here."""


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


@contextmanager
def without_libraries() -> Iterator[None]:
    """Otherwise tracing asks which of them would run a convolution, and then holds only for sizes that answer alike."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch.backends.nnpack.flags(enabled=False):  # type: ignore[no-untyped-call]
        yield


def decompositions() -> dict[Any, Any]:
    return {op: rule for op, rule in _all_decompositions().items() if not find(op) and name_of(op) not in REGISTERED}


@cache
def _all_decompositions() -> dict[Any, Any]:
    rules = {**torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions()}
    rules |= {aten.as_strided.default: _strided, aten.as_strided_scatter.default: _strided_scatter}
    kept = {op: rule for op, rule in rules.items() if name_of(op).startswith("aten::") and not op._schema.is_mutable}
    return kept | {(op := aten._native_batch_norm_legit.default): rules[op]}  # The rules for inference lead to it.


def _in_memory(x: Any, sizes: Any, strides: Any, offset: Any) -> tuple[list[int], Any]:
    """The order in which PyTorch has the axes of x, and where in that lies each element that the strides reach."""
    order, start = memory_order(x), 0 if offset is None else offset - x.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if not x.permute(order).is_contiguous() or start < 0 or (last >= x.numel() and 0 not in sizes):
        raise ModelError("as_strided reaches outside its tensor, or takes one with gaps in its memory")
    places = torch.full((), start, device=x.device)
    for size, stride in zip(sizes, strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size, device=x.device) * stride
    return order, places


def _strided(x: Any, sizes: Any, strides: Any, offset: Any = None) -> Any:
    order, places = _in_memory(x, sizes, strides, offset)
    return aten.index(x.permute(order).reshape(-1), [places])


def _strided_scatter(x: Any, part: Any, sizes: Any, strides: Any, offset: Any = None) -> Any:
    order, places = _in_memory(x, sizes, strides, offset)
    changed = aten.index_put((dense := x.permute(order)).reshape(-1), [places], part)
    return changed.reshape(dense.shape).permute([order.index(axis) for axis in range(x.ndim)])
