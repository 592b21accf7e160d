"""The schedules of flash attention: on `mma.sync`, on `wgmma`, with multiply-adds, and on a CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.symbolic import Size, minimum, round_up
from tandem.compiler.tile import dots
from tandem.compiler.tile.body import Body
from tandem.compiler.tile.builder import REGISTERS, Builder, Span, require_multiples
from tandem.compiler.tile.builders.flash_attention import FLOAT, FlashAttention, Operand, has_block_mask
from tandem.compiler.tile.dots import WARP, WARPGROUP, Matrix, Side
from tandem.compiler.tile.ir import Address, Layout, Less, MatrixInstruction, Tile, coordinate
from tandem.errors import ConfigError


@dataclass(frozen=True)
class MmaAttention(FlashAttention):
    """Flash attention on tensor cores. A warp has 16 rows, and its weights go from one dot to the next in registers."""

    instruction: MatrixInstruction = field(kw_only=True)

    def __post_init__(self) -> None:
        require_multiples(self, rows=16, keys=16, stages=1)

    @property
    def threads(self) -> int:
        return WARP * self.rows // 16

    @property
    def dot_instruction(self) -> MatrixInstruction:
        return self.instruction

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.staged_bytes(kernel)

    def padded(self, features: Size) -> int:
        return 32 if int(features) <= 32 else int(round_up(features, 64))

    def row_layout(self, b: Builder) -> Layout:
        b.approximate = True
        return dots.fragment_rows(b, self.rows, self.rows // 16)

    def column_layout(self, b: Builder, size: int) -> Layout:
        return dots.fragment_columns(b, size)

    def accumulate_values(
        self, b: Builder, result: Tile, weights: Tile, values: str, layouts: tuple[Layout, Layout, Layout]
    ) -> None:
        dots.dot(b, result, weights, Matrix(values, k_major=False), layouts, self.instruction)

    def finish(
        self, body: Body, b: Builder, value: int, tile: Tile, layouts: tuple[Layout, Layout], spans: tuple[Span, Span]
    ) -> None:
        dots.fragment_epilogue(body, b, value, tile, layouts, spans)


@dataclass(frozen=True)
class WarpSpecializedAttention(MmaAttention):
    """Persistent flash attention on `wgmma`. Each of the two consumers has half the rows."""

    row_stages: int = 1
    """Tiles of rows that shared memory holds."""
    blocks: int = 132
    rows: int = field(default=128, init=False, repr=False)

    resident = 1

    def __post_init__(self) -> None:
        require_multiples(self, keys=64, stages=1, row_stages=1, blocks=1)
        if self.row_stages + self.stages > 16:
            raise ConfigError(f"{self} has room for the mbarriers of at most 16 stages")

    @property
    def threads(self) -> int:
        return 3 * WARPGROUP

    @property
    def producers(self) -> int:
        return WARPGROUP

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.staged_bytes(kernel) + dots.SPECIALIZATION_BYTES

    def padded(self, features: Size) -> int:
        return int(round_up(features, 64))

    def tiles(self, kernel: Kernel) -> Size:
        return minimum(self.iterations(kernel), self.blocks)

    @contextmanager
    def each_tile(self, b: Builder) -> Iterator[Size]:
        """Under a block mask, a block takes tiles in pairs of an early one and a late one."""
        b.threads, count = 2 * WARPGROUP, b.let("tiles", self.iterations(b.kernel))
        together = b.let("together", 1 + minimum(count // (self.blocks + 1), 1)) if has_block_mask(b.kernel) else 1
        with (
            b.persistent_loop(count, b.tile * together, self.blocks * together) as first,
            b.loop("of_pair", together) as i,
        ):
            tile = b.let("wanted", first + i, count + 1)
            with b.when(Less(tile, count)):
                yield tile


@dataclass(frozen=True)
class SimtAttention(FlashAttention):
    """Flash attention with multiply-adds, on any GPU and in float32 too. The weights pass through shared memory."""

    lanes: int = field(default=16, kw_only=True)
    """Threads that share a row."""
    own_rows: int = field(default=4, kw_only=True)
    """Rows that each thread has."""

    def __post_init__(self) -> None:
        require_multiples(self, lanes=1, own_rows=1, stages=1)
        require_multiples(self, rows=self.own_rows, keys=math.lcm(self.lanes, 4))

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * self.lanes

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.staged_bytes(kernel, padding=8) + self.rows * (max(self.keys, self.lanes) + 4) * FLOAT.itemsize

    def padded(self, features: Size) -> int:
        return int(round_up(features, math.lcm(self.lanes, 8)))

    def row_layout(self, b: Builder) -> Layout:
        return b.layout("i", (self.rows // self.own_rows, self.lanes), (self.own_rows, REGISTERS))

    def column_layout(self, b: Builder, size: int) -> Layout:
        width = math.gcd(size // self.lanes, 4)
        return b.layout("j", (width, REGISTERS), (self.lanes, 1), (size // self.lanes // width, REGISTERS))

    def key_layout(self, b: Builder, origin: Size, length: Size) -> tuple[Layout, Span]:
        """Neighbouring lanes have neighbouring keys, whose rows then lie in different banks."""
        layout = b.layout("j", (self.lanes, 1), (self.keys // self.lanes, REGISTERS))
        return layout, Span.of(layout, origin, length)

    def accumulate_values(
        self, b: Builder, result: Tile, weights: Tile, values: str, layouts: tuple[Layout, Layout, Layout]
    ) -> None:
        (rows, features, keys), buffer = layouts, b.allocate("weights", FLOAT, self.rows, self.keys)
        b.store(Address(buffer, (coordinate(rows), coordinate(keys))), weights)
        layouts = rows, features, dots.depth_layout(b, self.keys, None)
        dots.dot(b, result, Matrix(buffer, k_major=True), Matrix(values, k_major=False), layouts, None)


@dataclass(frozen=True)
class PackedAttention(FlashAttention):
    """Flash attention on a CPU. Its vectors run along the queries, so the softmax needs no reduction within one."""

    lanes: int = field(kw_only=True)
    """Elements in a vector register."""
    block_rows: int = field(kw_only=True)
    """With two vectors of queries, the accumulators that the microkernel keeps in registers."""

    def __post_init__(self) -> None:
        require_multiples(self, keys=1, stages=1, lanes=2, block_rows=1)
        require_multiples(self, rows=2 * self.lanes)

    @property
    def threads(self) -> int:
        return 1

    @property
    def _microkernel(self) -> MatrixInstruction:
        return dots.microkernel(FLOAT, self.block_rows, 2 * self.lanes, self.lanes)

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def padded(self, features: Size) -> int:
        return int(features)

    def row_layout(self, b: Builder) -> Layout:
        return (b.dimension("i", self.rows, innermost=True),)

    def column_layout(self, b: Builder, size: int) -> Layout:
        return (b.dimension("j", size),)

    def key_layout(self, b: Builder, origin: Size, length: Size) -> tuple[Layout, Span]:
        return b.serial("j", origin, length, self.keys)

    def stage(self, b: Builder, body: Body, operand: Operand, positions: Side) -> str:
        """Packs the queries as features by positions, and the keys and values as they are."""
        (access, features), are_queries = operand, positions.axis == b.kernel.rows
        along, across = replace(positions, zeroed=are_queries), Side(features, 0, int(features.extent))
        sides = (across, along) if are_queries else (along, across)
        return dots.stage(b, dots.plain(b, access), body.binding, sides, features, FLOAT, 1)

    def scores(
        self, b: Builder, result: Tile, queries: str, keys: str, rows: Layout, columns: Layout, depth: Size
    ) -> None:
        layouts = columns, rows, (b.dimension("k", depth),)
        lhs, rhs = Matrix(keys, k_major=True), Matrix(queries, k_major=False)
        dots.dot(b, result, lhs, rhs, layouts, self._microkernel, accumulates=False)

    def accumulate_values(
        self, b: Builder, result: Tile, weights: Tile, values: str, layouts: tuple[Layout, Layout, Layout]
    ) -> None:
        (rows, features, keys), buffer = layouts, b.allocate("weights", FLOAT, self.keys, self.rows)
        b.store(Address(buffer, (coordinate(keys), coordinate(rows))), weights)
        lhs, rhs = Matrix(values, k_major=False), Matrix(buffer, k_major=False)
        dots.dot(b, result, lhs, rhs, (features, rows, keys), self._microkernel)
