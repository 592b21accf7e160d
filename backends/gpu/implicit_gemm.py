"""Implicit GEMM: a convolution as one matmul, whose M is the pixels of all images and whose K is the window."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.compiler.ir.kernel import Access, Axis, ConvolutionKernel, Kernel, MatmulKernel, new_axis
from tandem.compiler.ir.symbolic import Size, Symbol, product, substitute, symbols, total
from tandem.compiler.ir.views import unravelled

CHANNELS = 8
"""Channels are padded to a multiple of this, so that a vector lies wholly inside the image or outside it."""


@dataclass(frozen=True)
class ImplicitGemmKernel(MatmulKernel):
    """A matmul whose lhs is an im2col view: its access has bounds, or divides M and K."""

    run: Size
    """The number of consecutive positions along K that are neighbours in memory."""

    family = "convolution"

    @property
    def is_skinny(self) -> bool:
        return False

    @property
    def bytes_and_operations(self) -> tuple[Size, Size]:
        """The bytes and the operations. Windows overlap, so each row of the lhs counts as one run."""
        moved, operations = super().bytes_and_operations
        return moved - self.rows.extent * (self.depth.extent - self.run) * self.operand_type.itemsize, operations


def flattened(kernel: Kernel) -> Kernel:
    """Joins a convolution's pixel axes into M and its window into K. A 1 × 1 convolution becomes a plain matmul."""
    if not isinstance(kernel, ConvolutionKernel):
        return kernel
    row, depth = new_axis("row", product(axis.extent for axis in kernel.axes[:-1])), kernel.depth
    indices = _unravelled(row, kernel.axes[:-1]) | _unravelled(depth, kernel.window)
    flat = kernel.map_linear_forms(lambda form: substitute(form, indices))
    fields = flat.slots, (row, flat.columns), flat.body, flat.store, depth, flat.lhs, flat.rhs
    plain = MatmulKernel(*fields, extras=flat.extras, full_precision=kernel.full_precision)
    if is_strided(plain, plain.lhs):
        return plain
    return ImplicitGemmKernel(
        *fields, kernel.window[-1].extent, extras=flat.extras, full_precision=kernel.full_precision
    )


def is_strided(kernel: Kernel, access: Access) -> bool:
    """Whether an access is a start and a stride for each axis, with no bounds and no division."""
    rest = access.offset - total(axis * access.stride(axis) for axis in kernel.all_axes)
    return not access.bounds and symbols(rest).isdisjoint(kernel.all_axes)


def _unravelled(flat: Axis, axes: Sequence[Axis]) -> dict[Symbol, Size]:
    return dict(zip(axes, unravelled(flat, tuple(axis.extent for axis in axes)), strict=True))
