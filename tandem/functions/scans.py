"""Running sums and products. They work in blocks, and then on the blocks' totals, so time is linear in the length."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import Slice, replace_axis
from tandem.compiler.ir.symbolic import ceil_div, maximum, positive_part, product, vmax
from tandem.frontend.tensor import Tensor
from tandem.functions import reductions
from tandem.functions.arithmetic import multiply, where
from tandem.functions.creation import TensorLike, arange, asarray, astype, build
from tandem.functions.shapes import as_axes, as_axis, concat, expand_dims, moveaxis, pad, permute_dims, reshape

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "prod"]

_SUM_BLOCK, _PRODUCT_BLOCK = 16, 6


def _widened(x: TensorLike, dtype: Any) -> tuple[Tensor, Any]:
    """The tensor to compute with, and the result's type."""
    x = asarray(x, dtype)
    if dtype is None and x.dtype not in dtypes.FLOATS:
        x = astype(x, dtypes.uint64 if x.dtype in (dtypes.uint32, dtypes.uint64) else dtypes.int64)
    return astype(x, dtypes.arithmetic_type(x.dtype)), x.dtype


def _in_blocks(x: Tensor, block: int, filler: int) -> Tensor:
    """The last axis as two, with at least one block."""
    blocks = maximum(ceil_div(x.shape[-1], block), 1)
    padded = pad(x, [*[(0, 0)] * (x.ndim - 1), (0, blocks * block - x.shape[-1])], filler)
    return reshape(padded, (*x.shape[:-1], blocks, block))


def _running(x: Tensor, *, inclusive: bool) -> Tensor:
    length = x.shape[-1]
    if vmax(length) <= _SUM_BLOCK:
        before = arange(length) < reshape(arange(length) + int(inclusive), (length, 1))
        return reductions.sum(where(before, expand_dims(x, -2), 0), -1, dtype=x.dtype)
    blocks = _in_blocks(x, _SUM_BLOCK, 0)
    offsets = _running(reductions.sum(blocks, -1, dtype=x.dtype), inclusive=False)
    sums = _running(blocks, inclusive=inclusive) + expand_dims(offsets, -1)
    return build(Slice(x.ndim - 1, 0, 1, length), reshape(sums, (*x.shape[:-1], product(blocks.shape[-2:]))))


def cumsum(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    wide, dtype = _widened(x, dtype)
    if axis is None:
        wide, axis = reshape(wide, wide.size), 0
    axis = as_axis(axis, wide.ndim)
    return astype(moveaxis(_running(moveaxis(wide, axis, -1), inclusive=True), -1, axis), dtype)


def cumulative_sum(x: TensorLike, *, axis: int | None = None, dtype: Any = None) -> Tensor:
    return cumsum(x, axis, dtype)


def doubling(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """The running result of any associative `combine(earlier, later)`, in one pass for each bit of the length."""
    axis = as_axis(axis, x.ndim)
    for bit in range(max(vmax(length := x.shape[axis]) - 1, 0).bit_length()):
        rest = positive_part(length - (1 << bit))
        head, earlier, later = (
            build(Slice(axis, start, 1, count), x)
            for start, count in ((0, length - rest), (0, rest), (length - rest, rest))
        )
        x = concat([head, combine(earlier, later)], axis)
    return x


def cumprod(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    wide, dtype = _widened(x, dtype)
    return astype(doubling(multiply, reshape(wide, wide.size) if axis is None else wide, axis or 0), dtype)


def cumulative_prod(x: TensorLike, *, axis: int | None = None, dtype: Any = None) -> Tensor:
    return cumprod(x, axis, dtype)


def prod(
    x: TensorLike, axis: int | Iterable[int] | None = None, *, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    wide, dtype = _widened(x, dtype)
    axes = as_axes(axis, wide.ndim)
    kept = [i for i in range(wide.ndim) if i not in axes]
    outer = tuple(wide.shape[i] for i in kept)
    rest = reshape(permute_dims(wide, [*kept, *axes]), (*outer, product(wide.shape[i] for i in axes)))
    while rest.shape[-1] != 1:
        blocks = _in_blocks(rest, _PRODUCT_BLOCK, 1)
        factors = (build(Slice(rest.ndim, i, 1, 1), blocks) for i in range(_PRODUCT_BLOCK))
        rest = reshape(reduce(multiply, factors), replace_axis(blocks.shape, rest.ndim))
    return astype(
        reshape(rest, [1 if i in axes else n for i, n in enumerate(wide.shape)] if keepdims else outer), dtype
    )
