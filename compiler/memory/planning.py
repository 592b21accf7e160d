"""Memory planning: gives every buffer of a graph its place among the inputs, the outputs, the weights or the arena."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tandem.compiler.fusion.tasks import Task
from tandem.compiler.ir.buffer_layout import Layout, Layouts
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Constant
from tandem.compiler.ir.steps import BufferSlice, MemorySpace
from tandem.compiler.ir.symbolic import Size, positive_part, round_up
from tandem.compiler.ir.unbacked import upper_bound
from tandem.compiler.memory.buffer_assignment import BufferAssignment, Storage
from tandem.compiler.memory.tetris import Packing, Piece, pack


class Weights:
    """The constants of all the regions of a program, each packed once."""

    def __init__(self, alignment: int) -> None:
        self.alignment, self.data = alignment, io.BytesIO()
        self._places: dict[tuple[Constant, Layout], BufferSlice] = {}

    def place(self, op: Constant, layout: Layout) -> BufferSlice:
        if (op, layout) not in self._places:
            self._places[op, layout] = BufferSlice(MemorySpace.WEIGHTS, offset=self.data.tell(), nbytes=layout.nbytes)
            self.data.write(layout.pack(op.array))
            self.data.write(bytes(-self.data.tell() % self.alignment))
        return self._places[op, layout]


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[Node, BufferSlice]
    arenas: Mapping[Task, BufferSlice]
    """For each task that runs regions, the part of the arena that is theirs."""
    packing: Packing


def plan_memory(
    tasks: Sequence[Task],
    buffers: BufferAssignment,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    arenas: Mapping[Task, Size],
    layouts: Layouts,
    weights: Weights,
) -> MemoryPlan:
    """Packs the temporaries into the arena, and gives every buffer its place.

    `arenas` gives the bytes that a task's regions need, which are one more piece of the arena around them.
    """

    def most_bytes(node: Node) -> Size:
        return positive_part(upper_bound(layouts[node].nbytes))

    places = {
        buffers.of[node]: BufferSlice(space, i, nbytes=most_bytes(node))
        for space, nodes in ((MemorySpace.INPUT, inputs), (MemorySpace.OUTPUT, outputs))
        for i, node in enumerate(nodes)
    }
    # The tasks of a horizontally fused launch run at once, so a buffer that one of them uses lives through all.
    starts = {task.launch: time for time, task in reversed(list(enumerate(tasks))) if task.launch is not None}
    ends = {task.launch: time for time, task in enumerate(tasks) if task.launch is not None}
    spans = {time: (starts[x.launch], ends[x.launch]) for time, x in enumerate(tasks) if x.launch is not None}
    sizes: dict[Storage, Size] = {}
    pieces: dict[Storage | Task, Piece] = {}
    for node, storage in buffers.of.items():
        if isinstance(node.op, Constant):
            places[storage] = weights.place(node.op, layouts[node])
        elif storage not in places and storage not in pieces:
            first = spans[storage.first][0] if storage.first in spans else storage.first
            last = spans[storage.last][1] if storage.last in spans else storage.last
            sizes[storage] = most_bytes(node)
            pieces[storage] = Piece(first, last, round_up(sizes[storage], weights.alignment))
    pieces |= {task: Piece(time, time, arenas[task]) for time, task in enumerate(tasks) if task in arenas}
    packing = pack(list(pieces.values()))
    parts = {
        owner: BufferSlice(MemorySpace.ARENA, offset=offset, allocation=(i,))
        for i, (owner, offset) in enumerate(zip(pieces, packing.offsets, strict=True))
    }
    places |= {storage: replace(parts[storage], nbytes=size) for storage, size in sizes.items()}
    return MemoryPlan(
        {node: places[storage] for node, storage in buffers.of.items()}, {task: parts[task] for task in arenas}, packing
    )
