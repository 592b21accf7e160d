"""Which weights a single kernel asks the cache for while it waits at a barrier."""

from collections import defaultdict

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer
from tandem.backends.gpu.megakernel.scheduler import Timetable
from tandem.compiler.ir.kernel import MatmulKernel
from tandem.compiler.ir.symbolic import Size, minimum, vmax

_AHEAD = 1
"""Epochs between a fetch and the one that uses it."""
_LEAST_BYTES = 32 << 10


def early_fetches(timetable: Timetable, segment: BasicBlock) -> dict[int, list[tuple[Buffer, Size]]]:
    """By the epoch that the barrier opens: matrices that outlive the segment, and how many of their first bytes.

    There are none if the cache can keep them all.
    """
    epochs, cache = timetable.order[segment], timetable.placement.costs.machine.cache_bytes
    own, wanted = set(segment.stages), defaultdict[int, dict[Buffer, None]](dict)
    for number, epoch in enumerate(epochs):
        for stage in (stage for phase in epoch for stage in phase):
            if stage.work and isinstance(kernel := stage.work.kernel, MatmulKernel):
                for buffer in (stage.buffers[access.slot] for access in (kernel.lhs, kernel.rhs)):
                    lasts = buffer.is_given or not own.issuperset(buffer.writers)
                    mostly_read = 2 * vmax(kernel.effort[0]) >= buffer.most_bytes >= _LEAST_BYTES
                    if lasts and mostly_read and buffer not in timetable.memory.homes:
                        wanted[number][buffer] = None
    fetches: dict[int, list[tuple[Buffer, Size]]] = defaultdict(list)
    if len(epochs) > 1 and 0 < cache < 2 * sum(x.most_bytes for x in set().union(*wanted.values())):
        for number, buffers in wanted.items():
            barrier = (number - _AHEAD - 1) % (len(epochs) - 1) + 1
            if barrier <= number or segment in segment.targets:
                fetches[barrier] += [(x, minimum(x.place.nbytes, cache // 4 // len(buffers))) for x in buffers]
    return fetches
