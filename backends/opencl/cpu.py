"""Schedules for a CPU: a tile is one work-item, which runs plain loops over vector registers."""

from dataclasses import replace

from tandem.compiler.ir.kernel import AttentionKernel, Kernel, MatmulKernel, ReductionKernel, ScanKernel, ScatterKernel
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.builders.attention import PackedAttention
from tandem.compiler.tile.builders.gemm import PackedGemm
from tandem.compiler.tile.builders.pointwise import Pointwise, RowWise
from tandem.compiler.tile.builders.reduction import ColumnReduce, RowReduce, column_itemsizes
from tandem.compiler.tile.builders.scan import RowScan
from tandem.compiler.tile.builders.scatter import OrderedScatter

_TILE_ELEMENTS = 4096
"""Enough work to hide the cost of starting a tile, and few enough for a row to stay in the first-level cache."""
_LEAST_COLUMNS, _MOST_COLUMNS = 8, 256
"""The results that a column reduction takes at once, from one vector to what keeps several cores busy."""
_VECTOR_BYTES = 32
"""PoCL reports 64 on AVX-512 processors for which it still compiles to sixteen 32-byte registers."""


def cpu_schedule(kernel: Kernel) -> Schedule:
    if isinstance(kernel, MatmulKernel):
        lanes = _VECTOR_BYTES // kernel.accumulator_type.itemsize
        return PackedGemm(rows=384, columns=2 * lanes, depth=384, block_rows=6, lanes=lanes)
    if isinstance(kernel, AttentionKernel):
        return PackedAttention(keys=48, stages=1, rows=64, lanes=_VECTOR_BYTES // 4, block_rows=6)
    if isinstance(kernel, ScatterKernel):
        return OrderedScatter(lanes=1, strips=256, classes=1)
    length = max(vmax(kernel.columns.extent), 1)
    rounds = max(_TILE_ELEMENTS // length, 1)
    if isinstance(kernel, ScanKernel):
        return RowScan(width=min(length, 16), lanes=1, rows=1, rounds=rounds, strips=min(-(-length // 16), 16))
    if isinstance(kernel, ReductionKernel) and vmax(kernel.rows.extent) >= _LEAST_COLUMNS and column_itemsizes(kernel):
        return ColumnReduce(width=min(vmax(kernel.rows.extent), _MOST_COLUMNS), across=1, along=1)
    if isinstance(kernel, ReductionKernel):
        return RowReduce(width=1, lanes=1, rows=1, rounds=rounds, strips=length if length <= _TILE_ELEMENTS else 0)
    return Pointwise(width=1, lanes=1, rows=1, rounds=rounds, strips=min(length, _TILE_ELEMENTS))


def cpu_alternatives(kernel: Kernel) -> list[Schedule]:
    match usual := cpu_schedule(kernel):
        case PackedGemm(lanes=lanes):
            shapes = [(384, 4, 256, 6), (192, 2, 384, 6), (192, 3, 256, 4), (96, 2, 512, 6), (384, 2, 256, 12)]
            return [PackedGemm(rows, vectors * lanes, depth, block, lanes) for rows, vectors, depth, block in shapes]
        case PackedAttention():
            return [replace(usual, keys=keys, rows=rows) for keys, rows in ((96, 32), (96, 64), (24, 128))]
        case RowWise(rounds=rounds):
            return [replace(usual, rounds=count) for count in (4 * rounds, 16 * rounds)]
    return []
