"""Reductions, scans and layout conversions across a block: by shuffles within a warp, and through shared memory."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest

from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.tile import ir
from tandem.compiler.tile.builder import REGISTERS, Builder, Digit
from tandem.compiler.tile.ir import Address, Dimension, Layout, Less, Tile, capacity, coordinate, without

_MOST_READS = 16
"""The most partial results that one thread reads back from shared memory in one round."""


def across_threads(b: Builder, threads: int, stride: int = 1) -> list[Digit]:
    """Returns the digits of an axis across threads, cut where a shuffle or a round through shared memory ends."""
    digits: list[Digit] = []
    while threads > 1:
        most = b.warp // stride if stride < b.warp and threads & (threads - 1) == 0 else _MOST_READS
        extent = next((n for n in range(min(most, threads), 1, -1) if threads % n == 0), threads)
        digits.append((extent, stride))
        threads, stride = threads // extent, stride * extent
    return digits


def _is_local(b: Builder, x: Dimension) -> bool:
    """Whether a dimension lies in registers, or on lanes that a butterfly shuffle reaches."""
    span = x.stride * x.capacity
    return span <= b.warp and span & (span - 1) == 0


def convert(b: Builder, tile: Tile, old: Sequence[Layout], new: Sequence[Layout]) -> Tile:
    """Gives axes of a tile other layouts, through shared memory. Its other dimensions stay."""
    others = without(tile.dimensions, [x for layout in old for x in layout])[::-1]
    before, after = ((*(x for layout in reversed(axes) for x in layout), *others) for axes in (old, new))
    buffer = b.allocate("exchange", tile.dtype, capacity(before))
    b.store(Address(buffer, (coordinate(before),)), tile)
    return b.load(Address(buffer, (coordinate(after),)))


def reduce(b: Builder, fn: Fn, tile: Tile, over: Layout) -> Tile:
    """Reduces over any dimensions. Every thread that held a part gets the result."""
    if local := tuple(x for x in over if _is_local(b, x)):
        tile = b.emit(ir.Reduce(b.new_tile(tile.dtype, without(tile.dimensions, local)), fn, tile, local))
    for dimension in without(over, local):
        gathered = b.layout("part", (dimension.capacity, REGISTERS))
        tile = reduce(b, fn, convert(b, tile, [(dimension,)], [gathered]), gathered)
    return tile


def scan(b: Builder, fn: Fn, tile: Tile, layout: Layout) -> tuple[Tile, Tile]:
    """Returns the inclusive prefix scan along an axis, and its total."""
    total = tile
    for dimension in layout:
        if _is_local(b, dimension):
            before = b.emit(ir.Scan(b.new_tile(tile.dtype, total, dimension), fn, total, dimension))
            total = reduce(b, fn, total, (dimension,))
        else:
            gathered = b.layout("part", (dimension.capacity, REGISTERS))
            parts = convert(b, total, [(dimension,)], [gathered])
            earlier = b.where((Less(coordinate(gathered), dimension),), parts, identity(fn, tile.dtype))
            before, total = reduce(b, fn, earlier, gathered), reduce(b, fn, parts, gathered)
        tile = b.map(fn, before, tile)
    return tile, total


def reduce_scatter(b: Builder, tile: Tile, lanes: Layout, axes: Sequence[Layout]) -> tuple[Tile, list[Layout]]:
    """Sums over lane bits so that each lane keeps a part of the result, which halves the shuffles at every bit.

    The register bits of `axes` move to the lanes, the most significant first. Returns the sum and the axes' layouts.
    """
    spare = [x for layout in axes for x in reversed(layout) if not x.stride]
    moved: dict[Dimension, Dimension] = {}
    for lane, register in zip_longest(reversed(lanes), spare[: len(lanes)]):
        pair = () if register is None else (register, b.dimension("lane", 2, lane.stride))
        result = b.new_tile(tile.dtype, without(tile.dimensions, (lane, *pair[:1])), pair[1:])
        tile = b.emit(ir.ReduceScatter(result, tile, lane, pair))
        moved.update(pairwise(pair))
    return tile, [tuple(moved.get(x, x) for x in layout) for layout in axes]
