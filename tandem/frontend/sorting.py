"""Sorting, as a loop over the stages of a bitonic network. It is stable, and NaN counts as the largest value."""

from collections.abc import Iterator

import numpy as np

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, vmax, vmin
from tandem.frontend.closed_trace import staged
from tandem.frontend.control_flow import for_loop
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.functions.sizes import check

__all__ = ["argsort", "sort", "topk"]

_LONGEST = 2**31 - 1
"""Positions are sorted as int32."""


def _stages(length: int) -> Iterator[int]:
    """What each stage XORs a place with to find its partner. The lesser always goes first, so any length will do."""
    for level in range(max(length - 1, 0).bit_length()):
        yield (2 << level) - 1
        yield from (1 << bit for bit in reversed(range(level)))


def _stage_count(length: Size) -> int | Tensor:
    """The number of stages that the actual length needs. They come first among those of any longer one."""
    if isinstance(length, int):
        return len(list(_stages(length)))
    levels = F.sum(F.asarray(length) > 1 << np.arange((min(vmax(length), _LONGEST) - 1).bit_length()))
    return levels * (levels + 1) // 2


@staged
def argsort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    keys = F.moveaxis(F.stop_gradient(x), axis, 0)
    keys = F.astype(keys, dtypes.int32 if keys.dtype == dtypes.bool_ else keys.dtype)
    length, column = keys.shape[0], (keys.shape[0],) + (1,) * (keys.ndim - 1)
    if vmax(length) > _LONGEST:
        check(length > _LONGEST, f"a sort takes at most {_LONGEST} elements along its axis")
    stages = np.array(list(_stages(min(vmax(length), _LONGEST))), np.int32)

    def before(a: Tensor, b: Tensor) -> Tensor:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | (F.isnan(b) & ~F.isnan(a))

    def exchange(stage: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        places = F.arange(length, dtype=dtypes.int32)
        partners = F.where((partners := places ^ F.asarray(stages)[stage]) < length, partners, places)
        (key, origin), (other_key, other_origin) = state, (others := [F.take(x, partners, 0) for x in state])
        other_first = before(other_key, key) | (~before(key, other_key) & (other_origin < origin))
        swapped = other_first == F.reshape(places < partners, column)
        return tuple(F.where(swapped, *pair) for pair in zip(others, state, strict=True))

    order = F.broadcast_to(F.reshape(F.arange(length, dtype=dtypes.int32), column), keys.shape)
    if len(stages):
        order = for_loop(_stage_count(length), exchange, (keys, order))[1]
    return F.astype(F.moveaxis(order, 0, axis), dtypes.int64)


def sort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    return F.take_along_axis(x, argsort(x, axis, descending=descending), axis)


def topk(x: TensorLike, k: Size, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The values in order, and their positions."""
    order = argsort(x, axis, descending=largest)
    require(vmin(k) >= 0 and vmax(order.shape[axis] - k) >= 0, f"an axis of {order.shape[axis]} has no top {k}")
    places = F.narrow(order, axis, 0, k)
    return F.take_along_axis(x, places, axis), places
