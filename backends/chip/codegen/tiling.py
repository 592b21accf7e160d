"""The generators for pointwise, reduction and scatter kernels: they cut the axes into tiles and write the loops.

A tile fits one bank. Its sizes are expressions in the dynamic dimensions, which the chip evaluates when the kernel
starts.
"""

from collections.abc import Sequence
from dataclasses import replace

from tandem.backends.chip.codegen.ir import (
    Let,
    LoopRange,
    PipelinedLoop,
    Statement,
    Variable,
    nest,
    variable_for,
)
from tandem.backends.chip.codegen.tile_body import TileBody, TileGeometry, stores_whole_tile
from tandem.backends.chip.codegen.transfers import TileAxis
from tandem.backends.chip.codegen.vector_expressions import op
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import (
    LONGEST_CHAIN,
    Axis,
    Kernel,
    PointwiseKernel,
    Reduction,
    ReductionKernel,
    ScatterKernel,
    operands,
)
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, minimum, product, round_up, vmax, vmin
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Lane

_STREAMED_ROWS, _STREAMED_CHUNKS = 8, 16
"""A long reduction takes this many rows, or chunks of columns, at a time, to hide the accumulators' latency."""
_PIPELINED_TILES, _LEAST_STEPS = 8, 128
"""A small pointwise kernel still has about so many tiles, of so many chunks, for its transfers to overlap its work."""
_REDUCED_CHAIN = 1024
"""One accumulator may take this many terms in a 16-bit precision, whose own rounding is far coarser than theirs."""


def tile_kernel(kernel: Kernel, config: ChipConfig, capacity: int, precision: DType) -> list[Statement]:
    """Tiles a kernel. A tile holds `capacity` 32-bit words: a power of two, and at least one block of the array."""
    if isinstance(kernel, PointwiseKernel):
        share = vmax(product(axis.extent for axis in kernel.axes)) // _PIPELINED_TILES
        capacity = min(capacity, max(1 << share.bit_length(), _LEAST_STEPS * config.array, config.array**2))
    tiler = _Tiler(kernel, config, capacity, precision)
    if isinstance(kernel, ScatterKernel):
        body = tiler.scatter(kernel)
    elif isinstance(kernel, ReductionKernel):
        body = tiler.reduction(kernel)
    else:
        body = tiler.pointwise()
    return [*tiler.lets, *body]


