"""Scatter kernels, whose results have the same bits in every run.

Either each element of the output belongs to one thread, which takes the indices in order, or they use integer atomics.
"""

from dataclasses import dataclass

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import Apply, Kernel, ScatterKernel, operands
from tandem.compiler.ir.symbolic import Size, ceil_div, minimum, product
from tandem.compiler.tile import collectives, ir
from tandem.compiler.tile.body import Body, unravelled
from tandem.compiler.tile.builder import REGISTERS, Builder, Span, require_multiples
from tandem.compiler.tile.builders.pointwise import Pointwise
from tandem.compiler.tile.ir import Address, Less, Mask, Variable, coordinate

_BATCH = 8
"""Rows that a thread loads at once, so that their latencies overlap."""


@dataclass(frozen=True)
class UnorderedScatter(Pointwise):
    """The schedule of an atomic scatter, which is elementwise work that ends in an atomic."""

    def finish(self, b: Builder, body: Body) -> None:
        combined = b.kernel.body[-1]
        assert isinstance(combined, Apply)
        (value,), (address, _, valid) = body.evaluate(combined.operands[1]), body.locate(b.kernel.store)
        b.ops.append(ir.Atomic(combined.fn, address, value, (*valid, *body.valid(body.binding))))


@dataclass(frozen=True)
class OrderedScatter:
    """The schedule of a scatter with few indices.

    A tile walks all the indices, and applies those of its partition to a segment of the columns.
    """

    lanes: int
    """Threads side by side along the columns."""
    strips: int
    """Columns for each of them."""
    classes: int
    """The indices are partitioned among this many tiles, by their remainders."""

    def __post_init__(self) -> None:
        require_multiples(self, lanes=1, strips=1, classes=1)

    @property
    def threads(self) -> int:
        return self.lanes

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def tiles(self, kernel: Kernel) -> Size:
        return product(self._grid(kernel).values())

    def _grid(self, kernel: Kernel) -> dict[str, Size]:
        batches = product(axis.extent for axis in kernel.axes[:-2])
        segments = ceil_div(kernel.columns.extent, self.lanes * self.strips)
        return {"batch": batches, "segment": segments, "partition": self.classes}

    def _start(self, b: Builder) -> tuple[Body, Span, Size]:
        """Returns the body with its batch axes bound, the tile's columns, and its partition."""
        batch, segment, partition = b.unravel(b.tile, self._grid(b.kernel))
        body, length = Body(b, unravelled(b, batch, b.kernel.axes[:-2])), b.kernel.columns.extent
        origin = segment * self.lanes * self.strips
        if self.lanes == 1:
            return body, b.serial("j", origin, length, self.strips)[1], partition
        return body, Span.of(b.layout("j", (self.lanes, 1), (self.strips, REGISTERS)), origin, length), partition

    def _owns(self, index: Variable, partition: Size) -> Mask:
        remainder = index % self.classes
        return Less(-1, index), Less(remainder, partition + 1), Less(partition, remainder + 1)

    def build(self, b: Builder) -> None:
        kernel, (body, columns, partition) = b.kernel, self._start(b)
        assert kernel.store.indirect
        with b.loop("row", kernel.rows.extent) as position:
            row = body.at({kernel.rows: Span(position)})
            with b.when(*self._owns(row.checked(kernel.store.indirect), partition)):
                row.at({kernel.columns: columns}).store(kernel.stores)


@dataclass(frozen=True)
class CompactingScatter(OrderedScatter):
    """The schedule of a scatter with many indices.

    Each thread looks at one index, and stream compaction lists the tile's own in their order.

    The listed rows are loaded in batches, and an element stays in a register while the index stays the same.
    """

    def shared_bytes(self, kernel: Kernel) -> int:
        return 24 * self.lanes + 256

    def build(self, b: Builder) -> None:
        kernel, (body, columns, partition) = b.kernel, self._start(b)
        indirect, length = kernel.store.indirect, kernel.rows.extent
        assert indirect and isinstance(kernel, ScatterKernel)
        old, new = operands(kernel.body[-1]) if kernel.accumulates else (None, kernel.result)
        current = b.variable(b.mutable("current", -1, b.index_type), indirect.limit, least=-1)
        held = b.mutable("held", 0, kernel.slots[0], columns.position)
        offset = body.at({kernel.columns: columns}).size(kernel.store.offset) + current * indirect.stride
        element, exists = Address(ir.argument(0), (offset,)), (*columns.valid, Less(-1, current))
        rows, targets = (b.allocate(name, b.index_type, self.lanes) for name in ("rows", "targets"))
        with b.loop("block", ceil_div(length, self.lanes)) as block:
            lanes = b.layout("i", *collectives.across_threads(b, self.lanes))
            span = Span.of(lanes, block * self.lanes, length)
            index = body.at({kernel.rows: span}).checked(indirect)
            ours = (*span.valid, *self._owns(index, partition))
            ranks, total = collectives.scan(b, Fn.ADD, b.where(ours, b.constant(1, dtypes.int32), 0), lanes)
            place, listed = b.variable(ranks, self.lanes + 1) - 1, b.variable(total, self.lanes + 1)
            b.store(Address(rows, (place,)), b.index(span.position, b.index_type), ours)
            b.store(Address(targets, (place,)), index.tile, ours)
            with b.loop("batch", ceil_div(listed, _BATCH)) as batch:
                strips = b.layout("strip", (_BATCH, REGISTERS))
                entry = minimum(batch * _BATCH + coordinate(strips), listed - 1)
                row, wanted = (b.load(Address(buffer, (entry,))) for buffer in (rows, targets))
                (given,) = body.at({kernel.rows: Span(b.variable(row, length)), kernel.columns: columns}).evaluate(new)
                with b.unrolled(strips) as which, b.when(Less(batch * _BATCH + which[0], listed)):
                    target = b.extract(wanted, strips, which)
                    with b.when(Less(b.variable(b.cast(b.map(Fn.EQ, target, current.tile), dtypes.int32), 2), 1)):
                        b.store(element, held, exists)
                        b.assign(current.tile, target)
                        if old is not None:
                            b.assign(held, b.load(element, valid=exists))
                    update = Body(b, {})
                    update.tiles[new] = b.extract(given, strips, which)
                    if old is not None:
                        update.tiles[old] = held
                    b.assign(held, *update.evaluate(kernel.result))
        b.store(element, held, exists)
