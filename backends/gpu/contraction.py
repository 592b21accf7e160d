"""What every contraction schedule shares, and the one that runs on any GPU with any element type.

A tile works out a block of sums in fast memory, however it likes. Its epilogue then reads them back in strips, so that
the fused work and the store are written once, and move whole vectors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from tandem.backends.gpu.expressions import converted
from tandem.backends.gpu.implicit_gemm import GatheringKernel
from tandem.backends.gpu.tile import Tile, guarded, require_multiples, unrolled
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import Access, Axis, Kernel, MatmulKernel
from tandem.compiler.ir.symbolic import Size, Symbol, ceil_div, is_multiple, product, substitute


@dataclass(frozen=True)
class Contraction(ABC):
    rows: int
    columns: int
    depth: int

    def __post_init__(self) -> None:
        require_multiples(self, rows=1, columns=1, depth=1)

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def width(self) -> int:
        """Columns in a strip of the epilogue."""

    @abstractmethod
    def write_sums(self, tile: Tile, kernel: MatmulKernel) -> int:
        """Leaves the block at `sums`, and returns the pitch of its rows.

        `lhs` and `rhs` point at the tile's first row and first column, and `rows` and `columns` count those that exist.
        A convolution has no such `lhs`.
        """

    def tiles(self, kernel: Kernel) -> Size:
        down, across = self._grid(kernel)
        return product(axis.extent for axis in kernel.axes[:-2]) * down * across

    def _grid(self, kernel: Kernel) -> tuple[Size, Size]:
        return ceil_div(kernel.rows.extent, self.rows), ceil_div(kernel.columns.extent, self.columns)

    def write(self, tile: Tile) -> None:
        kernel = tile.kernel
        assert isinstance(kernel, MatmulKernel)
        down, across = map(tile.size, self._grid(kernel))
        tile.define("column0", f"tile % {across} * {self.columns}")
        tile.define("row0", f"tile / {across} % {down} * {self.rows}")
        tile.unravel(f"tile / {across} / {down}", kernel.axes[:-2])
        for name, axis, block in (("row", kernel.rows, self.rows), ("column", kernel.columns, self.columns)):
            left = f"min_{tile.index}({tile.size(axis.extent)} - {name}0, {block})"
            tile.define(f"{name}s", str(block) if is_multiple(axis.extent, block) else left)
        for name in strided_operands(kernel):
            access, _ = operand(kernel, name)
            corner = access.map_offset(lambda offset: substitute(offset, {kernel.depth: 0}))
            address = tile.address(corner, {kernel.rows: "row0", kernel.columns: "column0"})
            tile.line(f"{tile.pointer(access.slot)} {name} = {address};")
        self.write_epilogue(tile, kernel, self.write_sums(tile, kernel))

    def write_epilogue(self, tile: Tile, kernel: MatmulKernel, pitch: int) -> None:
        lanes = min(self.threads, self.columns // self.width)
        with tile.block(f"for (int r = thread / {lanes}; r < rows; r += {self.threads // lanes})"):
            tile.define("row", "row0 + r")
            if lanes * self.width == self.columns:
                tile.line(f"const int c = thread % {lanes} * {self.width};")
                across = "if (c < columns)"
            else:
                across = (
                    f"VECTORIZE for (int c = thread % {lanes} * {self.width}; c < columns; c += {lanes * self.width})"
                )
            with tile.block(across):
                tile.define("column", "column0 + c")
                tile.line(f"{tile.type_of(kernel.product)} product[{self.width}];")
                tile.line(f"LOAD({self.width}, true, product, sums + r * {pitch} + c, {self.width});")
                tile.known[kernel.product] = "product[e]"
                tile.store_strip(self.width)


def element(tile: Tile, kernel: MatmulKernel, name: str, wide: str, deep: str) -> str:
    """An element of `lhs` or `rhs`, in the type of the sums. `wide` is its row or its column within the tile."""
    return widened(kernel, stored(tile, kernel, name, wide, deep))


def stored(tile: Tile, kernel: MatmulKernel, name: str, wide: str, deep: str) -> str:
    access, axis = operand(kernel, name)
    offset = f"({wide}) * {tile.size(access.stride(axis))} + ({deep}) * {tile.size(access.stride(kernel.depth))}"
    return f"{name}[{offset}]"


def widened(kernel: MatmulKernel, text: str) -> str:
    return converted(text, kernel.operand_type, dtypes.arithmetic_type(kernel.operand_type))


def strided_operands(kernel: MatmulKernel) -> tuple[str, ...]:
    return ("rhs",) if isinstance(kernel, GatheringKernel) else ("lhs", "rhs")


def operand(kernel: MatmulKernel, name: str) -> tuple[Access, Axis]:
    return (kernel.lhs, kernel.rows) if name == "lhs" else (kernel.rhs, kernel.columns)


@dataclass(frozen=True)
class SharedTiles(Contraction):
    """Both operands pass through shared memory, a step ahead, and each thread keeps a block of sums in registers.

    That block is squares of 4 × 4, which lie far apart so that neighbouring threads read neighbouring vectors.
    """

    square: int = 4
    """A thread's rows."""
    stretch: int = 1
    """Its columns over its rows."""
    resident: int = 0
    """Blocks that a processor should hold at once, if that is to limit their registers."""

    width = 4

    def __post_init__(self) -> None:
        require_multiples(self, square=4, stretch=1)
        require_multiples(self, rows=4 * self.square, columns=8 * self.square * self.stretch, depth=4)
        require_multiples(self, depth=4 * self.threads // math.gcd(self.rows, self.columns, 4 * self.threads))

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.square**2 * self.stretch)

    def shared_bytes(self, kernel: Kernel) -> int:
        assert isinstance(kernel, MatmulKernel)
        return 2 * self.depth * (self.rows + self.columns + 8) * kernel.body[kernel.product].dtype.itemsize

    def write_sums(self, tile: Tile, kernel: MatmulKernel) -> int:
        number, depth = tile.type_of(kernel.product), tile.size(kernel.depth.extent)
        high, wide, half = self.square, self.square * self.stretch, self.depth * (self.rows + self.columns + 8)
        sides = (("lhs", self.rows, 0), ("rhs", self.columns, self.depth * (self.rows + 4)))
        across, each = self.columns // wide, f"{unrolled('i', high)} {unrolled('j', wide)}"
        tile.line(f"const int down = (thread / 32 / {across // 8} * 4 + thread % 32 / 8) * 4;")
        tile.line(f"const int right = (thread / 32 % {across // 8} * 8 + thread % 8) * 4;")
        tile.line(f"SHARED {number}* block = (SHARED {number}*)shared;")
        tile.line(f"{number} sums[{high}][{wide}];")
        tile.line(f"{each} sums[i][j] = 0;")
        for name, size, _ in sides:
            tile.line(f"{tile.slot_type(kernel.lhs.slot)} {name}_next[{self._runs(size)}][4];")

        def each_side(write: Callable[[Tile, MatmulKernel, str, int], None]) -> None:
            for name, size, start in sides:
                with tile.block(unrolled("s", self._runs(size))):
                    self._write_place(tile, kernel, name, size)
                    write(tile, kernel, name, start)

        with tile.block(""):
            tile.define("ahead", "0")
            each_side(self._write_load)
        with tile.block(f"UNROLL_NONE for ({tile.index} done = 0; done < {depth}; done += {self.depth})"):
            each_side(self._write_sharing)
            tile.define("ahead", f"done + {self.depth}")
            each_side(self._write_load)
            tile.line("BARRIER();")
            with tile.block(unrolled("k", self.depth)):
                for (name, size, start), own, first in zip(sides, (high, wide), ("down", "right"), strict=True):
                    source = f"block + {start} + k * {size + 4} + {first} + i * {4 * size // own}"
                    tile.line(f"{number} {name}_own[{own // 4}][4];")
                    tile.line(f"{unrolled('i', own // 4)} LOAD(4, true, {name}_own[i], {source}, 4);")
                tile.line(
                    f"{each} sums[i][j] = mad_{number}(lhs_own[i / 4][i % 4], rhs_own[j / 4][j % 4], sums[i][j]);"
                )
            tile.line(f"block += done / {self.depth} % 2 ? -{half} : {half};")
        return wide

    def _runs(self, size: int) -> int:
        """Of four elements, that a thread moves in a step."""
        return size * self.depth // (4 * self.threads)

    def _write_place(self, tile: Tile, kernel: MatmulKernel, name: str, size: int) -> None:
        run, deep = f"(s * {self.threads} + thread)", _runs_deep(kernel, name)
        runs = (self.depth if deep else size) // 4
        along, other = f"{run} % {runs} * 4", f"{run} / {runs}"
        tile.line(f"const int w = {other if deep else along}, k = {along if deep else other};")

    def _write_load(self, tile: Tile, kernel: MatmulKernel, name: str, start: int) -> None:
        (access, axis), deep = operand(kernel, name), _runs_deep(kernel, name)
        wide, depth = "rows - w" if name == "lhs" else "columns - w", f"{tile.size(kernel.depth.extent)} - ahead - k"
        count = f"{wide} > 0 ? {depth} : 0" if deep else f"{depth} > 0 ? {wide} : 0"
        aligned = tile.aligned(access, kernel.depth if deep else axis, 4)
        source, count = f"&{stored(tile, kernel, name, 'w', 'ahead + k')}", f"min_{tile.index}({count}, 4)"
        if name == "lhs" and isinstance(kernel, GatheringKernel):
            place: dict[Symbol, str] = {kernel.rows: "(row0 + w)", kernel.depth: "(ahead + k)"}
            source, count = tile.address(access, place), guarded(count, tile.within(access, place))
        tile.line(f"const int count = {count};")
        tile.line(f"LOAD(4, {aligned}, {name}_next[s], {source}, count);")

    def _write_sharing(self, tile: Tile, kernel: MatmulKernel, name: str, start: int) -> None:
        pitch, value = (self.rows if name == "lhs" else self.columns) + 4, widened(kernel, f"{name}_next[s][e]")
        if _runs_deep(kernel, name):
            if not is_multiple(kernel.depth.extent, 4):
                value = f"done + k + e < {tile.size(kernel.depth.extent)} ? {value} : 0"
            tile.line(f"{unrolled('e', 4)} block[{start} + (k + e) * {pitch} + w] = {value};")
        else:
            tile.line(f"{tile.type_of(kernel.product)} run[4];")
            tile.line(f"{unrolled('e', 4)} run[e] = {value};")
            tile.line(f"STORE(4, true, block + {start} + k * {pitch} + w, run, 4);")

    def write_epilogue(self, tile: Tile, kernel: MatmulKernel, pitch: int) -> None:
        row = f"row0 + i * {4 * self.rows // self.square} + down + s"
        column = f"column0 + j * {4 * self.columns // pitch} + right"
        tile.known[kernel.product] = "sums[4 * i + s][4 * j + e]"
        with tile.block(f"{unrolled('i', self.square // 4)} {unrolled('j', pitch // 4)}"):
            tile.store_strips(4, 4, {kernel.rows: row, kernel.columns: column}, (self.rows, self.columns))


def _runs_deep(kernel: MatmulKernel, name: str) -> bool:
    access, axis = operand(kernel, name)
    return access.stride(kernel.depth) == 1 or not access.is_contiguous(axis)