class _Tiler:
    def __init__(self, kernel: Kernel, config: ChipConfig, capacity: int, precision: DType) -> None:
        self.kernel, self.config, self.capacity, self.precision = kernel, config, capacity, precision
        self.lanes = config.array
        self.square = 1 << (capacity.bit_length() - 1) // 2
        """This is the width of the most nearly square tile."""
        self.lets: list[Statement] = []
        self.chain = LONGEST_CHAIN if precision == dtypes.float32 else _REDUCED_CHAIN

    def tile_axis(self, axis: Axis, most: Size, *, chunks: bool = True) -> TileAxis:
        """Tiles an axis with a step of its whole extent, but at most `most`."""
        unit = self.lanes if chunks else 1
        step = minimum(maximum(round_up(axis.extent, unit), unit), most)
        if not isinstance(step, int):
            variable = Variable(f"{axis.name}_step", min=max(vmin(step), unit), max=min(vmax(step), vmax(most)))
            self.lets.append(Let(variable, step))
            step = variable
        once = vmax(axis.extent) <= vmin(most)
        return TileAxis(axis, step, axis.extent if once else variable_for(f"{axis.name}_tail", step))

    def outer_ranges(self, geometry: TileGeometry) -> list[LoopRange]:
        tiled = (geometry.rows.axis, geometry.columns.axis)
        return [LoopRange(axis, None, axis.extent, 1) for axis in self.kernel.axes if axis not in tiled]

    def geometry(
        self, rows: Axis, columns: Axis, widest: int, *, transposable: bool = False, tallest: int = 2**30
    ) -> TileGeometry:
        across = self.tile_axis(columns, widest)
        room = minimum(self.capacity // across.step, tallest)
        down = self.tile_axis(rows, room // self.lanes * self.lanes if transposable else room, chunks=transposable)
        return TileGeometry(down, across, self.capacity, self.config, transposable)

    def whole_tiles(self, body: TileBody) -> list[Statement]:
        geometry = body.geometry
        ranges = [*self.outer_ranges(geometry), geometry.rows.range, geometry.columns.range]
        return [PipelinedLoop(ranges, body.front, body.work)]

    def transposed_axis(self, among: Sequence[Axis]) -> Axis | None:
        """Finds an axis along which some access is contiguous although it is strided along the columns."""
        strided = [a for a in self.kernel.accesses if a.stride(self.kernel.columns) not in (0, 1)]
        return next((axis for access in strided for axis in among if access.stride(axis) == 1), None)

    def longest(self, among: Sequence[Axis]) -> Axis:
        return max(reversed(among), key=lambda axis: vmax(axis.extent))

    def pointwise(self) -> list[Statement]:
        *outer, columns = self.kernel.axes
        if (rows := self.transposed_axis(outer)) is not None:
            geometry = self.geometry(rows, columns, self.square, transposable=True)
        else:
            geometry = self.geometry(self.longest(outer), columns, self.capacity)
        body = TileBody(self.kernel, geometry, self.precision)
        body.store_all()
        return self.whole_tiles(body)

    def scatter(self, kernel: ScatterKernel) -> list[Statement]:
        """A scatter-add takes one row at a time, each after the one before, since two may have the same index."""
        geometry = self.geometry(kernel.rows, kernel.columns, self.capacity)
        if kernel.accumulates:
            geometry = replace(geometry, rows=TileAxis(kernel.rows, 1, 1))
        body = TileBody(kernel, geometry, self.precision)
        body.store_all()
        ranges = [*self.outer_ranges(geometry), geometry.rows.range, geometry.columns.range]
        return list(nest(ranges, [*body.front, *body.back]))

    def reduction(self, kernel: ReductionKernel) -> list[Statement]:
        *outer, reduced = kernel.axes
        transposed = self.transposed_axis(outer)
        drifts = any(isinstance(x, Reduction) and x.drifts(reduced.extent, self.chain) for x in kernel.body)
        chain = self.chain if drifts else self.capacity
        if transposed is not None and not any(access.stride(reduced) == 1 for access in kernel.loads):
            widest = min(max(self.square, _STREAMED_CHUNKS * self.lanes), self.capacity // self.lanes)
            return self.looped_reduction(
                kernel, self.geometry(reduced, transposed, widest, transposable=True, tallest=chain)
            )
        if vmax(reduced.extent) > min(self.capacity, chain * self.lanes):
            widest = max(min(self.capacity // _STREAMED_ROWS, chain * self.lanes), self.lanes)
            return self.looped_reduction(kernel, self.geometry(self.longest(outer), reduced, widest))
        body = TileBody(kernel, self.geometry(self.longest(outer), reduced, self.capacity), self.precision)
        body.store_all()
        ranges = [*self.outer_ranges(body.geometry), body.geometry.rows.range]
        return [Let(reduced, 0), PipelinedLoop(ranges, body.front, body.work)]

    def looped_reduction(self, kernel: ReductionKernel, geometry: TileGeometry) -> list[Statement]:
        """Reduces rows of any length, with a loop along them for each group of reductions and one more to store."""
        along, across = sorted(
            (geometry.rows, geometry.columns), key=lambda tile_axis: tile_axis.axis != kernel.columns
        )
        outer = TileBody(kernel, geometry, self.precision)
        statements: list[Statement] = []

        def flush() -> None:
            statements.extend([*outer.front, *outer.back])
            outer.front, outer.back = [], []

        def loop_for(targets: Sequence[int]) -> TileBody:
            for i in kernel.needed(targets, outer.terms):
                if kernel.columns not in kernel.varies[i]:
                    outer.materialize(outer.term(i))
            flush()
            inner = outer.nested()
            statements.append(PipelinedLoop([along.range], inner.front, inner.back))
            return inner

        terms = ceil_div(along.axis.extent, self.lanes) if along is geometry.columns else along.axis.extent
        for group in kernel.passes:
            partials = {i: outer.start_reduction(i) for i in group}
            long = (i for i in group if isinstance(x := kernel.body[i], Reduction) and x.drifts(terms, self.chain))
            totals = {i: outer.start_reduction(i) for i in long}
            inner = loop_for([operands(kernel.body[i])[0] for i in group])
            for i, partial in partials.items():
                inner.accumulate(i, partial)
            for i, total in totals.items():
                inner.compensated_add(total, partials[i])
            outer.terms |= partials | {i: outer.materialize(op(Lane.FADD, x, partials[i])) for i, x in totals.items()}
        if whole := [(value, access) for value, access in kernel.stores if stores_whole_tile(kernel, access)]:
            inner = loop_for([value for value, _ in whole])
            for store in whole:
                inner.store(*store)
        for store in (store for store in kernel.stores if store not in whole):
            outer.store(*store)
        flush()
        return list(nest([*self.outer_ranges(geometry), across.range], statements))
