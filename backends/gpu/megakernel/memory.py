"""Where each buffer of a single kernel lies: in the shared memory of the blocks that use it, or else in the arena."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer, Stage
from tandem.backends.gpu.megakernel.order import Epoch
from tandem.backends.gpu.megakernel.placement import Placement
from tandem.compiler.ir.steps import MemorySpace
from tandem.compiler.ir.symbolic import Size, is_multiple, round_up, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.memory.tetris import Packing, Piece, pack

_VECTOR = 16
ALIGNMENT = 256


@dataclass(frozen=True)
class Home:
    """A place in the shared memory of some blocks."""

    offset: int
    nbytes: int
    blocks: range
    slab: Size | None
    """The bytes that each holds, one after another. None if each holds all."""


@dataclass
class _Life:
    first: int
    last: int
    """Phases, counted through the whole program."""
    uses: list[tuple[Stage, float]] = field(default_factory=list)
    """With how often each runs."""


class Memory:
    def __init__(self, placement: Placement, order: Mapping[BasicBlock, Sequence[Epoch]], room: int) -> None:
        self._placement = placement
        self._epochs: list[int] = []
        """For each phase. One block has no wider barrier than that of a phase."""
        self.lives = self._lives(order)
        self.homes = self._settle(room)
        self.shared_bytes = max((home.offset + home.nbytes for home in self.homes.values()), default=0)
        self.fits = all(buffer in self.homes for buffer in self.lives if placement.is_copied(buffer))

    def near(self, stage: Stage) -> frozenset[int]:
        return frozenset(slot for slot, buffer in enumerate(stage.buffers) if buffer in self.homes)

    @cached_property
    def arena(self) -> tuple[dict[Buffer, Size], Packing]:
        far = {x: life for x, life in self.lives.items() if x.place.space is MemorySpace.ARENA and x not in self.homes}
        epochs = self._epochs
        packing = pack(
            [Piece(epochs[t.first], epochs[t.last], round_up(x.place.nbytes, ALIGNMENT)) for x, t in far.items()]
        )
        return dict(zip(far, packing.offsets, strict=True)), packing

    def _lives(self, order: Mapping[BasicBlock, Sequence[Epoch]]) -> dict[Buffer, _Life]:
        lives: dict[Buffer, _Life] = {}
        spans: dict[BasicBlock, tuple[int, int]] = {}
        epoch, alone = 0, self._placement.scope.blocks == 1

        def touch(buffer: Buffer) -> _Life:
            life = lives.setdefault(buffer, _Life(len(self._epochs), 0))
            life.last = len(self._epochs)
            return life

        for segment, epochs in order.items():
            start = len(self._epochs)
            for i, phases in enumerate(epochs):
                epoch += i > 0
                for phase in phases:
                    for stage in phase:
                        for buffer in stage.slots:
                            touch(buffer).uses.append((stage, segment.turns))
                    self._epochs.append(epoch := epoch + alone)
            for buffer in (*segment.items, *filter(None, [segment.word])):
                touch(buffer)
            self._epochs.append(epoch := epoch + alone)
            spans[segment] = start, len(self._epochs) - 1
        for buffer, life in lives.items():
            life.first = 0 if buffer.is_given else life.first
            life.last = len(self._epochs) - 1 if buffer.place.space is MemorySpace.OUTPUT else life.last
            for first, last in self._placement.segments.loops:
                if life.first < spans[first][0] <= life.last:
                    life.last = max(life.last, spans[last][1])
        return lives

    def _settle(self, room: int) -> dict[Buffer, Home]:
        """Copied buffers first, then those that save most for each byte. Each takes the lowest gap that holds it."""
        wishes = {x: wish for x, life in self.lives.items() if (wish := self._wish(x, life)) and wish.nbytes <= room}
        worth = {x: self._saving(x, wish.nbytes) / wish.nbytes for x, wish in wishes.items()}
        worth |= {x: np.inf for x in wishes if self._placement.is_copied(x)}
        homes: dict[Buffer, Home] = {}
        taken = np.zeros((6, len(wishes)), np.int64)
        for buffer in sorted((x for x in wishes if worth[x] > 0), key=lambda x: -worth[x]):
            wish, life = wishes[buffer], self.lives[buffer]
            firsts, lasts, starts, stops, lows, highs = taken[:, : len(homes)]
            met = (
                (firsts <= life.last)
                & (lasts >= life.first)
                & (starts < wish.blocks.stop)
                & (stops > wish.blocks.start)
            )
            floors = np.append(0, np.sort(highs[met]))
            offset = int(floors[np.argmax(np.append(np.sort(lows[met]), np.inf) - floors >= wish.nbytes)])
            if (end := offset + wish.nbytes) <= room:
                taken[:, len(homes)] = life.first, life.last, wish.blocks.start, wish.blocks.stop, offset, end
                homes[buffer] = Home(offset, wish.nbytes, wish.blocks, wish.slab)
        return homes

    def _wish(self, buffer: Buffer, life: _Life) -> Home | None:
        """The home that a buffer could have, but for its offset."""
        placement, whole = self._placement, max(int(round_up(buffer.most_bytes, _VECTOR)), _VECTOR)
        if buffer.exchanged:
            return None
        if placement.is_copied(buffer) or buffer.steers:
            return Home(0, whole, range(placement.scope.blocks), None)
        ranges: dict[range, set[Size | None]] = defaultdict(set)
        for stage, _ in life.uses:
            share = placement.shares[stage]
            slabs = stage.work and stage.work.slabs(share.cut, stage.slots[buffer])
            ranges[placement.blocks(share)].add(slabs.nbytes if slabs and slabs.once else None)
        blocks = range(min(x.start for x in ranges), max(x.stop for x in ranges))
        slab, *others = set().union(*ranges.values())
        sliced = len(ranges) == 1 and not others
        if sliced and slab is not None and is_multiple(slab, _VECTOR) and not unbacked(slab):
            return Home(0, max(vmax(slab), _VECTOR), blocks, slab)
        return Home(0, whole, blocks, None) if len(blocks) == 1 or buffer.is_given else None

    def _saving(self, buffer: Buffer, nbytes: int) -> float:
        """Cycles. What lies outside the arena has to be brought in or taken out once."""
        machine, life = self._placement.costs.machine, self.lives[buffer]
        each = machine.far_latency - machine.near_latency + nbytes / machine.far_rate
        uses = sum(turns for _, turns in life.uses) + buffer.steers
        return each * (uses - 2 * (buffer.place.space is not MemorySpace.ARENA))
