"""Operators that read and write where tensors say."""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

from tandem import functions as td
from tandem.compiler import dtypes
from tandem.compiler.elementwise import Fn, identity
from tandem.compiler.primitives import TensorType
from tandem.compiler.symbolic import product
from tandem.functions.creation import TensorLike
from tandem.functions.indexing import along
from tandem.functions.shapes import as_axis
from tandem.operators.rearranging import scattered, scattered_mean
from tandem.tensor import Tensor
from tandem.torch.table import OPERATORS, Operator, operator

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


def _vector(x: TensorLike) -> TensorLike:
    """PyTorch takes a tensor with no axes for one of a single element."""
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
    if indices.size == 0:
        return td.reshape(x, out.shape)
    key = along(indices, as_axis(axis, x.ndim))
    for i, size in enumerate(indices.shape if values.ndim else ()):
        values = td.narrow(values, i, 0, size)
    if rule == "mean":
        return td.reshape(scattered_mean(x, key, values, with_own=with_own), out.shape)
    combine = None if rule is None else _COMBINATIONS[rule]
    if not with_own:
        start = {"amax": identity(Fn.MAX, x.dtype), "amin": identity(Fn.MIN, x.dtype), "prod": 1}.get(rule or "", 0)
        x = td.updated(x, key, start)
    return td.reshape(scattered(x, key, values, combine), out.shape)


@operator("masked_scatter")
def _masked_scatter(out: TensorType, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = td.broadcast_to(mask, out.shape)
    places = td.where(mask, td.reshape(td.cumsum(mask), out.shape), 0)
    return td.where(mask, td.take(td.pad(td.flatten(source), (1, 0)), places), x)


@operator("masked_scatter_backward")
def _masked_scatter_backward(out: TensorType, upstream: Tensor, mask: Tensor, _: Any) -> Tensor:
    mask = td.flatten(td.broadcast_to(mask, upstream.shape))
    room = td.zeros(product(out.shape) + 1, out.dtype)
    return td.reshape(td.updated(room, td.where(mask, td.cumsum(mask), 0), td.flatten(upstream))[1:], out.shape)


@operator("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    out: TensorType, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> list[Tensor | None]:
    _, mode, _, weights, _, padding = options
    bags = td.cumsum(td.updated(td.zeros(indices.size + 1, dtypes.int32), offsets, 1, add=True))[:-1] - 1
    bags = td.where(indices == padding, out.shape[0], bags)  # One more bag takes what is left out.
    rows = td.take(table, indices, 0) * (1 if weights is None else weights[:, None])
    room = td.zeros((out.shape[0] + 1, table.shape[1]), table.dtype)
    if mode == 2:
        result = scattered(td.updated(room, bags, -math.inf), bags, rows, td.maximum)
    else:
        result = scattered_mean(room, bags, rows, with_own=False) if mode else td.updated(room, bags, rows, add=True)
    return [result[:-1], None, None, None]


_TABLE: dict[str, Operator] = {
    "embedding": lambda out, table, indices, *_: td.take(table, indices, 0),
    "gather": lambda out, x, axis, indices, *_: (
        td.reshape(td.gather(_vector(x), axis, _vector(indices)), out.shape)
        if indices.size != 0
        else td.zeros(out.shape)
    ),
    "index_select": lambda out, x, axis, indices: td.reshape(td.take(_vector(x), _vector(indices), axis), out.shape),
    "masked_select": lambda out, x, mask: getitem(*td.broadcast_arrays(x, mask)),
    "nonzero": lambda out, x: td.stack(td.nonzero(_vector(x)), 1)[:, : x.ndim],
    "put": lambda out, x, indices, values, adds: td.reshape(
        td.updated(td.flatten(x), td.flatten(indices), td.flatten(values), add=adds), x.shape
    ),
    "scatter_add": lambda out, *operands: _scatter(out, *operands, "sum"),
    "searchsorted": lambda out, edges, x, _, right, side, order: _searched(
        edges if order is None else td.take_along_axis(edges, order), x, right=right or side == "right"
    ),
    "bucketize": lambda out, x, edges, _, right: _searched(edges, x, right=right),
}
OPERATORS.update(_TABLE)


def _searched(edges: Tensor, x: TensorLike, *, right: bool) -> Tensor:
    x, edges = td.asarray(x)[..., None], edges if edges.ndim == 1 else edges[..., None, :]
    return td.sum(~(x < edges) if right else ~(x <= edges), -1)
