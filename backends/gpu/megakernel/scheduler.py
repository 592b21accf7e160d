"""The megakernel's scheduler: it chooses the synchronisation scope, and whether a megakernel pays at all."""

import math
from collections.abc import Iterator
from functools import cached_property

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, ControlFlowGraph
from tandem.backends.gpu.megakernel.costs import StageCosts
from tandem.backends.gpu.megakernel.machine import BLOCK, GpuModel, SyncScope
from tandem.backends.gpu.megakernel.memory import BufferPlacement
from tandem.backends.gpu.megakernel.order import Phase, ordered
from tandem.backends.gpu.megakernel.placement import StagePlacement, partitioned, pipelined, resident_bytes

_MARGIN = 0.9
"""Estimates are rough, so a wider scope, or a megakernel at all, must promise this share of the time or less."""
_FILL = 0.7
"""Weights may fill this share of a block's shared memory."""


class MegakernelSchedule:
    """A megakernel's schedule: where and when each stage runs, and where each buffer lies."""

    def __init__(self, placement: StagePlacement) -> None:
        self.placement, self.scope, self.cfg = placement, placement.scope, placement.cfg
        self.order = {basic_block: ordered(basic_block, placement) for basic_block in self.cfg}
        self.memory = BufferPlacement(placement, self.order, placement.costs.machine.shared_bytes)

    @cached_property
    def cycles(self) -> float:
        if not self.memory.fits:
            return math.inf
        return sum(basic_block.frequency * self.cycles_of(basic_block) for basic_block in self.cfg)

    @property
    def phases(self) -> float:
        return sum(basic_block.frequency * len(epoch) for basic_block, epochs in self.order.items() for epoch in epochs)

    def cycles_of(self, basic_block: BasicBlock) -> float:
        epochs, latency = self.order[basic_block], self.placement.costs.machine.shared_latency
        lengths = (max(map(sum, zip(*map(self._loads, epoch), strict=True)), default=0) for epoch in epochs)
        return sum(lengths) + (len(epochs) - 1) * self.scope.barrier + 4 * latency

    def _loads(self, phase: Phase) -> list[float]:
        """Returns each block's cycles in a phase. The latencies of concurrent stages overlap."""
        placement, waiting, working = self.placement, [0.0] * self.scope.blocks, [0.0] * self.scope.blocks
        for stage in phase:
            assignment = placement.assignments[stage]
            cost = placement.costs.of(stage.work, assignment.partition, self.memory.shared_slots(stage))
            for block in placement.blocks(assignment):
                waiting[block], working[block] = max(waiting[block], cost.waiting), working[block] + cost.working
        return [a + b for a, b in zip(waiting, working, strict=True)]


def best_schedule(cfg: ControlFlowGraph, machine: GpuModel) -> MegakernelSchedule:
    """Schedules the program for each scope, and returns the narrowest schedule that is about the fastest."""
    costs = StageCosts(machine)
    best = MegakernelSchedule(StagePlacement(cfg, BLOCK, costs))
    for placement in _pipelines(cfg, costs):
        best = _faster(best, MegakernelSchedule(placement))
    for scope in machine.scopes:
        if best.cycles > best.phases * scope.barrier:  # Otherwise a stage takes less than a barrier would.
            wider = MegakernelSchedule(partitioned(cfg, scope, costs, replicating=True))
            if not wider.memory.fits:
                wider = MegakernelSchedule(partitioned(cfg, scope, costs, replicating=False))
            best = _faster(best, wider)
    return best


def _faster(narrow: MegakernelSchedule, wide: MegakernelSchedule) -> MegakernelSchedule:
    return wide if wide.cycles < _MARGIN * narrow.cycles else narrow


def _pipelines(cfg: ControlFlowGraph, costs: StageCosts) -> Iterator[StagePlacement]:
    """Yields the pipelined placement over the fewest blocks that hold the weights, if a scope has so many."""
    room = costs.machine.shared_bytes
    blocks = math.ceil(sum(resident_bytes(cfg).values()) / (_FILL * room)) if room else 0
    if scope := next((scope for scope in costs.machine.scopes if 1 < blocks <= scope.blocks), None):
        yield pipelined(cfg, SyncScope(scope.name, blocks, scope.barrier), costs)


def schedule_that_pays(cfg: ControlFlowGraph, machine: GpuModel) -> MegakernelSchedule | None:
    """Returns the best schedule, or None if separate kernels should be about as fast, or faster."""
    separate = StageCosts(machine).as_separate_kernels(cfg)
    if (
        sum(basic_block.frequency * len(basic_block.stages) for basic_block in cfg) < 3
        or separate.working > separate.waiting
    ):
        return None
    best = best_schedule(cfg, machine)
    return best if best.cycles + machine.launch < _MARGIN * separate.total else None
