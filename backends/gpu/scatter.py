"""The generator for scatter kernels.

Each element of the output belongs to one thread, which walks all the indices in order. No update is atomic, so a sum
has the same bits in every run.
"""

from dataclasses import dataclass

from tandem.backends.gpu.tile import Tile, unrolled
from tandem.compiler.ir.kernel import Kernel, ScatterKernel, operands
from tandem.compiler.ir.symbolic import Size, ceil_div, product

_BATCH = 8


@dataclass(frozen=True)
class Scatter:
    lanes: int
    """Threads side by side along the columns."""
    strips: int
    """Columns for each of them."""
    classes: int
    """The indices are dealt among this many tiles, by their remainders."""

    @property
    def threads(self) -> int:
        return self.lanes

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def tiles(self, kernel: Kernel) -> Size:
        return product(axis.extent for axis in kernel.axes[:-2]) * self._segments(kernel) * self.classes

    def _segments(self, kernel: Kernel) -> Size:
        return ceil_div(kernel.columns.extent, self.lanes * self.strips)

    def write(self, tile: Tile) -> None:
        kernel, lookup = tile.kernel, tile.kernel.store.lookup
        assert lookup
        segments, columns = tile.size(self._segments(kernel)), tile.size(kernel.columns.extent)
        tile.define("first", f"tile / {self.classes} % {segments} * {self.lanes * self.strips} + thread")
        tile.define("end", f"min_{tile.index}(first + {self.lanes * self.strips}, {columns})")
        tile.unravel(f"tile / {self.classes} / {segments}", kernel.axes[:-2])
        with tile.block(f"for ({tile.index} row = 0; row < {tile.size(kernel.rows.extent)}; ++row)"):
            tile.compute([lookup.index])
            tile.define("at", f"checked_index({tile.known[lookup.index]}, {tile.size(lookup.limit)}, fault)")
            tile.line(f"if (at < 0 || at % {self.classes} != tile % {self.classes}) continue;")
            with tile.block(f"for ({tile.index} column = first; column < end; column += {self.lanes})"):
                element = f"*({tile.address(kernel.store)} + at * {tile.size(lookup.stride)})"
                tile.known |= {i: element for i, x in enumerate(kernel.body) if getattr(x, "access", 0) == kernel.store}
                tile.compute([kernel.result])
                tile.line(f"{element} = {tile.known[kernel.result]};")


@dataclass(frozen=True)
class ListedScatter(Scatter):
    """For many indices. Each thread looks at one, and the tile lists those of its class, still in their order.

    The listed rows are loaded in batches, and an element stays in a register while the index stays the same.
    """

    def shared_bytes(self, kernel: Kernel) -> int:
        return 17 * self.lanes

    def write(self, tile: Tile) -> None:
        kernel, lookup, lanes = tile.kernel, tile.kernel.store.lookup, self.lanes
        assert lookup and self.strips == 1
        segments, columns = tile.size(self._segments(kernel)), tile.size(kernel.columns.extent)
        tile.define("wanted", f"tile / {self.classes} % {segments} * {lanes} + thread")
        tile.define("column", f"min_{tile.index}(wanted, {columns} - 1)")
        tile.unravel(f"tile / {self.classes} / {segments}", kernel.axes[:-2])
        element = f"*({tile.address(kernel.store)} + current * {tile.size(lookup.stride)})"
        put_back = f"if (current >= 0 && wanted < {columns}) {element} = held;"
        tile.line(f"SHARED i64 *rows = (SHARED i64*)shared, *places = rows + {lanes};")
        tile.line(f"SHARED u8* flags = (SHARED u8*)(places + {lanes});")
        tile.line("i64 current = -1;")
        tile.line(f"{tile.slot_type(0)} held = 0;")
        with tile.block(f"for ({tile.index} done = 0; done < {tile.size(kernel.rows.extent)}; done += {lanes})"):
            self._write_listing(tile)
            with tile.block(f"for (int next = 0; next < listed; next += {_BATCH})"):
                self._write_batch(tile, element, put_back)
        tile.line(put_back)

    def _write_listing(self, tile: Tile) -> None:
        lookup, length = tile.kernel.store.lookup, tile.size(tile.kernel.rows.extent)
        assert lookup
        tile.line("int listed;")
        with tile.block(""):
            tile.define("row", f"min_{tile.index}(done + thread, {length} - 1)")
            tile.compute([lookup.index])
            tile.define("at", f"checked_index({tile.known[lookup.index]}, {tile.size(lookup.limit)}, fault)")
            own = f"at >= 0 && at % {self.classes} == tile % {self.classes}"
            tile.line(f"const bool ours = done + thread < {length} && {own};")
            tile.line("flags[thread] = ours;")
            tile.line("BARRIER();")
            tile.line(f"listed = flags_before(flags, {self.lanes});")
            with tile.block("if (ours)"):
                tile.line("const int place = flags_before(flags, thread);")
                tile.line("rows[place] = row, places[place] = at;")
            tile.line("BARRIER();")

    def _write_batch(self, tile: Tile, element: str, put_back: str) -> None:
        kernel = tile.kernel
        assert isinstance(kernel, ScatterKernel)
        old, new = operands(kernel.body[-1]) if kernel.accumulates else (None, kernel.result)
        tile.line(f"{tile.slot_type(0)} given[{_BATCH}];")
        with tile.block(unrolled("s", _BATCH)):
            tile.define("row", "rows[min_i32(next + s, listed - 1)]")
            tile.compute([new])
            tile.line(f"given[s] = {tile.known[new]};")
        with tile.block(f"{unrolled('s', _BATCH)} if (next + s < listed)"):
            with tile.block("if (places[next + s] != current)"):
                tile.line(put_back)
                tile.line("current = places[next + s];")
                if old is not None:
                    tile.line(f"held = {element};")
            tile.known |= {new: "given[s]"} | ({} if old is None else {old: "held"})
            tile.compute([kernel.result])
            tile.line(f"held = {tile.known[kernel.result]};")
