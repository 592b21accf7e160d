"""Operators that make tensors, or rearrange them by rules that do not depend on data. Codes pass unchanged."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np
from tflite import MirrorPadMode

from tandem import functions as td
from tandem.compiler.composites.quantized_arithmetic import all_codes, lookup
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import replace_axis, require
from tandem.compiler.ir.symbolic import Size, total, vmin
from tandem.frontend.tensor import Tensor
from tandem.functions.shape_guards import with_shape
from tandem.functions.shapes import as_axis, broadcast_shapes
from tandem.importers.rearranging import counted_range, depth_to_space, padded, space_to_depth
from tandem.tflite.node import OPERATORS, QUANTIZED, Operator, TfliteNode, any_type, nearest_codes, operator


def _vector(sizes: Sequence[Size], dtype: dtypes.DType) -> Tensor:
    return td.astype(td.stack(sizes), dtype) if sizes else td.zeros(0, dtype)


_TABLE: dict[str, Operator] = {
    "BROADCAST_ARGS": lambda node, a, b: _vector(broadcast_shapes(*(tuple(node.sizes(x)) for x in (a, b))), a.dtype),
    "BROADCAST_TO": lambda node, x, shape: td.broadcast_to(x, node.sizes(shape)),
    "DENSIFY": lambda node, x: x,  # Sparse constants are made dense as they are read.
    "DEPTH_TO_SPACE": lambda node, x: depth_to_space(x, [node["BlockSize"]] * 2),
    "EXPAND_DIMS": lambda node, x, axis: td.expand_dims(x, node.ints(axis)),
    "FILL": lambda node, shape, value: td.full(node.sizes(shape), value),
    "PACK": lambda node, *parts: td.stack(parts, node["Axis"]),
    "RANK": lambda node, x: td.asarray(x.ndim, dtypes.int32),
    "REVERSE_V2": lambda node, x, axes: td.flip(x, node.ints(axes)),
    "SHAPE": lambda node, x: _vector(x.raw_shape, node.output.dtype),
    "SPACE_TO_DEPTH": lambda node, x: space_to_depth(x, [node["BlockSize"]] * 2),
    "SQUEEZE": lambda node, x: td.squeeze(x, node["SqueezeDims"] or None),
    "TILE": lambda node, x, repeats: td.tile(x, node.sizes(repeats)),
    "TRANSPOSE": lambda node, x, order: td.permute_dims(x, node.ints(order)),
    "ZEROS_LIKE": lambda node, x: td.zeros_like(x),
}
OPERATORS.update(_TABLE)
QUANTIZED.update(_TABLE)


@operator("RANGE")
def _range(node: TfliteNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return counted_range(start, limit, delta, node.shapes)


@any_type("RESHAPE")
def _reshape(node: TfliteNode, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is not None and shape.ndim == 1:
        return td.reshape(x, node.sizes(shape))
    stated = node["NewShape"] or ()
    return td.reshape(x, () if stated == (0,) else stated)  # Old converters wrote a scalar's shape so.


@any_type("CONCATENATION")
def _concatenation(node: TfliteNode, *parts: Tensor) -> Tensor:
    """Imports CONCATENATION. The parts of a uint8 one may have scales of their own."""

    def converted(index: int, x: Tensor) -> Tensor:
        params, result = node.input(index).params, node.output.params
        if params == result:
            return x
        factor = np.float32(params.scale) * (1 / np.float32(result.scale))
        return Tensor(lookup(x.node, nearest_codes(all_codes(x.dtype) * factor - params.zero * factor, result)))

    require(not node["FusedActivationFunction"], "it cannot have a fused activation")
    if node.output.is_quantized and node.output.dtype == dtypes.uint8:
        parts = tuple(converted(i, x) for i, x in enumerate(parts))
    return td.concat(parts, node["Axis"])


def _zero(node: TfliteNode) -> int:
    """The element of the output that stands for 0."""
    return node.output.params.zero if node.output.is_quantized else 0


def _widths(node: TfliteNode, table: Tensor, axes: int) -> list[tuple[Size, Size]]:
    widths = node.pairs(table)
    require(len(widths) == axes, f"it needs widths for {axes} axes, not {len(widths)}")
    require(all(vmin(x) >= 0 for pair in widths for x in pair), "its widths cannot be negative")
    return widths


@any_type("PAD", "PADV2")
def _pad(node: TfliteNode, x: Tensor, table: Tensor, value: Tensor | None = None) -> Tensor:
    widths, zero = _widths(node, table, x.ndim), _zero(node)
    return padded(x, widths, value=td.asarray(zero, x.dtype) if value is None else td.reshape(value, ()))


@any_type("MIRROR_PAD")
def _mirror_pad(node: TfliteNode, x: Tensor, table: Tensor) -> Tensor:
    return padded(x, _widths(node, table, x.ndim), "reflect" if node["Mode"] == MirrorPadMode.REFLECT else "symmetric")


@any_type("SPACE_TO_BATCH_ND")
def _space_to_batch(node: TfliteNode, x: Tensor, block: Tensor, table: Tensor) -> Tensor:
    steps, (batch, *_, channels) = node.ints(block), x.raw_shape
    x = padded(x, [(0, 0), *_widths(node, table, len(steps)), (0, 0)], value=td.asarray(_zero(node), x.dtype))
    x = space_to_depth(x, steps)
    x = td.moveaxis(td.reshape(x, (*x.raw_shape[:-1], prod(steps), channels)), -2, 0)
    return td.reshape(x, (prod(steps) * batch, *x.raw_shape[2:]))


@any_type("BATCH_TO_SPACE_ND")
def _batch_to_space(node: TfliteNode, x: Tensor, block: Tensor, table: Tensor) -> Tensor:
    steps = node.ints(block)
    x = td.moveaxis(td.reshape(x, (prod(steps), -1, *x.raw_shape[1:])), 0, -2)
    crops = [(-before, -after) for before, after in _widths(node, table, len(steps))]
    return padded(depth_to_space(td.flatten(x, -2), steps), [(0, 0), *crops, (0, 0)])


def _parts(node: TfliteNode, stated: str) -> int:
    """The number of outputs, which an option repeats."""
    count = len(node.operation.outputs)
    require(node[stated] == count, f"it has {count} outputs, and says that it has {node[stated]}")
    return count


@any_type("UNPACK")
def _unpack(node: TfliteNode, x: Tensor) -> list[Tensor]:
    axis, count = as_axis(node["Axis"], x.ndim), _parts(node, "Num")
    x = with_shape(x, replace_axis(x.raw_shape, axis, count), f"{x.type} does not have {count} parts")
    return list(td.unstack(x, axis=axis))


@any_type("SPLIT")
def _split(node: TfliteNode, axis: Tensor, x: Tensor) -> list[Tensor]:
    return td.split(x, _parts(node, "NumSplits"), *node.ints(axis))


@any_type("SPLIT_V")
def _split_v(node: TfliteNode, x: Tensor, given: Tensor, axis: Tensor) -> list[Tensor]:
    lengths, (along,) = node.sizes(given), node.ints(axis)
    require(len(lengths) == _parts(node, "NumSplits"), "it needs one length for each output")
    rest = x.raw_shape[along] - total(length for length in lengths if length != -1)
    require(lengths.count(-1) == 1 or rest == 0, f"its parts {lengths} do not add up to {x.raw_shape[along]}")
    return td.split(x, list(accumulate(rest if length == -1 else length for length in lengths))[:-1], along)
