"""The backward slice of a program's addresses and branches. A run for timing alone skips every call outside it."""

from collections.abc import Hashable, Sequence

from tandem.compiler.ir.kernel import Load, MatmulKernel
from tandem.compiler.ir.steps import BufferSlice, CascadeCall, ControlFlow, Fail, KernelCall, Message, Step, walk
from tandem.compiler.memory.dependencies import step_dependencies


def backward_slice(steps: Sequence[Step]) -> set[Hashable]:
    """The buffers that an address or a branch depends on."""
    calls = [step for step in walk(steps) if isinstance(step, KernelCall)]
    roots: list[BufferSlice] = []
    for call in calls:
        kernel = call.kernel
        indices = (
            kernel.body[i]
            for i in kernel.needed(x.index for x in kernel.indirect_indices if isinstance(kernel.body[x.index], Load))
        )
        roots += (call.places[x.access.slot] for x in indices if isinstance(x, Load))
        roots += call.places[len(kernel.slots) :]
        if isinstance(kernel, MatmulKernel) and kernel.full_precision:
            roots += call.written  # It branches on its operands' values, so it must compute even for timing.
    for step in walk(steps):
        if isinstance(step, ControlFlow | Fail) or (isinstance(step, Message) and step.steers):
            roots += step.places
    cascades = [step for step in walk(steps) if isinstance(step, CascadeCall)]
    return step_dependencies([*calls, *cascades]).backward_slice(place.buffer for place in roots)


def steers(call: Step, buffers: set[Hashable]) -> bool:
    return not buffers.isdisjoint(place.buffer for place in call.written)
