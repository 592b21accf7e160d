"""The layout that `as_strided` must assume.

A program sees eager PyTorch's strides. The graph that PyTorch traces from it may have others, since decompositions
and the removal of mutations give their results layouts of their own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size
from tandem.errors import ModelError
from tandem.torch.values import Symbols, as_size, examples, is_dense, memory_order
from tandem.torch.views import base_of, is_view

_SEEN = "as_strided_of"


@dataclass(frozen=True, eq=False)
class _Seen:
    """A fake tensor with the layout that the program saw. PyTorch copies annotations, and cannot copy such a tensor."""

    tensor: torch.Tensor

    def __deepcopy__(self, memo: object) -> "_Seen":
        return self


def annotation(tensor: torch.Tensor) -> dict[str, Any]:
    """Notes, on the nodes that a call of `as_strided` is traced into, the tensor that it is given."""
    return {_SEEN: _Seen(tensor)}


def annotate_strided(module: fx.GraphModule) -> list[fx.Node]:
    """Gives the calls of `as_strided` in a graph of Dynamo's, and notes in each the tensor that it is given."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call") and "as_strided" in str(node.target)]
    for node in calls:
        node.meta["custom"] = node.meta.get("custom", {}) | annotation(node.all_input_nodes[0].meta["example_value"])
    return calls


def has_offset(call: fx.Node) -> bool:
    offset = call.args[3 + ("scatter" in str(call.target)) :] or [call.kwargs.get("storage_offset")]
    return offset[0] is not None


def check_changed(tensors: Iterable[torch.Tensor], *, offsets_matter: bool) -> None:
    """Checks the inputs that a graph changes.

    A new value has a storage of its own, which `as_strided` would then read.
    """
    for tensor in tensors:
        if not is_dense(tensor) or (offsets_matter and examples([tensor.storage_offset()]) != [0]):
            raise ModelError(
                "the program uses as_strided, and changes an input that is a part of a larger tensor; "
                "give it that whole tensor, or a clone of the part"
            )


def with_layout(node: fx.Node, operands: Sequence[Any], symbols: Symbols, values: Mapping[fx.Node, Any]) -> list[Any]:
    """The operands of `as_strided` or its scatter, then the order of the tensor's axes in memory and its offset.

    `as_strided` may reach beyond the view that it is given, so it reads the tensor which that is a view of.
    """
    source, (_, *geometry, offset) = node.all_input_nodes[0], operands
    like = traced = source.meta["val"]
    noted = None if node.meta.get("partitioner_tag") == "is_backward" else node.meta.get("custom", {}).get(_SEEN)
    seen = noted.tensor if noted else traced
    if examples(seen.shape) == examples(traced.shape) and _example_layout(seen) != _example_layout(traced):
        like = seen
    if offset is None:
        offset = as_size(like.storage_offset(), symbols)
    if like is traced and is_view(node):
        like = (source := base_of(source)).meta["val"]
    return [values[source], *geometry, offset, *_dense_layout(like, symbols)]


def _example_layout(like: torch.Tensor) -> list[Any]:
    axes = zip(examples(like.shape), like.stride(), strict=True)
    return examples([like.storage_offset(), *(stride for size, stride in axes if size != 1)])


def _dense_layout(like: torch.Tensor, symbols: Symbols) -> tuple[list[int], Size]:
    order, span = memory_order(like), cast(Size, 1)
    for axis in reversed(order):
        size, stride = as_size(like.shape[axis], symbols), as_size(like.stride(axis), symbols)
        require(size == 1 or stride == span, "its tensor has gaps in its memory; make that contiguous first")
        span *= size
    return order, as_size(like.storage_offset(), symbols)
