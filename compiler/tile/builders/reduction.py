"""Reduction kernels: along rows that are contiguous in memory, and along columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.kernel import Access, Kernel, Reduction, ReductionKernel, operands
from tandem.compiler.ir.symbolic import Size, ceil_div, is_multiple, product, vmax
from tandem.compiler.tile import collectives
from tandem.compiler.tile.body import Body, unravelled
from tandem.compiler.tile.builder import REGISTERS, Builder, Span, require_multiples
from tandem.compiler.tile.builders.pointwise import RowWise
from tandem.compiler.tile.ir import Layout, Mask, Tile, Unroll, capacity, dimensions_of, in_registers, without

_Stores: TypeAlias = list[tuple[int, Access]]
_BATCH = 8
"""Vectors of a long row that a thread loads at once, so that their latencies overlap."""
_COLUMN_BATCH = 4
"""Vectors that a thread of a column reduction loads at once."""
_SERIAL_BATCH = 2048
"""Elements of a long row that a CPU core takes at once. They stay in its first-level cache."""


class Accumulator:
    """A thread's running part of a reduction of so many `terms`. A long sum of floats is Kahan-compensated."""

    def __init__(self, b: Builder, fn: Fn, dtype: DType, over: Layout, terms: Size) -> None:
        self._b, self._fn, self._identity = b, fn, identity(fn, dtype)
        self._partial = b.mutable("partial", self._identity, dtype, over)
        self._total = b.mutable("total", 0, dtype, over) if Reduction(dtype, fn, 0).drifts(terms) else None

    def add(self, tile: Tile, valid: Mask = (), over: Layout = ()) -> None:
        b = self._b
        part = collectives.reduce(b, self._fn, b.where(valid, tile, self._identity), over)
        partial = b.map(self._fn, self._partial, part)
        if self._total:  # What the total cannot absorb stays in the partial sum.
            total = b.map(Fn.ADD, self._total, partial)
            lost = b.map(Fn.ADD, b.map(Fn.SUB, self._total, total), partial)
            partial = b.map(Fn.SELECT, b.map(Fn.EQ, b.map(Fn.SUB, total, total), 0), lost, 0)
            b.assign(self._total, total)
        b.assign(self._partial, partial)

    def result(self) -> Tile:
        return self._b.map(Fn.ADD, self._partial, self._total) if self._total else self._partial


@dataclass(frozen=True)
class RowReduce(RowWise):
    """The schedule of reductions along rows that are contiguous in memory.

    A tile is a few whole rows.

    With `strips`, a row must fit its threads' registers, and is read once. With 0 it may be of any length, and is
    streamed once for each pass.
    """

    def shared_bytes(self, kernel: Kernel) -> int:
        return 8 * self.threads if self.lanes > 1 else 0

    def tiles(self, kernel: Kernel) -> Size:
        return self.row_groups(kernel)

    def build(self, b: Builder) -> None:
        kernel = b.kernel
        assert isinstance(kernel, ReductionKernel)
        of_rows, of_elements = _split_stores(kernel)
        with self.each_row(b, b.tile) as row:
            lanes = self.lane_layout(b)
            _hoist(row, kernel)
            if self.strips:
                layout, span = self.columns(b, lanes, 0, self.strips)
                elements = row.at({kernel.columns: span})
                for group in kernel.passes:
                    for (i, x), tile in zip(*_operands(elements, kernel, group), strict=True):
                        masked = b.where(span.valid, tile, identity(x.fn, x.dtype))
                        row.tiles[i] = elements.tiles[i] = collectives.reduce(b, x.fn, masked, layout)
                elements.store(of_elements)
            else:
                for group in kernel.passes:
                    self._stream_pass(b, row, lanes, group)
                    _hoist(row, kernel)
                if of_elements:
                    for _, span in self._blocks(b, lanes, 1):
                        row.at({kernel.columns: span}).store(of_elements)
            row.store(of_rows)

    def _stream_pass(self, b: Builder, row: Body, lanes: Layout, group: Sequence[int]) -> None:
        kernel, threads = b.kernel, without(lanes, in_registers(lanes))
        over = dimensions_of(tuple(span.position for span in row.binding.values()), threads)
        terms = ceil_div(kernel.columns.extent, self.lanes)
        accumulators = {i: Accumulator(b, x.fn, x.dtype, over, terms) for i, x in _reductions(kernel, group)}
        for layout, span in self._blocks(b, lanes, _BATCH):
            for (i, _), tile in zip(*_operands(row.at({kernel.columns: span}), kernel, group), strict=True):
                accumulators[i].add(tile, span.valid, in_registers(layout))
        for i, x in _reductions(kernel, group):
            row.tiles[i] = collectives.reduce(b, x.fn, accumulators[i].result(), threads)

    def _blocks(self, b: Builder, lanes: Layout, batch: int) -> Iterator[tuple[Layout, Span]]:
        """Loops along the row: over whole batches with no mask, and then over single vectors."""
        length, step = b.kernel.columns.extent, capacity(lanes)
        if self.threads * self.width == 1:
            with b.loop("block", ceil_div(length, _SERIAL_BATCH)) as block:
                yield self.columns(b, lanes, block * _SERIAL_BATCH, _SERIAL_BATCH)
            return
        batches = length // (step * batch) if batch > 1 else 0
        if vmax(batches):
            with b.loop("batch", batches) as block:
                layout, span = self.columns(b, lanes, block * step * batch, batch)
                yield layout, Span(span.position)
        if batch == 1 or not is_multiple(length, step * batch):
            with b.loop("block", ceil_div(length, step), batches * batch, unroll=Unroll.PARTLY) as block:
                yield self.columns(b, lanes, block * step, 1)


