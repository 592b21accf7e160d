"""Dependency analysis: which operations must wait for which, given the buffers that each reads and writes.

Ordering, horizontal fusion, buffer donation, the megakernel's scheduler and the chip's backward slice all ask it. A
buffer is anything hashable: a node of the graph before memory is planned, and `BufferSlice.buffer` after.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir.graph import post_order
from tandem.compiler.ir.steps import Step

Buffer = TypeVar("Buffer", bound=Hashable)

_EFFECTS = "effects"
"""A token that every task with an effect writes, which keeps those in order."""


class Dependencies(Generic[Buffer]):
    """Operations are numbered in program order, and each is given as what it reads and what it writes."""

    def __init__(self, operations: Iterable[tuple[Sequence[Buffer], Sequence[Buffer]]]) -> None:
        self.hazards: list[list[tuple[int, Buffer]]] = []
        """For each operation, the earlier ones that must end first, each with the buffer that is the cause.

        These are the nearest read-after-write, write-after-write and write-after-read hazards.
        """
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        self._reads: list[Sequence[Buffer]] = []
        since_write: dict[Buffer, list[int]] = defaultdict(list)
        for number, (reads, writes) in enumerate(operations):
            touched = dict.fromkeys([*writes, *reads])
            hazards = [(self.writers[buffer][-1], buffer) for buffer in touched if self.writers.get(buffer)]
            for buffer in dict.fromkeys(writes):
                hazards += [(reader, buffer) for reader in since_write.pop(buffer, ())]
                self.writers[buffer].append(number)
            for buffer in dict.fromkeys(reads):
                self.readers[buffer].append(number)
                if buffer not in writes:
                    since_write[buffer].append(number)
            self.hazards.append(hazards)
            self._reads.append(reads)

    @property
    def predecessors(self) -> list[set[int]]:
        """For each operation, those that it has a hazard with."""
        return [{earlier for earlier, _ in hazards} for hazards in self.hazards]

    def backward_slice(self, buffers: Iterable[Buffer]) -> set[Buffer]:
        """These buffers, and all that their contents may come from. Order is ignored, so it holds for loops too."""

        def sources(buffer: Buffer) -> list[Buffer]:
            return [source for writer in self.writers[buffer] for source in self._reads[writer]]

        return set(post_order(buffers, sources))


def task_dependencies(tasks: Sequence[Task]) -> Dependencies[Hashable]:
    return Dependencies(
        (task.reads, [*task.writes, _EFFECTS] if task.node.op.has_effect else task.writes) for task in tasks
    )


def step_dependencies(steps: Iterable[Step]) -> Dependencies[Hashable]:
    return Dependencies(([x.buffer for x in step.read], [x.buffer for x in step.written]) for step in steps)
