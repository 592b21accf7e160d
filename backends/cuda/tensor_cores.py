"""Contractions of 16-bit floats on tensor cores: the schedule, and the model that chooses among its sizes."""

from dataclasses import dataclass, replace

from tandem.backends.cuda.gathers import write_gather
from tandem.backends.gpu.contraction import Contraction, operand
from tandem.backends.gpu.implicit_gemm import GatheringKernel
from tandem.backends.gpu.tile import Tile
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import Kernel, MatmulKernel
from tandem.compiler.ir.symbolic import Size, ceil_div, is_multiple, round_up, vmax

TYPES = (dtypes.bfloat16, dtypes.float16)


@dataclass(frozen=True)
class TensorCores(Contraction):
    stages: int
    """Steps of `depth` that shared memory holds."""
    warps_down: int
    warps_across: int

    width = 8

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def shared_bytes(self, kernel: Kernel) -> int:
        return max(2 * self.stages * self.depth * (self.rows + self.columns), 4 * self.rows * (self.columns + 8))

    def write_sums(self, tile: Tile, kernel: MatmulKernel) -> int:
        (lhs_deep, lhs_pitch), (rhs_deep, rhs_pitch) = (_walk(tile, kernel, name) for name in ("lhs", "rhs"))
        depth = tile.size(kernel.depth.extent)
        if isinstance(kernel, GatheringKernel):
            write_gather(tile, kernel, self.rows, self.depth, self.threads)
        else:
            block = f"Operand<{self.rows}, {self.depth}, {lhs_deep}, {self.threads}>::copy<{tile.index}>"
            source = f"lhs + done * {tile.size(kernel.lhs.stride(kernel.depth))}"
            tile.line(f"const auto gather = [&](u32 to, {tile.index} done) {{")
            tile.line(f"  {block}(to, {source}, {lhs_pitch}, rows, {depth} - done, thread);")
            tile.line("};")
        shape = (self.rows, self.columns, self.depth, self.stages, self.warps_down, self.warps_across)
        template = (kernel.operand_type == dtypes.bfloat16, *shape, lhs_deep, rhs_deep, tile.index)
        tile.line(f"tensor_core_tile<{', '.join(str(x).lower() for x in template)}>(")
        tile.line(f"    shared, thread, gather, rhs, {rhs_pitch}, columns, {depth});")
        tile.line("const float* sums = (const float*)shared;")
        return self.columns + 8


def _walk(tile: Tile, kernel: MatmulKernel, name: str) -> tuple[str, str]:
    """Whether an operand's rows run along the depth, and their pitch."""
    access, wide = operand(kernel, name)
    deep = access.is_contiguous(kernel.depth) and is_multiple(access.stride(wide), 8)
    return str(deep).lower(), tile.size(access.stride(wide if deep else kernel.depth))


_SHAPES = (
    (TensorCores(128, 256, 64, 3, 2, 4), 1080, 200),
    (TensorCores(128, 128, 64, 3, 2, 2), 960, 150),
    (TensorCores(128, 64, 64, 3, 2, 2), 870, 150),
    (TensorCores(64, 64, 64, 3, 2, 2), 670, 100),
    (TensorCores(64, 32, 64, 3, 2, 2), 480, 110),
    (TensorCores(32, 32, 64, 6, 2, 2), 335, 75),
)
"""Each with two figures fitted on an H100: the multiply-accumulates a cycle that it sustains on a multiprocessor, and
the time to fill its pipeline and to run an epilogue, as extra depth."""


def costed_schedules(kernel: MatmulKernel, processors: int, shared_limit: int) -> list[tuple[TensorCores, Size]]:
    """Schedules that fit, each with the cycles that its busiest multiprocessor is expected to take."""
    result = []
    for schedule, rate, overhead in _SHAPES:
        if vmax(kernel.depth.extent) <= 32:
            schedule = replace(schedule, depth=32, stages=2)
        if schedule.shared_bytes(kernel) <= shared_limit:
            work = schedule.rows * schedule.columns * (round_up(kernel.depth.extent, schedule.depth) + overhead)
            thirds = 3 * ceil_div(schedule.tiles(kernel), processors) + 1  # The last tile has none to hide its waits.
            result.append((schedule, thirds * (work // (3 * rate))))
    return result


STAGE = TensorCores(64, 64, 64, 2, 2, 4)
"""For the block of a single kernel."""
STAGE_SCRATCH = 32 << 10
