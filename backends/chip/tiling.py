"""One generator for each family of kernel: it cuts the axes into tiles that fit a bank, and writes the loops over them.

Tile sizes are expressions in the dynamic dimensions, worked out by the chip when the kernel starts. A binary for a
range of shapes therefore uses the same tiles, at each shape, as one compiled for that shape alone.
"""

from collections.abc import Sequence
from dataclasses import replace

from tandem.backends.chip.ir import (
    Let,
    Op,
    Pipeline,
    Range,
    Statement,
    Tile,
    Use,
    Variable,
    When,
    nest,
    variable_for,
)
from tandem.backends.chip.pipelining import double_buffered
from tandem.backends.chip.recipes import FORMATS
from tandem.backends.chip.terms import Held, Spread, constant
from tandem.backends.chip.tile_body import Geometry, Side, TileBody, address_of, block_transfer
from tandem.compiler.dtypes import DType
from tandem.compiler.kernel import Access, Axis, ContractionKernel, Kernel, RowKernel, ScatterKernel, operands
from tandem.compiler.symbolic import Size, highest, lowest, maximum, minimum, round_up
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Format, Lane, Opcode, Sticky

_STREAMED_ROWS = 8
"""Long rows stream this many at a time, which hides the latency of adding to their totals."""


def tile_kernel(kernel: Kernel, config: ChipConfig, capacity: int, precision: DType) -> list[Statement]:
    """`capacity` is how many 32-bit words a tile may hold: a power of two, and at least a block of the array."""
    tiler = _Tiler(kernel, config, capacity, precision)
    if isinstance(kernel, ContractionKernel):
        body = tiler.contraction(kernel)
    elif isinstance(kernel, ScatterKernel):
        body = tiler.scatter(kernel)
    else:
        body = tiler.row(kernel) if isinstance(kernel, RowKernel) else tiler.map()
    return [*tiler.lets, *body]


