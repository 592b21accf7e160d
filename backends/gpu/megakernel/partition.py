"""How a kernel's work is shared among blocks, and which block then touches which bytes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from tandem.compiler.ir.kernel import Access, Axis, Kernel, MatmulKernel, ReductionKernel, ScatterKernel, new_axis
from tandem.compiler.ir.symbolic import (
    Dim,
    Quotient,
    Size,
    ceil_div,
    coefficient,
    exact_quotient,
    from_terms,
    minimum,
    positive_part,
    round_up,
    substitute,
    terms,
    total,
    vmax,
    vmin,
)
from tandem.compiler.ir.unbacked import is_never_negative, unbacked, upper_bound

PART = "part#"
"""The name of the dim that numbers a block among those that share a kernel."""


class Cut(NamedTuple):
    """Each of so many blocks takes `each` indices of an axis. With no axis, the tiles are dealt among them.

    `each` holds no measured size, so that it means the same all through a run.
    """

    blocks: int = 1
    axis: int | None = None
    each: Size = 0


WHOLE = Cut()


@dataclass(frozen=True)
class Share:
    first: int = 0
    """The first of its blocks."""
    cut: Cut = WHOLE
    everywhere: bool = False
    """Whether every block does all the work, into a copy of its own."""


class Slabs(NamedTuple):
    """A buffer's bytes belong to the blocks in turn, `nbytes` to each."""

    nbytes: Size
    once: bool
    """Whether each has only one turn."""


class Work:
    """A kernel, with what has been worked out about it. Equal layers share one."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.slabs, self.narrowed = cache(self._slabs), cache(self._narrowed)
        self.cut_like, self.widest_cuts = cache(self._cut_like), cache(self._widest_cuts)

    @cached_property
    def _free_axes(self) -> list[tuple[int, Axis]]:
        """Those whose indices do not depend on each other."""
        kernel = self.kernel
        bound = kernel.columns if isinstance(kernel, ReductionKernel) else None
        axes = () if isinstance(kernel, ScatterKernel) else kernel.axes
        return [(i, axis) for i, axis in enumerate(axes) if axis != bound and vmax(axis.extent) > 1]

    def _widest_cuts(self, blocks: int) -> list[Cut]:
        """From the outermost axis in."""
        cuts = []
        for i, axis in self._free_axes:
            grain = self._grain(axis)
            most = min(blocks, -(-vmax(axis.extent) // grain))
            each = round_up(ceil_div(upper_bound(axis.extent), most), grain)
            cuts.append(Cut(-(-vmax(axis.extent) // each) if isinstance(each, int) and each else most, i, each))
        return [cut for cut in cuts if cut.blocks > 1]

    def _grain(self, axis: Axis) -> int:
        """Columns are cut where vectors end, and so are the rows of operands that tensor cores may take."""
        if not isinstance(kernel := self.kernel, MatmulKernel):
            return 8 if axis == kernel.columns else 1
        along = 1 in (kernel.lhs.stride(axis), kernel.rhs.stride(axis))
        if along and kernel.operand_type.itemsize == 2 and not kernel.is_skinny:
            return 8
        return 2 if axis == kernel.columns else 1

    def _cut_like(self, slot: int, count: int, slabs: Slabs) -> list[Cut]:
        """The cuts that might give each block the same slabs of a slot."""
        access = next((access for access in self.kernel.accesses if access.slot == slot), None)
        strides = [(i, axis, access.stride(axis)) for i, axis in self._free_axes] if access else []
        cuts = [
            (axis, Cut(count, i, each))
            for i, axis, stride in strides
            if (each := exact_quotient(slabs.nbytes, stride * self.kernel.slots[slot].itemsize)) is not None
        ]
        return [
            cut
            for axis, cut in cuts
            if not unbacked(cut.each) and vmin(cut.each) >= 0 and _within(axis.extent, cut.each * count)
        ]

    def _narrowed(self, cut: Cut) -> Kernel:
        """One block's part."""
        if cut.axis is None:
            return self.kernel
        axes = list(self.kernel.axes)
        axis, start = axes[cut.axis], Dim(PART, max=cut.blocks - 1) * cut.each
        even = axis.extent == cut.each * cut.blocks
        own = axes[cut.axis] = new_axis(
            axis.name, cut.each if even else minimum(cut.each, positive_part(axis.extent - start))
        )
        return replace(self.kernel.map_linear_forms(lambda x: substitute(x, {axis: start + own})), axes=tuple(axes))

    def _slabs(self, cut: Cut, slots: tuple[int, ...]) -> Slabs | None:
        """How the cut divides the buffer in these slots. None if two blocks may touch one byte."""
        if cut.axis is None or max(slots) >= len(self.kernel.slots):
            return None
        found = {self._divided(cut, cut.axis, access) for access in self.kernel.accesses if access.slot in slots}
        return found.pop() if len(found) == 1 else None

    def _divided(self, cut: Cut, which: int, access: Access) -> Slabs | None:
        axis = self.kernel.axes[which]
        stride = access.stride(axis)
        if access.lookup or stride == 0 or vmin(stride) < 0:
            return None
        slab, rest = cut.each * stride, access.offset - axis * stride
        forms = [(rest, True)]
        if isinstance(period := slab * cut.blocks, int) and period:
            forms.append((from_terms((m, c if m and c % period else c % period) for m, c in terms(rest)), False))
        for form, once in forms:
            if _within(0, self._extreme(form, -1)) and _within(self._extreme(form, 1) + 1, stride):
                return Slabs(slab * self.kernel.slots[access.slot].itemsize, once)
        return None

    def _extreme(self, form: Size, sign: int) -> Size:
        """The greatest of a form over the axes, or with a sign of -1 the least."""
        for axis in self.kernel.all_axes:
            slope = coefficient(form, axis)
            form = substitute(form, {axis: 0}) + sign * positive_part(sign * slope) * (axis.extent - 1)
        return form


def _within(size: Size, limit: Size) -> bool:
    """Whether a size is sure to be at most a limit. It knows that rounding up never makes less."""

    def least(monomial: tuple[Size, ...], factor: int) -> Size:
        match monomial:
            case (Quotient(numerator, int(divisor)),) if factor > 0 and factor % divisor == 0:
                return (numerator - divisor + 1) * (factor // divisor)
        return from_terms([(monomial, factor)])  # type: ignore[list-item]

    return is_never_negative(limit - size) or is_never_negative(total(least(*term) for term in terms(limit - size)))
