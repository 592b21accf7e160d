"""Emission: turns ordered tasks and their memory plan into the steps of a program."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from tandem.compiler.fusion.horizontal import most_calls
from tandem.compiler.fusion.lowering import Lowered, RangeCheck
from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir import control
from tandem.compiler.ir.cascade import Cascade
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Port
from tandem.compiler.ir.steps import (
    BufferSlice,
    CascadeCall,
    Fail,
    FusedLaunch,
    HostTransfer,
    KernelCall,
    MemorySpace,
    Message,
    Step,
    Switch,
    Wait,
    While,
    map_steps,
)
from tandem.compiler.ir.symbolic import Size, vmin
from tandem.compiler.ir.unbacked import Unbacked, unbacked
from tandem.compiler.ir.value_ranges import ValueRanges, within
from tandem.compiler.memory.dependencies import step_dependencies
from tandem.compiler.memory.planning import MemoryPlan
from tandem.compiler.memory.tetris import Packing
from tandem.compiler.target import Target


@dataclass(frozen=True)
class Block:
    """One graph, compiled against inputs, outputs and an arena of its own.

    A loop's body has no outputs: it leaves them in its inputs' places.
    """

    steps: tuple[Step, ...]
    packing: Packing
    unbacked: tuple[Unbacked, ...]
    """The unbacked sizes that it takes from outside. Their device scalars follow its inputs."""

    def placed(
        self, inputs: Sequence[BufferSlice], outputs: Sequence[BufferSlice], arena: BufferSlice
    ) -> tuple[Step, ...]:
        """The steps, within the block that runs this one."""

        def moved(place: BufferSlice) -> BufferSlice:
            if place.space in (MemorySpace.INPUT, MemorySpace.OUTPUT):
                return (inputs if place.space is MemorySpace.INPUT else outputs)[place.index]
            if place.space is MemorySpace.ARENA:
                return replace(
                    place, offset=arena.offset + place.offset, allocation=arena.allocation + place.allocation
                )
            return place

        return map_steps(self.steps, lambda step: replace(step, places=tuple(map(moved, step.places))))


class StepEmitter:
    """Turns the tasks of one graph into steps."""

    def __init__(
        self,
        graph: Graph,
        plan: MemoryPlan,
        scalars: Mapping[Unbacked, Node],
        regions: Mapping[Task, Sequence[Block]],
        target: Target,
    ) -> None:
        self._plan, self._scalars, self._regions, self._target = plan, scalars, regions, target
        self._graph, self._checked = graph, set[RangeCheck]()

    @cached_property
    def _ranges(self) -> ValueRanges:
        return ValueRanges(self._graph.nodes, self._target.storage_dtype)

    def _is_in_range(self, indices: Node, limit: Size) -> bool:
        return (indices, limit) in self._checked or within(self._ranges[indices], (-vmin(limit), vmin(limit) - 1))

    def steps(self, tasks: Sequence[Task]) -> Iterator[Step]:
        for launch, members in groupby(tasks, lambda task: task.launch):
            if launch is None:
                yield from (step for task in members for step in self._steps(task))
            else:
                yield from self.launches(kernel for task in members for kernel in task.kernels)

    def launches(self, kernels: Iterable[Lowered]) -> Iterator[Step]:
        """Calls the kernels in as few launches as it can. Sharing buffers may have made some depend on others."""
        calls = list(self._calls(kernels))
        launches: list[list[KernelCall]] = []
        latest: dict[Kernel, int] = {}
        launch_of: list[int] = []
        for call, predecessors in zip(calls, step_dependencies(calls).predecessors, strict=True):
            number, after = latest.get(call.kernel, -1), max((launch_of[i] for i in predecessors), default=-1)
            if number <= after or len(launches[number]) == most_calls(call.kernel, self._target):
                number = latest[call.kernel] = len(launches)
                launches.append([])
            launches[number].append(call)
            launch_of.append(number)
        return (FusedLaunch.of(launch) if len(launch) > 1 else launch[0] for launch in launches)

    def _places(self, nodes: Sequence[Node], sizes: Sequence[Unbacked] = ()) -> tuple[BufferSlice, ...]:
        return tuple(self._plan.places[node] for node in (*nodes, *(self._scalars[size] for size in sizes)))

    def _calls(self, kernels: Iterable[Lowered]) -> Iterator[KernelCall]:
        for lowered in kernels:
            places = self._places(lowered.buffers, lowered.kernel.unbacked)
            slots = range(len(lowered.buffers))
            kernel = lowered.kernel.reading_in_place({slot for slot in slots if places[slot] is places[0]})
            if not kernel.changes_nothing:
                in_range = all(self._is_in_range(*check) for check, _ in lowered.checks)
                self._checked.update(check for check, whole in lowered.checks if whole)
                yield KernelCall(places, kernel, lowered.layers, in_range=in_range)

    def _steps(self, task: Task) -> Sequence[Step]:
        node = task.node
        match node.op:
            case Cascade():
                return [CascadeCall(self._places([*node.inputs, *task.writes]), node.op)]
            case control.Call():
                return self._bodies(task, node.inputs)[0]
            case control.Match():
                return [Switch(self._places(node.inputs[:1]), self._bodies(task, node.inputs[1:]))]
            case control.Loop(_, most, counted):
                count = most if counted and most is not None and not unbacked(most) else -1
                return [While(self._places(node.inputs[:1]), self._bodies(task, node.inputs), count)]
            case control.Check(message):
                return [Fail(self._places(node.inputs), message)]
            case control.Infeed(channel) | control.Outfeed(channel):
                tensors = node.inputs or task.writes
                ports = tuple(Port(f"item {i}", x.dtype, x.shape) for i, x in enumerate(tensors))
                return [HostTransfer(self._places(tensors), isinstance(node.op, control.Infeed), channel, ports)]
            case control.Send(link, steers):
                return [Message(self._places(node.inputs), sends=True, link=link, steers=steers, layer=node.layer)]
            case control.Recv(link):
                return [Message(self._places(task.writes), sends=False, link=link, steers=False, layer=node.layer)]
            case control.Await(sends, receives):
                return [Wait((), sends, receives, node.layer)]
        return list(self._calls(task.kernels))

    def _bodies(self, task: Task, operands: Sequence[Node]) -> tuple[tuple[Step, ...], ...]:
        arena, outputs = self._plan.arenas[task], self._places(task.writes)
        return tuple(
            block.placed(
                self._places(operands, block.unbacked), outputs, replace(arena, allocation=(*arena.allocation, i))
            )
            for i, block in enumerate(self._regions[task])
        )
