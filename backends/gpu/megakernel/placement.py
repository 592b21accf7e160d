"""Which blocks run each stage, and so which dependencies cross from one block to another."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer, ControlFlowGraph, Stage
from tandem.backends.gpu.megakernel.costs import Costs
from tandem.backends.gpu.megakernel.machine import SyncScope
from tandem.backends.gpu.megakernel.partition import Cut, Share

EVERYWHERE = Share(everywhere=True)
_SCALAR_BYTES, _COPIED_BYTES = 16, 16 << 10


class Placement:
    """A buffer that is written everywhere is *copied*: each block has its own, and reads it without a wide barrier."""

    def __init__(self, segments: ControlFlowGraph, scope: SyncScope, costs: Costs) -> None:
        self.segments, self.scope, self.costs = segments, scope, costs
        self.shares: dict[Stage, Share] = {}
        if scope.blocks == 1:
            self.shares = dict.fromkeys(segments.stages, Share())
            return
        self.shares = {stage: EVERYWHERE for stage in segments.stages if not stage.work}
        for buffer in segments.buffers:
            light = all(x.most_bytes <= _SCALAR_BYTES for stage in buffer.writers for x in stage.slots)
            if buffer.steers or (light and not buffer.exchanged):
                self.shares |= dict.fromkeys(buffer.writers, EVERYWHERE)

    def is_copied(self, buffer: Buffer) -> bool:
        return bool(buffer.writers) and self.shares.get(buffer.writers[0]) is EVERYWHERE

    def blocks(self, share: Share) -> range:
        return range(self.scope.blocks) if share.everywhere else range(share.first, share.first + share.cut.blocks)

    def crosses(self, earlier: Stage, later: Stage, buffer: Buffer | None) -> bool:
        """Whether one block may touch what another touched."""
        if buffer is None or self.is_copied(buffer):
            return False
        one, other = (self.owners(stage, buffer) for stage in (earlier, later))
        return one is None or one != other

    def owners(self, stage: Stage, buffer: Buffer) -> Hashable:
        """Equal for stages that give each byte of the buffer to the same block. None if some go to several."""
        share = self.shares[stage]
        if share.everywhere or not stage.work:
            return None if share.everywhere else share.first
        if share.cut.blocks == 1:
            return share.first
        slabs = stage.work.slabs(share.cut, stage.slots[buffer])
        return slabs and (share.first, share.cut.blocks, slabs.nbytes)


def lasting_bytes(segments: ControlFlowGraph) -> dict[Buffer, int]:
    """The buffers that the busiest segment finds already filled, such as weights, in the order that it needs them."""
    busiest = max(segments, key=lambda segment: segment.turns * len(segment.stages))
    own, stages = set(busiest.stages), [stage for stage in busiest.stages if stage.work]
    return {x: x.most_bytes for stage in stages for x in stage.slots if x.is_given or not own.issuperset(x.writers)}


def pipelined(segments: ControlFlowGraph, scope: SyncScope, costs: Costs) -> Placement:
    """Each block holds some of the weights, and runs the whole of each stage that uses them or follows from them."""
    placement, lasting = Placement(segments, scope, costs), lasting_bytes(segments)
    room, held = sum(lasting.values()) / scope.blocks, 0
    homes: dict[Buffer, int] = {}
    for buffer, size in lasting.items():
        homes[buffer] = min(int((held + size / 2) / room), scope.blocks - 1)
        held += size
    shares, numbers = placement.shares, {stage: i for i, stage in enumerate(segments.stages)}

    def follow(stage: Stage, neighbours: list[tuple[Stage, Buffer | None]]) -> None:
        placed = [x for x, _ in neighbours if not shares.get(x, EVERYWHERE).everywhere]
        if placed:
            shares[stage] = shares[min(placed, key=lambda x: abs(numbers[x] - numbers[stage]))]

    for stage in (stage for stage in numbers if stage not in shares):
        if weights := [x for x in stage.slots if x in homes and not placement.is_copied(x)]:
            shares[stage] = Share(homes[max(weights, key=lambda x: (bool(x.writers), x.most_bytes))])
        else:
            follow(stage, stage.needs)
    for stage in (stage for stage in reversed(numbers) if stage not in shares):
        follow(stage, stage.needed_by)
        shares.setdefault(stage, Share())
    return placement


def spread(segments: ControlFlowGraph, scope: SyncScope, costs: Costs, *, copying: bool) -> Placement:
    """Each stage in turn takes the share that finishes it soonest. A second pass knows what the later ones took."""
    placement = Placement(segments, scope, costs)
    settled = set(placement.shares)
    for segment in segments:
        for _ in range(2):
            _Pass(placement, copying).run(segment, settled)
    return placement


class _Pass:
    """An *epoch* is the time between two wide barriers."""

    def __init__(self, placement: Placement, copying: bool) -> None:
        self.placement, self.copying, self.scope = placement, copying, placement.scope
        self.ends: dict[Stage, tuple[int, float]] = {}
        """The epoch of each stage, and when in it the stage ends."""
        self.loads: dict[int, list[float]] = defaultdict(lambda: [0.0] * self.scope.blocks)
        self.lengths: dict[int, float] = defaultdict(float)

    def run(self, segment: BasicBlock, settled: set[Stage]) -> None:
        shares = self.placement.shares
        for stage in segment.stages:
            ready = max((self.ends[earlier][0] for earlier, _ in stage.needs), default=0)
            options = [shares[stage]] if stage in settled else list(dict.fromkeys(self._options(stage, ready)))
            trials = [(self._trial(stage, share, ready), share) for share in options]
            (_, epoch, end), share = min(trials, key=lambda trial: trial[0][0])
            shares[stage], self.ends[stage], self.lengths[epoch] = share, (epoch, end), max(self.lengths[epoch], end)
            working = self.placement.costs.of(stage.work, share.cut).working
            for block in self.placement.blocks(share):
                self.loads[epoch][block] += working

    def _options(self, stage: Stage, ready: int) -> Iterator[Share]:
        """The first wins a tie."""
        work, output, shares = stage.work, stage.buffers[0], self.placement.shares
        assert work
        if self.copying and len(output.writers) == 1 and output.most_bytes <= _COPIED_BYTES and not output.exchanged:
            yield EVERYWHERE
        for other, buffer in (*stage.needs, *stage.needed_by):
            if buffer and other.work and (share := shares.get(other)) and not share.everywhere:
                if share.cut.blocks == 1:
                    yield share
                elif slabs := other.work.slabs(share.cut, other.slots[buffer]):
                    cuts = work.cut_like(stage.slots[buffer][0], share.cut.blocks, slabs)
                    yield from (Share(share.first, cut) for cut in cuts)
        cuts = [*work.widest_cuts(self.scope.blocks), Cut()]
        for cut in cuts:
            firsts = range(0, self.scope.blocks - cut.blocks + 1, cut.blocks)
            yield Share(min(firsts, key=self.loads[ready].__getitem__), cut)
        costs = self.placement.costs
        if (
            min(costs.of(work, cut).working for cut in cuts)
            > 1.5 * costs.of(work, Cut(self.scope.blocks)).working + self.scope.barrier
        ):
            yield Share(0, Cut(self.scope.blocks))

    def _trial(self, stage: Stage, share: Share, ready: int) -> tuple[float, int, float]:
        """A score, and the epoch and the time at which the stage would end."""
        placement, barrier = self.placement, self.scope.barrier
        placement.shares[stage] = share
        epoch = max((self.ends[x][0] + placement.crosses(x, stage, why) for x, why in stage.needs), default=0)
        blocks = placement.blocks(share)
        waits = [self.ends[x][1] for x, _ in stage.needs if self.ends[x][0] == epoch]
        end = (
            max([*waits, *self.loads[epoch][blocks.start : blocks.stop]])
            + placement.costs.of(stage.work, share.cut).total
        )
        parted = any(
            placement.crosses(stage, later, why) if later in placement.shares else not share.everywhere
            for later, why in stage.needed_by
        )
        # Each neighbour that is parted from it counts, though one forces the barrier, since the others may yet move.
        strays = {x for x, why in stage.needs if self.ends[x][0] == ready and placement.crosses(x, stage, why)}
        delay = (epoch > ready) * (self.lengths[ready] + barrier / 2)
        return delay + end + barrier / 2 * (parted + len(strays)), epoch, end
