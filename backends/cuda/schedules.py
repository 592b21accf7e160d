"""The schedules that use tensor cores, and the cost models that choose among their sizes."""

from dataclasses import dataclass, replace

from tandem.backends.gpu.implicit_gemm import is_strided
from tandem.backends.gpu.tensor_maps import BOX_BYTES, describe
from tandem.compiler.ir.kernel import AttentionKernel, MatmulKernel
from tandem.compiler.ir.symbolic import Size, ceil_div, round_up, vmax
from tandem.compiler.tile.builders.attention import MmaAttention, WarpSpecializedAttention
from tandem.compiler.tile.builders.gemm import MultistageGemm, Operand, WarpSpecializedGemm, contiguous_axis, operand
from tandem.compiler.tile.builders.grouped_gemm import groups_depth
from tandem.compiler.tile.ir import Less, MatrixInstruction

MAX_HEAD_DIM = 256
"""The largest head dimension that flash attention takes. Beyond it the scores are materialised."""
STAGE_SCRATCH = 32 << 10
"""The shared memory that a megakernel keeps for the tile programs of its stages."""


@dataclass(frozen=True)
class _Multistage:
    """A shape of `MultistageGemm`, with figures fitted on an H100 for 16-bit operands."""

    rows: int
    columns: int
    stages: int
    warps_across: int
    macs_per_cycle: int
    """What it sustains on one SM."""
    overhead: int
    """The time to fill its pipeline and to run an epilogue, as more K."""
    warps_down: int = 2


_MULTISTAGE = (
    _Multistage(rows=128, columns=256, stages=3, warps_across=4, macs_per_cycle=1080, overhead=200),
    _Multistage(rows=128, columns=128, stages=3, warps_across=2, macs_per_cycle=960, overhead=150),
    _Multistage(rows=128, columns=64, stages=3, warps_across=2, macs_per_cycle=870, overhead=150),
    _Multistage(rows=256, columns=32, stages=3, warps_down=4, warps_across=1, macs_per_cycle=700, overhead=110),
    _Multistage(rows=64, columns=64, stages=3, warps_across=2, macs_per_cycle=670, overhead=100),
    _Multistage(rows=64, columns=32, stages=3, warps_across=2, macs_per_cycle=480, overhead=110),
    _Multistage(rows=32, columns=32, stages=6, warps_across=2, macs_per_cycle=335, overhead=75),
)


