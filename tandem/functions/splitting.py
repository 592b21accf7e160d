"""Functions that split tensors into pieces, and that take their triangles."""

from collections.abc import Iterable
from itertools import pairwise

from tandem.compiler.ir.primitives import Slice, require
from tandem.compiler.ir.symbolic import Size
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import where
from tandem.functions.creation import TensorLike, arange, asarray, build, zeros
from tandem.functions.indexing import slice_axis
from tandem.functions.shape_guards import guard_equal
from tandem.functions.shapes import as_axis, expand_dims, squeeze

__all__ = ["split", "tril", "triu", "unstack"]


def split(x: TensorLike, sections: int | Iterable[Size], axis: int = 0) -> list[Tensor]:
    """Splits an axis into a number of equal pieces, or at given positions."""
    sections = unwrap(sections)
    tensor = asarray(x)
    axis = as_axis(axis, tensor.ndim)
    if isinstance(sections, Iterable):
        return [slice_axis(tensor, axis, slice(*ends)) for ends in pairwise([None, *sections, None])]
    message = f"cannot split axis {axis} of {tensor.type} into {sections} equal pieces"
    require(sections > 0, message)
    length = tensor.raw_shape[axis] // sections
    guard_equal(length * sections, tensor.raw_shape[axis], message)
    return [build(Slice(axis, i * length, 1, length), tensor) for i in range(sections)]


def unstack(x: TensorLike, *, axis: int = 0) -> tuple[Tensor, ...]:
    tensor = asarray(x)
    axis = as_axis(axis, tensor.ndim)
    return tuple(squeeze(build(Slice(axis, i, 1, 1), tensor), axis) for i in range(int(tensor.raw_shape[axis])))


def _diagonal_numbers(x: Tensor) -> Tensor:
    require(x.ndim >= 2, f"a triangle needs a matrix, not {x.type}")
    return arange(x.raw_shape[-1]) - expand_dims(arange(x.raw_shape[-2]), 1)


def tril(x: TensorLike, k: TensorLike = 0) -> Tensor:
    tensor = asarray(x)
    return where(_diagonal_numbers(tensor) <= k, tensor, zeros((), tensor.dtype))


def triu(x: TensorLike, k: TensorLike = 0) -> Tensor:
    tensor = asarray(x)
    return where(_diagonal_numbers(tensor) >= k, tensor, zeros((), tensor.dtype))
