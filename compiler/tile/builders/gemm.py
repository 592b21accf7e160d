"""Tiled matmuls. Each stages blocks of both operands in a pipeline along K, and ends with the kernel's epilogue."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import Access, Axis, GroupedMatmulKernel, Kernel, MatmulKernel, Value
from tandem.compiler.ir.symbolic import Size, ceil_div, minimum, positive_part, product
from tandem.compiler.tile import dots, ir
from tandem.compiler.tile.body import Body, unravelled
from tandem.compiler.tile.builder import REGISTERS, Builder, Span, require_multiples
from tandem.compiler.tile.builders import grouped_gemm
from tandem.compiler.tile.dots import WARP, WARPGROUP, Matrix, Side
from tandem.compiler.tile.ir import Layout, MatrixInstruction, Tile, in_registers
from tandem.errors import ConfigError

Operand: TypeAlias = Literal["lhs", "rhs"]
_GROUP_ROWS = 2048
"""Grouped rasterisation: tiles go down this many rows before they go across, and so share operands in L2."""
_CACHE_LINE = 128


def operand(kernel: MatmulKernel, name: Operand) -> tuple[Access, Axis]:
    """Returns an operand's access, and its other axis than K."""
    return (kernel.lhs, kernel.rows) if name == "lhs" else (kernel.rhs, kernel.columns)


def operand_values(b: Builder, name: Operand) -> tuple[Value, ...]:
    assert isinstance(b.kernel, MatmulKernel)
    return b.kernel.prologues[name == "rhs"] or dots.plain(b, operand(b.kernel, name)[0])


def contiguous_axis(kernel: MatmulKernel, name: Operand) -> Axis:
    access, wide = operand(kernel, name)
    return kernel.depth if access.stride(kernel.depth) == 1 or not access.is_contiguous(wide) else wide


@dataclass(frozen=True)
class Placement:
    """Where a tile lies."""

    body: Body
    """This has the batch axes bound, or the group."""
    rows: Side
    columns: Side
    depths: tuple[Size, Size]
    """Where its K starts and ends."""
    exists: Size = 1
    """This is 0 for a tile that a grouped GEMM turns out not to need."""

    def steps(self, depth: int) -> Size:
        return ceil_div(positive_part(self.depths[1] - self.depths[0]), depth) * self.exists

    def along_depth(self, kernel: MatmulKernel, step: Size, depth: int, *, zeroed: bool) -> Side:
        return Side(kernel.depth, self.depths[0] + step * depth, depth, zeroed, self.depths[1])

    def spans(self, layouts: tuple[Layout, Layout]) -> tuple[Span, Span]:
        return self.rows.span(layouts[0]), self.columns.span(layouts[1])