@dataclass(frozen=True)
class ColumnReduce:
    """For a reduction whose results are neighbours in memory, as a bias's gradient and batch norm's statistics are.

    Each thread accumulates a vector of results, and the threads that share those combine them in shared memory.
    A reduction that needs another's result, as a variance needs the mean, reads the columns again.
    """

    width: int
    """Results in a vector."""
    across: int
    """Threads with different results."""
    along: int
    """Threads that share them."""

    def __post_init__(self) -> None:
        require_multiples(self, width=1, across=1, along=1)

    @property
    def threads(self) -> int:
        return self.across * self.along

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.threads * self.width * max(x.dtype.itemsize for x in kernel.body if isinstance(x, Reduction))

    def tiles(self, kernel: Kernel) -> Size:
        return product(x.extent for x in kernel.axes[:-2]) * self._groups(kernel)

    def _groups(self, kernel: Kernel) -> Size:
        return ceil_div(kernel.rows.extent, self.across * self.width)

    def build(self, b: Builder) -> None:
        kernel, results, step = b.kernel, self.across * self.width, self.along * _COLUMN_BATCH
        assert isinstance(kernel, ReductionKernel)
        passes, (of_rows, of_elements), length = kernel.passes, _split_stores(kernel), kernel.columns.extent
        batches = product(x.extent for x in kernel.axes[:-2])
        batch, first = b.unravel(b.tile, {"batch": batches, "group": self._groups(kernel)})
        outer = Body(b, unravelled(b, batch, kernel.axes[:-2]))
        lanes, strips = b.layout("j", (self.along, self.across)), b.layout("strip", (_COLUMN_BATCH, REGISTERS))
        rows = b.layout("i", (self.width, REGISTERS), (self.across, 1))
        row = outer.at({kernel.rows: Span.of(rows, first * results, kernel.rows.extent)})
        parts, (_, spread) = b.layout("part", (self.along, REGISTERS)), b.blocked(1, results, 1, self.threads)
        terms, totals = ceil_div(length, self.along), dict[int, Tile]()
        for number, group in enumerate(passes):
            _hoist(row, kernel, _needed_by(kernel, group))
            reductions = _reductions(kernel, group)
            accumulators = {i: Accumulator(b, x.fn, x.dtype, (*lanes, *rows), terms) for i, x in reductions}
            with b.loop("block", ceil_div(length, step)) as block:
                span = Span.of((*lanes, *strips), block * step, length)
                elements = row.at({kernel.columns: span})
                for (i, _), tile in zip(*_operands(elements, kernel, group), strict=True):
                    accumulators[i].add(tile, span.valid, strips)
                if group is passes[-1]:  # An output may lie over an input that every pass reads.
                    elements.store(of_elements)
            needed_later = _needed_by(kernel, [i for later in passes[number + 1 :] for i in later])
            for i, x in reductions:
                gathered = collectives.convert(b, accumulators[i].result(), [lanes, rows], [parts, spread])
                totals[i] = collectives.reduce(b, x.fn, gathered, parts)
                if i in needed_later:
                    row.tiles[i] = collectives.convert(b, totals[i], [spread], [rows])
        row = outer.at({kernel.rows: Span.of(spread, first * results, kernel.rows.extent)})
        row.tiles |= totals
        row.store(of_rows)


def column_itemsizes(kernel: ReductionKernel) -> list[int]:
    """Returns the size of an element for each load that a column reduction would make contiguous.

    It returns none if the kernel stores anything that varies along the columns and depends on a reduction.
    """
    needed = kernel.needed(i for i, _ in _split_stores(kernel)[1])
    if any(isinstance(kernel.body[i], Reduction) for i in needed):
        return []
    loads = (x for x in kernel.loads if x.stride(kernel.rows) == 1 and x.stride(kernel.columns) != 0)
    return [kernel.slots[x.slot].itemsize for x in loads]


def _split_stores(kernel: Kernel) -> tuple[_Stores, _Stores]:
    """Returns the stores of one element for each row, and those of whole rows."""
    of_rows = [
        x for x in kernel.stores if x[1].stride(kernel.columns) == 0 and kernel.columns not in kernel.varies[x[0]]
    ]
    return of_rows, [x for x in kernel.stores if x not in of_rows]


def _reductions(kernel: Kernel, group: Sequence[int]) -> list[tuple[int, Reduction]]:
    return [(i, x) for i in group if isinstance(x := kernel.body[i], Reduction)]


def _operands(body: Body, kernel: Kernel, group: Sequence[int]) -> tuple[list[tuple[int, Reduction]], list[Tile]]:
    reductions = _reductions(kernel, group)
    return reductions, body.evaluate(*(x.operand for _, x in reductions))


def _needed_by(kernel: Kernel, group: Sequence[int]) -> list[int]:
    return kernel.needed(x.operand for _, x in _reductions(kernel, group))


def _hoist(row: Body, kernel: Kernel, wanted: Sequence[int] | None = None) -> None:
    """Evaluates the values that are the same along a row and that need no reduction which is still to come."""
    ready: set[int] = set(row.tiles)
    for i in range(len(kernel.body)) if wanted is None else wanted:
        value = kernel.body[i]
        is_invariant = not isinstance(value, Reduction) and kernel.columns not in kernel.varies[i]
        if is_invariant and ready.issuperset(operands(value)):
            ready.add(i)
    row.evaluate(*ready)
