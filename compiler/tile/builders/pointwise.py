"""Pointwise kernels: along rows, or as a tiled transpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tandem.compiler.ir.kernel import Axis, Kernel
from tandem.compiler.ir.symbolic import Size, ceil_div, minimum, product, vmax
from tandem.compiler.tile.body import Body, unravelled
from tandem.compiler.tile.builder import REGISTERS, Builder, Span, require_multiples
from tandem.compiler.tile.collectives import across_threads
from tandem.compiler.tile.ir import Layout, Less, coordinate

_LEAST_TRANSPOSED = 16
"""With a shorter axis than this, a tiled transpose would leave most of its threads idle."""


@dataclass(frozen=True)
class RowWise:
    """The base of schedules in which threads run along the rows of a kernel."""

    width: int
    """Neighbouring columns that a thread moves as one vector."""
    lanes: int
    """Threads that share a row."""
    rows: int
    """Rows side by side in a tile."""
    rounds: int = 1
    """Rows that a thread takes one after another."""
    strips: int = 0
    """Vectors of a row that each thread holds."""

    def __post_init__(self) -> None:
        require_multiples(self, width=1, lanes=1, rows=1, rounds=1)

    @property
    def threads(self) -> int:
        return self.lanes * self.rows

    @property
    def row_stride(self) -> int:
        """The distance between the threads of neighbouring rows."""
        return self.lanes

    def row_groups(self, kernel: Kernel) -> Size:
        return ceil_div(_row_count(kernel), self.rows * self.rounds)

    @contextmanager
    def each_row(self, b: Builder, group: Size) -> Iterator[Body]:
        """Yields the body with every axis but the columns bound."""
        count, first = _row_count(b.kernel), group * self.rows * self.rounds
        rows = b.layout("i", (self.rows, self.row_stride))
        rounds = self.rounds if rows or self.rounds == 1 else minimum(count - first, self.rounds)
        with b.loop("round", rounds) as turn:
            wanted = first + turn * self.rows + coordinate(rows)
            flat = b.let("flat", wanted, self.row_groups(b.kernel) * self.rows * self.rounds)
            yield Body(b, unravelled(b, flat, b.kernel.axes[:-1], (Less(flat, count),) if rows else ()))

    def lane_layout(self, b: Builder) -> Layout:
        """Returns the layout of one vector for each of a row's threads."""
        vector = (b.dimension("e", self.width, innermost=True),) if self.width > 1 else ()
        return *vector, *b.layout("lane", *across_threads(b, self.lanes))

    def columns(self, b: Builder, lanes: Layout, origin: Size, strips: int) -> tuple[Layout, Span]:
        """Lays `strips` vectors for each thread out along the row, from `origin` on."""
        length = b.kernel.columns.extent
        if self.threads * self.width == 1:
            return b.serial("j", origin, length, strips)
        layout = (*lanes, *b.layout("strip", (strips, REGISTERS)))
        return layout, Span.of(layout, origin, length)


@dataclass(frozen=True)
class Pointwise(RowWise):
    """The schedule of elementwise work along rows.

    A tile is a few rows, or a segment of each. Longer rows are cut into several tiles, or with no `strips` streamed.
    """

    strips: int = 1

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def tiles(self, kernel: Kernel) -> Size:
        return self.row_groups(kernel) * (self._segments(kernel) if self.strips else 1)

    def _segments(self, kernel: Kernel) -> Size:
        return ceil_div(kernel.columns.extent, self.width * self.lanes * (self.strips or 1))

    def build(self, b: Builder) -> None:
        kernel, strips = b.kernel, self.strips or 1
        apart, streamed = (self._segments(kernel), 1) if self.strips else (1, self._segments(kernel))
        group, segment = b.unravel(b.tile, {"group": self.row_groups(kernel), "segment": apart})
        with self.each_row(b, group) as row, b.loop("step", streamed) as step:
            origin = (segment + step) * self.width * self.lanes * strips
            _, columns = self.columns(b, self.lane_layout(b), origin, strips)
            self.finish(b, row.at({kernel.columns: columns}))

    def finish(self, b: Builder, body: Body) -> None:
        body.store(b.kernel.stores)


@dataclass(frozen=True)
class TiledTranspose:
    """The schedule of elementwise work whose loads and stores are contiguous along different axes.

    Each thread holds a square, which it loads along one axis and stores along the other.
    """

    width: int
    """The side of that square."""
    down: int
    """Threads along the axis that the loads are contiguous in."""
    across: int
    """Threads along the columns."""
    together: int = 8
    """Neighbouring threads that differ only along the first of those."""

    def __post_init__(self) -> None:
        require_multiples(self, width=1, across=1, together=1)
        require_multiples(self, down=self.together)

    @property
    def threads(self) -> int:
        return self.down * self.across

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def tiles(self, kernel: Kernel) -> Size:
        return product(self._grid(kernel).values())

    def _grid(self, kernel: Kernel) -> dict[Axis, Size]:
        down = transposed_axis(kernel)
        assert down is not None
        others = {axis: axis.extent for axis in kernel.axes[:-1] if axis != down}
        sides = {down: self.down, kernel.columns: self.across}
        return others | {axis: ceil_div(axis.extent, self.width * threads) for axis, threads in sides.items()}

    def build(self, b: Builder) -> None:
        grid, vector = self._grid(b.kernel), (self.width, REGISTERS)
        indices = dict(zip(grid, b.unravel(b.tile, {axis.name: n for axis, n in grid.items()}), strict=True))
        binding = {axis: Span(index) for axis, index in indices.items()}
        *_, down, across = grid
        rows = b.layout("i", vector, (self.together, 1), (self.down // self.together, self.together * self.across))
        columns = b.layout("j", vector, (self.across, self.together))
        binding[down] = Span.of(rows, indices[down] * self.width * self.down, down.extent)
        binding[across] = Span.of(columns, indices[across] * self.width * self.across, across.extent)
        Body(b, binding).store(b.kernel.stores)


def transposed_axis(kernel: Kernel) -> Axis | None:
    """Returns the axis along which most of the accesses run that are strided along the columns, if both are long."""

    def crossing(axis: Axis) -> int:
        plain = (x for x in kernel.accesses if not (x.indirect or x.bounds))
        return sum(x.stride(axis) == 1 and x.stride(kernel.columns) not in (0, 1) for x in plain)

    long = [x for x in kernel.axes[:-1] if min(vmax(x.extent), vmax(kernel.columns.extent)) >= _LEAST_TRANSPOSED]
    best = max(long, key=crossing, default=None)
    return best if best is not None and crossing(best) else None


def _row_count(kernel: Kernel) -> Size:
    return product(axis.extent for axis in kernel.axes[:-1])
