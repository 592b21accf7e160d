"""Which calls compute something that an address or a branch depends on. A run for timing alone skips the others."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tandem.compiler.ir.graph import post_order
from tandem.compiler.ir.kernel import Load, MatmulKernel
from tandem.compiler.ir.steps import BufferSlice, HostTransfer, KernelCall, Message, Step, walk


def buffer_of(place: BufferSlice) -> Hashable:
    return place, place.tenant


def steering_buffers(steps: Sequence[Step]) -> set[Hashable]:
    sources: dict[Hashable, list[Hashable]] = defaultdict(list)
    roots: list[BufferSlice] = []
    for step in walk(steps):
        if isinstance(step, KernelCall):
            for place in step.written:
                sources[buffer_of(place)] += map(buffer_of, step.places)
            indices = (step.kernel.body[lookup.index] for lookup in step.kernel.indirect_indices)
            roots += (step.places[x.access.slot] for x in indices if isinstance(x, Load))
            roots += step.places[len(step.kernel.slots) :]
            if isinstance(step.kernel, MatmulKernel) and step.kernel.full_precision:
                roots += step.written  # It branches on its operands' values, so it must compute even for timing.
        elif step.steers if isinstance(step, Message) else not isinstance(step, HostTransfer):
            roots += step.places
    return set(post_order(map(buffer_of, roots), sources.__getitem__))


def steers(call: KernelCall, buffers: set[Hashable]) -> bool:
    return not buffers.isdisjoint(map(buffer_of, call.written))
