"""A module's steps at known sizes, in batches that a device can run without its host."""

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
from tandem.backends.gpu.tile import TensorMap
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
from tandem.errors import DeviceError

WEIGHTS, ARENA, FAULT, FIRST_INPUT = range(4)
"""A call's buffers. Its outputs follow its inputs. Last come any further buffers of the weights, then of the arena."""
NO_FAULT = np.zeros(3, np.int64)
"""A fault is 1, an index and its limit; or 2 and the number of a failed check; or 3, which the host writes to stop a
program."""
STATE_WORDS = 8
"""The fault's buffer goes on with the segment at which a single kernel paused, the exchange that it waits for, and
words of the kernel's own."""


@dataclass(frozen=True)
class Bound:
    step: Step
    buffers: tuple[tuple[int, int], ...]
    """For each place, which of the call's buffers it lies in, and at what byte."""
    number: int = 0
    """A launch's tiles, a loop's count, a message's bytes, or which of the plan's messages a check has."""
    variant: Variant | None = None
    dims: tuple[int, ...] = ()
    bodies: tuple[tuple[Batch, ...], ...] = ()
    maps: tuple[TensorMap, ...] = ()


@dataclass(frozen=True, eq=False)
class Batch:
    steps: tuple[Bound, ...]
    on_device: bool
    """If not, it is one step, which the host takes."""

    @cached_property
    def launches(self) -> int:
        """Each step counts as one, and so does each step inside it."""
        return sum(1 + sum(batch.launches for body in step.bodies for batch in body) for step in self.steps)

    @cached_property
    def loops(self) -> bool:
        return any(isinstance(step, While) for step in walk([bound.step for bound in self.steps]))


@dataclass(frozen=True)
class Plan:
    sizes: Sizes
    batches: tuple[Batch, ...]
    messages: tuple[str, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    stats: Stats
    arena: tuple[range, ...]
    """The bytes of the arena that each of its buffers holds."""
    tail: tuple[Batch, ...] = ()
    """Launches that follow the batches and cannot fail, so that the host need not wait for them."""
    overwriting: tuple[Batch, ...] = ()
    """More of those, from the first that may overwrite an input. They start once the call is known to succeed."""


def make_plan(
    manifest: Manifest,
    sizes: Sizes,
    *,
    steers: bool,
    weights: Sequence[range] = (range(0),),
    largest: int | None = None,
) -> Plan:
    """`weights` has the bytes that each of their buffers holds, and `largest` limits those of the arena."""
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

    def bind(step: Step) -> Iterator[Bound]:
        buffers = tuple(map(locate, step.places))
        match step:
            case Launch():
                function = manifest.functions[step.function]
                variant = min(function.variants, key=lambda variant: known(variant.cost))
                if (tiles := known(variant.tiles)) >= 2**31:
                    raise DeviceError(f"kernel {variant.name} needs {tiles} tiles, more than one launch can have")
                if tiles > 0:
                    buffers += ((FAULT, 0),) * function.checks_indices
                    dims, maps = tuple(sizes[x] for x in function.dims), tuple(x.at(known) for x in variant.maps)
                    yield Bound(step, buffers, tiles, variant, dims, maps=maps)
            case Megakernel():
                messages.update({message: i for i, message in enumerate(step.messages)})
                (variant,) = manifest.variants
                dims = tuple(sizes[dim] for dim in signature.dims)
                yield Bound(step, buffers, known(variant.tiles), variant, dims, (batches(step.exchanges),))
            case ControlFlow(_, bodies):
                turns = known(step.count) if isinstance(step, While) else 0
                yield Bound(step, buffers, turns, bodies=tuple(map(batches, bodies)))
            case Message((place,)):
                yield Bound(step, buffers, known(place.nbytes))
            case _:
                yield Bound(
                    step, buffers, messages.setdefault(step.message, len(messages)) if isinstance(step, Fail) else 0
                )

    def on_device(bound: Bound) -> bool:
        if steers:
            return not any(isinstance(step, HostTransfer | Message | Wait | Megakernel) for step in walk([bound.step]))
        return isinstance(bound.step, Launch)

    def batches(steps: Sequence[Step]) -> tuple[Batch, ...]:
        result: list[Batch] = []
        for alone, run in groupby((bound for step in steps for bound in bind(step)), on_device):
            group = tuple(run)
            result += [Batch(group, on_device=True)] if alone else [Batch((x,), on_device=False) for x in group]
        return tuple(result)

    steps, shapes = manifest.launches, tuple(port.shape_at(sizes) for port in signature.outputs)
    end = max((i for i, x in enumerate(steps, 1) if not isinstance(x, Launch) or x.may_fail), default=len(steps))
    donations = {BufferSlice(MemorySpace.OUTPUT, output) for output, _ in manifest.donations}
    last = next((i for i in range(end, len(steps)) if donations.intersection(steps[i].places)), len(steps))
    top, *others = map(batches, (steps[:end], steps[end:last], steps[last:]))
    stats = Stats(0, 0, known(manifest.costs.arena), manifest.costs.live_bytes(sizes))
    return Plan(sizes, top, tuple(messages), shapes, stats, arena, *others)
