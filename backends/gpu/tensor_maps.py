"""TMA descriptors: how the Tensor Memory Accelerator of Hopper and later GPUs sees an operand."""

from collections.abc import Callable
from dataclasses import dataclass

from tandem.compiler.ir.kernel import Axis
from tandem.compiler.ir.symbolic import Size, Symbol, coefficient, is_multiple, symbols, total, vmax, vmin
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.tile.ir import Dimension, Less

BOX_ROWS, BOX_BYTES = 64, 128
"""One copy moves a box of so many rows of so many bytes, swizzled."""
_MOST_BATCH_AXES = 3


@dataclass(frozen=True)
class TensorMap:
    """A strided view of a buffer. The first axis is contiguous; the start and the other axes' strides are in bytes."""

    slot: int
    itemsize: int
    start: Size
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]

    def at(self, known: Callable[[Size], int]) -> "TensorMap":
        extents, strides = (tuple(map(known, sizes)) for sizes in (self.extents, self.strides))
        return TensorMap(self.slot, self.itemsize, known(self.start), extents, strides)


def describe(
    slot: int, itemsize: int, offset: Size, inner: Less, outer: Less, unit: Symbol
) -> tuple[TensorMap, tuple[Axis, ...]] | None:
    """Returns the descriptor of a matrix and its batch axes, or None if TMA cannot read it.

    `inner` and `outer` are the matrix's two positions with their extents, and `outer` rises by one with `unit`.
    """
    pitch = coefficient(offset, unit)
    rest = offset - inner.position - pitch * outer.position
    batches = tuple(sorted((x for x in symbols(rest) if isinstance(x, Axis)), key=lambda axis: axis.name))
    start = (rest - total(axis * coefficient(rest, axis) for axis in batches)) * itemsize
    extents = (inner.limit, outer.limit, *(axis.extent for axis in batches))
    strides = tuple(stride * itemsize for stride in (pitch, *(coefficient(rest, axis) for axis in batches)))
    readable = (
        len(batches) <= _MOST_BATCH_AXES
        and symbols(inner.position, outer.position).isdisjoint(batches)
        and not any(isinstance(x, Dimension) for x in batches)
        and not any(isinstance(x, Axis) for x in symbols(start, *strides, *extents))
        and all(is_multiple(x, 16) and vmin(x) >= 0 and vmax(x) < 2**40 for x in (start, *strides))
        and (pitch != 0 or outer.limit == 1)
        and max(map(vmax, extents)) < 2**30
        and not unbacked(start, *strides, *extents)
    )
    return (TensorMap(slot, itemsize, start, extents, strides), batches) if readable else None
