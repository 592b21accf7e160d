"""Work partitions: how a kernel's work is divided among thread blocks, and which block then owns which bytes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from tandem.compiler.ir.kernel import (
    Access,
    Axis,
    Kernel,
    MatmulKernel,
    ReductionKernel,
    ScanKernel,
    ScatterKernel,
    new_axis,
)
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
"""The dimension of this name is a block's index among those that run a kernel."""


class WorkPartition(NamedTuple):
    """A work partition: each of `blocks` takes `each` indices of an axis. With no axis, tiles go round-robin.

    `each` contains no data-dependent size, so that it means the same throughout a run.
    """

    blocks: int = 1
    axis: int | None = None
    each: Size = 0


WHOLE = WorkPartition()


@dataclass(frozen=True)
class Assignment:
    """The thread blocks that run a stage, and its work partition among them."""

    first: int = 0
    """The blocks are consecutive, from this one."""
    partition: WorkPartition = WHOLE
    replicated: bool = False
    """Whether every block does all the work, into a private copy of the output."""


class Ownership(NamedTuple):
    """A block-cyclic distribution: a buffer's bytes belong to the blocks in turn, `nbytes` to each."""

    nbytes: Size
    once: bool
    """Whether each block owns only one run of bytes."""


class Work:
    """A kernel with its cached partition analyses. Equal layers share one."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.ownership, self.narrowed = cache(self._ownership), cache(self._narrowed)
        self.matching_partitions = cache(self._matching_partitions)
        self.widest_partitions = cache(self._widest_partitions)

    @cached_property
    def _free_axes(self) -> list[tuple[int, Axis]]:
        """Returns the parallel axes, which may be partitioned."""
        kernel = self.kernel
        bound = kernel.columns if isinstance(kernel, ReductionKernel | ScanKernel) else None
        axes = () if isinstance(kernel, ScatterKernel) else kernel.axes
        return [(i, axis) for i, axis in enumerate(axes) if axis != bound and vmax(axis.extent) > 1]

    def _widest_partitions(self, blocks: int) -> list[WorkPartition]:
        """Returns the partition of each parallel axis over as many blocks as possible, outermost axis first."""
        partitions = []
        for i, axis in self._free_axes:
            granularity = self._granularity(axis)
            most = min(blocks, -(-vmax(axis.extent) // granularity))
            each = round_up(ceil_div(upper_bound(axis.extent), most), granularity)
            partitions.append(
                WorkPartition(-(-vmax(axis.extent) // each) if isinstance(each, int) and each else most, i, each)
            )
        return [partition for partition in partitions if partition.blocks > 1]

    def _granularity(self, axis: Axis) -> int:
        """Returns the multiple at which an axis may be cut, so that vector loads and tensor cores stay aligned."""
        if not isinstance(kernel := self.kernel, MatmulKernel):
            return 8 if axis == kernel.columns else 1
        along = 1 in (kernel.lhs.stride(axis), kernel.rhs.stride(axis))
        if along and kernel.operand_type.itemsize == 2 and not kernel.is_skinny:
            return 8
        return 2 if axis == kernel.columns else 1

    def _matching_partitions(self, slot: int, count: int, ownership: Ownership) -> list[WorkPartition]:
        """Returns the partitions that might give a slot this ownership."""
        access = next((access for access in self.kernel.accesses if access.slot == slot), None)
        strides = [(i, axis, access.stride(axis)) for i, axis in self._free_axes] if access else []
        partitions = [
            (axis, WorkPartition(count, i, each))
            for i, axis, stride in strides
            if (each := exact_quotient(ownership.nbytes, stride * self.kernel.slots[slot].itemsize)) is not None
        ]
        return [
            partition
            for axis, partition in partitions
            if not unbacked(partition.each)
            and vmin(partition.each) >= 0
            and _is_at_most(axis.extent, partition.each * count)
        ]

    def _narrowed(self, partition: WorkPartition) -> Kernel:
        """Returns the kernel that one block runs."""
        if partition.axis is None:
            return self.kernel
        axes = list(self.kernel.axes)
        axis, start = axes[partition.axis], Dim(PART, max=partition.blocks - 1) * partition.each
        even = axis.extent == partition.each * partition.blocks
        own = axes[partition.axis] = new_axis(
            axis.name, partition.each if even else minimum(partition.each, positive_part(axis.extent - start))
        )
        return replace(self.kernel.map_linear_forms(lambda x: substitute(x, {axis: start + own})), axes=tuple(axes))

    def _ownership(self, partition: WorkPartition, slots: tuple[int, ...]) -> Ownership | None:
        """Returns who owns the buffer in these slots under a partition, or None if two blocks may touch one byte."""
        if partition.axis is None or max(slots) >= len(self.kernel.slots):
            return None
        found = {
            self._access_ownership(partition, partition.axis, access)
            for access in self.kernel.accesses
            if access.slot in slots
        }
        return found.pop() if len(found) == 1 else None

    def _access_ownership(self, partition: WorkPartition, which: int, access: Access) -> Ownership | None:
        axis = self.kernel.axes[which]
        stride = access.stride(axis)
        if access.indirect or stride == 0 or vmin(stride) < 0:
            return None
        slab, rest = partition.each * stride, access.offset - axis * stride
        forms = [(rest, True)]
        if isinstance(period := slab * partition.blocks, int) and period:
            forms.append((from_terms((m, c if m and c % period else c % period) for m, c in terms(rest)), False))
        for form, once in forms:
            if _is_at_most(0, self._extreme(form, -1)) and _is_at_most(self._extreme(form, 1) + 1, stride):
                return Ownership(slab * self.kernel.slots[access.slot].itemsize, once)
        return None

    def _extreme(self, form: Size, sign: int) -> Size:
        """Returns the maximum of an affine form over the axes, or its minimum if `sign` is -1."""
        axes = self.kernel.all_axes
        reaches = (sign * positive_part(sign * coefficient(form, axis)) * (axis.extent - 1) for axis in axes)
        return total([substitute(form, dict.fromkeys(axes, 0)), *reaches])


def _is_at_most(size: Size, limit: Size) -> bool:
    """Tells whether a size is provably at most a limit. It knows that rounding up never makes a size smaller."""

    def least(monomial: tuple[Size, ...], factor: int) -> Size:
        match monomial:
            case (Quotient(numerator, int(divisor)),) if factor > 0 and factor % divisor == 0:
                return (numerator - divisor + 1) * (factor // divisor)
        return from_terms([(monomial, factor)])  # type: ignore[list-item]

    return is_never_negative(limit - size) or is_never_negative(total(least(*term) for term in terms(limit - size)))
