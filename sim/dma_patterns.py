"""DMA access patterns: the rows of a transfer and their cycles, cached since a loop's transfers repeat."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem.isa.config import ChipConfig
from tandem.sim.timing import spans, transfer_cycles


class Pattern(NamedTuple):
    """A transfer without its two base addresses. Strides and columns are in bytes."""

    planes: int
    rows: int
    length: int
    tile_strides: tuple[int, int]
    dram_strides: tuple[int, int]
    window: tuple[int, ...] | None
    """A zero-padding window gives the first and the end of the planes, of the rows and of the columns."""

    @property
    def reach(self) -> int:
        return (self.planes - 1) * self.tile_strides[0] + (self.rows - 1) * self.tile_strides[1] + self.length


class Rows(NamedTuple):
    """The rows of a transfer, as offsets from its two base addresses."""

    whole: NDArray[Any]
    """These are the offsets in the tile of all rows."""
    inside: NDArray[Any]
    """This mask picks the rows that lie inside the window, and so are moved."""
    tile: NDArray[Any]
    dram: NDArray[Any]
    length: int
    """`tile`, `dram` and `length` describe only what is moved."""
    overlapping: bool
    """Whether any two rows overlap in the tile."""


class TransferCost(NamedTuple):
    """The cycles and the bus beats of a transfer."""

    cycles: int
    beats: int
    low: int
    high: int
    """The transfer touches memory from `low` to `high`, relative to its address."""


@lru_cache(maxsize=256)
def rows_of(pattern: Pattern) -> Rows:
    planes, rows, length, tile_strides, dram_strides, window = pattern
    plane, row = np.arange(planes)[:, None], np.arange(rows)
    tile, dram = (plane * outer + row * inner for outer, inner in (tile_strides, dram_strides))
    first_plane, end_plane, first_row, end_row, first, end = window or (0, planes, 0, rows, 0, length)
    inside = (plane >= first_plane) & (plane < end_plane) & (row >= first_row) & (row < end_row) & (first < end)
    overlapping = bool((np.diff(np.sort(tile, axis=None)) < length).any())
    return Rows(tile.ravel(), inside, tile[inside] + first, dram[inside] + first, max(end - first, 0), overlapping)


def transfer_cost(pattern: Pattern, start: int, starts: NDArray[Any], config: ChipConfig) -> TransferCost:
    """Costs a transfer between a tile at `start` and rows at `starts`. Zero padding takes a cycle a line."""
    rows, line = rows_of(pattern), config.line_bytes
    cycles, beats = transfer_cycles(starts, start + rows.tile, rows.length, config)
    if pattern.window:
        whole, (first, end) = start + rows.whole, pattern.window[-2:]
        margins = spans(whole, first, line) + spans(whole + end, pattern.length - end, line)
        cycles += int(np.where(rows.inside.ravel(), margins, spans(whole, pattern.length, line)).sum())
    return TransferCost(
        cycles, beats, *((int(starts.min()), int(starts.max()) + rows.length) if starts.size else (0, 0))
    )


@lru_cache(maxsize=4096)
def strided_cost(pattern: Pattern, start: int, address: int, config: ChipConfig) -> TransferCost:
    """Costs a transfer without indices. Only the start within its line and the address within its beat matter."""
    cost = transfer_cost(pattern, start, address + rows_of(pattern).dram, config)
    return cost._replace(low=cost.low - address, high=cost.high - address)
