"""Scan kernels: a block streams along a row, or along one segment of it, and carries the total from step to step."""

from dataclasses import dataclass

from tandem.compiler.ir.elementwise import identity
from tandem.compiler.ir.kernel import Kernel, ScanKernel
from tandem.compiler.ir.symbolic import Size, ceil_div, vmax
from tandem.compiler.tile import collectives
from tandem.compiler.tile.builder import REGISTERS, Builder, Span, require_multiples
from tandem.compiler.tile.builders.pointwise import RowWise
from tandem.compiler.tile.builders.reduction import Accumulator
from tandem.compiler.tile.ir import Less, capacity, dimensions_of


@dataclass(frozen=True)
class RowScan(RowWise):
    """The schedule of a prefix scan along rows.

    A step takes `width * lanes * strips` elements of each of the tile's rows.
    """

    by_columns: bool = False
    """Whether neighbouring threads take neighbouring rows, as they should if those are neighbours in memory."""

    def __post_init__(self) -> None:
        require_multiples(self, width=1, lanes=1, rows=1, rounds=1, strips=1)

    @property
    def row_stride(self) -> int:
        return 1 if self.by_columns else self.lanes

    def shared_bytes(self, kernel: Kernel) -> int:
        return 8 * self.threads * self.strips if self.lanes > 1 else 0

    def tiles(self, kernel: Kernel) -> Size:
        return self.row_groups(kernel) * self._segments(kernel)

    def _segments(self, kernel: Kernel) -> Size:
        assert isinstance(kernel, ScanKernel)
        return ceil_div(kernel.columns.extent, kernel.prefix[1].segment) if kernel.prefix[1].segment else 1

    def build(self, b: Builder) -> None:
        kernel = b.kernel
        assert isinstance(kernel, ScanKernel)
        (value, prefix), length = kernel.prefix, kernel.columns.extent
        group, segment = b.unravel(b.tile, {"group": self.row_groups(kernel), "segment": self._segments(kernel)})
        with self.each_row(b, group) as row:
            vector = (b.dimension("e", self.width, innermost=True),) if self.width > 1 else ()
            lanes = b.layout("lane", *collectives.across_threads(b, self.lanes, self.rows if self.by_columns else 1))
            layout = (*vector, *lanes, *b.layout("strip", (self.strips, REGISTERS)))
            size, origin = capacity(layout), segment * prefix.segment
            steps = ceil_div(prefix.segment or length, size)
            rows = dimensions_of(tuple(span.position for span in row.binding.values()))
            carry = Accumulator(b, prefix.fn, prefix.dtype, rows, terms=steps) if vmax(steps) > 1 else None
            with b.loop("step", steps) as step:
                span = Span.of(layout, origin + step * size, length)
                if prefix.segment % size:
                    span = Span(span.position, (*span.valid, Less(span.position - origin, prefix.segment)))
                elements = row.at({kernel.columns: span})
                terms = b.where(span.valid, elements.evaluate(prefix.operand)[0], identity(prefix.fn, prefix.dtype))
                running, total = collectives.scan(b, prefix.fn, terms, layout)
                elements.tiles[value] = b.map(prefix.fn, carry.result(), running) if carry else running
                elements.store(kernel.stores)
                if carry:
                    carry.add(total)
