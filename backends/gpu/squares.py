"""The generator for map kernels that transpose: each thread turns a square over in its registers."""

from dataclasses import dataclass

from tandem.backends.gpu.tile import Tile, unrolled
from tandem.compiler.ir.kernel import Axis, Kernel, Load
from tandem.compiler.ir.symbolic import Size, ceil_div, product, vmax

_LEAST = 16


@dataclass(frozen=True)
class Squares:
    """Some loads run along another axis than the columns, which is here called *down*."""

    width: int
    down: int
    across: int
    """Threads each way."""
    together: int = 8
    """Neighbouring threads that differ in how far down they are."""

    @property
    def threads(self) -> int:
        return self.down * self.across

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def tiles(self, kernel: Kernel) -> Size:
        return product([*(axis.extent for axis in self._others(kernel)), *self._grid(kernel)])

    def _others(self, kernel: Kernel) -> list[Axis]:
        return [axis for axis in kernel.axes[:-1] if axis != crossing_axis(kernel)]

    def _grid(self, kernel: Kernel) -> tuple[Size, Size]:
        axis = crossing_axis(kernel)
        assert axis is not None
        return ceil_div(axis.extent, self.width * self.down), ceil_div(kernel.columns.extent, self.width * self.across)

    def write(self, tile: Tile) -> None:
        kernel, width, together = tile.kernel, self.width, self.together
        axis, (down, across) = crossing_axis(kernel), map(tile.size, self._grid(kernel))
        assert axis is not None
        own = f"thread / {together * self.across} * {together} + thread % {together}"
        tile.define("row0", f"(tile / {across} % {down} * {self.down} + {own}) * {width}")
        tile.define("column0", f"(tile % {across} * {self.across} + thread / {together} % {self.across}) * {width}")
        tile.unravel(f"tile / {across} / {down}", self._others(kernel))
        left = f"min_{tile.index}({tile.size(axis.extent)} - row0, {width})"
        for i, load in _crossing_loads(kernel, axis).items():
            source = tile.address(load.access, {axis: "row0", kernel.columns: "(column0 + e)"})
            count = f"(column0 + e < {tile.size(kernel.columns.extent)} ? {left} : 0)"
            tile.line(f"{tile.type_of(i)} v{i}[{width}][{width}];")
            with tile.block(unrolled("e", width)):
                tile.line(f"LOAD({width}, {tile.aligned(load.access, axis, width)}, v{i}[e], {source}, {count});")
            tile.known[i] = f"v{i}[e][s]"
        places = {axis: "row0 + s", kernel.columns: "column0"}
        tile.store_strips(width, width, places, (width * self.down, width * self.across))


def crossing_axis(kernel: Kernel) -> Axis | None:
    """The axis along which most of the loads run that do not run along the columns, if both are long enough."""
    long = [axis for axis in kernel.axes[:-1] if min(vmax(axis.extent), vmax(kernel.columns.extent)) >= _LEAST]
    best = max(long, key=lambda axis: len(_crossing_loads(kernel, axis)), default=None)
    return best if best is not None and _crossing_loads(kernel, best) else None


def _crossing_loads(kernel: Kernel, axis: Axis) -> dict[int, Load]:
    loads = (
        (i, x) for i, x in enumerate(kernel.body) if isinstance(x, Load) and not (x.access.lookup or x.access.bounds)
    )
    return {i: x for i, x in loads if x.access.stride(axis) == 1 and x.access.stride(kernel.columns) not in (0, 1)}
