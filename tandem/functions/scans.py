"""Scans (running sums, products and extremes), and the product along axes."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from tandem.compiler.composites.axes import in_blocks
from tandem.compiler.composites.scan import Scan, hillis_steele_scan, running_extreme_positions
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.primitives import Slice, replace_axis
from tandem.compiler.ir.symbolic import product
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import multiply
from tandem.functions.creation import TensorLike, asarray, astype, build
from tandem.functions.reductions import in_arithmetic_type
from tandem.functions.shapes import as_axes, as_axis, permute_dims, reshape

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "prod"]

_PRODUCT_BLOCK = 6


def _widened(x: TensorLike, dtype: Any) -> tuple[Tensor, Any]:
    """Returns the tensor to compute with, and the result's type."""
    x = asarray(x, dtype)
    if dtype is None and x.dtype not in dtypes.FLOATS:
        x = astype(x, dtypes.uint64 if x.dtype in (dtypes.uint32, dtypes.uint64) else dtypes.int64)
    return astype(x, dtypes.arithmetic_type(x.dtype)), x.dtype


def _scan(fn: Fn, x: TensorLike, axis: int | None, dtype: Any) -> Tensor:
    wide, dtype = _widened(x, dtype)
    if axis is None:
        wide, axis = reshape(wide, wide.raw_size), 0
    return astype(build(Scan(fn, as_axis(axis, wide.ndim)), wide), dtype)


def cumsum(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    return _scan(Fn.ADD, x, axis, dtype)


def cumulative_sum(x: TensorLike, *, axis: int | None = None, dtype: Any = None) -> Tensor:
    return cumsum(x, axis, dtype)


def cumprod(x: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    return _scan(Fn.MUL, x, axis, dtype)


def cumulative_prod(x: TensorLike, *, axis: int | None = None, dtype: Any = None) -> Tensor:
    return cumprod(x, axis, dtype)


def running_extremes(fn: Fn, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Returns the running maximum or minimum, and the latest position that holds it, as `torch.cummax` does."""
    wide, axis = in_arithmetic_type(x), as_axis(axis, x.ndim)
    extremes = build(Scan(fn, axis), wide)
    return astype(extremes, x.dtype), Tensor(running_extreme_positions(wide.node, extremes.node, axis))


def associative_scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """Returns the inclusive scan of any associative `combine(earlier, later)`."""
    return Tensor(hillis_steele_scan(lambda a, b: combine(Tensor(a), Tensor(b)).node, x.node, as_axis(axis, x.ndim)))


def prod(
    x: TensorLike, axis: int | Iterable[int] | None = None, *, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    wide, dtype = _widened(x, dtype)
    axes = as_axes(axis, wide.ndim)
    kept = [i for i in range(wide.ndim) if i not in axes]
    outer = tuple(wide.raw_shape[i] for i in kept)
    rest = reshape(permute_dims(wide, [*kept, *axes]), (*outer, product(wide.raw_shape[i] for i in axes)))
    while rest.raw_shape[-1] != 1:
        blocks = Tensor(in_blocks(rest.node, _PRODUCT_BLOCK, 1))
        factors = (build(Slice(rest.ndim, i, 1, 1), blocks) for i in range(_PRODUCT_BLOCK))
        rest = reshape(reduce(multiply, factors), replace_axis(blocks.raw_shape, rest.ndim))
    return astype(
        reshape(rest, [1 if i in axes else n for i, n in enumerate(wide.raw_shape)] if keepdims else outer), dtype
    )
