"""The default schedule of each kernel family on any GPU, and the alternatives that the autotuner tries."""

import math
from dataclasses import replace

from tandem.backends.gpu.dialect import Candidate
from tandem.backends.gpu.implicit_gemm import CHANNELS, flattened
from tandem.backends.gpu.megakernel.machine import GpuModel
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import (
    AtomicScatterKernel,
    AttentionKernel,
    Kernel,
    MatmulKernel,
    ReductionKernel,
    ScanKernel,
    ScatterKernel,
)
from tandem.compiler.ir.symbolic import Size, ceil_div, is_multiple, positive_part, product, vmax, vmin
from tandem.compiler.target import Target
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.builders.attention import SimtAttention
from tandem.compiler.tile.builders.gemm import SimtGemm
from tandem.compiler.tile.builders.gemv import Gemv, gemv_schedule
from tandem.compiler.tile.builders.pointwise import Pointwise, TiledTranspose, transposed_axis
from tandem.compiler.tile.builders.reduction import ColumnReduce, RowReduce, column_itemsizes
from tandem.compiler.tile.builders.register_blocking import RegisterBlocked, register_blocked
from tandem.compiler.tile.builders.scan import RowScan
from tandem.compiler.tile.builders.scatter import CompactingScatter, OrderedScatter, UnorderedScatter

_LEAST_IM2COL = 1 << 19
"""A smaller im2col buffer costs less to store than a launch does."""
_THREADS = 128
_MANY_VECTORS = 1 << 18
"""From so many on, the rate at which blocks start would limit a pointwise kernel, so its blocks are larger."""
_LONG_ROW, _LONG_ROW_LANES = 1 << 14, 1024
"""So many lanes share a long row, so that the rows in flight are few, and stay in L2 from one pass to the next."""
_ROW_BUCKETS = {32: 4, 128: 8, 512: 16, 1024: 32, 4096: 128, 8192: 256}
"""For the longest row of each size bucket, the most lanes that share one. Longer rows stream through 256 lanes."""
_LARGE_SIMT_GEMM = SimtGemm(rows=128, columns=128, depth=16, square=8, resident=2)
_SMALL_SIMT_GEMM = SimtGemm(rows=64, columns=64, depth=16)
_SIMT_MACS_PER_CYCLE = {_LARGE_SIMT_GEMM: 100, _SMALL_SIMT_GEMM: 64}
"""What each sustains on one SM of an H100."""
_GEMV_WARPS = 16
"""The warps of a GEMV that an SM is taken to hold."""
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
    return replace(
        target,
        overwrites=True,
        atomics=True,
        convolves=True,
        pads=True,
        channels=CHANNELS,
        least_windows=_LEAST_IM2COL,
        rewrite_kernel=flattened,
    )