def multistage_gemms(
    kernel: MatmulKernel, instruction: MatrixInstruction, processors: int, shared_limit: int
) -> list[tuple[MultistageGemm, Size]]:
    """Returns the schedules that fit, each with the cycles that its busiest SM is expected to take."""
    result = []
    for shape in _MULTISTAGE:
        shallow = vmax(kernel.depth.extent) <= 2 * instruction.k
        depth, stages = (2 if shallow or shape.rows > 128 else 4) * instruction.k, 2 if shallow else shape.stages
        schedule = MultistageGemm(
            shape.rows, shape.columns, depth, stages, shape.warps_down, shape.warps_across, instruction=instruction
        )
        if schedule.shared_bytes(kernel) <= shared_limit:
            work = shape.rows * shape.columns * (round_up(kernel.depth.extent, depth) + shape.overhead)
            thirds = 3 * ceil_div(schedule.tiles(kernel), processors) + 1  # The last tile has none to hide its waits.
            result.append((schedule, thirds * (work // (3 * shape.macs_per_cycle))))
    return result


def stage_gemm(instruction: MatrixInstruction) -> MultistageGemm:
    """Returns the schedule for a stage of a megakernel, which takes the whole block."""
    return MultistageGemm(64, 64, 4 * instruction.k, stages=2, warps_down=2, warps_across=4, instruction=instruction)


@dataclass(frozen=True)
class _Specialized:
    """A shape of `WarpSpecializedGemm`. Those with figures, fitted on an H100, are defaults; a tuner tries all."""

    rows: int
    columns: int
    stages: int
    alternate: bool = False
    cluster: int = 1
    step_cycles: int = 0
    tile_cycles: int = 0
    """What a tile takes beside its steps."""

    def schedule(self, instruction: MatrixInstruction, processors: int) -> WarpSpecializedGemm:
        shape = self.rows, self.columns, self.stages, self.alternate, self.cluster
        return WarpSpecializedGemm(*shape, processors, instruction=instruction)


_SPECIALIZED = (
    _Specialized(rows=128, columns=256, stages=4, step_cycles=1065, tile_cycles=5100),
    _Specialized(rows=128, columns=192, stages=5, step_cycles=810, tile_cycles=4200),
    _Specialized(rows=128, columns=128, stages=7, alternate=True, cluster=2, step_cycles=610, tile_cycles=1200),
    _Specialized(rows=128, columns=128, stages=7, alternate=True, step_cycles=660, tile_cycles=1700),
    _Specialized(rows=64, columns=128, stages=8, alternate=True, step_cycles=410, tile_cycles=850),
    _Specialized(rows=128, columns=64, stages=8, alternate=True, step_cycles=545, tile_cycles=850),
    _Specialized(rows=64, columns=64, stages=8, alternate=True, step_cycles=310, tile_cycles=550),
    _Specialized(rows=128, columns=256, stages=4, cluster=2),
    _Specialized(rows=256, columns=128, stages=4),
    _Specialized(rows=128, columns=192, stages=5, cluster=2),
    _Specialized(rows=64, columns=256, stages=5, alternate=True, cluster=2),
    _Specialized(rows=128, columns=128, stages=7),
    _Specialized(rows=128, columns=64, stages=8),
)
_CLUSTER_CYCLES = 3000
"""What a cluster adds to a launch."""
_LEAST_CLUSTER_STEPS = 7
"""With a shorter K the epilogue is the limit, and multicast only ties two blocks together."""
_NARROW_BYTES = 64
"""An N or a K of no more would leave half of each TMA box empty, and many small blocks then hide latency better."""
_EPILOGUE_LOAD_CYCLES = 12_000
"""What waiting for an epilogue's loads adds, for 4 bytes × 128 × 256."""


def specialized_gemms(
    kernel: MatmulKernel, instruction: MatrixInstruction, processors: int
) -> list[tuple[WarpSpecializedGemm, Size]]:
    """Returns each default with the cycles of its busiest SM, or none if the operands do not suit."""
    if kernel.unbacked or not (_feeds_wgmma(kernel, "lhs") and _feeds_wgmma(kernel, "rhs")):
        return []
    if min(vmax(kernel.columns.extent), vmax(kernel.depth.extent)) * kernel.operand_type.itemsize <= _NARROW_BYTES:
        return []
    result = []
    depth = kernel.depth.extent // kernel.axes[0].extent if groups_depth(kernel) else kernel.depth.extent
    steps = ceil_div(depth, BOX_BYTES // instruction.operands.itemsize)
    loaded = sum(kernel.slots[x.slot].itemsize for x in kernel.loads if 0 not in map(x.stride, kernel.axes[-2:]))
    for shape in (x for x in _SPECIALIZED if _suits(x, kernel, vmax(steps))):
        schedule = shape.schedule(instruction, processors)
        iterations = ceil_div(schedule.iterations(kernel), processors // shape.cluster)
        schedule = replace(schedule, stages=min(shape.stages, max(vmax(iterations * steps), 2)))
        waiting = _EPILOGUE_LOAD_CYCLES * loaded * shape.rows * shape.columns // (4 * 128 * 256)
        each = steps * shape.step_cycles + shape.tile_cycles + (waiting // 3 if shape.alternate else waiting)
        result.append((schedule, iterations * each + (_CLUSTER_CYCLES if shape.cluster > 1 else 0)))
    return result


def _suits(shape: _Specialized, kernel: MatmulKernel, steps: int) -> bool:
    if not shape.step_cycles or (shape.alternate and groups_depth(kernel)):
        return False
    return shape.cluster == 1 or steps >= _LEAST_CLUSTER_STEPS


def other_specialized_gemms(instruction: MatrixInstruction, processors: int) -> list[WarpSpecializedGemm]:
    """Returns the shapes that win too seldom to be worth compiling, unless by a tuner."""
    return [shape.schedule(instruction, processors) for shape in _SPECIALIZED if not shape.step_cycles]


def _feeds_wgmma(kernel: MatmulKernel, name: Operand) -> bool:
    """Whether TMA can read an operand, or else it is an im2col view, which the producer's threads copy.

    One warpgroup is too few for a prologue, so such a matmul runs on `mma.sync`, where all threads share the work.
    """
    (access, wide), inner = operand(kernel, name), contiguous_axis(kernel, name)
    outer, size = wide if inner == kernel.depth else kernel.depth, kernel.operand_type.itemsize
    if kernel.prologues[name == "rhs"] or (inner != kernel.depth and size != 2):
        return False
    edges = Less(inner, inner.extent), Less(outer, outer.extent)
    return not is_strided(kernel, access) or bool(describe(access.slot, size, access.offset, *edges, outer))


def specialized_attentions(instruction: MatrixInstruction, processors: int) -> list[WarpSpecializedAttention]:
    rings = ((4, 2), (3, 2), (2, 2), (3, 1), (2, 1))
    shapes = [*((keys, *ring) for keys in (128, 64) for ring in rings), (64, 1, 1)]
    return [WarpSpecializedAttention(*shape, processors, instruction=instruction) for shape in shapes]


def mma_attentions(instruction: MatrixInstruction) -> list[MmaAttention]:
    shapes = ((64, 2, 128), (64, 2, 64), (32, 2, 64), (32, 1, 64), (16, 1, 32))
    return [MmaAttention(keys, stages, rows=rows, instruction=instruction) for keys, stages, rows in shapes]


def most_keys(kernel: AttentionKernel) -> int:
    """Returns the most keys in a step whose scores fit a thread's registers beside its accumulators."""
    registers = int(round_up(kernel.columns.extent, 64)) // 2 if kernel.attended[1].values else 0
    return 64 if registers + 64 * len(kernel.scores) > 160 else 128
