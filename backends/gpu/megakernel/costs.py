"""The megakernel's cost model: the cycles that a stage is expected to take, at the greatest sizes."""

import math
from collections.abc import Container
from functools import cache
from typing import NamedTuple

from tandem.backends.gpu.megakernel.basic_blocks import ControlFlowGraph
from tandem.backends.gpu.megakernel.machine import GpuModel
from tandem.backends.gpu.megakernel.partition import WHOLE, Work, WorkPartition
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import Apply, MatmulKernel, ReductionKernel, ScatterKernel
from tandem.compiler.ir.symbolic import vmax

_INSTRUCTIONS = (
    dict.fromkeys((Fn.DIV, Fn.SQRT, Fn.EXP, Fn.EXP2), 10)
    | dict.fromkeys((Fn.LOG, Fn.LOG2, Fn.LOG10, Fn.POW, Fn.TANH, Fn.ERF, Fn.ERFC), 25)
    | dict.fromkeys((Fn.SIN, Fn.COS, Fn.ATAN, Fn.FMOD, Fn.FLOOR_DIV), 25)
)
"""These functions take about this many instructions, and all others one."""
_OCCUPANCY_PENALTY = 2
"""A megakernel has few warps on an SM to hide latency, and so takes this much longer over the same work."""


class Cost(NamedTuple):
    """Cycles, divided into latency and throughput."""

    waiting: float
    """This is the latency, which independent stages can overlap."""
    working: float

    @property
    def total(self) -> float:
        return self.waiting + self.working


class StageCosts:
    def __init__(self, machine: GpuModel) -> None:
        self.machine = machine
        self.of, self._counts = cache(self._of), cache(self._count)

    def _of(self, work: Work | None, partition: WorkPartition = WHOLE, shared: Container[int] = ()) -> Cost:
        """Returns a stage's cost on each of its blocks, when the slots in `shared` lie in shared memory."""
        if work is None:
            return Cost(self.machine.shared_latency, 0)
        kernel, machine, (instructions, *_) = work.kernel, self.machine, self._counts(work)
        reads_global = any(access.slot not in shared for access in kernel.accesses[1:])
        load = machine.global_latency if reads_global else machine.shared_latency
        reductions = len(kernel.passes) if isinstance(kernel, ReductionKernel) else isinstance(kernel, MatmulKernel)
        loads = 1 + bool(kernel.indirect_indices)
        if isinstance(kernel, ScatterKernel):
            loads += vmax(kernel.rows.extent)
        waiting = (3 + 5 * reductions) * machine.shared_latency + 4 * instructions + loads * load
        return Cost(waiting, _OCCUPANCY_PENALTY * self._working(work, partition, shared, machine.lanes))

    def _working(self, work: Work, partition: WorkPartition, shared: Container[int], matrix_lanes: int) -> float:
        """Returns the roofline time of one block's part: the greater of its arithmetic and its memory traffic."""
        machine, (instructions, extents, accesses) = self.machine, self._counts(work)
        extents = [vmax(partition.each) if i == partition.axis else extent for i, extent in enumerate(extents)]
        parts = partition.blocks if partition.axis is None else 1
        if isinstance(work.kernel, ReductionKernel):
            parts = max(min(parts, math.prod(extents[:-1])), 1)
        computing = math.prod(extents[: len(work.kernel.axes)]) * instructions / machine.lanes
        if isinstance(work.kernel, MatmulKernel):
            computing += math.prod(extents) / matrix_lanes
        global_rate = min(machine.global_bandwidth, machine.total_bandwidth / partition.blocks)
        moving = sum(
            math.prod(extents[i] for i in axes) * size / (machine.shared_bandwidth if slot in shared else global_rate)
            for slot, size, axes in accesses
        )
        if isinstance(work.kernel, MatmulKernel):
            moving *= math.sqrt(parts)  # Each operand is read by a whole row or column of tiles.
        return max(computing, moving / _OCCUPANCY_PENALTY) / parts

    @staticmethod
    def _count(work: Work) -> tuple[int, list[int], list[tuple[int, int, list[int]]]]:
        """Returns the instructions for an element, the extents, and each access's slot, element size and axes."""
        kernel, axes = work.kernel, work.kernel.all_axes
        accesses = [
            (
                x.slot,
                kernel.slots[x.slot].itemsize,
                [i for i, axis in enumerate(axes) if x.indirect or x.stride(axis) != 0],
            )
            for x in kernel.accesses
        ]
        instructions = sum(_INSTRUCTIONS.get(value.fn, 1) if isinstance(value, Apply) else 1 for value in kernel.body)
        return instructions, [vmax(axis.extent) for axis in axes], accesses

    def as_separate_kernels(self, cfg: ControlFlowGraph) -> Cost:
        """Returns the cost of the whole program with a launch for each stage."""
        machine, waiting, working = self.machine, 0.0, 0.0
        for basic_block in cfg:
            if basic_block.condition or basic_block.transfer:
                waiting += basic_block.frequency * machine.branch_cost
            for stage in basic_block.stages:
                alone = self._as_own_kernel(stage.work) if stage.work else self.of(None)
                waiting += basic_block.frequency * (machine.launch + alone.waiting)
                working += basic_block.frequency * alone.working
        return Cost(waiting, working)

    def _as_own_kernel(self, work: Work) -> Cost:
        """Returns a stage's cost as a kernel of its own. A SIMT GEMM waits for each slice of K in turn."""
        kernel, machine, lanes, chain = work.kernel, self.machine, self.machine.lanes, 0
        if isinstance(kernel, MatmulKernel) and not kernel.is_skinny:
            if machine.matrix_lanes and kernel.operand_type in (dtypes.bfloat16, dtypes.float16):
                lanes = machine.matrix_lanes
            else:
                chain = -(-vmax(kernel.depth.extent) // 16) * 3 * machine.global_latency
        partitions = (WorkPartition(machine.processors), *work.widest_partitions(machine.processors))
        working = min(self._working(work, partition, (), lanes) for partition in partitions)
        return Cost(self.of(work).waiting + max(chain - working, 0), working)
