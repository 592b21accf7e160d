"""Ordering: a list scheduler puts the tasks of a graph in an order that saves copies and memory, and hides messages."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir.control import Recv
from tandem.compiler.ir.flash_attention import Summary
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Reduce
from tandem.compiler.ir.symbolic import product, vmax
from tandem.compiler.memory.dependencies import task_dependencies
from tandem.compiler.target import Target


@dataclass
class _Item:
    """What the scheduler places: one task, or all those of a horizontally fused launch."""

    tasks: list[Task] = field(default_factory=list)
    predecessors: set[int] = field(default_factory=set)
    anti_dependencies: set[int] = field(default_factory=set)
    """The readers of a tensor that it could overwrite. They are soft: to break one only costs a copy."""
    urgent: bool = False
    macs: int = 0
    release_time: int = 0
    """The multiply-accumulates that should be done before it starts, because it waits for a message."""


def order_tasks(tasks: Sequence[Task], carried: Mapping[Node, Node], target: Target) -> list[Task]:
    """Keeps the given order, with four exceptions. `carried` maps a loop body's outputs to the inputs they replace.

    A task waits for the other readers of a tensor that it could overwrite. A task that makes much less of a large
    tensor, as a weight's gradient does, runs at once, so that the tensor can be freed. A task that needs a message lets
    others go first, until the message is expected. A GPU's small lookups go early, since a call waits for their checks.
    """
    dependencies = task_dependencies(tasks)
    producers = {node: task for task in tasks for node in task.writes}
    arrivals = {x: task.node.op.arrives for task in tasks if isinstance(task.node.op, Recv) for x in task.writes}
    item_of = [i if task.launch is None else task.launch for i, task in enumerate(tasks)]
    items: dict[int, _Item] = defaultdict(_Item)
    for task, number, predecessors in zip(tasks, item_of, dependencies.predecessors, strict=True):
        item = items[number]
        item.tasks.append(task)
        item.predecessors.update(item_of[i] for i in predecessors)
        overwritten = [producers[copy].copied for copy, _ in task.overwrites] + list(map(carried.get, task.writes))
        item.anti_dependencies |= {item_of[i] for x in overwritten for i in dependencies.readers[x]} - {number}
        if arrivals.keys().isdisjoint(task.reads):
            item.urgent |= any(x in producers and _shrinks(x, task, target) for x in task.reads)
        if target.launch_pointers and not target.is_large(task.node.shape):
            item.urgent |= any(kernel.checks for kernel in task.kernels)
        if arrivals:
            item.macs += sum(vmax(x.kernel.macs) for x in task.kernels)
            times = (
                [task.node.op.begins] if isinstance(task.node.op, Recv) else [arrivals.get(x, 0) for x in task.reads]
            )
            item.release_time = max([item.release_time, *times])
    return [task for number in _list_schedule(items) for task in items[number].tasks]


def _shrinks(source: Node, task: Task, target: Target) -> bool:
    """Whether a task at least halves a large tensor, or the partial results of a large reduction."""
    read, written = (vmax(product(node.shape)) for node in (source, task.node))
    finishes = isinstance(source.op, Reduce | Summary) and target.is_large(source.inputs[0].shape)
    return bool(task.kernels) and (finishes or target.is_large(source.shape)) and 2 * written <= read


def _list_schedule(items: Mapping[int, _Item]) -> list[int]:
    """Takes the first ready item, urgent ones before the rest.

    An item passes its anti-dependencies or its release time only when no other can run.
    """
    successors: dict[int, list[int]] = defaultdict(list)
    for number, item in items.items():
        for other in item.predecessors | item.anti_dependencies:
            successors[other].append(number)
    unreleased = sorted((item.release_time, number) for number, item in items.items() if not item.predecessors)
    ready: list[tuple[bool, bool, int]] = []
    done: dict[int, None] = {}
    clock = 0
    while ready or unreleased:
        while unreleased and (unreleased[0][0] <= clock or not ready or ready[0][0]):
            _, number = heapq.heappop(unreleased)
            heapq.heappush(ready, (bool(items[number].anti_dependencies), not items[number].urgent, number))
        if (number := heapq.heappop(ready)[-1]) in done:
            continue
        done[number] = None
        clock += items[number].macs
        for later in successors[number]:
            items[later].predecessors.discard(number)
            items[later].anti_dependencies.discard(number)
            if not items[later].predecessors:
                heapq.heappush(unreleased, (items[later].release_time, later))
    return list(done)