@dataclass(frozen=True)
class Gemm:
    """The base of matmul schedules. A tile is `rows` of M by `columns` of N."""

    rows: int
    columns: int

    @property
    def height(self) -> int:
        """The rows of the tiles that are placed together."""
        return self.rows

    def tiles(self, kernel: Kernel) -> Size:
        return product(self.grid(kernel).values())

    def grid(self, kernel: Kernel) -> dict[str, Size]:
        batches, across = product(x.extent for x in kernel.axes[:-2]), ceil_div(kernel.columns.extent, self.columns)
        return {"batch": batches, "m": grouped_gemm.most_row_tiles(kernel, self.height), "n": across}

    def place(self, b: Builder) -> Placement:
        """Places the block's only tile."""
        placement = self.placement(b, *b.unravel(b.tile, self.grid(b.kernel)))
        if grouped_gemm.groups_rows(b.kernel):
            return replace(
                placement, exists=b.let("exists", minimum(placement.rows.limit - placement.rows.origin, 1), 2)
            )
        return placement

    def placement(self, b: Builder, batch: Size, down: Size, across: Size, rank: Size = 0) -> Placement:
        kernel = b.kernel
        assert isinstance(kernel, MatmulKernel)
        body, first, end = Body(b, unravelled(b, batch, kernel.axes[:-2])), down * self.height, None
        if isinstance(kernel, GroupedMatmulKernel) and kernel.group is not None:
            tile = grouped_gemm.find_tile(b, down, self.height)
            body, first, end = body.at({kernel.group: Span(tile.group)}), tile.first, tile.end
        depths = grouped_gemm.depth_range(b, body) if grouped_gemm.groups_depth(kernel) else (0, kernel.depth.extent)
        rows = Side(kernel.rows, first + rank * self.rows, self.rows, end=end)
        return Placement(body, rows, Side(kernel.columns, across * self.columns, self.columns), depths)

    def main_loop(
        self,
        b: Builder,
        at: Placement,
        layouts: tuple[Layout, Layout],
        depth: int,
        stages: int,
        instruction: MatrixInstruction | None,
        producers: int,
    ) -> Tile:
        """Emits the pipeline along K, and returns the accumulators."""
        kernel = b.kernel
        assert isinstance(kernel, MatmulKernel)
        result = b.mutable("accumulators", 0, kernel.accumulator_type, *layouts)
        dtype = instruction.operands if instruction else result.dtype
        if instruction and dtype != kernel.operand_type:
            raise ConfigError(f"{self} cannot multiply operands of {kernel.operand_type}")
        with b.pipeline("step", at.steps(depth), stages) as stage:
            k, matrices = at.along_depth(kernel, stage.step, depth, zeroed=True), []
            # To read on into the next group's rows does no harm, and lets TMA do it.
            wides: dict[Operand, Side] = {
                "lhs": replace(at.rows, end=None),
                "rhs": at.columns,
            }
            for name, wide in wides.items():
                along = contiguous_axis(kernel, name)
                # Tensor cores transpose 16-bit operands only, and multiply-adds want vectors along M and N.
                k_major = instruction is not None and (along == kernel.depth or dtype.itemsize != 2)
                sides = (wide, k) if k_major else (k, wide)
                buffer = dots.stage(b, operand_values(b, name), at.body.binding, sides, along, dtype, producers)
                matrices.append(Matrix(buffer, k_major))
            stage.consume()
            dots.dot(
                b, result, matrices[0], matrices[1], (*layouts, dots.depth_layout(b, depth, instruction)), instruction
            )
        return result


