"""Gathers, scatters and the other operators that take their indices from tensors."""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.primitives import TensorType, require
from tandem.compiler.ir.symbolic import Size, product
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.ir.unbacked import is_never_negative
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.creation import TensorLike
from tandem.functions.indexing import along
from tandem.functions.shapes import as_axis
from tandem.functions.sizes import check
from tandem.importers.rearranging import scattered, scattered_mean
from tandem.torch.table import OPERATORS, UNREAD, Operator, operator
from tandem.torch.values import inverse_order

_MAXIMUM = 2
"""This is the number of an embedding bag's "max" mode, which follows "sum" and "mean"."""
_COMBINATIONS = {
    "sum": td.add,
    "add": td.add,
    "prod": td.multiply,
    "multiply": td.multiply,
    "amax": td.maximum,
    "amin": td.minimum,
}


def _key(indices: Sequence[Tensor | None]) -> Any:
    items = [slice(None) if x is None else x != 0 if x.dtype == dtypes.uint8 else x for x in indices]
    return items[0] if len(items) == 1 else tuple(items)


def _from_zero(indices: Tensor) -> Tensor:
    """Makes negative indices an error, since PyTorch counts from the end only where it is given square brackets."""
    check(td.any(indices < 0), "an index is negative, as a token or a label must not be")
    return indices


def _vector(x: TensorLike) -> TensorLike:
    """Turns a tensor with no axes into one of a single element, as PyTorch does."""
    return x[None] if isinstance(x, Tensor) and not x.ndim else x


