"""The generator for scatter kernels.

Each element of the output belongs to one thread, which walks all the indices in order. No update is atomic, so a sum
has the same bits in every run.
"""

from dataclasses import dataclass

from tandem.backends.cstyle.tile import Tile
from tandem.compiler.kernel import Kernel
from tandem.compiler.symbolic import Size, ceil_div, product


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
