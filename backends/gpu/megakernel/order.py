"""Barrier insertion: orders a basic block's stages into epochs and phases.

A barrier of the whole scope separates two *epochs*, and a barrier of one thread block two *phases* of an epoch.
"""

from collections import defaultdict
from typing import TypeAlias

import numpy as np

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Stage
from tandem.backends.gpu.megakernel.placement import StagePlacement

Phase: TypeAlias = list[Stage]
"""The stages of a phase are independent, and run concurrently."""
Epoch: TypeAlias = list[Phase]


def ordered(basic_block: BasicBlock, placement: StagePlacement) -> list[Epoch]:
    """Schedules a basic block. Its last epoch is empty if it must end with a barrier of the whole scope."""
    epochs: dict[Stage, int] = {}
    for stage in basic_block.stages:
        epochs[stage] = max((epochs[x] + placement.crosses(x, stage, cause) for x, cause in stage.needs), default=0)
    count = max(epochs.values(), default=0) + 1
    if count > 1:
        _defer(basic_block, placement, epochs, count)
    phases: dict[Stage, int] = {}
    table: list[dict[int, Phase]] = [defaultdict(list) for _ in range(count)]
    for stage in basic_block.stages:
        phases[stage] = max((phases[x] + 1 for x, _ in stage.needs if epochs[x] == epochs[stage]), default=0)
        table[epochs[stage]][phases[stage]].append(stage)
    result = [[epoch[i] for i in sorted(epoch)] for epoch in table]
    last = (buffer for phase in result[-1] for stage in phase for buffer in stage.slots)
    needs_barrier = any(not (buffer.is_given or placement.is_replicated(buffer)) for buffer in last)
    if needs_barrier and placement.scope.blocks > 1 and basic_block.targets:
        result.append([])
    return result


def _defer(basic_block: BasicBlock, placement: StagePlacement, epochs: dict[Stage, int], count: int) -> None:
    """Moves each stage that has slack, such as a weight's update, to the epoch that it lengthens least."""
    loads = np.zeros((count, placement.scope.blocks))
    own: dict[Stage, np.typing.NDArray[np.float64]] = {}
    for stage in basic_block.stages:
        assignment = placement.assignments[stage]
        blocks, cost = placement.blocks(assignment), placement.costs.of(stage.work, assignment.partition)
        own[stage] = np.zeros(placement.scope.blocks)
        own[stage][blocks.start : blocks.stop] = round(cost.total)
        loads[epochs[stage]] += own[stage]
    for stage in reversed(basic_block.stages):
        limits = (epochs[x] - placement.crosses(stage, x, cause) for x, cause in stage.needed_by)
        if (latest := min(limits, default=count - 1)) > epochs[stage]:
            loads[epochs[stage]] -= own[stage]
            window = loads[epochs[stage] : latest + 1][::-1]
            epochs[stage] = latest - int(((window + own[stage]).max(1) - window.max(1)).argmin())
            loads[epochs[stage]] += own[stage]
