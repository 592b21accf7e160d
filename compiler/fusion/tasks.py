"""Tasks: the kernels and multi-result nodes of one graph, each with the stored tensors that it reads and writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from tandem.compiler.fusion.grouping import Group
from tandem.compiler.fusion.lowering import Lowered, lower
from tandem.compiler.ir.buffer_layout import Layouts
from tandem.compiler.ir.control import Loop, ReadSize, Result, results_of
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.kernel import Load
from tandem.compiler.ir.primitives import MultiResult, Overwrite, Update
from tandem.compiler.ir.unbacked import Unbacked, only_unbacked
from tandem.compiler.ir.views import interleaves
from tandem.compiler.target import Target


@dataclass(eq=False)
class Task:
    """The kernels that store one tensor, or one kernel that stores several, or one multi-result node."""

    node: Node
    writes: list[Node]
    kernels: list[Lowered] = field(default_factory=list)
    scalars: list[Node] = field(default_factory=list)
    """The device scalars that hold its unbacked sizes."""
    launch: int | None = None
    """After horizontal fusion, the position of the first of the tasks that it shares a launch with."""

    @cached_property
    def reads(self) -> list[Node]:
        operands = self.node.inputs if isinstance(self.node.op, MultiResult) else [copy for copy, _ in self.overwrites]
        loaded = (x for kernel in self.kernels for x in kernel.buffers[len(self.writes) :])
        return list(dict.fromkeys([*operands, *loaded, *self.scalars]))

    @property
    def overwrites(self) -> list[tuple[Node, Node]]:
        """Each copy that the task changes in place, with the tensor that it then is."""
        in_place = isinstance(self.node.op, Loop | Overwrite)
        return list(zip(self.node.inputs, self.writes, strict=False)) if in_place else []

    @property
    def copied(self) -> Node | None:
        """The tensor whose leading bytes the task copies, if that is all it does."""
        match self.kernels:
            case [Lowered(kernel, (_, source))] if len(kernel.body) == 1 and isinstance(load := kernel.body[0], Load):
                return source if len(self.writes) == 1 and load.access == replace(kernel.store, slot=1) else None
        return None


def make_tasks(
    groups: Sequence[Group | Node], graph: Graph, layouts: Layouts, target: Target, scalars: Mapping[Unbacked, Node]
) -> list[Task]:
    """Lowers each group to a kernel. `scalars` gives the device scalar that holds each unbacked size."""
    used = {(node.inputs[0], node.op.index): node for node in graph.nodes if isinstance(node.op, Result)}
    tasks, unread = dict[Node, Task](), _overwritten_whole(graph)
    for work in groups:
        if isinstance(work, Group):
            task = tasks.setdefault(work.output, Task(work.output, work.outputs))
            if 0 not in work.value[0].shape and work.output not in unread:
                task.kernels.append(lowered := lower(work, layouts, target))
                task.scalars += (scalars[size] for size in lowered.kernel.unbacked)
        elif not isinstance(work.op, ReadSize):
            task = tasks[work] = Task(work, [used.get((work, i), spare) for i, spare in enumerate(results_of(work))])
            task.scalars += (scalars[size] for size in only_unbacked(work.dims))
    return list(tasks.values())


def _overwritten_whole(graph: Graph) -> set[Node]:
    """The tensors whose contents do not matter, since updates replace every element before anything reads one."""
    found = set()
    for last in (node for node in graph.nodes if isinstance(node.op, Update)):
        chain = [last]
        while isinstance((before := chain[-1].inputs[0].inputs[0]).op, Update):  # Each changes a copy of the last.
            if len(graph.users[before]) > 1 or before in graph.outputs or len(chain) >= prod(before.op.steps):
                break
            chain.append(before)
        if interleaves(chain):
            found.add(chain[-1].inputs[0])
    return found
