"""Which outputs may take over the buffer of an input that the caller no longer needs, as new weights do the old."""

from collections.abc import Iterator, Sequence

from tandem.backends.gpu.horizontal_fusion import FusedLaunch
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.steps import BufferSlice, HostTransfer, KernelCall, MemorySpace, Step, While, walk
from tandem.compiler.ir.symbolic import vmax

_LEAST_BYTES = 2 << 20
"""A smaller tensor saves too little to pay for finding out who else holds it."""


def donations(steps: Sequence[Step], least: int = _LEAST_BYTES) -> tuple[tuple[int, int], ...]:
    """Each output with such an input. One call makes it, after all that can fail, and is the input's last user.

    There are none in a program that may never end or that calls on the host, since nothing may interrupt such a call.
    """
    if any(isinstance(step, While | HostTransfer) for step in walk(steps)):
        return ()
    first, last = dict[BufferSlice, int](), dict[BufferSlice, list[int]]()
    turns = [(step, list(_uses(step))) for step in steps]
    for turn, (_, uses) in enumerate(turns):
        for place in (place for places in uses for place in set(places)):
            first.setdefault(place, turn)
            last[place] = [turn, *(x for x in last.get(place, ()) if x == turn)]
    found = []
    for turn, (step, uses) in reversed(list(enumerate(turns))):
        if not isinstance(step, KernelCall) or step.may_fail:
            break
        for output, *others in uses:
            if output.space is MemorySpace.OUTPUT and first[output] == turn and vmax(output.nbytes) >= least:
                found += [
                    (output.index, place.index)
                    for place in dict.fromkeys(others)
                    if place.space is MemorySpace.INPUT
                    and last[place] == [turn]
                    and _may_overwrite(step.kernel, {slot for slot, x in enumerate(others, 1) if x == place})
                ]
    return tuple(found)


def _uses(step: Step) -> Iterator[tuple[BufferSlice, ...]]:
    """The places of each call that a step makes, or of each step in it."""
    if isinstance(step, FusedLaunch):
        each = len(step.places) // step.count
        return (step.places[i : i + each] for i in range(0, len(step.places), each))
    return (inner.places for inner in walk([step]))


def _may_overwrite(kernel: Kernel, slots: set[int]) -> bool:
    return max(slots) < len(kernel.slots) and kernel.reads_only_at(kernel.store, slots)
