"""The launch plan: a module's steps at known sizes, in batches that a device can run without the host."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count, groupby
from operator import itemgetter

import numpy as np

from tandem.backends.gpu.allocations import split_space
from tandem.backends.gpu.module import Launch, Manifest, Megakernel, Variant
from tandem.backends.gpu.tensor_maps import TensorMap
from tandem.backends.protocol import Stats
from tandem.compiler.ir.signature import Sizes
from tandem.compiler.ir.steps import (
    BufferSlice,
    ControlFlow,
    Fail,
    HostTransfer,
    MemorySpace,
    Message,
    Step,
    Wait,
    While,
    walk,
)
from tandem.compiler.ir.symbolic import evaluate
from tandem.errors import DeviceError, IndexRangeError, RunError

WEIGHTS, ARENA, FAULT, FIRST_INPUT = range(4)
"""The positions of a call's buffers.

The outputs follow the inputs, and any further buffers of the weights and then of the arena come last.
"""
NO_FAULT = np.zeros(3, np.int64)
"""The fault record of a run without error.

Otherwise its first word is 1 for a bad index, followed by the index and its limit; 2 for a failed check, followed by
its number; or 3, which the host writes to stop a program.
"""
STATE_WORDS = 8
"""The length of the buffer that starts with the fault record.

