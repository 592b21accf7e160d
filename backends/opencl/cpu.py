"""Schedules for a CPU: a tile is one work-item, which runs plain loops over vector registers."""

from dataclasses import dataclass, replace

from tandem.backends.gpu.contraction import Contraction, element, operand, widened
from tandem.backends.gpu.scatter import Scatter
from tandem.backends.gpu.sweep import Sweep
from tandem.backends.gpu.tile import Schedule, Tile, require_multiples
from tandem.compiler.ir.kernel import Kernel, MatmulKernel, ReductionKernel, ScatterKernel
from tandem.compiler.ir.symbolic import vmax

_TILE_ELEMENTS = 4096
"""Enough work to hide the cost of starting a tile, and few enough for a row to stay in the first-level cache."""
_VECTOR_BYTES = 32
"""PoCL reports 64 on AVX-512 processors for which it still compiles to sixteen 32-byte registers."""
_VECTOR_TYPES = {"i32": "int", "i64": "long", "u32": "uint", "u64": "ulong"}


def cpu_schedule(kernel: Kernel) -> Schedule:
    if isinstance(kernel, MatmulKernel):
        lanes = _VECTOR_BYTES // kernel.body[kernel.product].dtype.itemsize
        return Panels(rows=384, columns=2 * lanes, depth=384, block_rows=6, lanes=lanes)
    if isinstance(kernel, ScatterKernel):
        return Scatter(lanes=1, strips=256, classes=1)
    length = max(vmax(kernel.columns.extent), 1)
    streams = isinstance(kernel, ReductionKernel) and length > _TILE_ELEMENTS
    return Sweep(1, 1, 1, max(_TILE_ELEMENTS // length, 1), 0 if streams else min(length, _TILE_ELEMENTS))


def cpu_alternatives(kernel: Kernel) -> list[Schedule]:
    match usual := cpu_schedule(kernel):
        case Panels(lanes=lanes):
            shapes = [(384, 4, 256, 6), (192, 2, 384, 6), (192, 3, 256, 4), (96, 2, 512, 6), (384, 2, 256, 12)]
            return [Panels(rows, vectors * lanes, depth, block, lanes) for rows, vectors, depth, block in shapes]
        case Sweep(rounds=rounds):
            return [replace(usual, rounds=count) for count in (4 * rounds, 16 * rounds)]
    return []


@dataclass(frozen=True)
class Panels(Contraction):
    """Packs a narrow panel of the rhs into the first-level cache, then runs blocks of the tile's rows past it."""

    block_rows: int
    """With `columns`, the sums that stay in registers."""
    lanes: int
    """Elements in a vector register."""

    threads = 1
    width = 1

    def __post_init__(self) -> None:
        require_multiples(self, block_rows=1, lanes=2, depth=1)
        require_multiples(self, rows=self.block_rows, columns=self.lanes)

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def write_sums(self, tile: Tile, kernel: MatmulKernel) -> int:
        number, vectors = tile.type_of(kernel.product), self.columns // self.lanes
        vector, depth = f"{_VECTOR_TYPES.get(number, number)}{self.lanes}", tile.size(kernel.depth.extent)
        down = f"UNROLL for (int i = 0; i < {self.block_rows}; ++i)"
        across = f"UNROLL for (int j = 0; j < {vectors}; ++j)"
        tile.line(f"{number} sums[{self.rows * self.columns}] ALIGNED, panel[{self.depth * self.columns}] ALIGNED;")
        with tile.block(f"for ({tile.index} done = 0; done == 0 || done < {depth}; done += {self.depth})"):
            tile.line(f"const int deep = min_{tile.index}({depth} - done, {self.depth});")
            loops = ["for (i64 k = 0; k < deep; ++k)", f"for (i64 c = 0; c < {self.columns}; ++c)"]
            outer, inner = loops if operand(kernel, "rhs")[0].is_contiguous(kernel.columns) else loops[::-1]
            packed = f"{outer} {inner} panel[k * {self.columns} + c]"
            value = element(tile, kernel, "rhs", "c", "done + k")
            tile.line(f"if (columns == {self.columns}) {packed} = {value};")
            tile.line(f"else {packed} = c < columns ? {value} : 0;")
            with tile.block(f"for (int r = 0; r < rows; r += {self.block_rows})"):
                tile.line(f"{vector}* stored = ({vector}*)sums + r * {vectors};")
                tile.line(f"{vector} block[{self.block_rows}][{vectors}];")
                tile.line(f"{down} {across} block[i][j] = 0;")
                row_stride, depth_stride = (tile.size(kernel.lhs.stride(axis)) for axis in (kernel.rows, kernel.depth))
                tile.line(f"{tile.pointer(kernel.lhs.slot)} runs[{self.block_rows}];")
                tile.line(f"{down} runs[i] = lhs + min_i32(r + i, rows - 1) * {row_stride} + done * {depth_stride};")
                with tile.block(f"for (i64 k = 0; k < deep; ++k) {down}"):
                    tile.line(f"const {number} a = {widened(kernel, f'runs[i][k * {depth_stride}]')};")
                    tile.line(f"{across} block[i][j] += a * (({vector}*)panel)[k * {vectors} + j];")
                kept = f"stored[i * {vectors} + j]"  # Each panel is summed from zero, which drifts far less.
                tile.line(f"{down} {across} {kept} = done ? {kept} + block[i][j] : block[i][j];")
        return self.columns