@operator("index.Tensor", "_unsafe_index")
def _index(out: TensorType, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@operator("index_put", "_unsafe_index_put")
def _index_put(out: TensorType, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    return td.updated(x, _key(indices), values, add=adds)


@operator("scatter", "scatter_reduce")
def _scatter(
    out: TensorType, x: Tensor, axis: int, indices: Tensor, values: Any, rule: str | None = None, with_own: bool = True
) -> Tensor:
    x, indices, values = _vector(x), _vector(indices), td.asarray(values, x.dtype)
    if indices.raw_size == 0:
        return td.reshape(x, out.shape)
    key = along(indices, as_axis(axis, x.ndim))
    for i, size in enumerate(indices.raw_shape if values.ndim else ()):
        values = td.narrow(values, i, 0, size)
    if rule == "mean":
        return td.reshape(scattered_mean(x, key, values, with_own=with_own), out.shape)
    combine = None if rule is None else _COMBINATIONS[rule]
    if not with_own:
        start = {"amax": identity(Fn.MAX, x.dtype), "amin": identity(Fn.MIN, x.dtype), "prod": 1}.get(rule or "", 0)
        x = td.updated(x, key, start)
    return td.reshape(scattered(x, key, values, combine), out.shape)


@operator("index_reduce")
def _index_reduce(out: TensorType, x: Tensor, axis: int, indices: Tensor, values: Tensor, *rule: Any) -> Tensor:
    later = max(x.ndim, 1) - 1 - as_axis(axis, max(x.ndim, 1))
    indices = td.broadcast_to(td.reshape(indices, (indices.raw_size,) + (1,) * later), values.raw_shape or (1,))
    return _scatter(out, x, axis, indices, values, *rule)


@operator("repeat_interleave.Tensor")
def _repeat_interleave(out: TensorType, counts: Tensor, _: Any) -> Tensor:
    require(out.shape[0] is not None, "its length has no bound; give it an output_size")
    return _groups(td.cumsum(counts), out.shape[0])


def _groups(ends: Tensor, count: Size) -> Tensor:
    """For each position below the count, how many of the ends are not past it."""
    return td.cumsum(td.updated(td.zeros(count + 1, dtypes.int32), ends, 1, add=True))[:-1]


@operator("histc")
def _histogram(out: TensorType, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    require(low < high, "it needs a least and a greatest value")
    places = td.minimum(td.astype((widened(x)[0] - low) * bins / (high - low), dtypes.int32), bins - 1)
    places = td.where((x >= low) & (x <= high), places, bins)
    return td.updated(td.zeros(bins + 1, dtypes.int32), td.flatten(places), 1, add=True)[:-1]


def _in_memory(x: Tensor, sizes: Any, strides: Any, offset: Any, order: Any, start: Size) -> tuple[Tensor, Tensor]:
    """The elements of x as they lie, and the places among them that the strides reach."""
    require(is_never_negative(first := offset - start), "it reaches outside its tensor")
    places = td.asarray(first)
    for size, stride in zip(sizes, strides, strict=True):
        places = places[..., None] + td.arange(size) * stride
    return td.flatten(td.permute_dims(x, order)), places


def _dense_order(x: Tensor, sizes: Any, strides: Any, offset: Any, _: Any, start: Size) -> list[int] | None:
    """The order of a strided view's axes in memory, if it has each element of x once and so needs no lookup."""
    rest = [axis for axis, size in enumerate(sizes) if size != 1]
    order: list[int] = []
    span: Size = 1
    while (axis := next((axis for axis in rest if strides[axis] == span), None)) is not None:
        order.insert(0, axis)
        rest.remove(axis)
        span *= sizes[axis]
    if rest or offset != start or span != product(x.node.shape):
        return None
    return [*(axis for axis in range(len(sizes)) if axis not in order), *order]


@operator("as_strided")
def _strided(out: TensorType, x: Tensor, *layout: Any) -> Tensor:
    if (order := _dense_order(x, *layout)) is None:
        return td.take(*_in_memory(x, *layout))
    in_memory = td.reshape(td.permute_dims(x, layout[-2]), [layout[0][axis] for axis in order])
    return td.permute_dims(in_memory, inverse_order(order))


@operator("as_strided_scatter")
def _strided_scatter(out: TensorType, x: Tensor, part: Tensor, *layout: Any) -> Tensor:
    order = layout[-2]
    dense = _dense_order(x, *layout)
    changed = td.updated(*_in_memory(x, *layout), part) if dense is None else td.permute_dims(part, dense)
    return td.permute_dims(td.reshape(changed, [x.raw_shape[axis] for axis in order]), inverse_order(order))


@operator("masked_scatter")
def _masked_scatter(out: TensorType, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = td.broadcast_to(mask, out.shape)
    places = td.where(mask, td.reshape(td.cumsum(mask), out.shape), 0)
    return td.where(mask, td.take(td.pad(td.flatten(source), (1, 0)), places), x)


@operator("masked_scatter_backward")
def _masked_scatter_backward(out: TensorType, cotangent: Tensor, mask: Tensor, _: Any) -> Tensor:
    mask = td.flatten(td.broadcast_to(mask, cotangent.raw_shape))
    room = td.zeros(product(out.shape) + 1, out.dtype)
    return td.reshape(td.updated(room, td.where(mask, td.cumsum(mask), 0), td.flatten(cotangent))[1:], out.shape)


def _bags(indices: Tensor, offsets: Tensor, count: Size, padding: int) -> Tensor:
    """The bag of each index. One more bag takes those that are left out."""
    return td.where(indices == padding, count, _groups(offsets, indices.raw_size) - 1)


@operator("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(out: TensorType, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> list[Any]:
    """An embedding bag. Its last result has the row of the table that each maximum is in, or -1."""
    (_, mode, _, weights, _, padding), (count, width) = options, out.shape
    bags, room = _bags(indices, offsets, count, padding), td.zeros((count + 1, width), table.dtype)
    rows = td.take(table, indices, 0) * (1 if weights is None else weights[:, None])
    if mode == _MAXIMUM:
        result = scattered(td.updated(room, bags, -math.inf), bags, rows, td.maximum)
        holders = td.where(rows == result[bags], indices[:, None], -1)
        holders = scattered(td.full(room.raw_shape, -1, holders.dtype), bags, holders, td.maximum)
        return [result[:-1], UNREAD, UNREAD, holders[:-1]]
    result = scattered_mean(room, bags, rows, with_own=False) if mode else td.updated(room, bags, rows, add=True)
    return [result[:-1], UNREAD, UNREAD, UNREAD]


@operator("_embedding_bag_backward")
def _embedding_bag_backward(out: TensorType, cotangent: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    _, _, holders, _, by_frequency, mode, sparse, weights, padding = rest
    require(not (by_frequency or sparse), "a gradient that is sparse, or scaled by frequency, is not supported")
    table, count = td.zeros(out.shape, out.dtype), cotangent.raw_shape[0]
    if mode == _MAXIMUM:
        return td.scatter_add(table, 0, td.maximum(holders, 0), td.where(holders < 0, 0, cotangent))
    bags = _bags(indices, offsets, count, padding)
    if mode:
        weights = 1 / td.updated(td.zeros(count + 1), bags, 1, add=True)[bags]
    rows = td.pad(cotangent, [(0, 1), (0, 0)])[bags]
    return td.updated(table, indices, rows if weights is None else rows * weights[:, None], add=True)


@operator("_embedding_bag_per_sample_weights_backward")
def _sample_weights_backward(out: TensorType, cotangent: Tensor, table: Tensor, *rest: Any) -> Tensor:
    indices, offsets, _, _, padding = rest
    bags = _bags(indices, offsets, cotangent.raw_shape[0], padding)
    return td.sum(td.pad(cotangent, [(0, 1), (0, 0)])[bags] * table[indices], 1)


_TABLE: dict[str, Operator] = {
    "embedding": lambda out, table, indices, *_: td.take(table, _from_zero(indices), 0),
    "gather": lambda out, x, axis, indices, *_: (
        td.reshape(td.gather(_vector(x), axis, _vector(_from_zero(indices))), out.shape)
        if unwrap(indices.size) != 0
        else td.zeros(out.shape)
    ),
    "index_select": lambda out, x, axis, indices: td.reshape(td.take(_vector(x), _vector(indices), axis), out.shape),
    "masked_select": lambda out, x, mask: getitem(*map(td.flatten, td.broadcast_arrays(x, mask))),
    "nonzero": lambda out, x: td.stack(td.nonzero(_vector(x)), 1)[:, : x.ndim],
    "put": lambda out, x, indices, values, adds: td.reshape(
        td.updated(td.flatten(x), td.flatten(indices), td.flatten(values), add=adds), unwrap(x.shape)
    ),
    "scatter_add": lambda out, *operands: OPERATORS["scatter"](out, *operands, "sum"),
    "searchsorted": lambda out, edges, x, _, right, side, order: _searched(
        edges if order is None else td.take_along_axis(edges, order), x, right=right or side == "right"
    ),
    "bucketize": lambda out, x, edges, _, right: _searched(edges, x, right=right),
}
OPERATORS.update(_TABLE)


def _searched(edges: Tensor, x: TensorLike, *, right: bool) -> Tensor:
    x, edges = td.asarray(x)[..., None], edges if edges.ndim == 1 else edges[..., None, :]
    return td.sum(~(x < edges) if right else ~(x <= edges), -1)
