"""Keeps a tensor's strides through an in-place operator while PyTorch takes the mutations out of a program.

PyTorch replaces `x.tril_()` by `x.tril()`, which has a layout of its own. Later views follow that, so `reshape` and
`contiguous` could give a view where the program had a copy, or the reverse, and a write would go astray. The result of
`copy_` keeps its target's strides, so the operator works on a clone that is copied back. Neither costs Tandem anything.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.functional_utils import ViewMetaSequence
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from tandem.errors import ModelError
from tandem.torch.values import is_contiguous


def call_keeping_strides(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    written = _written(function, args, kwargs)
    if any(map(_is_unfolded, written)):
        raise ModelError("the program writes through a view from unfold, which PyTorch traces wrongly; use slices")
    if function is torch.ops.aten.copy_.default or all(map(is_contiguous, written)):
        return function(*args, **kwargs)
    clones = {id(x): (x, x.clone()) for x in written if not is_contiguous(x)}
    args, kwargs = tree_map(lambda x: clones[id(x)][1] if id(x) in clones else x, (args, kwargs))
    results = function(*args, **kwargs)
    targets = {id(clone): target.copy_(clone) for target, clone in clones.values()}
    return tree_map(lambda x: targets.get(id(x), x), results)


def _written(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[FunctionalTensor]:
    """The tensors whose elements an operator changes."""
    if not isinstance(function, torch._ops.OpOverload) or not function._schema.is_mutable:
        return []
    if torch.Tag.inplace_view in function.tags:
        return []
    parameters = function._schema.arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | dict(kwargs)
    written = (given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write)
    tensors = (x for value in written for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in tensors if isinstance(x, FunctionalTensor)]


def _is_unfolded(tensor: FunctionalTensor) -> bool:
    """Whether a tensor is a view from `unfold`, whose base PyTorch would rebuild with zeros between windows."""
    return any(type(view).__name__.startswith("unfold") for view in ViewMetaSequence(tensor).sequence)


class KeepingStrides(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A dispatch mode in which every operator is called through `call_keeping_strides`."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_keeping_strides(func, args, kwargs or {})