class _Tiler:
    def __init__(self, kernel: Kernel, config: ChipConfig, capacity: int, precision: DType) -> None:
        self.kernel, self.config, self.capacity, self.precision = kernel, config, capacity, precision
        self.lanes = config.array
        self.square = 1 << (capacity.bit_length() - 1) // 2
        """The width of the squarest tile."""
        self.lets: list[Statement] = []

    def side(self, axis: Axis, most: Size, *, chunks: bool = True) -> Side:
        """As much of an axis as there is, up to `most`."""
        unit = self.lanes if chunks else 1
        step = minimum(maximum(round_up(axis.extent, unit), unit), most)
        if not isinstance(step, int):
            variable = Variable(f"{axis.name}_step", min=max(lowest(step), unit), max=min(highest(step), highest(most)))
            self.lets.append(Let(variable, step))
            step = variable
        once = highest(axis.extent) <= lowest(most)
        return Side(axis, step, axis.extent if once else variable_for(f"{axis.name}_tail", step))

    def ranges(self, *sides: Side) -> list[Range]:
        return [Range(s.axis, s.count if isinstance(s.count, Variable) else None, s.axis.extent, s.step) for s in sides]

    def outer_ranges(self, geometry: Geometry) -> list[Range]:
        tiled = (geometry.rows.axis, geometry.columns.axis)
        return [Range(axis, None, axis.extent, 1) for axis in self.kernel.axes if axis not in tiled]

    def geometry(self, rows: Axis, columns: Axis, widest: int, *, transposable: bool = False) -> Geometry:
        across = self.side(columns, widest)
        room = self.capacity // across.step
        down = self.side(rows, room // self.lanes * self.lanes if transposable else room, chunks=transposable)
        return Geometry(down, across, self.capacity, self.lanes, transposable)

    def whole_tiles(self, body: TileBody) -> list[Statement]:
        geometry = body.geometry
        ranges = [*self.outer_ranges(geometry), *self.ranges(geometry.rows, geometry.columns)]
        return [Pipeline(ranges, body.front, body.back)]

    def crosswise_axis(self, among: Sequence[Axis]) -> Axis | None:
        """An axis along which some access is contiguous although it is strided along the columns."""
        strided = [a for a in (self.kernel.store, *self.kernel.loads) if a.stride(self.kernel.columns) not in (0, 1)]
        return next((axis for access in strided for axis in among if access.stride(axis) == 1), None)

    def longest(self, among: Sequence[Axis]) -> Axis:
        return max(reversed(among), key=lambda axis: highest(axis.extent))

    def map(self) -> list[Statement]:
        *outer, columns = self.kernel.axes
        if (rows := self.crosswise_axis(outer)) is not None:
            geometry = self.geometry(rows, columns, self.square, transposable=True)
        else:
            geometry = self.geometry(self.longest(outer), columns, self.capacity)
        body = TileBody(self.kernel, geometry, self.precision)
        body.store()
        return self.whole_tiles(body)

    def scatter(self, kernel: ScatterKernel) -> list[Statement]:
        """A sum takes a row at a time, and each waits for the one before, since two may have one index."""
        geometry = self.geometry(kernel.rows, kernel.columns, self.capacity)
        if kernel.accumulates:
            geometry = replace(geometry, rows=Side(kernel.rows, 1, 1))
        body = TileBody(kernel, geometry, self.precision)
        body.store()
        ranges = [*self.outer_ranges(geometry), *self.ranges(geometry.rows, geometry.columns)]
        return list(nest(ranges, [*body.front, *body.back]))

    def row(self, kernel: RowKernel) -> list[Statement]:
        *outer, reduced = kernel.axes
        crosswise = self.crosswise_axis(outer)
        if crosswise is not None and not any(access.stride(reduced) == 1 for access in kernel.loads):
            return self.streamed(kernel, self.geometry(reduced, crosswise, self.square, transposable=True))
        if highest(reduced.extent) > self.capacity:
            widest = max(self.capacity // _STREAMED_ROWS, self.lanes)
            return self.streamed(kernel, self.geometry(self.longest(outer), reduced, widest))
        body = TileBody(kernel, self.geometry(self.longest(outer), reduced, self.capacity), self.precision)
        body.store(whole=kernel.stores_columns)
        ranges = [*self.outer_ranges(body.geometry), *self.ranges(body.geometry.rows)]
        return [Let(reduced, 0), Pipeline(ranges, body.front, body.back)]

    def streamed(self, kernel: RowKernel, geometry: Geometry) -> list[Statement]:
        """Rows of any length: a loop along them for each group of folds, and one more to store."""
        along, across = sorted((geometry.rows, geometry.columns), key=lambda side: side.axis != kernel.columns)
        outer = TileBody(kernel, geometry, self.precision)
        statements: list[Statement] = []

        def flush() -> None:
            statements.extend([*outer.front, *outer.back])
            outer.front, outer.back = [], []

        def sweep(targets: Sequence[int]) -> TileBody:
            for i in kernel.needed(targets, outer.terms):
                if kernel.columns not in kernel.varies[i]:
                    outer.hold(outer.term(i))
            flush()
            inner = outer.nested()
            statements.append(Pipeline(self.ranges(along), inner.front, inner.back))
            return inner

        for group in kernel.passes:
            totals = {i: outer.start_fold(i) for i in group}
            inner = sweep([operands(kernel.body[i])[0] for i in group])
            for i, total in totals.items():
                inner.fold(i, total)
            outer.terms |= totals
        if kernel.stores_columns:
            sweep([kernel.result]).store()
        else:
            outer.store(whole=False)
            flush()
        return list(nest([*self.outer_ranges(geometry), *self.ranges(across)], statements))

    def contraction(self, kernel: ContractionKernel) -> list[Statement]:
        geometry = self.geometry(kernel.rows, kernel.columns, self.square, transposable=True)
        rows, columns, format = geometry.rows, geometry.columns, FORMATS[kernel.operand_type]
        elements = 4 * self.capacity // format.size
        depth = self.side(kernel.depth, elements // maximum(rows.step, columns.step) // self.lanes * self.lanes)

        def operand(access: Access, first: Side, second: Side) -> tuple[Op, Use, Size, bool]:
            """An operand is loaded the way it lies in memory, and the array is told which way that is."""
            if transposed := not access.is_contiguous(second.axis):
                first, second = second, first
            tile = Tile(format, min(highest(first.step * second.step), elements) * format.size)
            address, stride = address_of(kernel, access), access.stride(first.axis)
            load = block_transfer(Opcode.LOAD, tile, address, first.count, second.count, stride, second.step)
            return load, Use(tile), second.step, transposed

        load_a, a, a_pitch, a_transposed = operand(kernel.lhs, rows, depth)
        load_b, b, b_pitch, b_transposed = operand(kernel.rhs, depth, columns)
        sums, extent = Use(geometry.tile(Spread.BOTH, Format.W32)), geometry.extent(Spread.BOTH)
        fields = {"to": sums, "a": a, "b": b, **extent, "depth": depth.count, "accumulate": kernel.depth}
        multiply = Op(
            Opcode.MATMUL,
            fields | {"a_transposed": a_transposed, "b_transposed": b_transposed},
            {Sticky.TO_PITCH: columns.step, Sticky.A_PITCH: a_pitch, Sticky.B_PITCH: b_pitch},
        )
        phase, steps = double_buffered("operands", [load_a, load_b, multiply], {a.tile, b.tile}, self.config)
        self.lets.append(Let(phase, 0))
        body = TileBody(kernel, geometry, self.precision)
        body.front += nest(self.ranges(depth), [*steps, Let(phase, self.config.bank_bytes - phase)])
        if lowest(kernel.depth.extent) == 0:
            clear = body.tile_op(Opcode.VECTOR, {"function": Lane.MOVE, "to": sums, "a": constant(0), **extent})
            body.front.append(When(1 - kernel.depth.extent, [clear]))
        body.terms[kernel.product] = Held(sums.tile, Spread.BOTH)
        body.store()
        return self.whole_tiles(body)
