"""A convolution as one matrix product, with a row for each place of each image and all of a window as its depth."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.compiler.ir.kernel import Access, Axis, ConvolutionKernel, Kernel, MatmulKernel, new_axis
from tandem.compiler.ir.symbolic import Size, Symbol, product, substitute, symbols, total
from tandem.compiler.ir.views import unravelled

CHANNELS = 8
"""A window is made of runs of so many elements, each of which lies wholly inside the image or outside."""


@dataclass(frozen=True)
class GatheringKernel(MatmulKernel):
    """Its lhs has bounds, or divides the row and the depth. Each of its forms is a sum of a part for either."""

    run: Size
    """Elements of the depth that are neighbours in the lhs."""

    family = "convolution"

    @property
    def is_skinny(self) -> bool:
        return False

    @property
    def effort(self) -> tuple[Size, Size]:
        """Windows overlap, so a row counts for one run."""
        moved, operations = super().effort
        return moved - self.rows.extent * (self.depth.extent - self.run) * self.operand_type.itemsize, operations


def flattened(kernel: Kernel) -> Kernel:
    """Where the windows are single places that lie one after another, that is a plain product, but for its epilogue."""
    if not isinstance(kernel, ConvolutionKernel):
        return kernel
    row, depth = new_axis("row", product(axis.extent for axis in kernel.axes[:-1])), kernel.depth
    indices = _unravelled(row, kernel.axes[:-1]) | _unravelled(depth, kernel.window)
    flat = kernel.map_linear_forms(lambda form: substitute(form, indices))
    fields = flat.slots, (row, flat.columns), flat.body, flat.store, depth, flat.lhs, flat.rhs
    plain = MatmulKernel(*fields, extras=flat.extras, full_precision=kernel.full_precision)
    if is_strided(plain, plain.lhs):
        return plain
    return GatheringKernel(*fields, kernel.window[-1].extent, extras=flat.extras, full_precision=kernel.full_precision)


def is_strided(kernel: Kernel, access: Access) -> bool:
    """Whether a start and a stride for each axis say all of it."""
    rest = access.offset - total(axis * access.stride(axis) for axis in kernel.all_axes)
    return not access.bounds and symbols(rest).isdisjoint(kernel.all_axes)


def _unravelled(flat: Axis, axes: Sequence[Axis]) -> dict[Symbol, Size]:
    return dict(zip(axes, unravelled(flat, tuple(axis.extent for axis in axes)), strict=True))
