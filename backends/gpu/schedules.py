"""Default schedules for any GPU."""

from dataclasses import replace

from tandem.backends.gpu.dialect import Candidate
from tandem.backends.gpu.implicit_gemm import CHANNELS
from tandem.backends.gpu.megakernel.machine import GpuModel
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import AttentionKernel, Kernel, MatmulKernel, ReductionKernel, ScanKernel, ScatterKernel
from tandem.compiler.ir.symbolic import Size, ceil_div, positive_part, product, vmax, vmin
from tandem.compiler.target import Target
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.builders.attention import SimtAttention
from tandem.compiler.tile.builders.gemm import SimtGemm
from tandem.compiler.tile.builders.gemv import gemv_schedule
from tandem.compiler.tile.builders.pointwise import Pointwise, TiledTranspose, transposed_axis
from tandem.compiler.tile.builders.reduction import ColumnReduce, RowReduce, has_one_pass
from tandem.compiler.tile.builders.scan import RowScan
from tandem.compiler.tile.builders.scatter import CompactingScatter, OrderedScatter

LARGE = 1 << 19
_THREADS = 128
_ROW_CLASSES = ((32, 4), (128, 8), (512, 16), (1024, 32), (4096, 128), (8192, 256))
"""The longest row of each class, and the most lanes that share one. Longer rows stream through 256 lanes."""
_SIMT_GEMMS = ((SimtGemm(128, 128, 8, 8, resident=2), 100), (SimtGemm(64, 64, 16), 64))
"""With the multiply-accumulates a cycle that each sustains on a processor. The first is for sums of 32 bits."""
ATTENTION_TYPES = (dtypes.bfloat16, dtypes.float16, dtypes.float32)
SIMT_ATTENTIONS = (
    SimtAttention(keys=64, stages=1, rows=64),
    SimtAttention(keys=32, stages=1, rows=64),
    SimtAttention(keys=32, stages=1, rows=32),
    SimtAttention(keys=16, stages=1, rows=16),
    SimtAttention(keys=8, stages=1, rows=8, lanes=8, own_rows=2),
)
"""From the largest down. A device takes the first that fits its shared memory."""


def on_gpu(target: Target) -> Target:
    return replace(target, overwrites=True, convolves=True, pads=True, channels=CHANNELS, least_windows=LARGE)


