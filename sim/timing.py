"""When instructions start and retire.

The sequencer dispatches in order into a queue for each unit. An instruction starts once its unit is free and the
previous owner of each bank that it names has retired, and from then on it never stalls.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.isa.config import ChipConfig


class Unit(IntEnum):
    LOAD = 0
    STORE = 1
    MATRIX = 2
    VECTOR = 3


MAD_CYCLES = 3
DIV_CYCLES = 34
LOOP_CYCLES = 2
PEEK_CYCLES = 3
JUMP_CYCLES = 2
"""Added whenever the next instruction is not the following word."""
ACCUMULATE_CYCLES = 8
"""From reading a sum in a bank until its successor can be read there. Passes over sums are never shorter."""


def latency(unit: Unit, config: ChipConfig) -> int:
    """From an instruction's last cycle in its unit until it retires."""
    levels = config.array.bit_length() - 1
    if unit is Unit.MATRIX:
        return 12 + levels
    return 10 + 3 * levels if unit is Unit.VECTOR else config.memory_latency + 6


def chunks(count: int, config: ChipConfig) -> int:
    return -(-count // config.array)


def port_sharing(banks: Sequence[int]) -> int:
    """A bank has one read port, so operands that share one take turns."""
    return max(Counter(banks).values(), default=1)


def matmul_cycles(rows: int, columns: int, depth: int, transposes: tuple[bool, bool], config: ChipConfig) -> int:
    """Each block of b is held in the array while the rows of a stream past, and the next is loaded behind it.

    The array wants both operands a run of depth at a time. One that lies the other way goes through a transposer.
    """
    a_transposed, b_transposed = transposes
    streamed = chunks(rows, config) * config.array if a_transposed else rows
    lead = config.array * (2 if a_transposed or not b_transposed else 1)
    return lead + chunks(columns, config) * chunks(depth, config) * max(streamed, config.array, ACCUMULATE_CYCLES)


def spans(starts: NDArray[Any], length: Any, unit: int) -> NDArray[Any]:
    """How many aligned units each run of bytes touches."""
    return ((starts % unit + length + unit - 1) // unit) * (length > 0)  # type: ignore[no-any-return]


def transfer_cycles(dram: NDArray[Any], tile: NDArray[Any], length: int, config: ChipConfig) -> tuple[int, int]:
    """The cycles and the bus beats for rows of `length` bytes. A cycle ends at a beat's or a line's end."""
    beats, lines = spans(dram, length, config.bus_bytes), spans(tile, length, config.line_bytes)
    in_step = (dram - tile) % min(config.bus_bytes, config.line_bytes) == 0
    return int(np.where(in_step, np.maximum(beats, lines), beats + lines - 1).sum()), int(beats.sum())


@dataclass(frozen=True)
class Issue:
    unit: Unit
    dispatch: int
    start: int
    retire: int
    after: tuple[int, int]
    """How many loads, and how many stores, have retired before it starts, whatever the memory's timing."""


@dataclass
class _Queue:
    starts: deque[int]
    free: int = 0
    retire: int = 0
    issued: int = 0
    busy: int = 0
    after: tuple[int, int] = (0, 0)


@dataclass
class Scoreboard:
    config: ChipConfig
    now: int = 0
    """The cycle in which the sequencer takes its next instruction."""
    queues: list[_Queue] = field(init=False)
    owners: list[tuple[int, tuple[int, int]]] = field(init=False)
    """For each bank, when its last owner retires, and the loads and stores that have then retired."""

    def __post_init__(self) -> None:
        depth = self.config.queue_depth
        self.queues = [_Queue(deque([-1] * depth, maxlen=depth)) for _ in Unit]
        self.owners = [(0, (0, 0))] * self.config.banks
        self._latencies = [latency(unit, self.config) for unit in Unit]

    def issue(self, unit: Unit, banks: Sequence[int], occupancy: int, *, wait: bool = False) -> Issue:
        """With `wait`, a load waits for all earlier stores, and a store for all earlier loads."""
        queue = self.queues[unit]
        dispatch = max(self.now, queue.starts[0] + 1)
        needs = [(queue.free, queue.after), *(self.owners[bank] for bank in banks)]
        if wait:
            other = Unit(1 - unit)
            needs.append((self.queues[other].retire, self._retired(other)))
        start = max(dispatch + 1, *(time for time, _ in needs))
        queue.after = max(after[0] for _, after in needs), max(after[1] for _, after in needs)
        queue.starts.append(start)
        queue.free = start + occupancy
        queue.retire = queue.free + self._latencies[unit]
        queue.issued += 1
        queue.busy += occupancy
        for bank in banks:
            self.owners[bank] = queue.retire, self._retired(unit)
        self.now = dispatch + 1
        return Issue(unit, dispatch, start, queue.retire, queue.after)

    def _retired(self, unit: Unit) -> tuple[int, int]:
        """What has retired once the unit's latest instruction has."""
        queue = self.queues[unit]
        loads, stores = queue.after
        return queue.issued if unit is Unit.LOAD else loads, queue.issued if unit is Unit.STORE else stores

    @property
    def drained(self) -> int:
        return max(self.now, *(queue.retire for queue in self.queues))
