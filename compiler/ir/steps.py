"""What a compiled program does: a tree of steps, over buffers that have their places."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from tandem.compiler.ir.cascade import Cascade
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Port
from tandem.compiler.ir.symbolic import Size, total
from tandem.compiler.ir.unbacked import unbacked


class MemorySpace(Enum):
    INPUT = auto()
    OUTPUT = auto()
    WEIGHTS = auto()
    ARENA = auto()


@dataclass(frozen=True)
class BufferSlice:
    space: MemorySpace
    index: int = 0
    """The position among the inputs or the outputs."""
    offset: Size = 0
    """The offset in bytes into the weights or the arena."""
    nbytes: Size = field(default=0, compare=False)
    allocation: tuple[int, ...] = field(default=(), compare=False)
    """The allocation's id, which tells apart the buffers that use one part of the arena at different times."""

    @property
    def buffer(self) -> Hashable:
        """What the dependency analysis knows it by."""
        return self, self.allocation


@dataclass(frozen=True)
class Step:
    places: tuple[BufferSlice, ...]

    @property
    def read(self) -> tuple[BufferSlice, ...]:
        return self.places

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return ()


@dataclass(frozen=True)
class KernelCall(Step):
    """A launch of a kernel. Its places are the kernel's slots, then the device scalar of each unbacked size."""

    kernel: Kernel
    layers: tuple[str, ...]
    in_range: bool = field(default=False, kw_only=True)
    """Whether earlier calls or range analysis have shown all of its indirect indices to be in range."""

    @property
    def may_fail(self) -> bool:
        """Whether it can be the first to find an index out of range."""
        return bool(self.kernel.indirect_indices) and not self.in_range

    @property
    def calls(self) -> tuple[KernelCall, ...]:
        """The calls that the launch makes."""
        return (self,)

    @property
    def read(self) -> tuple[BufferSlice, ...]:
        return *(self.places[slot] for slot in self.kernel.read_slots), *self.places[len(self.kernel.slots) :]

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return self.places[: len(self.kernel.stores)]


@dataclass(frozen=True)
class FusedLaunch(KernelCall):
    """One launch for several independent calls of a kernel. Its places are those of each call in turn."""

    @staticmethod
    def of(calls: Sequence[KernelCall]) -> FusedLaunch:
        places = tuple(place for call in calls for place in call.places)
        layers = tuple(dict.fromkeys(layer for call in calls for layer in call.layers))
        return FusedLaunch(places, calls[0].kernel, layers, in_range=all(call.in_range for call in calls))

    @property
    def calls(self) -> tuple[KernelCall, ...]:
        each = len(self.kernel.slots)
        return tuple(
            KernelCall(self.places[i : i + each], self.kernel, self.layers, in_range=self.in_range)
            for i in range(0, len(self.places), each)
        )

    @property
    def read(self) -> tuple[BufferSlice, ...]:
        return tuple(place for call in self.calls for place in call.read)

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return tuple(place for call in self.calls for place in call.written)


@dataclass(frozen=True)
class CascadeCall(Step):
    """A run of a cascade. Its places are the operands, and then the results."""

    cascade: Cascade

    @property
    def read(self) -> tuple[BufferSlice, ...]:
        return self.places[: len(self.cascade.inputs)]

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return self.places[len(self.cascade.inputs) :]


@dataclass(frozen=True)
class ControlFlow(Step):
    """A step with bodies. Its one place is the device scalar that decides what runs."""

    bodies: tuple[tuple[Step, ...], ...]

    @property
    def read(self) -> tuple[BufferSlice, ...]:
        return *self.places, *(place for body in self.bodies for step in body for place in step.read)

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return tuple(place for body in self.bodies for step in body for place in step.written)


@dataclass(frozen=True)
class Switch(ControlFlow):
    """Runs the body that the device scalar numbers."""


@dataclass(frozen=True)
class While(ControlFlow):
    """Runs its one body while the device scalar is positive."""

    count: Size
    """The trip count, or -1 if the host cannot know it."""


@dataclass(frozen=True)
class Fail(Step):
    """Ends the run with an error if the device scalar at its one place is not zero."""

    message: str


@dataclass(frozen=True)
class HostTransfer(Step):
    """An infeed or an outfeed: the host fills these dense buffers, or reads them."""

    feeds: bool
    channel: int
    ports: tuple[Port, ...]

    @property
    def read(self) -> tuple[BufferSlice, ...]:
        return () if self.feeds else self.places

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return self.places if self.feeds else ()


@dataclass(frozen=True)
class Message(Step):
    """Starts to send the buffer at its one place over a link, or to fill it from one."""

    sends: bool
    link: int
    steers: bool
    layer: str

    @property
    def read(self) -> tuple[BufferSlice, ...]:
        return self.places if self.sends else ()

    @property
    def written(self) -> tuple[BufferSlice, ...]:
        return () if self.sends else self.places


@dataclass(frozen=True)
class Wait(Step):
    """Waits until at most so many messages are in flight each way. They end in the order in which they started.

    A send has ended once its buffer is free. On a GPU that is at once, since a copy travels.
    """

    sends: int
    receives: int
    layer: str


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, ControlFlow):
            for body in step.bodies:
                yield from walk(body)


def map_steps(steps: Sequence[Step], change: Callable[[Step], Step]) -> tuple[Step, ...]:
    def changed(step: Step) -> Step:
        if isinstance(step, ControlFlow):
            step = replace(step, bodies=tuple(map_steps(body, change) for body in step.bodies))
        return change(step)

    return tuple(map(changed, steps))


def count_macs(steps: Sequence[Step]) -> Size:
    """The multiply-accumulates of the matmuls that the steps run, or -1 where data decide that."""
    counts = []
    for step in steps:
        match step:
            case KernelCall():
                counts += [call.kernel.macs for call in step.calls]
            case CascadeCall():
                counts.append(step.cascade.macs)
            case Switch(_, bodies):
                counts.append(arms.pop() if len(arms := set(map(count_macs, bodies))) == 1 else -1)
            case While(_, (body,), count) if (each := count_macs(body)) != 0:
                counts.append(-1 if -1 in (each, count) else each * count)
    return -1 if -1 in counts or unbacked(*counts) else total(counts)
