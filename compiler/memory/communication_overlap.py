"""Overlaps communication with compute: each message starts early, and is waited for as late as possible."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir.control import Await, Recv, Send
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Concat

_SENDS_KEPT = 4
"""The sends that may be in flight before the oldest is waited for, so that its buffer can be used again."""


def with_waits(tasks: Sequence[Task]) -> Iterator[Task]:
    """Yields the tasks, with a wait before each that needs a message.

    A wait reads the buffers of its messages, which are therefore left alone until then.
    """
    sent, coming = deque[Node](), deque[Node]()

    def wait(sends: int, receives: int, layer: str) -> Iterator[Task]:
        ended = [queue.popleft() for queue, count in ((sent, sends), (coming, receives)) for _ in range(count)]
        if ended:
            yield Task(replace(apply(Await(len(sent), len(coming)), *ended), layer=layer), [])

    def needed(task: Task) -> int:
        return max((i + 1 for i, x in enumerate(coming) if x in task.reads), default=0)

    for task in tasks:
        gathers = isinstance(task.node.op, Concat) and needed(task)  # Each part is copied while the next is on its way.
        parts = sorted((replace(task, kernels=[x]) for x in task.kernels), key=needed) if gathers else [task]
        for part in parts:
            yield from wait(max(len(sent) - _SENDS_KEPT, 0), needed(part), task.node.layer)
            yield part
        if isinstance(task.node.op, Send):
            sent += task.node.inputs
        elif isinstance(task.node.op, Recv):
            coming += task.writes
    yield from wait(len(sent), len(coming), "")