A megakernel keeps in the rest the basic block at which it paused, the host transfer that it waits for, and its own
state.
"""


def raise_fault(fault: Sequence[int], messages: Sequence[str]) -> None:
    """Raises the error in a fault record, if it has one."""
    match fault:
        case [1, index, limit]:
            raise IndexRangeError(index, limit)
        case [2, number, _]:
            raise RunError(messages[number])


@dataclass(frozen=True)
class BoundStep:
    """A step whose sizes and buffer offsets have been evaluated."""

    step: Step
    buffers: tuple[tuple[int, int], ...]
    """For each of the step's buffer slices, the position of its buffer and its offset in bytes."""
    number: int = 0
    """The tiles of a launch, the count of a loop, the bytes of a message, or the number of a check's error text."""
    variant: Variant | None = None
    dims: tuple[int, ...] = ()
    bodies: tuple[tuple[Batch, ...], ...] = ()
    maps: tuple[TensorMap, ...] = ()


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive steps that are launched together, on CUDA as one CUDA graph."""

    steps: tuple[BoundStep, ...]
    on_device: bool
    """False for a batch of one step that the host carries out."""

    @cached_property
    def launches(self) -> int:
        """The number of steps, including those inside loops and branches."""
        return sum(1 + sum(batch.launches for body in step.bodies for batch in body) for step in self.steps)

    @cached_property
    def loops(self) -> bool:
        return any(isinstance(step, While) for step in walk([bound.step for bound in self.steps]))


@dataclass(frozen=True)
class Plan:
    """Everything that a call needs at one set of sizes. `batches`, `tail` and `donating` run in that order."""

    sizes: Sizes
    batches: tuple[Batch, ...]
    messages: tuple[str, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    stats: Stats
    arena: tuple[range, ...]
    """The bytes of the arena that each of its buffers holds."""
    tail: tuple[Batch, ...] = ()
    """The last launches, which cannot fail, so that the host need not wait for them."""
    donating: tuple[Batch, ...] = ()
    """The rest of the tail, from the first launch that may overwrite a donated input.

    It starts only once the call is known to succeed.
    """

    @property
    def launches(self) -> int:
        return sum(batch.launches for batch in (*self.batches, *self.tail, *self.donating))


def make_plan(
    manifest: Manifest,
    sizes: Sizes,
    *,
    has_control_flow: bool,
    weights: Sequence[range] = (range(0),),
    largest: int | None = None,
) -> Plan:
    """Evaluates a module's steps at these sizes.

    `has_control_flow` is true if the device runs branches, loops and checks itself.
    `weights` has the byte range of each buffer of weights, and `largest` limits the size of the arena's buffers.
    """
    signature, known = manifest.signature, cache(lambda size: evaluate(size, sizes))
    arena = split_space(manifest.launches, MemorySpace.ARENA, known(manifest.costs.arena), largest, known)
    further = count(FIRST_INPUT + len(signature.inputs) + len(signature.outputs))
    buffers_of = {
        space: [(first if i == 0 else next(further), part.start) for i, part in enumerate(parts)]
        for space, first, parts in ((MemorySpace.WEIGHTS, WEIGHTS, weights), (MemorySpace.ARENA, ARENA, arena))
    }
    firsts = {MemorySpace.INPUT: FIRST_INPUT, MemorySpace.OUTPUT: FIRST_INPUT + len(signature.inputs)}
    messages: dict[str, int] = {}

    def locate(place: BufferSlice) -> tuple[int, int]:
        offset = known(place.offset)
        if place.space in firsts:
            return firsts[place.space] + place.index, offset
        parts = buffers_of[place.space]
        which, start = parts[bisect_right(parts, offset, key=itemgetter(1)) - 1]
        return which, offset - start

    def bind(step: Step) -> Iterator[BoundStep]:
        buffers = tuple(map(locate, step.places))
        match step:
            case Launch():
                function = manifest.functions[step.function]
                variant = min(function.variants, key=lambda variant: known(variant.cost))
                if (tiles := known(variant.tiles)) >= 2**31:
                    raise DeviceError(f"kernel {variant.name} needs {tiles} tiles, more than one launch can have")
                if tiles > 0:
                    if function.checks_indices:
                        buffers += ((FAULT, 0),)
                    dims, maps = tuple(sizes[x] for x in function.dims), tuple(x.at(known) for x in variant.maps)
                    yield BoundStep(step, buffers, tiles, variant, dims, maps=maps)
            case Megakernel():
                messages.update({message: i for i, message in enumerate(step.messages)})
                (variant,) = manifest.variants
                dims = tuple(sizes[dim] for dim in signature.dims)
                yield BoundStep(step, buffers, known(variant.tiles), variant, dims, (batches(step.transfers),))
            case ControlFlow(_, bodies):
                iterations = known(step.count) if isinstance(step, While) else 0
                yield BoundStep(step, buffers, iterations, bodies=tuple(map(batches, bodies)))
            case Message((place,)):
                yield BoundStep(step, buffers, known(place.nbytes))
            case Fail():
                yield BoundStep(step, buffers, messages.setdefault(step.message, len(messages)))
            case _:
                yield BoundStep(step, buffers)

    def on_device(bound: BoundStep) -> bool:
        if has_control_flow:
            return not any(isinstance(step, HostTransfer | Message | Wait | Megakernel) for step in walk([bound.step]))
        return isinstance(bound.step, Launch)

    def batches(steps: Sequence[Step]) -> tuple[Batch, ...]:
        result: list[Batch] = []
        for runs_on_device, run in groupby((bound for step in steps for bound in bind(step)), on_device):
            if runs_on_device:
                result.append(Batch(tuple(run), on_device=True))
            else:
                result += [Batch((bound,), on_device=False) for bound in run]
        return tuple(result)

    steps, shapes = manifest.launches, tuple(port.shape_at(sizes) for port in signature.outputs)
    end = max((i for i, x in enumerate(steps, 1) if not isinstance(x, Launch) or x.may_fail), default=len(steps))
    donations = {BufferSlice(MemorySpace.OUTPUT, output) for output, _ in manifest.donations}
    last = next((i for i in range(end, len(steps)) if donations.intersection(steps[i].places)), len(steps))
    head, tail, donating = batches(steps[:end]), batches(steps[end:last]), batches(steps[last:])
    stats = Stats(arena_bytes=known(manifest.costs.arena), live_bytes=manifest.costs.live_bytes(sizes))
    return Plan(sizes, head, tuple(messages), shapes, stats, arena, tail, donating)