@dataclass(frozen=True)
class SimtGemm(Gemm):
    """A double-buffered matmul of any type on any GPU, in which each thread keeps a block of accumulators.

    That block is squares of 4 × 4, which lie far apart so that neighbouring threads read neighbouring vectors.
    """

    depth: int
    """The K of one step."""
    square: int = 4
    """A thread's rows."""
    stretch: int = 1
    """Its columns over its rows."""
    resident: int = 0
    """Blocks that an SM should hold at once, if that is to limit their registers."""

    def __post_init__(self) -> None:
        require_multiples(self, square=4, stretch=1)
        require_multiples(self, rows=4 * self.square, columns=8 * self.square * self.stretch, depth=4)
        require_multiples(self, depth=4 * self.threads // math.gcd(self.rows, self.columns, 4 * self.threads))

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.square**2 * self.stretch)

    def shared_bytes(self, kernel: Kernel) -> int:
        assert isinstance(kernel, MatmulKernel)
        return 2 * self.depth * (self.rows + self.columns + 8) * kernel.accumulator_type.itemsize

    def build(self, b: Builder) -> None:
        assert isinstance(b.kernel, MatmulKernel)
        at, wide, vector = self.place(b), self.square * self.stretch, (4, REGISTERS)
        warps_down, warps_across = self.rows // (4 * self.square), self.columns // (8 * wide)
        m = b.layout("i", vector, (4, 8), (warps_down, WARP * warps_across), (self.square // 4, REGISTERS))
        n = b.layout("j", vector, (8, 1), (warps_across, WARP), (wide // 4, REGISTERS))
        result = self.main_loop(b, at, (m, n), self.depth, 2, None, self.threads)
        chunks = in_registers((*m[1:], *n[1:]))
        dots.epilogue(at.body, b, b.kernel.accumulator, result, at.spans((m, n)), chunks)


@dataclass(frozen=True)
class MultistageGemm(Gemm):
    """A matmul on `mma.sync`, whose operands reach shared memory several steps ahead."""

    depth: int
    """The K of one step."""
    stages: int
    """Steps that shared memory holds."""
    warps_down: int
    warps_across: int
    instruction: MatrixInstruction = field(kw_only=True)

    def __post_init__(self) -> None:
        require_multiples(self, warps_down=1, warps_across=1, stages=1, depth=2 * self.instruction.k)
        require_multiples(self, rows=16 * self.warps_down, columns=16 * self.warps_across)
        if any(size & (size - 1) and size % 64 for size in (self.rows, self.columns, self.depth)):
            raise ConfigError(f"the rows, columns and depth of {self} must be powers of two or multiples of 64")

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.stages * self.depth * (self.rows + self.columns) * self.instruction.operands.itemsize

    def build(self, b: Builder) -> None:
        assert isinstance(b.kernel, MatmulKernel)
        at = self.place(b)
        m = dots.fragment_rows(b, self.rows, self.warps_down, WARP * self.warps_across)
        n = dots.fragment_columns(b, self.columns, self.warps_across)
        result = self.main_loop(b, at, (m, n), self.depth, self.stages, self.instruction, self.threads)
        dots.fragment_epilogue(at.body, b, b.kernel.accumulator, result, (m, n), at.spans((m, n)))


@dataclass(frozen=True)
class WarpSpecializedGemm(Gemm):
    """A persistent matmul on `wgmma`, with one producer warpgroup and two consumers."""

    stages: int
    """Steps of 128 bytes of K that shared memory holds."""
    alternate: bool = False
    """Ping-pong: each consumer has whole tiles, and runs its epilogue while the other multiplies. Otherwise they
    cooperate, and each has half the rows of every tile."""
    cluster: int = 1
    """Blocks with tiles one above another, to which TMA multicasts their rhs."""
    blocks: int = 132
    instruction: MatrixInstruction = field(kw_only=True)

    threads, resident = 3 * WARPGROUP, 1

    def __post_init__(self) -> None:
        require_multiples(self, rows=64 * self.consumers, columns=64, stages=1, cluster=1, blocks=1)
        if self.stages < 2 or self.blocks < self.cluster:
            raise ConfigError(f"{self} needs two stages or more, and the blocks of at least one cluster")

    @property
    def consumers(self) -> int:
        """The warpgroups that work on one tile."""
        return 1 if self.alternate else 2

    @property
    def depth(self) -> int:
        return 4 * self.instruction.k

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.stages * (self.rows + self.columns) * 128 + dots.SPECIALIZATION_BYTES

    def tiles(self, kernel: Kernel) -> Size:
        """To the launch, a tile is all that one persistent block does."""
        return self._clusters(kernel) * self.cluster

    def _clusters(self, kernel: Kernel) -> Size:
        return minimum(self.iterations(kernel), self.blocks // self.cluster)

    def iterations(self, kernel: Kernel) -> Size:
        """Returns the tile iterations of all clusters together."""
        return product(self.grid(kernel).values())

    @property
    def height(self) -> int:
        return self.rows * self.cluster

    def build(self, b: Builder) -> None:
        kernel, grid = b.kernel, self.grid(b.kernel)
        assert isinstance(kernel, MatmulKernel)
        if grouped_gemm.groups_rows(kernel):
            grid["m"] = grouped_gemm.find_tile(b, 0, self.height).count
        if self.alternate and grouped_gemm.groups_depth(kernel):
            raise ConfigError(f"{self} alternates, and so needs the same K for every tile")
        b.threads, b.approximate = WARPGROUP * self.consumers, self.instruction.operands in dtypes.FLOATS
        first, rank = b.let("cluster", b.tile // self.cluster), b.cluster_rank(self.cluster)
        iterations, group = b.let("iterations", product(grid.values())), max(_GROUP_ROWS // self.height, 1)
        with b.persistent_loop(iterations, first, b.let("clusters", self._clusters(kernel))) as iteration:
            batch, flat = b.unravel(iteration, {"batch": grid["batch"], "flat": grid["m"] * grid["n"]})
            top = b.let("group", flat // (grid["n"] * group)) * group
            high = b.let("high", minimum(grid["m"] - top, group))
            within = b.let("within", flat - top * grid["n"], grid["n"] * group)
            across = b.let("n", within // high, grid["n"])
            at = self.placement(b, batch, b.let("m", top + within - across * high, grid["m"]), across, rank)
            self._prefetch(b, at)
            layouts = dots.fragment_rows(b, self.rows, 4 * self.consumers), dots.fragment_columns(b, self.columns)
            result = self.main_loop(b, at, layouts, self.depth, self.stages, self.instruction, WARPGROUP)
            dots.fragment_epilogue(at.body, b, kernel.accumulator, result, layouts, at.spans(layouts))

    def _prefetch(self, b: Builder, at: Placement) -> None:
        """What the epilogue reads for each element is on its way to L2 while the tile is multiplied."""
        kernel = b.kernel
        for access in kernel.loads:
            if access.stride(kernel.rows) != 0 and access.stride(kernel.columns) == 1 and not access.indirect:
                each = _CACHE_LINE // kernel.slots[access.slot].itemsize
                rows, lines = b.blocked(self.rows, -(-self.columns // each), 1, b.threads)
                column = at.columns.origin + each * ir.coordinate(lines)
                columns = Span(column, (ir.Less(column, kernel.columns.extent),))
                spans = {kernel.rows: at.rows.span(rows), kernel.columns: columns}
                address, mask, valid = at.body.at(spans).locate(access)
                b.ops.append(ir.Prefetch(address, (*mask, *valid), level=2))


@dataclass(frozen=True)
class PackedGemm(Gemm):
    """A CPU's matmul: it packs a narrow panel of the rhs into the first-level cache, and runs the rows past it."""

    depth: int
    """The K of one panel. Each panel is summed from zero, which drifts far less."""
    block_rows: int
    """With `columns`, the accumulators that the microkernel keeps in registers."""
    lanes: int
    """Elements in a vector register."""

    threads = 1

    def __post_init__(self) -> None:
        require_multiples(self, block_rows=1, lanes=2, depth=1)
        require_multiples(self, rows=self.block_rows, columns=self.lanes)

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def build(self, b: Builder) -> None:
        kernel, at = b.kernel, self.place(b)
        assert isinstance(kernel, MatmulKernel)
        dtype, binding = kernel.accumulator_type, at.body.binding
        (m, rows), n = b.serial("i", at.rows.origin, at.rows.limit, self.rows), b.layout("j", (self.columns, REGISTERS))
        result = b.mutable("accumulators", 0, dtype, m, n)
        with b.loop("step", at.steps(self.depth)) as step:
            down = at.along_depth(kernel, step, self.depth, zeroed=False)
            sides = down, replace(at.columns, zeroed=True)
            panel = dots.stage(b, operand_values(b, "rhs"), binding, sides, contiguous_axis(kernel, "rhs"), dtype, 1)
            k, depths = b.serial("k", down.origin, down.limit, self.depth)
            lhs = at.body.at({kernel.rows: rows, kernel.depth: depths}).locate(kernel.lhs)[0]
            if prologue := kernel.prologues[0]:
                packed = dots.stage(b, prologue, binding, (at.rows, down), contiguous_axis(kernel, "lhs"), dtype, 1)
                lhs = Matrix(packed, k_major=True).at(m, k)
            instruction = dots.microkernel(dtype, self.block_rows, self.columns, self.lanes)
            b.emit(ir.Dot(result, lhs, Matrix(panel, k_major=False).at(n, k), m, n, k, instruction))
        dots.epilogue(at.body, b, kernel.accumulator, result, (rows, at.columns.span(n)))