def gpu_candidates(kernel: Kernel, machine: GpuModel | None = None) -> list[Candidate]:
    if isinstance(kernel, MatmulKernel):
        if machine and kernel.is_skinny:
            return [
                Candidate(gemv_schedule(kernel, machine.processors, 16, machine.far_latency, shuffles=machine.shuffles))
            ]
        return _simt_gemms(kernel, machine.processors if machine else 32)
    if isinstance(kernel, AttentionKernel):
        return [Candidate(SIMT_ATTENTIONS[0])]
    if isinstance(kernel, ScanKernel):
        return [Candidate(_row_scan(kernel, 2 * _THREADS))]
    length = kernel.columns.extent
    if isinstance(kernel, ScatterKernel):
        if vmax(kernel.rows.extent) >= 4 * _THREADS and vmax(length) >= _THREADS // 4:
            return [Candidate(CompactingScatter(_THREADS, 1, _classes(kernel, 256)))]
        return [Candidate(OrderedScatter(min(_power_of_two(vmax(length)), _THREADS), 1, _classes(kernel, 256)))]
    runs, width = _runs(kernel), _width(kernel)
    if not isinstance(kernel, ReductionKernel) and (axis := transposed_axis(kernel)) is not None:
        width = 8 if max(x.itemsize for x in kernel.slots) <= 2 else 4
        down, across = (min(_power_of_two(-(-vmax(x.extent) // width)), 16) for x in (axis, kernel.columns))
        return [Candidate(TiledTranspose(width, down, across, min(down, 8)))]
    if not isinstance(kernel, ReductionKernel):
        lanes = min(_power_of_two(-(-vmax(length) // width)), _THREADS)
        return [Candidate(Pointwise(width, lanes, _THREADS // lanes, strips=1))]
    if by_columns := _column_reduce(kernel):
        return [Candidate(by_columns)]
    if not runs and vmin(product(axis.extent for axis in kernel.axes[:-1])) >= _THREADS:
        return [Candidate(RowReduce(1, 1, _THREADS))]  # Neighbouring rows are neighbours in memory.
    candidates = []
    for rank, (longest, most_lanes) in enumerate(_ROW_CLASSES):
        strips = int(ceil_div(max(min(longest, vmax(length)), 1), width))
        lanes = min(_power_of_two(strips), most_lanes)
        sweep = RowReduce(width, lanes, max(_THREADS // lanes, 1), strips=-(-strips // lanes))
        if vmin(length) <= longest:
            candidates.append(Candidate(sweep, rank + positive_part(length - longest) * 100, exact=True))
        if vmax(length) <= longest:
            return candidates
    return [*candidates, Candidate(RowReduce(width, 256, 1), len(_ROW_CLASSES), exact=True)]


def _row_scan(kernel: ScanKernel, threads: int) -> RowScan:
    length = max(kernel.prefix[1].segment or vmax(kernel.columns.extent), 1)
    if not _runs(kernel) and vmax(kernel.rows.extent) > 1:
        rows = min(_power_of_two(vmax(kernel.rows.extent)), _THREADS // 4, threads)
        lanes = min(_power_of_two(-(-length // 8)), threads // rows)
        return RowScan(min(length, 8), lanes, threads // lanes, strips=1, by_columns=True)
    width = min(_power_of_two(length), 8)
    lanes = min(_power_of_two(-(-length // width)), threads)
    return RowScan(width, lanes, threads // lanes, strips=1)


def _column_reduce(kernel: ReductionKernel) -> ColumnReduce | None:
    rows, length = kernel.rows, vmax(kernel.columns.extent)
    runs = [
        kernel.slots[x.slot].itemsize for x in kernel.loads if x.stride(rows) == 1 and x.stride(kernel.columns) != 0
    ]
    if not runs or not has_one_pass(kernel) or vmax(rows.extent) < (16 if length >= 16 else 4096):
        return None
    along = min(_power_of_two(length // 4), 64 if length > 512 else 32)
    return ColumnReduce(8 if min(runs) <= 2 else 4, max(_THREADS // along, 8), along)


def _simt_gemms(kernel: MatmulKernel, processors: int) -> list[Candidate]:
    def cycles(schedule: SimtGemm, rate: int) -> Size:
        turns = ceil_div(schedule.tiles(kernel), processors)
        return (2 * turns + 1) * (kernel.depth.extent + 32) * (schedule.rows * schedule.columns // (2 * rate))

    shapes = _SIMT_GEMMS[kernel.body[kernel.product].dtype.itemsize > 4 :]
    return [Candidate(schedule, cycles(schedule, rate)) for schedule, rate in shapes]


def gpu_stage_schedule(kernel: Kernel, machine: GpuModel, blocks: int, near: frozenset[int]) -> Schedule:
    """Keeps the warps of few blocks busy, each with as little as can be."""
    warps, length = machine.threads // machine.warp, max(vmax(kernel.columns.extent), 1)
    if isinstance(kernel, MatmulKernel):
        latency = machine.near_latency if near >= {kernel.lhs.slot, kernel.rhs.slot} else machine.far_latency
        return gemv_schedule(kernel, blocks, warps, latency, shuffles=machine.shuffles)
    if isinstance(kernel, ScatterKernel):
        return OrderedScatter(machine.warp, 1, _classes(kernel, warps * blocks))
    if isinstance(kernel, ScanKernel):
        return _row_scan(kernel, machine.threads)
    rows = -(-max(vmax(product(axis.extent for axis in kernel.axes[:-1])), 1) // blocks)
    width, folds = _width(kernel), isinstance(kernel, ReductionKernel)
    while width > 1 and len(kernel.body) > 8 and rows * length <= width // 2 * machine.threads and not folds:
        width //= 2  # Long arithmetic is better spread over more threads.
    strips = -(-length // width)
    if not folds:
        lanes = min(_power_of_two(strips), machine.warp)
        each = min(-(-strips // lanes), max(rows * strips // machine.threads, 1), 4 if len(kernel.body) <= 8 else 1)
        return Pointwise(width, lanes, machine.warp // lanes, strips=each)
    warp = machine.warp if machine.shuffles else 1
    spare = max(machine.threads // _power_of_two(rows), 8 if _runs(kernel) and machine.shuffles else 1)
    lanes = min(_power_of_two(-(-length // max(width, 4))), spare)
    lanes = min(lanes, warp) if strips <= 4 * warp else lanes
    each, threads = -(-strips // lanes), machine.threads if lanes > warp else machine.warp
    return RowReduce(width, lanes, threads // lanes, strips=each if each * width <= 32 else 0)


def _runs(kernel: Kernel) -> list[int]:
    """The size of an element, for each access that walks along the columns."""
    return [kernel.slots[access.slot].itemsize for access in kernel.accesses if access.stride(kernel.columns) == 1]


def _width(kernel: Kernel) -> int:
    runs = _runs(kernel)
    return min(8 if min(runs) <= 2 else 4, _power_of_two(vmax(kernel.columns.extent))) if runs else 1


def _classes(kernel: ScatterKernel, most: int) -> int:
    return min(
        _power_of_two(vmax(kernel.rows.extent) // 8), _power_of_two(vmax(kernel.indirect_indices[0].limit)), most
    )


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def gpu_alternatives(kernel: Kernel) -> list[Schedule]:
    """Around the default for the greatest sizes."""
    match gpu_candidates(kernel)[-1].schedule:
        case SimtGemm() if all(kernel.slots[x.slot].itemsize <= 4 for x in kernel.matrices):
            shapes = [(128, 128, 8, 8, 2, 2), (128, 128, 16, 8, 1, 2), (128, 128, 8, 8, 1, 2), (64, 128, 8, 8, 1, 4)]
            return [*(SimtGemm(*shape) for shape in shapes), SimtGemm(64, 64, 16), SimtGemm(32, 32, 16)]
        case SimtAttention():
            return list(SIMT_ATTENTIONS)
        case TiledTranspose(width):
            return [TiledTranspose(width, down, across, 8) for down, across in ((16, 16), (8, 32), (32, 8), (8, 8))]
        case ColumnReduce(width):
            return [
                ColumnReduce(width, across, along) for across, along in ((8, 32), (4, 64), (16, 16), (32, 8), (8, 64))
            ]
        case Pointwise(width, lanes):
            pairs = ((128, 2), (256, 1), (128, 4), (256, 2))
            return [Pointwise(width, lanes, threads // lanes, strips=strips) for threads, strips in pairs]
        case RowReduce(width):
            strips = int(ceil_div(max(vmax(kernel.columns.extent), 1), width))
            each = {lanes: -(-strips // lanes) for lanes in (32, 16, 64, 8, 128, 256) if lanes < 2 * strips}
            return [RowReduce(width, x, max(_THREADS // x, 1), strips=n * (n * width <= 64)) for x, n in each.items()]
    return []
