"""Finds a tile's group in a grouped GEMM. Each group's tiles start at its first row, so none spans two groups."""

from dataclasses import dataclass

from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.kernel import Axis, GroupedMatmulKernel, Kernel
from tandem.compiler.ir.symbolic import Size, ceil_div, minimum
from tandem.compiler.tile.body import Body
from tandem.compiler.tile.builder import Builder, Span
from tandem.compiler.tile.ir import Less, Tile, Unroll


@dataclass(frozen=True)
class GroupTile:
    """One tile along M of a kernel whose rows are grouped."""

    group: Size
    first: Size
    end: Size
    """Where its group's rows end. For a tile beyond the last, this is `first`."""
    count: Size
    """The tiles of all groups."""


def groups_rows(kernel: Kernel) -> bool:
    return isinstance(kernel, GroupedMatmulKernel) and kernel.group is not None


def groups_depth(kernel: Kernel) -> bool:
    return isinstance(kernel, GroupedMatmulKernel) and kernel.group is None


def most_row_tiles(kernel: Kernel, height: int) -> Size:
    """Returns the tiles along M, or their bound if the rows are grouped, since each group may end within a tile."""
    rows = kernel.rows.extent
    if isinstance(kernel, GroupedMatmulKernel) and kernel.group is not None:
        return minimum((rows + kernel.group.extent * (height - 1)) // height, rows)
    return ceil_div(rows, height)


def find_tile(b: Builder, number: Size, height: int) -> GroupTile:
    """Walks through the groups, counting their tiles, and keeps the last group that starts at this tile or before."""
    kernel = b.kernel
    assert isinstance(kernel, GroupedMatmulKernel) and kernel.group is not None
    rows, groups = kernel.rows.extent, kernel.group.extent
    extents = {"start": rows + 1, "count": most_row_tiles(kernel, height) + 1, "group": groups}
    extents |= {"first": rows + 1, "end": rows + 1}
    start, count, group, first, end = (b.variable(b.mutable(x, 0, b.index_type), n) for x, n in extents.items())
    with b.loop("each", groups, unroll=Unroll.PARTLY) as each:
        least = b.map(
            Fn.MAX, start.tile, b.index((each + 1) // groups * rows, b.index_type)
        )  # The last takes the rest.
        stop = b.variable(_end_of(b, Body(b, {kernel.group: Span(each)}), least, kernel.rows), rows + 1)
        with b.when(Less(count, number + 1)):
            b.assign(group.tile, b.index(each, b.index_type))
            b.assign(first.tile, b.index(minimum(start + (number - count) * height, stop), b.index_type))
            b.assign(end.tile, stop.tile)
        b.assign(count.tile, b.index(count + ceil_div(b.let("length", stop - start, rows + 1), height), b.index_type))
        b.assign(start.tile, stop.tile)
    return GroupTile(group, first, end, count)


def depth_range(b: Builder, body: Body) -> tuple[Size, Size]:
    """Returns where a group's K starts and ends. The body has the group, which is the kernel's batch axis, bound."""
    kernel = b.kernel
    assert isinstance(kernel, GroupedMatmulKernel)
    group, depth = body.binding[kernel.axes[0]].position, kernel.depth
    before = Body(b, {kernel.axes[0]: Span(group - 1, (Less(0, group),))})
    start = b.where((Less(0, group),), _end_of(b, before, b.constant(0, b.index_type), depth), 0)
    return b.variable(start, depth.extent + 1), b.variable(_end_of(b, body, start, depth), depth.extent + 1)


def _end_of(b: Builder, body: Body, least: Tile, axis: Axis) -> Tile:
    """Loads a group's end, and clamps it, so that no input makes the kernel leave its buffers."""
    assert isinstance(b.kernel, GroupedMatmulKernel)
    end = b.cast(b.load(*body.locate(b.kernel.ends)), b.index_type)
    return b.map(Fn.MIN, b.map(Fn.MAX, end, least), b.index(axis.extent, b.index_type))
