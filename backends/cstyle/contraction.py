"""What every contraction schedule shares, and the one that runs on any GPU with any element type.

A tile works out a block of sums in fast memory, however it likes. Its epilogue then reads them back in strips, so that
the fused work and the store are written once, and move whole vectors.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tandem.backends.cstyle.expressions import converted
from tandem.backends.cstyle.tile import Tile
from tandem.compiler import dtypes
from tandem.compiler.kernel import Access, Axis, ContractionKernel, Kernel
from tandem.compiler.symbolic import Size, ceil_div, is_multiple, product, substitute


@dataclass(frozen=True)
class Contraction(ABC):
    rows: int
    columns: int
    depth: int

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def width(self) -> int:
        """Columns in a strip of the epilogue."""

    @abstractmethod
    def write_sums(self, tile: Tile, kernel: ContractionKernel) -> int:
        """Leaves the block at `sums`, and returns the pitch of its rows.

        `lhs` and `rhs` point at the tile's first row and first column, and `rows` and `columns` count those that exist.
        """

    def tiles(self, kernel: Kernel) -> Size:
        down, across = self._grid(kernel)
        return product(axis.extent for axis in kernel.axes[:-2]) * down * across

    def _grid(self, kernel: Kernel) -> tuple[Size, Size]:
        return ceil_div(kernel.rows.extent, self.rows), ceil_div(kernel.columns.extent, self.columns)

    def write(self, tile: Tile) -> None:
        kernel = tile.kernel
        assert isinstance(kernel, ContractionKernel)
        down, across = map(tile.size, self._grid(kernel))
        tile.define("column0", f"tile % {across} * {self.columns}")
        tile.define("row0", f"tile / {across} % {down} * {self.rows}")
        tile.unravel(f"tile / {across} / {down}", kernel.axes[:-2])
        for name, axis, block in (("row", kernel.rows, self.rows), ("column", kernel.columns, self.columns)):
            left = f"min_{tile.index}({tile.size(axis.extent)} - {name}0, {block})"
            tile.define(f"{name}s", str(block) if is_multiple(axis.extent, block) else left)
        for name, access in (("lhs", kernel.lhs), ("rhs", kernel.rhs)):
            corner = access.map_offset(lambda offset: substitute(offset, {kernel.depth: 0}))
            address = tile.address(corner, {kernel.rows: "row0", kernel.columns: "column0"})
            tile.line(f"{tile.pointer(access.slot)} {name} = {address};")
        self.write_epilogue(tile, kernel, self.write_sums(tile, kernel))

    def write_epilogue(self, tile: Tile, kernel: ContractionKernel, pitch: int) -> None:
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


def element(tile: Tile, kernel: ContractionKernel, name: str, wide: str, deep: str) -> str:
    """An element of `lhs` or `rhs`, in the type of the sums. `wide` is its row or its column within the tile."""
    return widened(kernel, stored(tile, kernel, name, wide, deep))


def stored(tile: Tile, kernel: ContractionKernel, name: str, wide: str, deep: str) -> str:
    access, axis = operand(kernel, name)
    offset = f"({wide}) * {tile.size(access.stride(axis))} + ({deep}) * {tile.size(access.stride(kernel.depth))}"
    return f"{name}[{offset}]"


def widened(kernel: ContractionKernel, text: str) -> str:
    return converted(text, kernel.operand_type, dtypes.arithmetic_type(kernel.operand_type))


def operand(kernel: ContractionKernel, name: str) -> tuple[Access, Axis]:
    return (kernel.lhs, kernel.rows) if name == "lhs" else (kernel.rhs, kernel.columns)


@dataclass(frozen=True)
class SharedTiles(Contraction):
    """Both operands pass through shared memory, and each thread keeps a square of sums in registers."""

    square: int = 4

    @property
    def threads(self) -> int:
        return self.rows * self.columns // self.square**2

    @property
    def width(self) -> int:
        return self.square

    def shared_bytes(self, kernel: Kernel) -> int:
        assert isinstance(kernel, ContractionKernel)
        elements = max(self.rows * self.columns, self.depth * (self.rows + self.columns + 2 * self.square))
        return elements * kernel.body[kernel.product].dtype.itemsize

    def write_sums(self, tile: Tile, kernel: ContractionKernel) -> int:
        number, square, depth = tile.type_of(kernel.product), self.square, tile.size(kernel.depth.extent)
        pitches = {"lhs": self.rows + square, "rhs": self.columns + square}
        across = self.columns // square
        each = f"UNROLL for (int i = 0; i < {square}; ++i) UNROLL for (int j = 0; j < {square}; ++j)"
        tile.line(f"SHARED {number}* sums = (SHARED {number}*)shared;")
        tile.line(f"SHARED {number}* lhs_block = sums;")
        tile.line(f"SHARED {number}* rhs_block = sums + {self.depth * pitches['lhs']};")
        tile.line(f"const int down = thread / {across} * {square}, right = thread % {across} * {square};")
        tile.line(f"{number} own[{square}][{square}];")
        tile.line(f"{each} own[i][j] = 0;")
        with tile.block(f"for ({tile.index} done = 0; done < {depth}; done += {self.depth})"):
            for name, wide, limit in (("lhs", self.rows, "rows"), ("rhs", self.columns, "columns")):
                with tile.block(f"UNROLL for (int s = 0; s < {wide * self.depth}; s += {self.threads})"):
                    if operand(kernel, name)[0].stride(kernel.depth) == 1:
                        tile.line(f"const int w = (s + thread) / {self.depth}, k = (s + thread) % {self.depth};")
                    else:
                        tile.line(f"const int w = (s + thread) % {wide}, k = (s + thread) / {wide};")
                    value = element(tile, kernel, name, "w", "done + k")
                    tile.line(
                        f"{name}_block[k * {pitches[name]} + w] = w < {limit} && done + k < {depth} ? {value} : 0;"
                    )
            tile.line("BARRIER();")
            with tile.block(f"UNROLL for (int k = 0; k < {self.depth}; ++k)"):
                tile.line(f"{number} a[{square}], b[{square}];")
                tile.line(f"LOAD({square}, true, a, lhs_block + k * {pitches['lhs']} + down, {square});")
                tile.line(f"LOAD({square}, true, b, rhs_block + k * {pitches['rhs']} + right, {square});")
                tile.line(f"{each} own[i][j] = mad_{number}(a[i], b[j], own[i][j]);")
            tile.line("BARRIER();")
        tile.line(f"{each} sums[(down + i) * {self.columns} + right + j] = own[i][j];")
        tile.line("BARRIER();")
        return self.columns
