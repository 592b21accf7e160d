"""Compiler hints: they change no value, and say what is materialised, recomputed or sharded."""

from collections.abc import Iterable, Sequence

from tandem.compiler.ir.primitives import Hint, Shard, require
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, asarray, build
from tandem.functions.shapes import as_axis, permute_dims

__all__ = ["recomputed", "shard", "stored"]


def stored(x: TensorLike, order: Sequence[int] | None = None) -> Tensor:
    """Materialises x, with its axes in this order in memory. Its users then load it."""
    x = asarray(x)
    require(order is None or isinstance(order, Iterable), f"the order is a sequence of all the axes, not {order!r}")
    axes = list(range(x.ndim)) if order is None else [as_axis(axis, x.ndim) for axis in order]
    return permute_dims(build(Hint(stored=True), permute_dims(x, axes)), list(map(axes.index, range(x.ndim))))


def recomputed(x: TensorLike) -> Tensor:
    """Duplicates x's elementwise producers into each kernel that needs x and has room for them."""
    return build(Hint(stored=False), asarray(x))


def shard(x: TensorLike, axis: int | None, over: str) -> Tensor:
    """Shards an axis of x and of its gradient over the mesh's axis `over`. An axis of None replicates x.

    Where the mesh has no such axis, or there is no mesh, it does nothing.
    """
    x = asarray(x)
    require(isinstance(over, str), f"`over` is the name of an axis of the mesh, not {over!r}")
    return build(Shard(over, None if axis is None else as_axis(axis, x.ndim)), x)
