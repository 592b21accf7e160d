"""Sequences and optionals. They exist only while compiling, so their lengths and positions must be known then."""

from itertools import accumulate, pairwise

from tandem import functions as td
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import ceil_div
from tandem.frontend.tensor import Tensor
from tandem.functions.indexing import slice_axis
from tandem.functions.shapes import as_axis
from tandem.importers.building import check_nodes
from tandem.onnx.node import OPERATORS, OnnxNode, Operator, Value, operator


def _position(node: OnnxNode, given: Tensor | None, default: int, limit: int, length: int) -> int:
    position = default if given is None else int(*node.sizes(given))
    require(-length <= position < limit, f"a sequence of {length} has no position {position}")
    return position + length if position < 0 else position


@operator("SequenceInsert")
def _insert(node: OnnxNode, items: tuple[Tensor, ...], x: Tensor, position: Tensor | None = None) -> Value:
    at = _position(node, position, len(items), len(items) + 1, len(items))
    return (*items[:at], x, *items[at:])


@operator("SequenceErase")
def _erase(node: OnnxNode, items: tuple[Tensor, ...], position: Tensor | None = None) -> Value:
    at = _position(node, position, -1, len(items), len(items))
    return (*items[:at], *items[at + 1 :])


@operator("SplitToSequence")
def _split_to_sequence(node: OnnxNode, x: Tensor, split: Tensor | None = None) -> Value:
    axis, lengths = as_axis(node.get("axis", 0), x.ndim), [1] if split is None else node.sizes(split)
    if split is None or split.ndim == 0:
        check_nodes(count := int(ceil_div(x.raw_shape[axis], lengths[0])), 0)
        lengths *= count
    parts = (slice_axis(x, axis, slice(*ends)) for ends in pairwise([0, *accumulate(lengths)]))
    return tuple(td.squeeze(part, axis) if split is None and not node.get("keepdims", 1) else part for part in parts)


_TABLE: dict[str, Operator] = {
    "ConcatFromSequence": lambda node, items: (td.stack if node.get("new_axis") else td.concat)(
        items, node.get("axis")
    ),
    "Optional": lambda node, x=None: x,
    "OptionalGetElement": lambda node, x: x,
    "OptionalHasElement": lambda node, x=None: td.asarray(x is not None),
    "SequenceAt": lambda node, items, at: items[_position(node, at, 0, len(items), len(items))],
    "SequenceConstruct": lambda node, *items: items,
    "SequenceEmpty": lambda node: (),
    "SequenceLength": lambda node, items: td.asarray(len(items)),
}
OPERATORS.update(_TABLE)
