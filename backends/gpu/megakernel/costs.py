"""The cycles that a stage is expected to take, at the greatest sizes."""

import math
from collections.abc import Container
from functools import cache
from typing import NamedTuple

from tandem.backends.gpu.megakernel.basic_blocks import ControlFlowGraph
from tandem.backends.gpu.megakernel.machine import GpuModel
from tandem.backends.gpu.megakernel.partition import WHOLE, Cut, Work
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import Apply, MatmulKernel, ReductionKernel, ScatterKernel
from tandem.compiler.ir.symbolic import vmax

_SLOW = (
    dict.fromkeys((Fn.DIV, Fn.SQRT, Fn.EXP, Fn.EXP2), 10)
    | dict.fromkeys((Fn.LOG, Fn.LOG2, Fn.LOG10, Fn.POW, Fn.TANH, Fn.ERF, Fn.ERFC), 25)
    | dict.fromkeys((Fn.SIN, Fn.COS, Fn.ATAN, Fn.FMOD, Fn.FLOOR_DIV), 25)
)
"""Instructions for each function that takes more than one."""
_CROWDING = 2
"""A single kernel has few warps on a processor to hide its waits, and so takes this much longer over the same work."""


class Cost(NamedTuple):
    waiting: float
    """Other stages can fill this time."""
    working: float

    @property
    def total(self) -> float:
        return self.waiting + self.working


class Costs:
    def __init__(self, machine: GpuModel) -> None:
        self.machine = machine
        self.of, self._counts = cache(self._of), cache(self._count)

    def _of(self, work: Work | None, cut: Cut = WHOLE, near: Container[int] = ()) -> Cost:
        """On each of the blocks, where the `near` slots lie in shared memory."""
        if work is None:
            return Cost(self.machine.near_latency, 0)
        kernel, machine, (instructions, *_) = work.kernel, self.machine, self._counts(work)
        far = any(access.slot not in near for access in kernel.accesses[1:])
        load = machine.far_latency if far else machine.near_latency
        folds = len(kernel.passes) if isinstance(kernel, ReductionKernel) else isinstance(kernel, MatmulKernel)
        loads = 1 + bool(kernel.indirect_indices) + vmax(kernel.rows.extent) * isinstance(kernel, ScatterKernel)
        waiting = (3 + 5 * folds) * machine.near_latency + 4 * instructions + loads * load
        return Cost(waiting, _CROWDING * self._working(work, cut, near, machine.lanes))

    def _working(self, work: Work, cut: Cut, near: Container[int], matrix_lanes: int) -> float:
        machine, (instructions, extents, walks) = self.machine, self._counts(work)
        extents = [vmax(cut.each) if i == cut.axis else extent for i, extent in enumerate(extents)]
        parts = cut.blocks if cut.axis is None else 1
        if isinstance(work.kernel, ReductionKernel):
            parts = max(min(parts, math.prod(extents[:-1])), 1)
        computing = math.prod(extents[: len(work.kernel.axes)]) * instructions / machine.lanes
        computing += math.prod(extents) / matrix_lanes * isinstance(work.kernel, MatmulKernel)
        far_rate = min(machine.far_rate, machine.total_rate / cut.blocks)
        moving = sum(
            math.prod(extents[i] for i in axes) * size / (machine.near_rate if slot in near else far_rate)
            for slot, size, axes in walks
        )
        moving *= math.sqrt(parts) if isinstance(work.kernel, MatmulKernel) else 1  # Tiles share their operands.
        return max(computing, moving / _CROWDING) / parts

    @staticmethod
    def _count(work: Work) -> tuple[int, list[int], list[tuple[int, int, list[int]]]]:
        """Instructions for an element, the extents, and for each access its slot, its bytes and the axes it walks."""
        kernel, axes = work.kernel, work.kernel.all_axes
        walks = [
            (
                x.slot,
                kernel.slots[x.slot].itemsize,
                [i for i, axis in enumerate(axes) if x.lookup or x.stride(axis) != 0],
            )
            for x in kernel.accesses
        ]
        instructions = sum(_SLOW.get(value.fn, 1) if isinstance(value, Apply) else 1 for value in kernel.body)
        return instructions, [vmax(axis.extent) for axis in axes], walks

    def apart(self, segments: ControlFlowGraph) -> Cost:
        """Of the whole program as separate kernels."""
        machine, waiting, working = self.machine, 0.0, 0.0
        for segment in segments:
            waiting += segment.turns * machine.steering * bool(segment.word or segment.exchange)
            for stage in segment.stages:
                alone = self._alone(stage.work) if stage.work else self.of(None)
                waiting += segment.turns * (machine.launch + alone.waiting)
                working += segment.turns * alone.working
        return Cost(waiting, working)

    def _alone(self, work: Work) -> Cost:
        """As a kernel of its own. A product in square tiles waits for each slice of its depth in turn."""
        kernel, machine, lanes, chain = work.kernel, self.machine, self.machine.lanes, 0
        if isinstance(kernel, MatmulKernel) and not kernel.is_skinny:
            if machine.matrix_lanes and kernel.operand_type in (dtypes.bfloat16, dtypes.float16):
                lanes = machine.matrix_lanes
            else:
                chain = -(-vmax(kernel.depth.extent) // 16) * 3 * machine.far_latency
        cuts = (Cut(machine.processors), *work.widest_cuts(machine.processors))
        working = min(self._working(work, cut, (), lanes) for cut in cuts)
        return Cost(self.of(work).waiting + max(chain - working, 0), working)