def gpu_candidates(kernel: Kernel, machine: GpuModel) -> list[Candidate]:
    match kernel:
        case MatmulKernel() if kernel.is_skinny:
            latency, shuffles = machine.global_latency, machine.shuffles
            return [Candidate(gemv_schedule(kernel, machine.processors, _GEMV_WARPS, latency, shuffles=shuffles))]
        case MatmulKernel():
            return _simt_gemms(kernel, machine.processors)
        case AttentionKernel():
            return [Candidate(SIMT_ATTENTIONS[0])]
        case ScanKernel():
            return [Candidate(_row_scan(kernel, 2 * _THREADS))]
        case AtomicScatterKernel():
            lanes = min(_power_of_two(vmax(kernel.columns.extent)), _THREADS // 4)
            return [Candidate(UnorderedScatter(width=1, lanes=lanes, rows=_THREADS // lanes))]
        case ScatterKernel():
            return [Candidate(_scatter(kernel))]
        case _ if blocked := register_blocked(kernel, machine.processors * _THREADS):
            return [Candidate(blocked)]
        case ReductionKernel():
            return [Candidate(by_columns)] if (by_columns := _column_reduce(kernel)) else _row_reduces(kernel)
    return [Candidate(_pointwise(kernel))]


def _pointwise(kernel: Kernel) -> Pointwise | TiledTranspose:
    if (axis := transposed_axis(kernel)) is not None:
        width = 8 if max(x.itemsize for x in kernel.slots) <= 2 else 4
        down, across = (min(_power_of_two(-(-vmax(x.extent) // width)), 16) for x in (axis, kernel.columns))
        return TiledTranspose(width, down, across, together=min(down, 8))
    width = _aligned_width(kernel)
    vectors = -(-vmax(kernel.columns.extent) // width)
    if vectors * vmax(product(axis.extent for axis in kernel.axes[:-1])) < _MANY_VECTORS:
        return Pointwise(width, lanes := min(_power_of_two(vectors), _THREADS), _THREADS // lanes, strips=1)
    strips = min(4 if width < 4 or not kernel.loads else 1, -(-vectors // 32))
    lanes = min(_power_of_two(-(-vectors // strips)), 2 * _THREADS)
    return Pointwise(width, lanes, 2 * _THREADS // lanes, strips=strips)


def _scatter(kernel: ScatterKernel) -> OrderedScatter:
    length, partitions = vmax(kernel.columns.extent), _partitions(kernel, 256)
    if vmax(kernel.rows.extent) >= 4 * _THREADS and length >= _THREADS // 4:
        return CompactingScatter(lanes=_THREADS, strips=1, classes=partitions)
    return OrderedScatter(lanes=min(_power_of_two(length), _THREADS), strips=1, classes=partitions)


def _row_reduces(kernel: ReductionKernel) -> list[Candidate]:
    """Returns a schedule for each size bucket that a row's length may fall in."""
    length, width = kernel.columns.extent, _aligned_width(kernel)
    if not _contiguous_itemsizes(kernel) and vmin(product(axis.extent for axis in kernel.axes[:-1])) >= _THREADS:
        return [Candidate(RowReduce(width=1, lanes=1, rows=_THREADS))]  # Neighbouring rows are neighbours in memory.
    candidates = []
    for rank, (longest, most_lanes) in enumerate(_ROW_BUCKETS.items()):
        vectors = int(ceil_div(max(min(longest, vmax(length)), 1), width))
        lanes = min(_power_of_two(vectors), most_lanes)
        schedule = RowReduce(width, lanes, max(_THREADS // lanes, 1), strips=-(-vectors // lanes))
        if vmin(length) <= longest:
            candidates.append(Candidate(schedule, rank + positive_part(length - longest) * 100, exact=True))
        if vmax(length) <= longest:
            return candidates
    lanes = _LONG_ROW_LANES if vmin(length) >= _LONG_ROW and len(kernel.passes) > 1 else 256
    return [*candidates, Candidate(RowReduce(width, lanes, rows=1), len(_ROW_BUCKETS), exact=True)]


def _row_scan(kernel: ScanKernel, threads: int) -> RowScan:
    length = max(kernel.prefix[1].segment or vmax(kernel.columns.extent), 1)
    if not _contiguous_itemsizes(kernel) and vmax(kernel.rows.extent) > 1:
        rows = min(_power_of_two(vmax(kernel.rows.extent)), _THREADS // 4, threads)
        lanes = min(_power_of_two(-(-length // 8)), threads // rows)
        return RowScan(min(length, 8), lanes, threads // lanes, strips=1, by_columns=True)
    width = min(_power_of_two(length), 8)
    lanes = min(_power_of_two(-(-length // width)), threads)
    return RowScan(width, lanes, threads // lanes, strips=1)


def _column_reduce(kernel: ReductionKernel) -> ColumnReduce | None:
    length, itemsizes = vmax(kernel.columns.extent), column_itemsizes(kernel)
    if not itemsizes or vmax(kernel.rows.extent) < (16 if length >= 16 else 4096):
        return None
    along = min(_power_of_two(length // 4), 64 if length > 512 else 32)
    return ColumnReduce(width=8 if min(itemsizes) <= 2 else 4, across=max(_THREADS // along, 8), along=along)


def _simt_gemms(kernel: MatmulKernel, processors: int) -> list[Candidate]:
    def cycles(schedule: SimtGemm) -> Size:
        waves, rate = ceil_div(schedule.tiles(kernel), processors), _SIMT_MACS_PER_CYCLE[schedule]
        return (2 * waves + 1) * (kernel.depth.extent + 32) * (schedule.rows * schedule.columns // (2 * rate))

    is_wide = kernel.accumulator_type.itemsize > 4  # Then the large one's accumulators would spill.
    return [Candidate(x, cycles(x)) for x in ([_SMALL_SIMT_GEMM] if is_wide else _SIMT_MACS_PER_CYCLE)]


def gpu_stage_schedule(kernel: Kernel, machine: GpuModel, blocks: int, in_shared: frozenset[int]) -> Schedule:
    """Returns the schedule of a megakernel's stage, which spreads its work as thinly as it can over a few blocks."""
    warps, length = machine.threads // machine.warp, max(vmax(kernel.columns.extent), 1)
    if isinstance(kernel, MatmulKernel):
        latency = machine.shared_latency if in_shared >= {kernel.lhs.slot, kernel.rhs.slot} else machine.global_latency
        return gemv_schedule(kernel, blocks, warps, latency, shuffles=machine.shuffles)
    if isinstance(kernel, ScatterKernel):
        return OrderedScatter(machine.warp, 1, _partitions(kernel, warps * blocks))
    if isinstance(kernel, ScanKernel):
        return _row_scan(kernel, machine.threads)
    rows = -(-max(vmax(product(axis.extent for axis in kernel.axes[:-1])), 1) // blocks)
    width, reduces = _width(kernel), isinstance(kernel, ReductionKernel)
    while width > 1 and len(kernel.body) > 8 and rows * length <= width // 2 * machine.threads and not reduces:
        width //= 2  # Long arithmetic is better spread over more threads.
    strips = -(-length // width)
    if not reduces:
        lanes = min(_power_of_two(strips), machine.warp)
        each = min(-(-strips // lanes), max(rows * strips // machine.threads, 1), 4 if len(kernel.body) <= 8 else 1)
        return Pointwise(width, lanes, machine.warp // lanes, strips=each)
    warp = machine.warp if machine.shuffles else 1
    spare = max(machine.threads // _power_of_two(rows), 8 if _contiguous_itemsizes(kernel) and machine.shuffles else 1)
    lanes = min(_power_of_two(-(-length // max(width, 4))), spare)
    lanes = min(lanes, warp) if strips <= 4 * warp else lanes
    each, threads = -(-strips // lanes), machine.threads if lanes > warp else machine.warp
    return RowReduce(width, lanes, threads // lanes, strips=each if each * width <= 32 else 0)


def _contiguous_itemsizes(kernel: Kernel) -> list[int]:
    """Returns the size of an element for each access that is contiguous along the columns."""
    return [kernel.slots[access.slot].itemsize for access in kernel.accesses if access.stride(kernel.columns) == 1]


def _width(kernel: Kernel) -> int:
    itemsizes = _contiguous_itemsizes(kernel)
    return min(8 if min(itemsizes) <= 2 else 4, _power_of_two(vmax(kernel.columns.extent))) if itemsizes else 1


def _aligned_width(kernel: Kernel) -> int:
    """Returns a width that every row of known pitch starts at a multiple of. A misaligned vector moves in pieces."""
    contiguous = (x for x in kernel.accesses if x.stride(kernel.columns) == 1 and not x.bounds)
    pitches = (x.stride(axis) for x in contiguous for axis in kernel.axes[:-1])
    return math.gcd(_width(kernel), *(pitch for pitch in pitches if isinstance(pitch, int)))


def _partitions(kernel: ScatterKernel, most: int) -> int:
    return min(
        _power_of_two(vmax(kernel.rows.extent) // 8), _power_of_two(vmax(kernel.indirect_indices[0].limit)), most
    )


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def gpu_alternatives(kernel: Kernel, machine: GpuModel) -> list[Schedule]:
    """Returns schedules around the default for the greatest sizes, for the autotuner."""
    match gpu_candidates(kernel, machine)[-1].schedule:
        case SimtGemm() | Gemv() if all(kernel.slots[x.slot].itemsize <= 4 for x in kernel.matrices):
            return [
                replace(_LARGE_SIMT_GEMM, stretch=2),
                replace(_LARGE_SIMT_GEMM, depth=8),
                _LARGE_SIMT_GEMM,
                replace(_LARGE_SIMT_GEMM, rows=64, resident=4),
                _SMALL_SIMT_GEMM,
                replace(_SMALL_SIMT_GEMM, rows=32, columns=32),
            ]
        case SimtAttention():
            return list(SIMT_ATTENTIONS)
        case RegisterBlocked(axis=axis) as usual:
            last = kernel.rows if isinstance(kernel, ReductionKernel) else kernel.columns
            widths = [x for x in (2, 4, 8) if is_multiple(last.extent, x)]
            lengths = [x for x in (1, 2, 4, 7, 8) if x <= vmin(kernel.axes[axis].extent)]
            return [replace(usual, width=width, block=block) for width in widths for block in lengths]
        case TiledTranspose(width):
            return [TiledTranspose(width, down, across) for down, across in ((16, 16), (8, 32), (32, 8), (8, 8))]
        case ColumnReduce(width):
            shapes = ((8, 32), (4, 64), (16, 16), (32, 8), (8, 64))
            return [ColumnReduce(width, across, along) for across, along in shapes]
        case Pointwise(lanes=lanes) as usual:
            blocks = ((128, 2), (256, 1), (128, 4), (256, 2))
            return [replace(usual, rows=max(threads // lanes, 1), strips=strips) for threads, strips in blocks]
        case RowReduce(width):
            vectors = int(ceil_div(max(vmax(kernel.columns.extent), 1), width))
            each = {lanes: -(-vectors // lanes) for lanes in (32, 16, 64, 8, 128, 256) if lanes < 2 * vectors}
            return [
                RowReduce(width, x, max(_THREADS // x, 1), strips=n if n * width <= 64 else 0) for x, n in each.items()
            ]
    return []
