"""Shrinks a GPU schedule until its block fits a device's work-group size and local memory."""

from dataclasses import dataclass, replace

from tandem.backends.gpu.schedules import SIMT_ATTENTIONS
from tandem.compiler.ir.kernel import Kernel, ReductionKernel
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.builders.attention import SimtAttention
from tandem.compiler.tile.builders.gemm import SimtGemm
from tandem.compiler.tile.builders.pointwise import RowWise, TiledTranspose
from tandem.compiler.tile.builders.reduction import ColumnReduce
from tandem.compiler.tile.builders.register_blocking import RegisterBlocked
from tandem.compiler.tile.builders.scatter import OrderedScatter
from tandem.errors import CompileError

_REGISTERS = 64
"""The most elements of a row that one thread keeps. Longer rows are streamed."""
_SMALLER_GEMMS = (
    SimtGemm(rows=128, columns=128, depth=8, square=8, resident=2),
    SimtGemm(rows=64, columns=64, depth=16),
    SimtGemm(rows=32, columns=64, depth=16),
    SimtGemm(rows=32, columns=32, depth=16),
    SimtGemm(rows=32, columns=32, depth=8),
    SimtGemm(rows=16, columns=32, depth=8),
)


@dataclass(frozen=True)
class BlockLimits:
    threads: int
    shared_bytes: int

    def allow(self, schedule: Schedule, kernel: Kernel) -> bool:
        return schedule.threads <= self.threads and schedule.shared_bytes(kernel) <= self.shared_bytes

    def fitted(self, schedule: Schedule, kernel: Kernel) -> Schedule:
        """Returns the schedule itself if it fits, and otherwise a smaller one that is right for the same sizes."""
        while not self.allow(schedule, kernel):
            if (smaller := _smaller(schedule, kernel)) is None:
                raise CompileError(f"no schedule of a {kernel.family} kernel fits this device, which allows {self}")
            schedule = smaller
        return schedule

    def __str__(self) -> str:
        return f"{self.threads} threads and {self.shared_bytes:,} bytes of local memory in a work-group"


def _smaller(schedule: Schedule, kernel: Kernel) -> Schedule | None:
    match schedule:
        case RowWise(rows=rows) if rows > 1:
            return replace(schedule, rows=rows // 2)
        case RowWise(width=width, lanes=lanes, strips=strips) if lanes > 1:
            if isinstance(kernel, ReductionKernel):
                strips = 2 * strips if 2 * strips * width <= _REGISTERS else 0
            return replace(schedule, lanes=lanes // 2, strips=strips)
        case ColumnReduce(across=across, along=along) if schedule.threads > 1:
            return replace(schedule, along=along // 2) if along > across else replace(schedule, across=across // 2)
        case TiledTranspose(down=down, across=across) if across > down:
            return replace(schedule, across=across // 2)
        case TiledTranspose(down=down, together=together) if down > 1:
            return replace(schedule, down=down // 2, together=min(together, down // 2))
        case RegisterBlocked(threads=threads) if threads > 1:
            return replace(schedule, threads=threads // 2)
        case OrderedScatter(lanes=lanes) if lanes > 1:
            return replace(schedule, lanes=lanes // 2)
        case SimtAttention() if schedule in SIMT_ATTENTIONS[:-1]:
            return SIMT_ATTENTIONS[SIMT_ATTENTIONS.index(schedule) + 1]
        case SimtGemm(rows=rows, columns=columns, depth=depth):
            return next((x for x in _SMALLER_GEMMS if x.rows * x.columns * x.depth < rows * columns * depth), None)
    return None
