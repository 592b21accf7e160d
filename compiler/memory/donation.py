"""Buffer donation: the outputs that may be written over an input that the caller gives up, as new weights are."""

from collections.abc import Sequence

from tandem.compiler.ir.steps import HostTransfer, KernelCall, MemorySpace, Step, While, walk
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.memory.dependencies import step_dependencies

_LEAST_BYTES = 2 << 20
"""A smaller tensor saves too little to pay for finding out who else holds it."""


def donations(steps: Sequence[Step], least: int = _LEAST_BYTES) -> tuple[tuple[int, int], ...]:
    """The pairs of an output and an input that may share a buffer.

    The call that first writes the output must be the input's last reader, and must come after all that can fail. A
    program that may never end, or that calls on the host, has none, because a call that donates cannot be interrupted.
    """
    if any(isinstance(step, While | HostTransfer) for step in walk(steps)):
        return ()
    calls = [
        (launch, call)
        for launch, step in enumerate(steps)
        for call in (step.calls if isinstance(step, KernelCall) else (step,))
    ]
    dependencies = step_dependencies(call for _, call in calls)
    found = []
    for number, (launch, call) in reversed(list(enumerate(calls))):
        if not isinstance(call, KernelCall) or call.may_fail:
            break
        for slot, output in enumerate(call.written):
            first = dependencies.writers[output.buffer][0] == number
            if output.space is not MemorySpace.OUTPUT or not first or vmax(output.nbytes) < least:
                continue
            for place in dict.fromkeys(x for x in call.read if x.space is MemorySpace.INPUT):
                # The other calls of a horizontally fused launch run at the same time as this one.
                others = (calls[reader][0] for reader in dependencies.readers[place.buffer] if reader != number)
                slots = {i for i, x in enumerate(call.places) if x == place}
                if all(other < launch for other in others) and call.kernel.may_overwrite(slot, slots):
                    found.append((output.index, place.index))
    return tuple(found)
