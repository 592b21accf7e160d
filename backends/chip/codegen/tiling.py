"""The generators for map, row and scatter kernels: they cut the axes into tiles that fit a bank, and write the loops.

Tile sizes are expressions in the dynamic dimensions, worked out by the chip when the kernel starts.
"""

from collections.abc import Sequence
from dataclasses import replace

from tandem.backends.chip.codegen.ir import (
    Let,
    Pipeline,
    Range,
    Statement,
    Variable,
    nest,
    variable_for,
)
from tandem.backends.chip.codegen.tile_body import Geometry, TileBody, is_whole
from tandem.backends.chip.codegen.transfers import Side
from tandem.backends.chip.codegen.vector_expressions import op
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import LONGEST_CHAIN, Axis, Kernel, Reduction, ReductionKernel, ScatterKernel, operands
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, minimum, round_up, vmax, vmin
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Lane

_STREAMED_ROWS, _STREAMED_CHUNKS = 8, 16
"""So many long rows, or chunks of long columns, stream at a time, which hides the latency of adding to totals."""
_REDUCED_CHAIN = 1024
"""Terms that one accumulator may take in a 16-bit precision, whose own rounding is far coarser than that drift."""


def tile_kernel(kernel: Kernel, config: ChipConfig, capacity: int, precision: DType) -> list[Statement]:
    """`capacity` is how many 32-bit words a tile may hold: a power of two, and at least a block of the array."""
    tiler = _Tiler(kernel, config, capacity, precision)
    if isinstance(kernel, ScatterKernel):
        body = tiler.scatter(kernel)
    else:
        body = tiler.row(kernel) if isinstance(kernel, ReductionKernel) else tiler.map()
    return [*tiler.lets, *body]


class _Tiler:
    def __init__(self, kernel: Kernel, config: ChipConfig, capacity: int, precision: DType) -> None:
        self.kernel, self.config, self.capacity, self.precision = kernel, config, capacity, precision
        self.lanes = config.array
        self.square = 1 << (capacity.bit_length() - 1) // 2
        """The width of the squarest tile."""
        self.lets: list[Statement] = []
        self.chain = LONGEST_CHAIN if precision == dtypes.float32 else _REDUCED_CHAIN

    def side(self, axis: Axis, most: Size, *, chunks: bool = True) -> Side:
        """As much of an axis as there is, up to `most`."""
        unit = self.lanes if chunks else 1
        step = minimum(maximum(round_up(axis.extent, unit), unit), most)
        if not isinstance(step, int):
            variable = Variable(f"{axis.name}_step", min=max(vmin(step), unit), max=min(vmax(step), vmax(most)))
            self.lets.append(Let(variable, step))
            step = variable
        once = vmax(axis.extent) <= vmin(most)
        return Side(axis, step, axis.extent if once else variable_for(f"{axis.name}_tail", step))

    def outer_ranges(self, geometry: Geometry) -> list[Range]:
        tiled = (geometry.rows.axis, geometry.columns.axis)
        return [Range(axis, None, axis.extent, 1) for axis in self.kernel.axes if axis not in tiled]

    def geometry(
        self, rows: Axis, columns: Axis, widest: int, *, transposable: bool = False, tallest: int = 2**30
    ) -> Geometry:
        across = self.side(columns, widest)
        room = minimum(self.capacity // across.step, tallest)
        down = self.side(rows, room // self.lanes * self.lanes if transposable else room, chunks=transposable)
        return Geometry(down, across, self.capacity, self.config, transposable)

    def whole_tiles(self, body: TileBody) -> list[Statement]:
        geometry = body.geometry
        ranges = [*self.outer_ranges(geometry), geometry.rows.range, geometry.columns.range]
        return [Pipeline(ranges, body.front, body.work)]

    def crosswise_axis(self, among: Sequence[Axis]) -> Axis | None:
        """An axis along which some access is contiguous although it is strided along the columns."""
        strided = [a for a in self.kernel.accesses if a.stride(self.kernel.columns) not in (0, 1)]
        return next((axis for access in strided for axis in among if access.stride(axis) == 1), None)

    def longest(self, among: Sequence[Axis]) -> Axis:
        return max(reversed(among), key=lambda axis: vmax(axis.extent))

    def map(self) -> list[Statement]:
        *outer, columns = self.kernel.axes
        if (rows := self.crosswise_axis(outer)) is not None:
            geometry = self.geometry(rows, columns, self.square, transposable=True)
        else:
            geometry = self.geometry(self.longest(outer), columns, self.capacity)
        body = TileBody(self.kernel, geometry, self.precision)
        body.store_all()
        return self.whole_tiles(body)

    def scatter(self, kernel: ScatterKernel) -> list[Statement]:
        """A sum takes a row at a time, and each waits for the one before, since two may have one index."""
        geometry = self.geometry(kernel.rows, kernel.columns, self.capacity)
        if kernel.accumulates:
            geometry = replace(geometry, rows=Side(kernel.rows, 1, 1))
        body = TileBody(kernel, geometry, self.precision)
        body.store_all()
        ranges = [*self.outer_ranges(geometry), geometry.rows.range, geometry.columns.range]
        return list(nest(ranges, [*body.front, *body.back]))

    def row(self, kernel: ReductionKernel) -> list[Statement]:
        *outer, reduced = kernel.axes
        crosswise = self.crosswise_axis(outer)
        drifts = any(isinstance(x, Reduction) and x.drifts(reduced.extent, self.chain) for x in kernel.body)
        chain = self.chain if drifts else self.capacity
        if crosswise is not None and not any(access.stride(reduced) == 1 for access in kernel.loads):
            widest = min(max(self.square, _STREAMED_CHUNKS * self.lanes), self.capacity // self.lanes)
            return self.streamed(kernel, self.geometry(reduced, crosswise, widest, transposable=True, tallest=chain))
        if vmax(reduced.extent) > min(self.capacity, chain * self.lanes):
            widest = max(min(self.capacity // _STREAMED_ROWS, chain * self.lanes), self.lanes)
            return self.streamed(kernel, self.geometry(self.longest(outer), reduced, widest))
        body = TileBody(kernel, self.geometry(self.longest(outer), reduced, self.capacity), self.precision)
        body.store_all()
        ranges = [*self.outer_ranges(body.geometry), body.geometry.rows.range]
        return [Let(reduced, 0), Pipeline(ranges, body.front, body.work)]

    def streamed(self, kernel: ReductionKernel, geometry: Geometry) -> list[Statement]:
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
            statements.append(Pipeline([along.range], inner.front, inner.back))
            return inner

        terms = ceil_div(along.axis.extent, self.lanes) if along is geometry.columns else along.axis.extent
        for group in kernel.passes:
            partials = {i: outer.start_fold(i) for i in group}
            long = (i for i in group if isinstance(x := kernel.body[i], Reduction) and x.drifts(terms, self.chain))
            totals = {i: outer.start_fold(i) for i in long}
            inner = sweep([operands(kernel.body[i])[0] for i in group])
            for i, partial in partials.items():
                inner.fold(i, partial)
            for i, total in totals.items():
                inner.flush_sum(total, partials[i])
            outer.terms |= partials | {i: outer.hold(op(Lane.FADD, x, partials[i])) for i, x in totals.items()}
        if whole := [(value, access) for value, access in kernel.stores if is_whole(kernel, access)]:
            inner = sweep([value for value, _ in whole])
            for store in whole:
                inner.store(*store)
        for store in (store for store in kernel.stores if store not in whole):
            outer.store(*store)
        flush()
        return list(nest([*self.outer_ranges(geometry), across.range], statements))
