"""L2 prefetch: which weights the megakernel requests while it waits at a barrier."""

from collections import defaultdict

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer
from tandem.backends.gpu.megakernel.scheduler import MegakernelSchedule
from tandem.compiler.ir.kernel import MatmulKernel
from tandem.compiler.ir.symbolic import Size, minimum, vmax

_AHEAD = 1
"""A prefetch is issued this many epochs before the one that uses the data."""
_LEAST_BYTES = 32 << 10


def l2_prefetches(schedule: MegakernelSchedule, basic_block: BasicBlock) -> dict[int, list[tuple[Buffer, Size]]]:
    """Returns the matrices to prefetch at the barrier that opens each epoch, with how many of their first bytes.

    Only matrices that outlive the basic block are prefetched, and none if L2 can keep them all.
    """
    epochs, cache = schedule.order[basic_block], schedule.placement.costs.machine.cache_bytes
    own, wanted = set(basic_block.stages), defaultdict[int, dict[Buffer, None]](dict)
    for number, epoch in enumerate(epochs):
        for stage in (stage for phase in epoch for stage in phase):
            if stage.work and isinstance(kernel := stage.work.kernel, MatmulKernel):
                for buffer in (stage.buffers[access.slot] for access in (kernel.lhs, kernel.rhs)):
                    is_resident = buffer.is_given or not own.issuperset(buffer.writers)
                    mostly_read = 2 * vmax(kernel.bytes_and_operations[0]) >= buffer.most_bytes >= _LEAST_BYTES
                    if is_resident and mostly_read and buffer not in schedule.memory.shared_allocations:
                        wanted[number][buffer] = None
    fetches: dict[int, list[tuple[Buffer, Size]]] = defaultdict(list)
    if len(epochs) > 1 and 0 < cache < 2 * sum(x.most_bytes for x in set().union(*wanted.values())):
        for number, buffers in wanted.items():
            barrier = (number - _AHEAD - 1) % (len(epochs) - 1) + 1
            if barrier <= number or basic_block in basic_block.targets:
                fetches[barrier] += [(x, minimum(x.place.nbytes, cache // 4 // len(buffers))) for x in buffers]
    return fetches
