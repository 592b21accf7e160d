"""A megakernel's control-flow graph: basic blocks, each a straight run of stages that ends by choosing the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tandem.backends.gpu.megakernel.partition import Work
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import Kernel, copy_kernel
from tandem.compiler.ir.steps import BufferSlice, Fail, HostTransfer, KernelCall, MemorySpace, Step, Switch, While
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.memory.dependencies import Dependencies

_USUAL_TRIP_COUNT = 64
"""The trip count that a loop is assumed to have, if only its data can tell."""


@dataclass(eq=False)
class Buffer:
    """A buffer of the program, with the stages that write it."""

    place: BufferSlice
    writers: list[Stage] = field(default_factory=list)
    is_condition: bool = False
    """Whether it is a device scalar that control flow depends on, which every thread block must see alike."""
    is_transferred: bool = False
    """Whether a host transfer reads or writes it, so that it must lie in global memory."""

    @cached_property
    def most_bytes(self) -> int:
        return vmax(self.place.nbytes)

    @property
    def is_given(self) -> bool:
        """Whether it has its contents before the kernel starts, as an input or a weight does."""
        return self.place.space in (MemorySpace.INPUT, MemorySpace.WEIGHTS)


@dataclass(eq=False)
class Stage:
    """A call of a kernel, or with no `work` a check of a device scalar."""

    step: Step
    buffers: tuple[Buffer, ...]
    """The buffer of each of the step's places."""
    work: Work | None
    needs: list[tuple[Stage, Buffer | None]] = field(default_factory=list)
    """The earlier stages of its basic block that must end first, each with the buffer that is the cause."""
    needed_by: list[tuple[Stage, Buffer | None]] = field(default_factory=list)

    @property
    def output(self) -> Buffer | None:
        return self.buffers[0] if self.work else None

    @cached_property
    def slots(self) -> dict[Buffer, tuple[int, ...]]:
        return {buffer: tuple(i for i, x in enumerate(self.buffers) if x is buffer) for buffer in self.buffers}


@dataclass(eq=False)
class BasicBlock:
    """A straight run of stages, which ends with a branch, a host transfer or a jump."""

    number: int
    frequency: float
    """The number of times that it is expected to run."""
    stages: list[Stage] = field(default_factory=list)
    targets: tuple[BasicBlock, ...] = ()
    """Its successor, or the successors that its `condition` chooses among. The last basic block has none."""
    condition: Buffer | None = None
    """The device scalar that its branch tests."""
    loops: bool = False
    """Whether a positive condition chooses the first target, and any other the second."""
    transfer: HostTransfer | None = None
    """The host transfer that follows the stages, if there is one."""
    transferred: tuple[Buffer, ...] = ()
    """The buffers that the host transfer moves."""


class ControlFlowGraph:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._blocks = [BasicBlock(0, 1)]
        self.loops: list[tuple[BasicBlock, BasicBlock]] = []
        """The first and the last basic block of each loop's body, inner loops first."""
        self._buffers: dict[object, Buffer] = {}
        self._works: dict[Kernel, Work] = {}
        self._add(steps, 1)
        for block in self:
            _link(block.stages)

    def __iter__(self) -> Iterator[BasicBlock]:
        return iter(self._blocks)

    @property
    def stages(self) -> list[Stage]:
        return [stage for block in self for stage in block.stages]

    @property
    def buffers(self) -> list[Buffer]:
        return list(self._buffers.values())

    def _add(self, steps: Sequence[Step], frequency: float) -> None:
        for step in steps:
            head = self._blocks[-1]
            match step:
                case KernelCall():
                    for call in step.calls:
                        self._call(call)
                case Fail():
                    head.stages.append(Stage(step, (self._condition(step),), None))
                case While(_, (body,), count):
                    first, last = self._body(body, frequency * (_USUAL_TRIP_COUNT if count == -1 else vmax(count)))
                    self.loops.append((first, last))
                    after = self._open(frequency)
                    for end in (head, last):
                        end.condition, end.loops, end.targets = self._condition(step), True, (first, after)
                case Switch(_, bodies):
                    arms = [self._body(body, frequency / len(bodies)) for body in bodies]
                    head.condition, head.targets = self._condition(step), tuple(first for first, _ in arms)
                    after = self._open(frequency)
                    for _, last in arms:
                        last.targets = (after,)
                case HostTransfer():
                    self._transfer(step, frequency)

    def _open(self, frequency: float) -> BasicBlock:
        self._blocks.append(BasicBlock(len(self._blocks), frequency))
        return self._blocks[-1]

    def _body(self, steps: Sequence[Step], frequency: float) -> tuple[BasicBlock, BasicBlock]:
        first = self._open(frequency)
        self._add(steps, frequency)
        return first, self._blocks[-1]

    def _call(self, call: KernelCall) -> None:
        work = self._works.get(call.kernel) or self._works.setdefault(call.kernel, Work(call.kernel))
        stage = Stage(call, tuple(map(self._buffer, call.places)), work)
        stage.buffers[0].writers.append(stage)
        self._blocks[-1].stages.append(stage)

    def _transfer(self, step: HostTransfer, frequency: float) -> None:
        """Ends the current basic block with an infeed or an outfeed.

        A device scalar passes through a buffer of its own, since the host cannot reach each thread block's copy.
        """
        head, copy = self._blocks[-1], copy_kernel(dtypes.int32, 1)
        relays = [
            (place, BufferSlice(MemorySpace.ARENA, nbytes=4, allocation=(-1, head.number, i)))
            if port.dtype == dtypes.int32 and place.nbytes == 4
            else (place, place)
            for i, (place, port) in enumerate(zip(step.places, step.ports, strict=True))
        ]
        head.transfer, head.transferred = step, tuple(self._buffer(relay) for _, relay in relays)
        scalars = [(place, relay) for place, relay in relays if relay is not place]
        for buffer in head.transferred:
            buffer.is_transferred = True
        if not step.feeds:
            for scalar, relay in scalars:
                self._call(KernelCall((relay, scalar), copy, ()))
        head.targets = (self._open(frequency),)
        if step.feeds:
            for scalar, relay in scalars:
                self._call(KernelCall((scalar, relay), copy, ()))

    def _condition(self, step: Step) -> Buffer:
        condition = self._buffer(step.places[0])
        condition.is_condition = True
        return condition

    def _buffer(self, place: BufferSlice) -> Buffer:
        return self._buffers.setdefault(place.allocation or (place, place.nbytes), Buffer(place))


def _link(stages: Sequence[Stage]) -> None:
    """Records which stages of a basic block must wait for which.

    A check also comes before whatever else can fail after it, since that failure may be its consequence.
    """
    dependencies = Dependencies((stage.buffers, [stage.output] if stage.output else []) for stage in stages)
    check = None
    for stage, hazards in zip(stages, dependencies.hazards, strict=True):
        stage.needs += [(stages[earlier], buffer) for earlier, buffer in hazards]
        if check and (not stage.work or stage.work.kernel.indirect_indices):
            stage.needs.append((check, None))
        check = check if stage.work else stage
        for earlier, cause in stage.needs:
            earlier.needed_by.append((stage, cause))
