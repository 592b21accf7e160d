"""Functions that change no value, and overrule the compiler's choice of what is stored, how and where."""

from collections.abc import Iterable, Sequence

from tandem.compiler.ir.primitives import Hint, Shard, require
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, asarray, build
from tandem.functions.shapes import as_axis, permute_dims

__all__ = ["recomputed", "shard", "stored"]


def stored(x: TensorLike, order: Sequence[int] | None = None) -> Tensor:
    """A kernel ends by writing x, with its axes in this order in memory, and others read it from there."""
    x = asarray(x)
    require(order is None or isinstance(order, Iterable), f"the order is a sequence of all the axes, not {order!r}")
    axes = list(range(x.ndim)) if order is None else [as_axis(axis, x.ndim) for axis in order]
    return permute_dims(build(Hint(stored=True), permute_dims(x, axes)), list(map(axes.index, range(x.ndim))))


def recomputed(x: TensorLike) -> Tensor:
    """Each kernel that needs x takes the elementwise steps that lead to it again, where it has room for them."""
    return build(Hint(stored=False), asarray(x))


def shard(x: TensorLike, axis: int | None, over: str) -> Tensor:
    """The devices along the mesh's axis `over` share this axis of x and of its gradient, or with None each has all.

    Where the mesh has no such axis, or there is no mesh, it does nothing.
    """
    x = asarray(x)
    require(isinstance(over, str), f"`over` is the name of an axis of the mesh, not {over!r}")
    return build(Shard(over, None if axis is None else as_axis(axis, x.ndim)), x)
