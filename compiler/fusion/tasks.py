"""The work of one graph as tasks over stored tensors, in an order that lets it update them in place."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from tandem.compiler.fusion.grouping import fuse
from tandem.compiler.fusion.lowering import Lowered, lower
from tandem.compiler.fusion.multi_output import fuse_multi_output
from tandem.compiler.ir.buffer_layout import Layouts
from tandem.compiler.ir.control import Loop, ReadSize, Recv, Result, results_of
from tandem.compiler.ir.flash_attention import Summary
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.kernel import Load
from tandem.compiler.ir.primitives import MultiResult, Overwrite, Reduce
from tandem.compiler.ir.symbolic import product, vmax
from tandem.compiler.ir.unbacked import Unbacked, only_unbacked
from tandem.compiler.target import Target


@dataclass(eq=False)
class Task:
    """The kernels that store one tensor, or one that stores several, or one compound node."""

    node: Node
    writes: list[Node]
    kernels: list[Lowered] = field(default_factory=list)
    words: list[Node] = field(default_factory=list)
    """The tensors that hold its measured sizes."""

    @cached_property
    def reads(self) -> list[Node]:
        operands = self.node.inputs if isinstance(self.node.op, MultiResult) else [copy for copy, _ in self.overwrites]
        loaded = (x for kernel in self.kernels for x in kernel.buffers[len(self.writes) :])
        return list(dict.fromkeys([*operands, *loaded, *self.words]))

    @property
    def overwrites(self) -> list[tuple[Node, Node]]:
        """Each copy that the task changes where it lies, and what it then is."""
        in_place = isinstance(self.node.op, Loop | Overwrite)
        return list(zip(self.node.inputs, self.writes, strict=False)) if in_place else []

    @property
    def copied(self) -> Node | None:
        """The tensor whose leading bytes the task copies, if that is all it does."""
        match self.kernels:
            case [Lowered(kernel, (_, source))] if len(kernel.body) == 1 and isinstance(load := kernel.body[0], Load):
                return source if len(self.writes) == 1 and load.access == replace(kernel.store, slot=1) else None
        return None


def make_tasks(graph: Graph, layouts: Layouts, target: Target, words: Mapping[Unbacked, Node]) -> list[Task]:
    """`words` are the tensors that hold the measured sizes."""
    used = {(node.inputs[0], node.op.index): node for node in graph.nodes if isinstance(node.op, Result)}
    tasks: dict[Node, Task] = {}
    for work in fuse_multi_output(fuse(graph, target), graph, target):
        if not isinstance(work, Node):
            task = tasks.setdefault(work.output, Task(work.output, work.outputs))
            if 0 not in work.value[0].shape:
                task.kernels.append(lowered := lower(work, layouts, target))
                task.words += (words[size] for size in lowered.kernel.unbacked)
        elif not isinstance(work.op, ReadSize):
            task = tasks[work] = Task(work, [used.get((work, i), spare) for i, spare in enumerate(results_of(work))])
            task.words += (words[size] for size in only_unbacked(work.dims))
    return list(tasks.values())


def in_order(tasks: Sequence[Task], successors: Mapping[Node, Node], target: Target | None = None) -> list[Task]:
    """The given order, except that a task waits for the other readers of a tensor that it would like to overwrite.

    `successors` gives the input that each output of a loop's body replaces. Where all tasks wait, the first gives up.
    A task that makes much less of a large tensor, as a weight's gradient does, runs at once, so that that can be freed.
    One that needs a message lets others go first, until the work has been done that is expected before that comes.
    """
    makers = {node: i for i, task in enumerate(tasks) for node in task.writes}
    readers: dict[Node, list[int]] = defaultdict(list)
    for i, task in enumerate(tasks):
        for node in task.reads:
            readers[node].append(i)
    needs = [{makers[node] for node in task.reads if node in makers} for task in tasks]
    for earlier, later in pairwise(i for i, task in enumerate(tasks) if task.node.op.has_effect):
        needs[later].add(earlier)
    wishes: list[set[int]] = []
    for i, task in enumerate(tasks):
        coveted = [tasks[makers[copy]].copied for copy, _ in task.overwrites] + list(map(successors.get, task.writes))
        wishes.append({reader for node in coveted if node for reader in readers[node]} - {i})
    patient = [not target or not any(x in makers and _shrinks(x, task, target) for x in task.reads) for task in tasks]
    arrivals = {x: task.node.op.arrives for task in tasks if isinstance(task.node.op, Recv) for x in task.writes}
    dues = [
        task.node.op.begins
        if isinstance(task.node.op, Recv)
        else max((arrivals.get(x, 0) for x in task.reads), default=0)
        for task in tasks
    ]
    patient = [a or not arrivals.keys().isdisjoint(task.reads) for a, task in zip(patient, tasks, strict=True)]
    works = [sum(vmax(x.kernel.macs) for x in task.kernels) if arrivals else 0 for task in tasks]
    return [tasks[i] for i in _list_schedule(needs, wishes, patient, works, dues)]


def _shrinks(source: Node, task: Task, target: Target) -> bool:
    read, written = (vmax(product(node.shape)) for node in (source, task.node))
    finishes = isinstance(source.op, Reduce | Summary) and target.is_large(source.inputs[0].shape)
    return bool(task.kernels) and (finishes or target.is_large(source.shape)) and 2 * written <= read


def _list_schedule(
    needs: Sequence[set[int]],
    wishes: Sequence[set[int]],
    patient: Sequence[bool],
    works: Sequence[int],
    dues: Sequence[int],
) -> list[int]:
    """Each item after its needs, and where some order allows after its wishes and its due of work; else the lowest."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for i, (needed, wished) in enumerate(zip(needs, wishes, strict=True)):
        for other in needed | wished:
            waiting[other].append(i)
    early = sorted((dues[i], i) for i, needed in enumerate(needs) if not needed)
    ready: list[tuple[bool, bool, int]] = []
    done: dict[int, None] = {}
    worked = 0
    while ready or early:
        while early and (early[0][0] <= worked or not ready or ready[0][0]):
            i = heapq.heappop(early)[1]
            heapq.heappush(ready, (bool(wishes[i]), patient[i], i))
        if (item := heapq.heappop(ready)[-1]) in done:
            continue
        done[item], worked = None, worked + works[item]
        for i in waiting[item]:
            needs[i].discard(item)
            wishes[i].discard(item)
            if not needs[i]:
                heapq.heappush(early, (dues[i], i))
    return list(done)
