"""Chooses the scope of a single kernel, and whether to have one at all."""

import math
from collections.abc import Iterator
from functools import cached_property

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, ControlFlowGraph
from tandem.backends.gpu.megakernel.costs import Costs
from tandem.backends.gpu.megakernel.machine import BLOCK, GpuModel, SyncScope
from tandem.backends.gpu.megakernel.memory import Memory
from tandem.backends.gpu.megakernel.order import Phase, ordered
from tandem.backends.gpu.megakernel.placement import Placement, lasting_bytes, pipelined, spread

_MARGIN = 0.9
"""Estimates are rough, so a wider scope, or a single kernel at all, must promise this share of the time or less."""
_FILL = 0.7
"""The share of a block's memory that weights are given."""


class Timetable:
    """Where and when each stage runs, and where each buffer lies."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.scope, self.segments = placement, placement.scope, placement.segments
        self.order = {segment: ordered(segment, placement) for segment in self.segments}
        self.memory = Memory(placement, self.order, placement.costs.machine.shared_bytes)

    @cached_property
    def cycles(self) -> float:
        return (
            sum(segment.turns * self.cycles_of(segment) for segment in self.segments) if self.memory.fits else math.inf
        )

    @property
    def phases(self) -> float:
        return sum(segment.turns * len(epoch) for segment, epochs in self.order.items() for epoch in epochs)

    def cycles_of(self, segment: BasicBlock) -> float:
        epochs, latency = self.order[segment], self.placement.costs.machine.near_latency
        lengths = (max(map(sum, zip(*map(self._loads, epoch), strict=True)), default=0) for epoch in epochs)
        return sum(lengths) + (len(epochs) - 1) * self.scope.barrier + 4 * latency

    def _loads(self, phase: Phase) -> list[float]:
        """Of each block. Stages side by side wait at the same time."""
        placement, waiting, working = self.placement, [0.0] * self.scope.blocks, [0.0] * self.scope.blocks
        for stage in phase:
            share = placement.shares[stage]
            cost = placement.costs.of(stage.work, share.cut, self.memory.near(stage))
            for block in placement.blocks(share):
                waiting[block], working[block] = max(waiting[block], cost.waiting), working[block] + cost.working
        return [a + b for a, b in zip(waiting, working, strict=True)]


def best_timetable(segments: ControlFlowGraph, machine: GpuModel) -> Timetable:
    costs = Costs(machine)
    best = Timetable(Placement(segments, BLOCK, costs))
    for placement in _pipelines(segments, costs):
        best = _quicker(best, Timetable(placement))
    for scope in machine.scopes:
        if best.cycles > best.phases * scope.barrier:  # Otherwise a stage takes less than a barrier would.
            wider = Timetable(spread(segments, scope, costs, copying=True))
            wider = wider if wider.memory.fits else Timetable(spread(segments, scope, costs, copying=False))
            best = _quicker(best, wider)
    return best


def _quicker(narrow: Timetable, wide: Timetable) -> Timetable:
    return wide if wide.cycles < _MARGIN * narrow.cycles else narrow


def _pipelines(segments: ControlFlowGraph, costs: Costs) -> Iterator[Placement]:
    """Over the fewest blocks that hold the weights."""
    room = costs.machine.shared_bytes
    blocks = math.ceil(sum(lasting_bytes(segments).values()) / (_FILL * room)) if room else 0
    if scope := next((scope for scope in costs.machine.scopes if 1 < blocks <= scope.blocks), None):
        yield pipelined(segments, SyncScope(scope.name, blocks, scope.barrier), costs)


def timetable_that_pays(segments: ControlFlowGraph, machine: GpuModel) -> Timetable | None:
    """None if separate kernels should be about as quick, or quicker."""
    apart = Costs(machine).apart(segments)
    if sum(segment.turns * len(segment.stages) for segment in segments) < 3 or apart.working > apart.waiting:
        return None
    best = best_timetable(segments, machine)
    return best if best.cycles + machine.launch < _MARGIN * apart.total else None
