"""Buffer placement for the megakernel: in the shared memory of the blocks that use a buffer, or else in the arena."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer, Stage
from tandem.backends.gpu.megakernel.order import Epoch
from tandem.backends.gpu.megakernel.placement import StagePlacement
from tandem.compiler.ir.steps import MemorySpace
from tandem.compiler.ir.symbolic import Size, is_multiple, round_up, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.memory.tetris import Packing, Piece, first_fit, pack

_VECTOR = 16
ALIGNMENT = 256


@dataclass(frozen=True)
class SharedAllocation:
    """An allocation in the shared memory of some blocks."""

    offset: int
    nbytes: int
    blocks: range
    slab: Size | None
    """Each block holds this many bytes of the buffer, in order. None means that each holds all of it."""


@dataclass
class _LiveRange:
    """The first and the last phase in which a buffer is live, counted through the whole program."""

    first: int
    last: int
    uses: list[tuple[Stage, float]] = field(default_factory=list)
    """These are the stages that use it, with how often each runs."""


class BufferPlacement:
    """The shared-memory allocation of a scheduled program, with `room` bytes in each block, and its arena."""

    def __init__(self, placement: StagePlacement, order: Mapping[BasicBlock, Sequence[Epoch]], room: int) -> None:
        self._placement = placement
        self._epochs: list[int] = []
        """This gives the epoch of each phase. In a scope of one block, every phase is an epoch."""
        self.live_ranges = self._live_ranges(order)
        self.shared_allocations = self._allocate_shared(room)
        self.shared_bytes = max((x.offset + x.nbytes for x in self.shared_allocations.values()), default=0)
        self.fits = all(
            buffer in self.shared_allocations for buffer in self.live_ranges if placement.is_replicated(buffer)
        )

    def shared_slots(self, stage: Stage) -> frozenset[int]:
        """Returns the slots of a stage that lie in shared memory."""
        return frozenset(slot for slot, buffer in enumerate(stage.buffers) if buffer in self.shared_allocations)

    @cached_property
    def arena(self) -> tuple[dict[Buffer, Size], Packing]:
        """Packs the temporaries that stay in global memory, and returns their offsets with the packing."""
        in_arena = {
            x: live
            for x, live in self.live_ranges.items()
            if x.place.space is MemorySpace.ARENA and x not in self.shared_allocations
        }
        epochs = self._epochs
        packing = pack(
            [Piece(epochs[t.first], epochs[t.last], round_up(x.place.nbytes, ALIGNMENT)) for x, t in in_arena.items()]
        )
        return dict(zip(in_arena, packing.offsets, strict=True)), packing

    def _live_ranges(self, order: Mapping[BasicBlock, Sequence[Epoch]]) -> dict[Buffer, _LiveRange]:
        live_ranges: dict[Buffer, _LiveRange] = {}
        spans: dict[BasicBlock, tuple[int, int]] = {}
        epoch, alone = 0, self._placement.scope.blocks == 1

        def touch(buffer: Buffer) -> _LiveRange:
            live = live_ranges.setdefault(buffer, _LiveRange(len(self._epochs), 0))
            live.last = len(self._epochs)
            return live

        for basic_block, epochs in order.items():
            start = len(self._epochs)
            for i, phases in enumerate(epochs):
                epoch += i > 0
                for phase in phases:
                    for stage in phase:
                        for buffer in stage.slots:
                            touch(buffer).uses.append((stage, basic_block.frequency))
                    self._epochs.append(epoch := epoch + alone)
            for buffer in (*basic_block.transferred, *filter(None, [basic_block.condition])):
                touch(buffer)
            self._epochs.append(epoch := epoch + alone)
            spans[basic_block] = start, len(self._epochs) - 1
        for buffer, live in live_ranges.items():
            if buffer.is_given:
                live.first = 0
            if buffer.place.space is MemorySpace.OUTPUT:
                live.last = len(self._epochs) - 1
            for first, last in self._placement.cfg.loops:
                if live.first < spans[first][0] <= live.last:
                    live.last = max(live.last, spans[last][1])
        return live_ranges

    def _allocate_shared(self, room: int) -> dict[Buffer, SharedAllocation]:
        """Allocates first-fit: replicated buffers first, then those that save the most cycles for each byte."""
        candidates = {
            x: candidate
            for x, live in self.live_ranges.items()
            if (candidate := self._candidate(x, live)) and candidate.nbytes <= room
        }
        benefit = {x: self._saving(x, candidate.nbytes) / candidate.nbytes for x, candidate in candidates.items()}
        benefit |= {x: np.inf for x in candidates if self._placement.is_replicated(x)}
        shared_allocations: dict[Buffer, SharedAllocation] = {}
        taken = np.zeros((6, len(candidates)), np.int64)
        for buffer in sorted((x for x in candidates if benefit[x] > 0), key=lambda x: -benefit[x]):
            candidate, live = candidates[buffer], self.live_ranges[buffer]
            firsts, lasts, starts, stops, lows, highs = taken[:, : len(shared_allocations)]
            overlapping = (
                (firsts <= live.last)
                & (lasts >= live.first)
                & (starts < candidate.blocks.stop)
                & (stops > candidate.blocks.start)
            )
            offset = int(first_fit(lows[overlapping], highs[overlapping], candidate.nbytes))
            if (end := offset + candidate.nbytes) <= room:
                taken[:, len(shared_allocations)] = (
                    live.first,
                    live.last,
                    candidate.blocks.start,
                    candidate.blocks.stop,
                    offset,
                    end,
                )
                shared_allocations[buffer] = SharedAllocation(
                    offset, candidate.nbytes, candidate.blocks, candidate.slab
                )
        return shared_allocations

    def _candidate(self, buffer: Buffer, live: _LiveRange) -> SharedAllocation | None:
        """Returns the allocation that a buffer could have, at offset 0, or None if it must stay in global memory."""
        placement, whole = self._placement, max(int(round_up(buffer.most_bytes, _VECTOR)), _VECTOR)
        if buffer.is_transferred:
            return None
        if placement.is_replicated(buffer) or buffer.is_condition:
            return SharedAllocation(0, whole, range(placement.scope.blocks), None)
        ranges: dict[range, set[Size | None]] = defaultdict(set)
        for stage, _ in live.uses:
            assignment = placement.assignments[stage]
            ownership = stage.work and stage.work.ownership(assignment.partition, stage.slots[buffer])
            ranges[placement.blocks(assignment)].add(ownership.nbytes if ownership and ownership.once else None)
        blocks = range(min(x.start for x in ranges), max(x.stop for x in ranges))
        slab, *others = set().union(*ranges.values())
        sliced = len(ranges) == 1 and not others
        if sliced and slab is not None and is_multiple(slab, _VECTOR) and not unbacked(slab):
            return SharedAllocation(0, max(vmax(slab), _VECTOR), blocks, slab)
        return SharedAllocation(0, whole, blocks, None) if len(blocks) == 1 or buffer.is_given else None

    def _saving(self, buffer: Buffer, nbytes: int) -> float:
        """Estimates the cycles that shared memory saves. A buffer from outside the arena must be copied once."""
        machine, live = self._placement.costs.machine, self.live_ranges[buffer]
        each = machine.global_latency - machine.shared_latency + nbytes / machine.global_bandwidth
        uses = sum(trips for _, trips in live.uses) + buffer.is_condition
        if buffer.place.space is not MemorySpace.ARENA:
            uses -= 2
        return each * uses
