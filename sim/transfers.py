"""The load and store engines, against the reference memory: two channels of fixed latency and rate."""

from collections import deque
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem.isa.encoding import WORD_BYTES, Fault, Format, Instruction, Opcode, Sticky, Unit
from tandem.isa.faults import ChipFault
from tandem.sim.scratchpad import Block
from tandem.sim.state import State
from tandem.sim.timing import TRANSFER_LEAD, Issue, spans, transfer_cycles

_MOST_ROWS = 1 << 24
"""In one transfer. Only one that writes the same bytes over and over can come near it."""


class _Footprint(NamedTuple):
    """The DRAM bytes of a unit's `number`-th transfer."""

    number: int
    starts: NDArray[Any]
    length: int
    low: int
    high: int

    def overlaps(self, other: "_Footprint") -> bool:
        if self.low >= other.high or other.low >= self.high:
            return False
        starts = np.sort(self.starts)
        begun = np.searchsorted(starts, other.starts + other.length)
        ended = np.searchsorted(starts, other.starts - self.length, "right")
        return bool((begun > ended).any())


class Engines:
    def __init__(self, state: State) -> None:
        self.state = state
        self._tile_runs, self._dram_runs = (cache(partial(_runs, x)) for x in (state.scratchpad.bytes, state.memory))
        self._unordered: tuple[deque[_Footprint], ...] = (deque(), deque())
        """For each engine, the transfers that the other is not yet sure to come after."""

    def fetch(self, address: int, length: int) -> tuple[bytes, Issue]:
        """Reads instruction words, at most one a cycle."""
        config, size = self.state.config, length * WORD_BYTES
        if address % WORD_BYTES:
            raise ChipFault(Fault.ALIGNMENT, f"instructions at address {address} do not start on a word")
        starts = np.array([address % 2**32])
        beats = int(spans(starts, size, config.bus_bytes)[0])
        issue = self._issue(Unit.LOAD, (), max(beats, length), beats, starts, size, wait=False)
        return self.state.memory[starts[0] : starts[0] + size].tobytes(), issue

    def transfer(self, x: Instruction) -> Issue:
        state, sticky = self.state, self.state.sticky
        unit = Unit.LOAD if x.opcode is Opcode.LOAD else Unit.STORE
        planes, rows, columns = state.counts(x.planes, x.rows, x.columns)
        if not planes * rows * columns:
            return state.scoreboard.issue(unit, (), TRANSFER_LEAD + 1, wait=x.wait)
        if planes * rows > _MOST_ROWS:
            raise ChipFault(Fault.ILLEGAL, f"it moves {planes * rows} rows, and the simulator stops at {_MOST_ROWS}")
        size, start = x.tile.format.size, state.place(x.tile)
        pitches = sticky[Sticky.TILE_PLANE] % 2**32 * size, sticky[Sticky.TILE_ROW] % 2**32 * size
        tile = start + _grid(planes, rows, *pitches)
        dram = state.value(x.address) + _grid(planes, rows, sticky[Sticky.DRAM_PLANE], sticky[Sticky.DRAM_ROW])
        if start % size:
            raise ChipFault(Fault.ALIGNMENT, f"scratchpad address {start} is not a whole element")
        stop = int(tile[-1, -1]) + columns * size
        banks = [state.scratchpad.bank_of(start, stop)]
        inside, first, end = self._window(planes, rows, columns) if getattr(x, "window", 0) else (None, 0, columns)
        if unit is Unit.LOAD and _rows_overlap(planes, rows, *pitches, columns * size):
            raise ChipFault(Fault.OVERLAP, "the rows of its destination overlap")
        if x.indices.enabled:
            pitch = sticky[Sticky.INDEX_PLANE]
            indices = state.scratchpad.block(state.place(x.indices), Format.W32, planes, rows, pitch, lanes=1)
            if unit is Unit.LOAD and indices.start < stop and start < indices.end:
                raise ChipFault(Fault.OVERLAP, "its destination overlaps its indices")
            banks.append(indices.bank)
            dram = dram + self._looked_up(indices, inside) * sticky[Sticky.INDEX_STRIDE]
        cycles = 0
        if inside is not None:
            cycles = self._fill(tile, inside, columns * size, first * size, end * size)
            tile, dram = tile[inside] + first * size, dram[inside] + first * size
        tile, dram, length = tile.ravel(), dram.ravel() & (2**32 - 1), (end - first) * size
        moving, beats = transfer_cycles(dram, tile, length, state.config)
        if unit is Unit.STORE and len(banks) > len(set(banks)):  # Each row waits for the port, to read its index.
            cycles += (planes * rows - 1) * TRANSFER_LEAD
        issue = self._issue(unit, banks, cycles + moving, beats, dram, length, wait=x.wait)
        if dram.size and unit is Unit.LOAD:
            self._tile_runs(length)[tile] = self._dram_runs(length)[dram]
        elif dram.size:
            self._dram_runs(length)[dram] = self._tile_runs(length)[tile]
        return issue

    def _window(self, planes: int, rows: int, columns: int) -> tuple[NDArray[Any], int, int]:
        """Which rows are read, and which of their columns."""
        sticky, plane, row = self.state.sticky, np.arange(planes)[:, None], np.arange(rows)
        first, end = max(sticky[Sticky.FIRST_COLUMN], 0), min(sticky[Sticky.END_COLUMN], columns)
        in_planes = (plane >= sticky[Sticky.FIRST_PLANE]) & (plane < sticky[Sticky.END_PLANE])
        in_rows = (row >= sticky[Sticky.FIRST_ROW]) & (row < sticky[Sticky.END_ROW])
        return in_planes & in_rows & (first < end), first, max(end, first)

    def _fill(self, tile: NDArray[Any], inside: NDArray[Any], length: int, first: int, end: int) -> int:
        """Clears the rows. Writing the zeros outside the window takes a cycle a line."""
        line = self.state.config.line_bytes
        self._tile_runs(length)[tile.ravel()] = bytes(length)
        margins = spans(tile, first, line) + spans(tile + end, length - end, line)
        return int(np.where(inside, margins, spans(tile, length, line)).sum())

    def _looked_up(self, block: Block, inside: Any) -> NDArray[Any]:
        limit = self.state.sticky[Sticky.INDEX_LIMIT]
        indices = block.elements.view(np.int32).astype(np.int64)
        stray = (indices < -limit) | (indices >= limit)
        if (stray := stray if inside is None else stray & inside).any():
            index = int(indices[stray][0])
            raise ChipFault(Fault.INDEX, f"index {index} is out of range for a limit of {limit}", (index, limit))
        return np.where(indices < 0, indices + limit, indices)

    def _issue(
        self, unit: Unit, banks: Any, cycles: int, beats: int, starts: NDArray[Any], length: int, *, wait: bool
    ) -> Issue:
        state = self.state
        issue = state.scoreboard.issue(unit, banks, TRANSFER_LEAD + max(cycles, 1), wait=wait)
        if not starts.size or not length:
            return issue
        low, high = starts.item(starts.argmin()), starts.item(starts.argmax()) + length
        footprint = _Footprint(state.scoreboard.queues[unit].issued, starts, length, low, high)
        if footprint.high > state.memory.size:
            raise ChipFault(Fault.BUS, f"it reaches byte {footprint.high - 1} of a memory of {state.memory.size}")
        others = self._unordered[1 - unit]
        while others and others[0].number <= issue.after[1 - unit]:
            others.popleft()
        if any(map(footprint.overlaps, others)):
            earlier = Unit(1 - unit).name.lower()
            raise ChipFault(
                Fault.ORDER, f"it touches memory that an earlier {earlier} may still be using; set its wait bit"
            )
        self._unordered[unit].append(footprint)
        state.traffic[unit] += beats * state.config.bus_bytes
        return issue


@lru_cache(maxsize=64)
def _grid(planes: int, rows: int, plane_stride: int, row_stride: int) -> NDArray[Any]:
    return np.arange(planes)[:, None] * plane_stride + np.arange(rows) * row_stride


@lru_cache(maxsize=256)
def _rows_overlap(planes: int, rows: int, plane_stride: int, row_stride: int, length: int) -> bool:
    return bool((np.diff(np.sort(_grid(planes, rows, plane_stride, row_stride), axis=None)) < length).any())


def _runs(memory: NDArray[Any], length: int) -> NDArray[Any]:
    """A view whose i-th element is the `length` bytes from address i."""
    return np.ndarray(memory.size - length + 1, (np.void, length), memory.data, 0, (1,))
