"""Sorting and top-k. They are stable, and NaN counts as the largest value."""

from tandem import functions as F
from tandem.compiler.composites.sort import Sort, TopK
from tandem.compiler.composites.sorting_algorithms import LONGEST
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, minimum, vmax, vmin
from tandem.compiler.ir.unbacked import is_never_negative
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, as_size, build_all
from tandem.functions.reductions import in_arithmetic_type
from tandem.functions.shapes import as_axis
from tandem.functions.sizes import check

__all__ = ["argsort", "sort", "topk"]


def _ordered(op: Sort | TopK, x: Tensor) -> tuple[Tensor, Tensor]:
    if vmax(length := x.raw_shape[op.axis]) > LONGEST:
        check(F.asarray(length) > LONGEST, f"a sort takes at most {LONGEST} elements along its axis")
    values, places = build_all(op, in_arithmetic_type(x))
    return F.astype(values, x.dtype), places


@implicit_jit
def sort_with_indices(x: TensorLike, axis: int = -1, *, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values in order, and their positions."""
    x = F.asarray(x)
    return _ordered(Sort(as_axis(axis, x.ndim), descending), x)


def argsort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    return sort_with_indices(x, axis, descending=descending)[1]


def sort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    return sort_with_indices(x, axis, descending=descending)[0]


@implicit_jit
def topk(x: TensorLike, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The k largest or smallest values in order, and their positions."""
    x, k = F.asarray(x), as_size(k)
    length = x.raw_shape[axis := as_axis(axis, x.ndim)]
    require(vmin(k) >= 0 and vmax(length - k) >= 0, f"an axis of {length} has no top {k}")
    if is_never_negative(length - k):
        return _ordered(TopK(axis, k, largest), x)
    # Where the axis may be too short, `narrow` reports that as the program runs.
    values, places = _ordered(TopK(axis, minimum(k, length), largest), x)
    return F.narrow(values, axis, 0, k), F.narrow(places, axis, 0, k)
