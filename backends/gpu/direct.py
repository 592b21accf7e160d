"""Contractions that one warp runs alone, straight from memory to registers, and the model that shapes them.

It suits products with few rows or columns, in which an element has few uses and the time goes in waiting for it.
"""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import product as combinations

import numpy as np

from tandem.backends.gpu.contraction import Contraction, operand, stored, widened
from tandem.backends.gpu.tile import Tile, unrolled
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.kernel import Access, Axis, Kernel, MatmulKernel
from tandem.compiler.ir.symbolic import is_multiple, product, vmax

WARP = 32


class _Run(Enum):
    """The axis along which a thread loads several elements of an operand at once."""

    DEEP = auto()
    WIDE = auto()
    NONE = auto()


@dataclass(frozen=True)
class Direct(Contraction):
    """Lanes share out the tile's rows, columns and depth. Those that differ in depth add up their sums at the end."""

    own_rows: int
    own_columns: int
    own_depth: int
    steps: int
    """Times that a thread loads its own depth before it computes."""
    depth_first: bool
    """Whether neighbouring lanes differ in depth. Otherwise they differ in their columns."""

    threads = WARP

    @property
    def depth_lanes(self) -> int:
        return self.depth // (self.own_depth * self.steps)

    @property
    def kept(self) -> int:
        """The finished sums that a lane ends with."""
        return max(self.own_rows * self.own_columns // self.depth_lanes, 1)

    @property
    def width(self) -> int:
        return min(self.kept, self.own_columns)

    def shared_bytes(self, kernel: Kernel) -> int:
        return 0

    def write_sums(self, tile: Tile, kernel: MatmulKernel) -> int:
        number, depth, lanes = tile.type_of(kernel.product), tile.size(kernel.depth.extent), self.depth_lanes
        apart, wide = (1, f"thread / {lanes}") if self.depth_first else (WARP // lanes, f"thread % {WARP // lanes}")
        across, count = self.columns // self.own_columns, self.own_rows * self.own_columns
        tile.line(f"const int deep = thread / {apart} % {lanes};")
        tile.line(
            f"const int down = {wide} / {across} * {self.own_rows}, right = {wide} % {across} * {self.own_columns};"
        )
        tile.line(f"{number} sums[{count}] = {{0}};")
        with tile.block(f"UNROLL_NONE for ({tile.index} done = 0; done < {depth}; done += {self.depth})"):
            a = self._write_loads(tile, kernel, "lhs", "i")
            b = self._write_loads(tile, kernel, "rhs", "j")
            tile.line(f"{unrolled('s', self.steps)} {unrolled('e', self.own_depth)}")
            tile.line(f"  {unrolled('i', self.own_rows)} {unrolled('j', self.own_columns)}")
            total = f"sums[i * {self.own_columns} + j]"
            tile.line(f"    {total} = mad_{number}({a}, {b}, {total});")
        if lanes > 1:
            tile.line(f"fold_sums<{count}, {lanes}, {apart}>(sums, thread);")
        return self.own_columns

    def _write_loads(self, tile: Tile, kernel: MatmulKernel, name: str, i: str) -> str:
        """Gives the element at step s, depth e, and row or column `i`. Past the depth it is zero.

        Nothing here uses what it loads, since that would wait for one load before it starts the next.
        """
        access, axis = operand(kernel, name)
        own, block, first, limit = {
            "lhs": (self.own_rows, self.rows, "down", "rows"),
            "rhs": (self.own_columns, self.columns, "right", "columns"),
        }[name]
        whole, deep = is_multiple(axis.extent, block), self.own_depth
        wide = f"({first} + {i})" if whole else f"min_{tile.index}({first} + {i}, {limit} - 1)"
        inside = f"k < {tile.size(kernel.depth.extent)} ? {{}} : 0"
        guarded = "{}".format if is_multiple(kernel.depth.extent, self.depth) else inside.format
        run, held = _run(kernel, name, own, deep), f"{name}_own"
        shape = f"[{deep}][{own}]" if run is _Run.WIDE else f"[{own}][{deep}]"
        tile.line(f"{tile.slot_type(access.slot)} {held}[{self.steps}]{shape};")
        with tile.block(unrolled("s", self.steps)):
            tile.define("k", f"done + (s * {self.depth_lanes} + deep) * {deep}")
            if run is _Run.DEEP:
                source = f"{name} + {wide} * {tile.size(access.stride(axis))} + k"
                tile.line(f"{unrolled(i, own)} LOAD({deep}, true, {held}[s][{i}], {source}, {guarded(deep)});")
                return widened(kernel, f"{held}[s][{i}][e]")
            if run is _Run.WIDE:
                source = f"{name} + {first} + (k + e) * {tile.size(access.stride(kernel.depth))}"
                count = guarded(own if whole else f"{limit} - {first}")
                tile.line(f"{unrolled('e', deep)} LOAD({own}, true, {held}[s][e], {source}, {count});")
                return widened(kernel, f"{held}[s][e][{i}]")
            value = guarded(stored(tile, kernel, name, wide, "k + e"))
            tile.line(f"{unrolled(i, own)} {unrolled('e', deep)} {held}[s][{i}][e] = {value};")
            return widened(kernel, f"{held}[s][{i}][e]")

    def write_epilogue(self, tile: Tile, kernel: MatmulKernel, pitch: int) -> None:
        sharers = max(self.depth_lanes // (self.own_rows * pitch), 1)
        conditions = [f"deep % {sharers} == 0"] * (sharers > 1)
        conditions += ["r < rows"] * (not is_multiple(kernel.rows.extent, self.rows))
        conditions += ["c < columns"] * (not is_multiple(kernel.columns.extent, self.columns))
        with tile.block(f"UNROLL for (int s = 0; s < {self.kept}; s += {self.width})"):
            tile.line(f"const int which = deep / {sharers} * {self.kept} + s;")
            tile.line(f"const int r = down + which / {pitch}, c = right + which % {pitch};")
            with tile.block(f"if ({' && '.join(conditions)})" if conditions else None):
                tile.define("row", "row0 + r")
                tile.define("column", "column0 + c")
                tile.known[kernel.product] = "sums[s + e]"
                tile.store_strip(self.width)


def _run(kernel: MatmulKernel, name: str, own: int, deep: int) -> _Run:
    access, axis = operand(kernel, name)
    if deep > 1 and _longest_run(kernel, access, kernel.depth) >= min(deep, _vector(kernel)):
        return _Run.DEEP
    return _Run.WIDE if own > 1 and _longest_run(kernel, access, axis) >= min(own, _vector(kernel)) else _Run.NONE


def _vector(kernel: MatmulKernel) -> int:
    return min(16 // kernel.operand_type.itemsize, 8)


def _longest_run(kernel: MatmulKernel, access: Access, axis: Axis) -> int:
    """The most elements along the axis that are known to start on a boundary of their own size."""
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


def direct_schedule(kernel: MatmulKernel, processors: int, warps: int, latency: int, *, folds: bool) -> Direct:
    """The quickest on so many processors of so many warps each, where a load takes `latency` cycles.

    Without `folds`, lanes cannot share a sum.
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
    for name, count, lanes, run in (("lhs", rows, down_lanes, runs[0]), ("rhs", columns, across_lanes, runs[1])):
        access, axis = operand(kernel, name)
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
    shuffles = sums - kept + np.log2(np.maximum(deep // sums, 1))
    strip = np.minimum(np.minimum(kept, columns), 4)
    moves = kept // strip * (1 + len(kernel.loads))
    loop = steps * (loads + sums * own + (size < 4) * (rows + columns) * own) + 8
    ending = 4 * shuffles + kept * len(kernel.body) + 3 * moves + 30
    issuing = np.ceil(tiles / 4) * (trips * loop + ending)
    moving = tiles * (trips * steps * passes + shuffles + moves * _passes(4 * strip, *down_lanes))
    waiting = np.ceil(tiles / warps) * ((trips + bool(kernel.loads)) * latency + 30 * rounds)
    cycles = np.maximum(issuing, moving) + (issuing + moving) / 4 + waiting + loop + ending  # Code is fetched too.
    allowed = (steps * (rows + columns) * own * max(size, 2) <= 4 * 96) & (folds | (deep == 1))
    rows, columns, down, across, deep, steps, first = _SHAPES[:, np.where(allowed, cycles, np.inf).argmin()].tolist()
    return Direct(rows * down, columns * across, own * deep * steps, rows, columns, own, steps, bool(first))


def _passes(nbytes: Array, lanes: Array, apart: Array) -> Array:
    """Cycles of the memory pipeline for one access by a warp, in which `lanes` of it reach for different rows."""
    parts = np.maximum(nbytes // 4, 1)
    result: Array = parts * np.clip(WARP // parts // apart, 1, lanes)
    return result
