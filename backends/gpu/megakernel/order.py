"""When each stage runs: in which *epoch* between barriers of the whole scope, and which *phase* between its block's."""

from collections import defaultdict
from typing import TypeAlias

import numpy as np

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Stage
from tandem.backends.gpu.megakernel.placement import Placement

Phase: TypeAlias = list[Stage]
"""Stages that run side by side."""
Epoch: TypeAlias = list[Phase]


def ordered(segment: BasicBlock, placement: Placement) -> list[Epoch]:
    """A barrier of the whole scope stands between epochs. The last is empty if the segment must end with one."""
    epochs: dict[Stage, int] = {}
    for stage in segment.stages:
        epochs[stage] = max((epochs[x] + placement.crosses(x, stage, why) for x, why in stage.needs), default=0)
    count = max(epochs.values(), default=0) + 1
    if count > 1:
        _defer(segment, placement, epochs, count)
    phases: dict[Stage, int] = {}
    table: list[dict[int, Phase]] = [defaultdict(list) for _ in range(count)]
    for stage in segment.stages:
        phases[stage] = max((phases[x] + 1 for x, _ in stage.needs if epochs[x] == epochs[stage]), default=0)
        table[epochs[stage]][phases[stage]].append(stage)
    result = [[epoch[i] for i in sorted(epoch)] for epoch in table]
    last = (buffer for phase in result[-1] for stage in phase for buffer in stage.slots)
    unsettled = any(not (buffer.is_given or placement.is_copied(buffer)) for buffer in last)
    return result + [[]] * (unsettled and placement.scope.blocks > 1 and bool(segment.targets))


def _defer(segment: BasicBlock, placement: Placement, epochs: dict[Stage, int], count: int) -> None:
    """Moves each stage that can wait, such as a weight's update, to the epoch that it lengthens least."""
    loads = np.zeros((count, placement.scope.blocks))
    own: dict[Stage, np.typing.NDArray[np.float64]] = {}
    for stage in segment.stages:
        share = placement.shares[stage]
        blocks, cost = placement.blocks(share), placement.costs.of(stage.work, share.cut)
        own[stage] = np.zeros(placement.scope.blocks)
        own[stage][blocks.start : blocks.stop] = round(cost.total)
        loads[epochs[stage]] += own[stage]
    for stage in reversed(segment.stages):
        limits = (epochs[x] - placement.crosses(stage, x, why) for x, why in stage.needed_by)
        if (latest := min(limits, default=count - 1)) > epochs[stage]:
            loads[epochs[stage]] -= own[stage]
            window = loads[epochs[stage] : latest + 1][::-1]
            epochs[stage] = latest - int(((window + own[stage]).max(1) - window.max(1)).argmin())
            loads[epochs[stage]] += own[stage]
