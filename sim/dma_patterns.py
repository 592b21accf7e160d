"""The rows of a transfer, and the cycles that they take. A loop's transfers repeat, but for where they start."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem.isa.config import ChipConfig
from tandem.sim.timing import spans, transfer_cycles


class Pattern(NamedTuple):
    """All of a transfer but its two addresses. Strides and columns are in bytes."""

    planes: int
    rows: int
    length: int
    tile_strides: tuple[int, int]
    dram_strides: tuple[int, int]
    window: tuple[int, ...] | None
    """The first and the end of the planes, of the rows and of the columns."""

    @property
    def reach(self) -> int:
        return (self.planes - 1) * self.tile_strides[0] + (self.rows - 1) * self.tile_strides[1] + self.length


class Rows(NamedTuple):
    """Offsets from the two addresses."""

    whole: NDArray[Any]
    """In the tile, of every row."""
    inside: NDArray[Any]
    """Which of them are moved."""
    tile: NDArray[Any]
    dram: NDArray[Any]
    length: int
    """These three are of what is moved."""
    overlapping: bool
    """In the tile."""


class Route(NamedTuple):
    cycles: int
    beats: int
    low: int
    high: int
    """The memory that it spans, from its address."""


@lru_cache(maxsize=256)
def rows_of(pattern: Pattern) -> Rows:
    planes, rows, length, tile_strides, dram_strides, window = pattern
    plane, row = np.arange(planes)[:, None], np.arange(rows)
    tile, dram = (plane * outer + row * inner for outer, inner in (tile_strides, dram_strides))
    first_plane, end_plane, first_row, end_row, first, end = window or (0, planes, 0, rows, 0, length)
    inside = (plane >= first_plane) & (plane < end_plane) & (row >= first_row) & (row < end_row) & (first < end)
    overlapping = bool((np.diff(np.sort(tile, axis=None)) < length).any())
    return Rows(tile.ravel(), inside, tile[inside] + first, dram[inside] + first, max(end - first, 0), overlapping)


def route_of(pattern: Pattern, start: int, starts: NDArray[Any], config: ChipConfig) -> Route:
    """For a tile at `start`, and rows that move to or from `starts`. Zeros outside a window take a cycle a line."""
    rows, line = rows_of(pattern), config.line_bytes
    cycles, beats = transfer_cycles(starts, start + rows.tile, rows.length, config)
    if pattern.window:
        whole, (first, end) = start + rows.whole, pattern.window[-2:]
        margins = spans(whole, first, line) + spans(whole + end, pattern.length - end, line)
        cycles += int(np.where(rows.inside.ravel(), margins, spans(whole, pattern.length, line)).sum())
    return Route(cycles, beats, *((int(starts.min()), int(starts.max()) + rows.length) if starts.size else (0, 0)))


@lru_cache(maxsize=4096)
def strided_route(pattern: Pattern, start: int, address: int, config: ChipConfig) -> Route:
    """Only the start within its line and the address within its beat matter."""
    route = route_of(pattern, start, address + rows_of(pattern).dram, config)
    return route._replace(low=route.low - address, high=route.high - address)
