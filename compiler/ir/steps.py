"""What a compiled program does: a tree of steps, over buffers that have their places."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Port
from tandem.compiler.ir.symbolic import Size


class MemorySpace(Enum):
    INPUT = auto()
    OUTPUT = auto()
    WEIGHTS = auto()
    ARENA = auto()


@dataclass(frozen=True)
class BufferSlice:
    space: MemorySpace
    index: int = 0
    """Which input or output."""
    offset: Size = 0
    """Bytes into the weights or the arena."""
    nbytes: Size = field(default=0, compare=False)
    tenant: tuple[int, ...] = field(default=(), compare=False)
    """Tells apart the buffers that use one part of the arena at different times."""


@dataclass(frozen=True)
class Step:
    places: tuple[BufferSlice, ...]


@dataclass(frozen=True)
class KernelCall(Step):
    """Its places are the kernel's slots, then the word that holds each of the kernel's measured sizes."""

    kernel: Kernel
    layers: tuple[str, ...]
    rechecks: bool = field(default=False, kw_only=True)
    """Whether earlier calls have checked all the indices that it looks up."""

    @property
    def may_fail(self) -> bool:
        """Whether it can be the first to find an index out of range."""
        return bool(self.kernel.indirect_indices) and not self.rechecks

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return self.places[: len(self.kernel.stores)]


@dataclass(frozen=True)
class ControlFlow(Step):
    """Its one place is a word, which says what runs."""

    bodies: tuple[tuple[Step, ...], ...]


@dataclass(frozen=True)
class Switch(ControlFlow):
    """Runs the body that the word numbers."""


@dataclass(frozen=True)
class While(ControlFlow):
    """Runs its one body while the word is positive."""

    count: Size
    """How often that is, or -1 if the host cannot know."""


@dataclass(frozen=True)
class Fail(Step):
    """Ends the run with an error if the word at its one place is not zero."""

    message: str


@dataclass(frozen=True)
class HostTransfer(Step):
    """The host fills these dense buffers, or reads them."""

    feeds: bool
    channel: int
    ports: tuple[Port, ...]


@dataclass(frozen=True)
class Message(Step):
    """Starts to send the buffer at its one place over a link, or to fill it from one."""

    sends: bool
    link: int
    steers: bool
    layer: str


@dataclass(frozen=True)
class Wait(Step):
    """Until at most so many messages are under way each way. They end in the order in which they were started.

    A send has ended once its buffer is free. On a GPU that is at once, since a copy travels.
    """

    sends: int
    receives: int
    layer: str


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, ControlFlow) else ():
            yield from walk(body)


def map_steps(steps: Sequence[Step], change: Callable[[Step], Step]) -> tuple[Step, ...]:
    def changed(step: Step) -> Step:
        if isinstance(step, ControlFlow):
            step = replace(step, bodies=tuple(map_steps(body, change) for body in step.bodies))
        return change(step)

    return tuple(map(changed, steps))
