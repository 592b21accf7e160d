"""Matmuls with few rows or columns, which one warp runs alone, straight from memory to registers.

An element of such a matmul has few uses, so the time goes in waiting for it. `gemv_schedule` is the cost model.
"""

from dataclasses import dataclass
from itertools import product as combinations

import numpy as np

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.kernel import Access, Axis, Kernel, MatmulKernel
from tandem.compiler.ir.symbolic import ceil_div, is_multiple, product, vmax
from tandem.compiler.tile import collectives, dots, ir
from tandem.compiler.tile.builder import REGISTERS, Builder, Digit, Span
from tandem.compiler.tile.builders.gemm import Gemm, Operand, operand, operand_values
from tandem.compiler.tile.dots import WARP


@dataclass(frozen=True)
class Gemv(Gemm):
    """A matrix-vector schedule, in which a tile is one warp.

    The lanes share out M, N and K. Those that differ in K add up their accumulators at the end.
    """

    depth: int
    """The K of one iteration."""
    own_rows: int
    own_columns: int
    own_depth: int
    steps: int
    """Times that a thread loads its own depth before it computes."""
    depth_first: bool
    """Whether neighbouring lanes differ in K. Otherwise they differ in N."""

    threads = WARP

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def build(self, b: Builder) -> None:
        kernel, at = b.kernel, self.place(b)
        assert isinstance(kernel, MatmulKernel)
        deep, across = self.depth // (self.own_depth * self.steps), self.columns // self.own_columns
        nearest = deep if self.depth_first else 1
        lanes = b.layout("lane", *_bits(deep, 1 if self.depth_first else WARP // deep))
        m = b.layout("i", *_bits(self.own_rows, REGISTERS), (self.rows // self.own_rows, nearest * across))
        n = b.layout("j", *_bits(self.own_columns, REGISTERS), (across, nearest))
        steps, vector = b.layout("step", (self.steps, REGISTERS)), b.layout("k", (self.own_depth, REGISTERS))
        result = b.mutable("accumulators", 0, kernel.accumulator_type, m, n, lanes)
        with b.loop("block", ceil_div(kernel.depth.extent, self.depth)) as block:
            k = Span.of((*vector, *lanes, *steps), block * self.depth, kernel.depth.extent)
            sides: dict[Operand, Span] = {"lhs": at.rows.span(m), "rhs": at.columns.span(n)}
            tiles = [
                dots.read(
                    b,
                    operand_values(b, name),
                    {**at.body.binding, operand(kernel, name)[1]: span, kernel.depth: k},
                    k.valid,
                )
                for name, span in sides.items()
            ]
            lhs, rhs = (b.cast(tile, result.dtype) for tile in tiles)
            b.emit(ir.Dot(result, lhs, rhs, m, n, (*vector, *steps)))
        result, (m, n) = collectives.reduce_scatter(b, result, lanes, (m, n))
        dots.epilogue(at.body, b, kernel.accumulator, result, at.spans((m, n)))


def _bits(extent: int, stride: int) -> list[Digit]:
    return [(2, stride << bit) for bit in range(extent.bit_length() - 1)]


def _vector(kernel: MatmulKernel) -> int:
    return min(16 // kernel.operand_type.itemsize, 8)


def _longest_run(kernel: MatmulKernel, access: Access, axis: Axis) -> int:
    """Returns the most elements along the axis that are known to start on a boundary of their own size."""
    fits = (n for n in (8, 4, 2) if n <= _vector(kernel) and is_multiple(access.offset - axis, n))
    return next(fits, 1) if access.stride(axis) == 1 else 1


_POWERS = (1, 2, 4, 8, 16, 32)
_SHAPES = np.array(
    [
        (rows, columns, down, across, WARP // (down * across), steps, first)
        for rows, columns, down, across in combinations(_POWERS[:4], _POWERS[:4], _POWERS, _POWERS)
        if down * across <= WARP and rows * columns <= 32
        for steps, first in combinations((1, 2, 3, 4, 6, 8, 12, 16), {0, int(down * across < WARP)})
    ]
).T
"""A thread's rows and columns; the lanes down, across and deep; the steps; and whether depth comes first."""


def gemv_schedule(kernel: MatmulKernel, processors: int, warps: int, latency: int, *, shuffles: bool) -> Gemv:
    """Returns the quickest shape on so many SMs of so many warps each, where a load takes `latency` cycles.

    Without `shuffles`, lanes cannot share an accumulator.
    """
    rows, columns, down, across, deep, steps, first = _SHAPES
    height, width, depth = (max(vmax(axis.extent), 1) for axis in (kernel.rows, kernel.columns, kernel.depth))
    runs = [_longest_run(kernel, access, kernel.depth) for access in (kernel.lhs, kernel.rhs)]
    own = next(n for n in (8, 4, 2, 1) if n <= max(runs) and is_multiple(kernel.depth.extent, n))
    batches = vmax(product(axis.extent for axis in kernel.axes[:-2]))
    tiles = np.ceil(np.ceil(height / (rows * down)) * np.ceil(width / (columns * across)) * float(batches) / processors)
    trips = np.ceil(depth / (own * deep * steps))

    # Each kind of lane as its count, and the distance in the warp from one to the next.
    nearest = np.where(first, deep, 1)
    deep_lanes, across_lanes = (deep, np.where(first, 1, down * across)), (across, nearest)
    down_lanes, size = (down, nearest * across), kernel.operand_type.itemsize
    loads = passes = np.zeros_like(rows)
    sides = (kernel.lhs, kernel.rows, rows, down_lanes), (kernel.rhs, kernel.columns, columns, across_lanes)
    for (access, axis, count, lanes), run in zip(sides, runs, strict=True):
        if access.stride(kernel.depth) == 1:
            moved, scattered = np.full_like(rows, own if run >= own else 1), lanes
        else:
            longest = _longest_run(kernel, access, axis)
            moved, scattered = np.where(longest >= np.minimum(count, _vector(kernel)), count, 1), deep_lanes
            moved = np.minimum(moved, _vector(kernel))
        loads = loads + count * own // moved
        passes = passes + count * own // moved * _passes(moved * size, *scattered)

    sums, rounds = rows * columns, np.log2(deep)
    kept = np.maximum(sums // deep, 1)
    exchanges = sums - kept + np.log2(np.maximum(deep // sums, 1))
    strip = np.minimum(np.minimum(kept, columns), 4)
    moves = kept // strip * (1 + len(kernel.loads))
    loop = steps * (loads + sums * own + (size < 4) * (rows + columns) * own) + 8
    ending = 4 * exchanges + kept * len(kernel.body) + 3 * moves + 30
    issuing = np.ceil(tiles / 4) * (trips * loop + ending)
    moving = tiles * (trips * steps * passes + exchanges + moves * _passes(4 * strip, *down_lanes))
    waiting = np.ceil(tiles / warps) * ((trips + bool(kernel.loads)) * latency + 30 * rounds)
    cycles = np.maximum(issuing, moving) + (issuing + moving) / 4 + waiting + loop + ending  # Code is fetched too.
    allowed = (steps * (rows + columns) * own * max(size, 2) <= 4 * 96) & (shuffles | (deep == 1))
    rows, columns, down, across, deep, steps, first = _SHAPES[:, np.where(allowed, cycles, np.inf).argmin()].tolist()
    return Gemv(rows * down, columns * across, own * deep * steps, rows, columns, own, steps, bool(first))


def _passes(nbytes: Array, lanes: Array, apart: Array) -> Array:
    """Returns the memory pipeline's cycles for one access by a warp, in which `lanes` reach for different rows."""
    parts = np.maximum(nbytes // 4, 1)
    result: Array = parts * np.clip(WARP // parts // apart, 1, lanes)
    return result
