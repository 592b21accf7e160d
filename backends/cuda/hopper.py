"""Contractions on Hopper's warpgroups: the schedule, and the model that chooses among its sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tandem.backends.cuda.gathers import can_gather, write_gather
from tandem.backends.cuda.warpgroups import (
    BOX_BYTES,
    BOX_ROWS,
    SPARE_BYTES,
    THREADS,
    Boxed,
    boxed,
    product_function,
    write_roles,
    write_stores,
)
from tandem.backends.gpu.contraction import operand, strided_operands
from tandem.backends.gpu.implicit_gemm import GatheringKernel
from tandem.backends.gpu.tile import Tile, require_multiples, unrolled
from tandem.compiler.ir.kernel import Kernel, MatmulKernel
from tandem.compiler.ir.symbolic import Size, ceil_div, minimum, product, vmax
from tandem.errors import ConfigError

_BAND = 2048
"""Tiles go down this many rows before they go across, so that those which run together share their operands."""


@dataclass(frozen=True)
class Warpgroups:
    """A block stays on its multiprocessor and takes tile after tile, so that it fetches one while it stores another."""

    rows: int
    columns: int
    stages: int
    """Steps of depth that shared memory holds."""
    alternate: bool = False
    """Whether each warpgroup has whole tiles, and runs its epilogue while the other multiplies. Otherwise each has
    half the rows of every tile."""
    cluster: int = 1
    """Blocks with tiles one above another, which fetch their rhs once."""
    blocks: int = 132

    threads, resident = THREADS, 1

    def __post_init__(self) -> None:
        require_multiples(self, rows=BOX_ROWS * (2 - self.alternate), columns=BOX_ROWS, stages=1, cluster=1, blocks=1)
        if self.stages < 2 or self.blocks < self.cluster:
            raise ConfigError(f"{self} needs two stages or more, and the blocks of at least one cluster")

    @property
    def own_rows(self) -> int:
        return self.rows if self.alternate else self.rows // 2

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * BOX_BYTES

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.stages * self.stage_bytes + SPARE_BYTES

    def tiles(self, kernel: Kernel) -> Size:
        """To the launch, a tile is all that one block does."""
        return minimum(self.turns(kernel), self.blocks // self.cluster) * self.cluster

    def turns(self, kernel: Kernel) -> Size:
        """Of all clusters together."""
        return product([*(axis.extent for axis in kernel.axes[:-2]), *self._grid(kernel)])

    def _grid(self, kernel: Kernel) -> tuple[Size, Size]:
        return ceil_div(kernel.rows.extent, self.rows * self.cluster), ceil_div(kernel.columns.extent, self.columns)

    def write(self, tile: Tile) -> None:
        kernel, readers = tile.kernel, 1 if self.alternate else 2
        assert isinstance(kernel, MatmulKernel)
        depth = BOX_BYTES // kernel.operand_type.itemsize
        tile.line(f"const u32 boxes = boxes_in(shared), rank = tile % {self.cluster};")
        tile.line(f"const u32 clusters = gridDim.x / {self.cluster};")
        tile.line(f"const u32 steps = {tile.size(ceil_div(kernel.depth.extent, depth))};")
        ring = f"boxes, boxes + {self.stages * self.stage_bytes}, {readers}, thread"
        gathers = isinstance(kernel, GatheringKernel)
        gathered = self.rows * BOX_BYTES if gathers else 0
        tile.line(f"Stages<{self.stages}, {self.stage_bytes}, {self.cluster}, {gathered}> stages({ring});")

        def fetch() -> None:
            with self._each_turn(tile, "0", 1):
                self._write_fetches(tile, kernel, depth)
            if gathers:
                tile.line("finish_gathering();")

        def multiply() -> None:
            if self.alternate:
                tile.line("if (group) stages.skip(steps), pass_turn(group);")
            with self._each_turn(tile, *(("group", 2) if self.alternate else ("0", 1))):
                self._write_prefetches(tile, kernel)
                self._write_products(tile, kernel)
                self._write_epilogue(tile, kernel)

        write_roles(tile, self.cluster, fetch, multiply, gathers=gathers)

    @contextmanager
    def _each_turn(self, tile: Tile, first: str, step: int) -> Iterator[None]:
        kernel, height = tile.kernel, self.rows * self.cluster
        (down, across), band, turns = map(tile.size, self._grid(kernel)), _BAND // height, tile.size(self.turns(kernel))
        start = f"{tile.index} turn = tile / {self.cluster} + {first} * clusters"
        with tile.block(f"UNROLL_NONE for ({start}; turn < {turns}; turn += {step} * clusters)"):
            tile.unravel(f"turn / {across} / {down}", kernel.axes[:-2])
            tile.define("top", f"turn / {across} % {down} / {band} * {band}")
            tile.define("within", f"turn % ({across} * {down}) - top * {across}")
            tile.define("high", f"min_{tile.index}({down} - top, {band})")
            tile.define("row0", f"(top + within % high) * {height} + rank * {self.rows}")
            tile.define("column0", f"within / high * {self.columns}")
            yield

    def _write_fetches(self, tile: Tile, kernel: MatmulKernel, depth: int) -> None:
        places = {
            "lhs": (self.rows, 1, 0, "row0"),
            "rhs": (self.columns, self.cluster, self.rows * BOX_BYTES, "column0"),
        }
        asks = "true"
        if isinstance(kernel, GatheringKernel):
            write_gather(tile, kernel, self.rows, depth, 128)
            asks = "thread == 0"
        with tile.block("UNROLL_NONE for (u32 step = 0; step < steps; ++step, stages.next())"):
            tile.line(f"const u32 to = stages.fill({asks});")
            for side, source in operands(kernel).items():
                (name, batch), along = source.arguments(tile), str(source.inner == kernel.depth).lower()
                wide, sharers, offset, corner = places[side]
                arguments = f"to + {offset}, {name}, stages.full(), {corner}, step * {depth}, {batch}, rank"
                tile.line(f"if ({asks}) fetch_operand<{wide}, {along}, {sharers}>({arguments});")
            if isinstance(kernel, GatheringKernel):
                tile.line(f"gather(to, step * {depth}), stages.gathered();")

    def _write_prefetches(self, tile: Tile, kernel: MatmulKernel) -> None:
        """What the epilogue reads for each element is on its way while the tile is multiplied."""
        own, rows, columns = "0" if self.alternate else f"group * {self.own_rows}", kernel.rows, kernel.columns
        for access in (x for x in kernel.loads if x.stride(rows) != 0 and x.stride(columns) == 1 and not x.lookup):
            each = 128 // kernel.slots[access.slot].itemsize
            lines = -(-self.columns // each)
            with tile.block(f"for (int i = thread % 128; i < {self.own_rows * lines}; i += 128)"):
                tile.define("row", f"row0 + {own} + i / {lines}")
                tile.define("column", f"column0 + i % {lines} * {each}")
                inside = f"row < {tile.size(rows.extent)} && column < {tile.size(columns.extent)}"
                tile.line(f"if ({inside}) prefetch_far({tile.address(access)});")

    def _write_products(self, tile: Tile, kernel: MatmulKernel) -> None:
        boxes = operands(kernel)
        along = [side not in boxes or boxes[side].inner == kernel.depth for side in ("lhs", "rhs")]
        types, down = [kernel.slots[access.slot] for access in kernel.matrices], self.own_rows // BOX_ROWS
        multiply = product_function(tile, self.columns, types, [not flag for flag in along])
        lhs, rhs = (f"quarter<{str(flag).lower()}>" for flag in along)
        own = "i" if self.alternate else f"(group * {down} + i)"
        tile.line(f"float sums[{down}][{self.columns // 2}] = {{}};")
        tile.line("u32 previous = 0;")
        tile.line("pin(sums);")
        if self.alternate:
            tile.line("await_turn(group);")
        with tile.block("UNROLL_NONE for (u32 step = 0; step < steps; ++step, stages.next())"):
            tile.line(f"const u32 lhs = stages.take(), rhs = lhs + {self.rows * BOX_BYTES};")
            tile.line("open_products();")
            tile.line(f"UNROLL for (int k = 0; k < 4; ++k) UNROLL for (int i = 0; i < {down}; ++i)")
            tile.line(f"  {multiply}(sums[i], {lhs}(lhs + {own} * BOX, k), {rhs}(rhs, k), true);")
            tile.line("close_products();")
            tile.line("await_products<1>();")
            tile.line("if (step) stages.release(previous, thread);")
            tile.line("previous = stages.empty();")
        if self.alternate:
            tile.line("pass_turn(group), stages.skip(steps);")
        tile.line("await_products<0>();")
        tile.line("pin(sums);")
        tile.line("if (steps) stages.release(previous, thread);")

    def _write_epilogue(self, tile: Tile, kernel: MatmulKernel) -> None:
        own = "" if self.alternate else f" + group * {self.own_rows}"
        row, block = (
            f"row0{own} + 64 * i + thread % 128 / 32 * 16 + thread % 32 / 4",
            (self.rows * self.cluster, self.columns),
        )
        with tile.block(unrolled("i", self.own_rows // BOX_ROWS)):
            write_stores(tile, kernel.product, "sums[i]", row, "column0", block)


def operands(kernel: MatmulKernel) -> dict[str, Boxed]:
    """Those that the copy engine can read, and is to. The tensor cores transpose only 16-bit ones."""
    found = {}
    for side in strided_operands(kernel):
        access, wide = operand(kernel, side)
        if source := boxed(access, kernel.slots[access.slot], kernel.depth, wide, kernel.axes[:-2]):
            found[side] = source
    return {side: x for side, x in found.items() if x.inner == kernel.depth or kernel.operand_type.itemsize == 2}


_SHAPES = (
    (Warpgroups(128, 256, 4), 1065, 5100),
    (Warpgroups(128, 192, 5), 810, 4200),
    (Warpgroups(128, 128, 7, alternate=True, cluster=2), 610, 1200),
    (Warpgroups(128, 128, 7, alternate=True), 660, 1700),
    (Warpgroups(64, 128, 8, alternate=True), 410, 850),
    (Warpgroups(128, 64, 8, alternate=True), 545, 850),
    (Warpgroups(64, 64, 8, alternate=True), 310, 250),
)
"""Each with two figures fitted on an H100: the cycles of a step of depth, and those that a tile takes beside."""
OTHER_SHAPES = (
    Warpgroups(128, 256, 4, cluster=2),
    Warpgroups(256, 128, 4),
    Warpgroups(128, 192, 5, cluster=2),
    Warpgroups(64, 256, 5, alternate=True, cluster=2),
    Warpgroups(128, 128, 7),
    Warpgroups(128, 64, 8),
)
"""They win too seldom to be worth compiling, unless by a tuner."""
_CLUSTER_START, _LOAD = 3000, 12_000
"""Cycles that a cluster adds to a launch, and that waiting for an epilogue's loads adds for 4 bytes × 128 × 256."""


def costed_schedules(kernel: MatmulKernel, processors: int) -> list[tuple[Warpgroups, Size]]:
    """Each with the cycles that its busiest multiprocessor is expected to take. None if the operands do not suit."""
    result = []
    steps = ceil_div(kernel.depth.extent, BOX_BYTES // kernel.operand_type.itemsize)
    loaded = sum(kernel.slots[x.slot].itemsize for x in kernel.loads if 0 not in map(x.stride, kernel.axes[-2:]))
    readable = len(operands(kernel)) + (isinstance(kernel, GatheringKernel) and can_gather(kernel))
    for shape, step, beside in _SHAPES if readable == 2 and not kernel.unbacked else ():
        schedule = replace(shape, blocks=processors, stages=min(shape.stages, max(2 * vmax(steps), 2)))
        waiting = _LOAD * loaded * shape.rows * shape.columns // (4 * 128 * 256) // (1 + 2 * shape.alternate)
        turns = ceil_div(schedule.turns(kernel), processors // schedule.cluster)
        result.append((schedule, turns * (steps * step + beside + waiting) + _CLUSTER_START * (shape.cluster > 1)))
    return result
