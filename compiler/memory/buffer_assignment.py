"""Buffer assignment: decides which tensors share a buffer.

An update or a loop always works on a copy of its operand, and a loop's body always ends by copying each output over the
input that it replaces. That is right for any program. As a register allocator does with moves, this pass then gives the
two ends of such a copy one buffer wherever their lives do not overlap, and the copy disappears.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir.buffer_layout import Layouts
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Constant
from tandem.compiler.target import Target


@dataclass(eq=False)
class Storage:
    """A buffer, with the tensors that it holds in turn and its live range."""

    nodes: list[Node]
    first: int
    last: int
    """The buffer is live from task `first` to this one, both included."""
    port: Node | None = None
    """The input or output whose buffer it is, or should be. Two buffers with different ports never merge."""
    writable: bool = True
    changed: int = -1
    """The last task that overwrites it. A copy that was taken before then no longer equals it."""


class BufferAssignment:
    """The buffer of each tensor of some ordered tasks, with copies coalesced where that is safe."""

    def __init__(
        self,
        tasks: Sequence[Task],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        carried: Mapping[Node, Node],
        layouts: Layouts,
    ) -> None:
        self._tasks, self._layouts, replaced = tasks, layouts, set(carried.values())
        self.of = {node: Storage([node], -1, -1, node, node in replaced) for node in inputs}
        for time, task in enumerate(tasks):
            for node in (*task.writes, *task.reads):
                fresh = Storage([node], time, time, writable=not isinstance(node.op, Constant))
                self.of.setdefault(node, fresh).last = time
        for node in outputs:
            self.of[node].last, self.of[node].port = len(tasks), carried.get(node, node)
        for time, task in enumerate(tasks):
            for copy, result in task.overwrites:
                source = tasks[self.of[copy].first].copied
                self._merge(self.of[copy], self.of[result])
                if source is not None:
                    self._reuse(source, copy, time)
                self.of[result].changed = time
        for output, replaced_input in carried.items():
            self._reuse(replaced_input, output, self.of[output].first)

    def overwrite_operands(self, target: Target) -> None:
        """Gives a large tensor the buffer of an operand that dies as it is made, as a softmax's gradient allows."""
        for time, task in enumerate(self._tasks):
            plain = len(task.kernels) == 1 and not task.kernels[0].kernel.matrices and not task.overwrites
            if not plain or not target.is_large(task.node.shape):
                continue
            for operand in task.reads:
                ours, theirs = self.of[operand], self.of[task.node]
                if (ours.last, ours.port, theirs.first, theirs.port) == (time, None, time, None):
                    self._reuse(operand, task.node, time)

    def _reuse(self, old: Node, new: Node, time: int) -> None:
        """Merges two buffers if the old one is free once the task at `time` starts to write the new one."""
        ours, theirs = self.of[old], self.of[new]
        if ours is theirs or not ours.writable or len({ours.port, theirs.port} - {None}) > 1:
            return
        kinds = {(self._layouts[node].dtype, self._layouts[node].nbytes) for node in (old, new)}
        if len(kinds) > 1 or ours.changed >= theirs.first:
            return
        if ours.last < time or (ours.last == time and self._reads_as_it_writes(self._tasks[time], ours, theirs)):
            self._merge(ours, theirs)

    def _reads_as_it_writes(self, task: Task, storage: Storage, written: Storage) -> bool:
        """Whether each element that the task reads of the buffer is the one that it is about to write."""
        if len(task.kernels) != 1:
            return False
        kernel, buffers = task.kernels[0].kernel, task.kernels[0].buffers
        if any(self.of[scalar] is storage for scalar in task.scalars):
            return False
        slots = {slot for slot, node in enumerate(buffers) if slot and self.of[node] is storage}
        output = next((slot for slot, node in enumerate(task.writes) if self.of[node] is written), 0)
        return kernel.may_overwrite(output, slots)

    def _merge(self, one: Storage, other: Storage) -> None:
        small, large = sorted((one, other), key=lambda storage: len(storage.nodes))
        large.nodes += small.nodes
        large.first, large.last = min(one.first, other.first), max(one.last, other.last)
        large.port, large.changed = one.port or other.port, max(one.changed, other.changed)
        self.of.update(dict.fromkeys(small.nodes, large))
