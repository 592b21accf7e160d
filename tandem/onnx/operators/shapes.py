"""Operators that make tensors, or rearrange them by rules that do not depend on data."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from onnx import numpy_helper

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import replace_axis, require
from tandem.compiler.ir.symbolic import Size, ceil_div, minimum, product, total
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.ir.unbacked import clamped, is_never_negative
from tandem.frontend.tensor import Tensor
from tandem.functions.indexing import slice_axis
from tandem.functions.shape_guards import with_shape
from tandem.functions.shapes import as_axes, as_axis, broadcast_shapes
from tandem.importers.rearranging import counted_range, padded
from tandem.onnx.node import OPERATORS, OnnxNode, Operator, constant, element_type, operator

_TABLE: dict[str, Operator] = {
    "Concat": lambda node, *parts: td.concat(parts, node.get("axis")),
    "Expand": lambda node, x, shape: td.broadcast_to(x, broadcast_shapes(unwrap(x.shape), tuple(node.sizes(shape)))),
    "Identity": lambda node, x: x,
    "Size": lambda node, x: td.asarray(x.size),
    "Squeeze": lambda node, x, axes=None: td.squeeze(x, node.ints("axes", axes)),
    "Tile": lambda node, x, repeats: td.tile(x, node.sizes(repeats)),
    "Transpose": lambda node, x: td.transpose(x, node.get("perm")),
    "Trilu": lambda node, x, k=None: (td.triu if node.get("upper", 1) else td.tril)(x, 0 if k is None else k),
    "Unsqueeze": lambda node, x, axes=None: td.expand_dims(x, node.ints("axes", axes) or []),
}
OPERATORS.update(_TABLE)


@operator("Constant")
def _constant(node: OnnxNode) -> Tensor:
    require(len(node.attributes) == 1, "it needs exactly one value")
    ((kind, value),) = node.attributes.items()
    require("string" not in kind and "sparse" not in kind, f"a constant given as {kind} is not supported")
    return constant(value) if kind == "value" else td.asarray(value, dtypes.int64 if "int" in kind else dtypes.float32)


@operator("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Tensor) -> Tensor:
    value = constant(node.get("value", numpy_helper.from_array(np.zeros(1, np.float32))))
    return td.full(node.sizes(shape), td.reshape(value, ()))


@operator("EyeLike")
def _eye_like(node: OnnxNode, x: Tensor) -> Tensor:
    (rows, columns), kind = x.raw_shape, node.get("dtype")
    diagonal = td.arange(columns) - td.arange(rows)[:, None] == node.get("k", 0)
    return td.astype(diagonal, element_type(kind, "its result") if kind else x.dtype)


@operator("Flatten")
def _flatten(node: OnnxNode, x: Tensor) -> Tensor:
    axis = node.get("axis", 1)
    return td.reshape(x, (product(x.raw_shape[:axis]), product(x.raw_shape[axis:])))


@operator("Pad")
def _pad(
    node: OnnxNode, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    sizes, listed = node.get("pads") if pads is None else node.sizes(pads), as_axes(node.ints("", axes), x.ndim)
    widths = dict(zip(listed, zip(sizes[: len(listed)], sizes[len(listed) :], strict=True), strict=True))
    fill = node.get("value", 0) if value is None or value.raw_size == 0 else td.reshape(value, ())
    return padded(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], node.get("mode", "constant"), fill)


@operator("Range")
def _range(node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return counted_range(start, limit, delta, node.shapes)


@operator("Reshape")
def _reshape(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    sizes, copies = node.sizes(shape), not node.get("allowzero")
    return td.reshape(
        x, [x.raw_shape[i] if size == 0 and copies and i < x.ndim else size for i, size in enumerate(sizes)]
    )


@operator("Shape")
def _shape(node: OnnxNode, x: Tensor) -> Tensor:
    sizes = x.raw_shape[node.get("start") : node.get("end")]
    return td.stack(sizes) if sizes else td.zeros(0, dtypes.int64)


def _bounds(node: OnnxNode, given: Tensor) -> Sequence[Size | Tensor]:
    return node.known(given) or td.unstack(given)


def _clamped_start(start: Size | Tensor, size: Size) -> Size | Tensor:
    """A slice's start.

    Going down from before the axis, ONNX starts at its first element, where Python takes nothing.
    """
    if isinstance(start, Tensor):
        start = td.astype(start, dtypes.int64)
        return td.where(start < 0, td.maximum(start + size, 0), start)
    return start if is_never_negative(start) or start >= 0 else clamped(start + size)


@operator("Slice")
def _slice(
    node: OnnxNode,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = node.get("starts") if starts is None else _bounds(node, starts)
    lasts = node.get("ends") if ends is None else _bounds(node, ends)
    columns = (node.ints("axes", axes) or range(len(firsts)), firsts, lasts, node.ints("", steps) or [1] * len(firsts))
    require(len(set(map(len, columns))) == 1, "its starts, ends, axes and steps must have one length")
    for axis, first, last, step in zip(*columns, strict=True):
        axis = as_axis(axis, x.ndim)
        x = slice_axis(x, axis, slice(_clamped_start(first, x.raw_shape[axis]) if step < 0 else first, last, step))
    return x


@operator("Split")
def _split(node: OnnxNode, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    axis, count = as_axis(node.get("axis", 0), x.ndim), len(node.proto.output)
    size = x.raw_shape[axis]
    if lengths := (node.get("split") if split is None else node.sizes(split)):
        message = f"its parts {lengths} do not add up to {size}"
        x = with_shape(x, replace_axis(x.raw_shape, axis, total(lengths)), message)
        cuts = [0, *accumulate(lengths)]
    else:
        cuts = [minimum(ceil_div(size, count) * i, size) for i in range(count + 1)]
    return [slice_axis(x, axis, slice(*window)) for window in pairwise(cuts)]
