"""The chip as a host program sees it, whether it is the simulator, the RTL or a board."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit

Counters: TypeAlias = dict[str, int]
"""By the names in `registers.counter_addresses`."""


class Memory(Protocol):
    def write(self, address: int, data: bytes) -> None: ...

    def read(self, address: int, size: int) -> bytes: ...


@dataclass(frozen=True)
class Mailbox:
    """A word of memory in which a running program leaves the number of a request, and waits for it to be cleared."""

    address: int
    serve: Callable[[int, Memory], None]

    def attend(self, memory: Memory) -> None:
        if request := int.from_bytes(memory.read(self.address, 4), "little"):
            self.serve(request, memory)
            memory.write(self.address, bytes(4))


@dataclass(frozen=True)
class Launch:
    program: int
    """Its address in memory."""
    length: int
    """In words."""
    arguments: Mapping[int, int]
    """By register. The others start at zero."""
    cycle_limit: int | None = None
    mailbox: Mailbox | None = None


class Span(NamedTuple):
    """When an instruction was in its unit."""

    pc: int
    start: int
    retire: int


Trace: TypeAlias = dict[Unit, list[Span]]


class Chip(Memory, Protocol):
    config: ChipConfig

    def resize(self, size: int) -> None:
        """Makes memory this many bytes, a multiple of `binary.ALIGNMENT`. What both sizes hold is kept."""

    def run(self, launch: Launch, report: Callable[[int], None] = ..., trace: Trace | None = None) -> Counters:
        """Runs a program until it halts. `report` is told now and then how many cycles the matrix unit has worked."""

    def scalars(self) -> list[int]:
        """The registers, as the latest run left them."""


Wiring: TypeAlias = Sequence[Sequence[int]]
"""For each chip, the one at the other end of each of its links. Link 2i of one is link 2i + 1 of the other."""


class Linked(Protocol):
    """Chips on one clock, joined by their links. After a run that fails, they are of no more use."""

    @property
    def chips(self) -> Sequence[Chip]: ...

    def run(
        self, launches: Sequence[Launch], report: Callable[[int], None], traces: Sequence[Trace | None]
    ) -> list[Counters]:
        """Starts all in the same cycle, and runs them until all have halted. `report` is about the first."""


class HostMemory:
    """The memory of a simulated chip. It is exactly as large as asked, so that a stray access is a bus error."""

    def __init__(self) -> None:
        self.memory = self._store = np.zeros(0, np.uint8)

    def resize(self, size: int) -> None:
        if size > self._store.size:
            self._store = np.zeros(size, np.uint8)  # Its pages cost nothing until they are used.
            self._store[: self.memory.size] = self.memory
        self.memory = self._store[:size]

    def write(self, address: int, data: bytes) -> None:
        self.memory[address : address + len(data)] = np.frombuffer(data, np.uint8)

    def read(self, address: int, size: int) -> bytes:
        return self.memory[address : address + size].tobytes()
