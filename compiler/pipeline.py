"""The compiler's pipeline, and its result: a tree of steps over planned memory."""

import io
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tandem.compiler.fusion.lowering import Lowered, RangeCheck
from tandem.compiler.fusion.tasks import Task, in_order, make_tasks
from tandem.compiler.ir import control
from tandem.compiler.ir.buffer_layout import Layout, Layouts
from tandem.compiler.ir.graph import Graph, Node, apply, verify
from tandem.compiler.ir.kernel import copy_kernel
from tandem.compiler.ir.primitives import Constant, Input
from tandem.compiler.ir.signature import Costs, Port, Signature
from tandem.compiler.ir.steps import (
    BufferSlice,
    Fail,
    HostTransfer,
    KernelCall,
    MemorySpace,
    Message,
    Step,
    Switch,
    Wait,
    While,
    map_steps,
    walk,
)
from tandem.compiler.ir.symbolic import Size, maximum, positive_part, product, round_up, total
from tandem.compiler.ir.unbacked import Unbacked, only_unbacked, unbacked, upper_bound
from tandem.compiler.memory.buffer_assignment import BufferAssignment, Storage
from tandem.compiler.memory.communication_overlap import with_waits
from tandem.compiler.memory.tetris import Packing, Piece, pack
from tandem.compiler.passes.block_floating_point import with_accurate_matmuls
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.compiler.passes.flash_attention import fuse_attention
from tandem.compiler.passes.horizontal_gemm import fuse_horizontal_gemms
from tandem.compiler.passes.implicit_gemm import with_windows_in_place
from tandem.compiler.passes.layout import propagate_layouts
from tandem.compiler.passes.legalize import legalize
from tandem.compiler.passes.overflow import with_overflow_checks
from tandem.compiler.passes.precision import in_precision
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.passes.split_k import split_reductions
from tandem.compiler.target import Target


@dataclass(frozen=True)
class Program:
    signature: Signature
    steps: tuple[Step, ...]
    weights: bytes
    costs: Costs

    @property
    def calls(self) -> tuple[KernelCall, ...]:
        return tuple(step for step in walk(self.steps) if isinstance(step, KernelCall))


def compile_graph(graph: Graph, target: Target) -> Program:
    prepared, precision = in_precision(decompose_unsupported(graph, target), target.precision)
    compiler = _Compiler(replace(target, precision=precision))
    block = _Block(compiler, prepared, looped=False)
    costs = Costs(block.packing.size, block.packing.peaks, _macs(block.steps))
    return Program(Signature.of(graph), block.steps, compiler.weights.getvalue(), costs)


def passes(graph: Graph, target: Target) -> Iterator[tuple[str, Graph]]:
    """The graph after each step on its way to fusion. A region takes them when it is compiled."""
    yield "traced", _checked(graph)
    yield "simplified", (graph := _checked(simplify(graph, target.precision)))
    if target.legalized_types:
        yield "checked", (graph := _checked(with_overflow_checks(graph, target)))
    if target.shared_exponents:
        yield "precise", (graph := _checked(with_accurate_matmuls(graph, target)))
    yield "siblings", (graph := _checked(fuse_horizontal_gemms(graph, target)))
    yield "attention", (graph := _checked(fuse_attention(graph, target)))
    if target.convolves:
        yield "windows", (graph := _checked(with_windows_in_place(graph, target)))
    yield "orders", (graph := _checked(propagate_layouts(graph, target)))
    yield "parts", (graph := _checked(graph.rewrite(partial(split_reductions, target=target))))
    yield "copies", _checked(legalize(graph, target))


class _Compiler:
    """What the regions of one program share."""

    def __init__(self, target: Target) -> None:
        self.target, self.weights = target, io.BytesIO()
        self._constants: dict[tuple[Constant, Layout], BufferSlice] = {}
        self._blocks: dict[tuple[str, bool], _Block] = {}

    def constant(self, op: Constant, layout: Layout) -> BufferSlice:
        if (op, layout) not in self._constants:
            self._constants[op, layout] = BufferSlice(
                MemorySpace.WEIGHTS, offset=self.weights.tell(), nbytes=layout.nbytes
            )
            self.weights.write(layout.pack(op.array))
            self.weights.write(bytes(-self.weights.tell() % self.target.alignment))
        return self._constants[op, layout]

    def blocks(self, node: Node) -> Iterator["_Block"]:
        for region in node.op.regions if isinstance(node.op, control.RegionOp) else ():
            if (key := (region.fingerprint, isinstance(node.op, control.Loop))) not in self._blocks:
                self._blocks[key] = _Block(self, region, looped=key[1])
            yield self._blocks[key]


class _Block:
    """One graph, compiled against places of its own. The words of its `free` sizes follow its inputs.

    A loop's body has no outputs: it leaves them in its inputs' places.
    """

    def __init__(self, compiler: _Compiler, graph: Graph, *, looped: bool) -> None:
        self._compiler, target = compiler, compiler.target
        self.free = only_unbacked(graph.dims)
        ((_, graph),) = deque(passes(graph, target), maxlen=1)
        layouts = Layouts(graph, target)
        self._words: dict[Unbacked, Node] = {s: apply(Input(s.name, control.DEVICE_SCALAR)) for s in self.free}
        inputs = (*graph.inputs, *self._words.values())
        self._words |= {x.op.symbol: x.inputs[0] for x in graph.effects if isinstance(x.op, control.ReadSize)}
        successors = dict(zip(graph.outputs, graph.inputs, strict=False)) if looped else {}
        tasks = list(with_waits(in_order(make_tasks(graph, layouts, target, self._words), successors, target)))
        storages = BufferAssignment(tasks, inputs, graph.outputs, successors, layouts)
        if target.overwrites:
            storages.overwrite_operands(target)
        self._plan_memory(tasks, storages, inputs, () if looped else graph.outputs, layouts)
        self._checked: set[RangeCheck] = set()
        steps = [step for task in tasks for step in self._steps(task)]
        for output, replaced in successors.items():
            kernel = copy_kernel(layouts[output].dtype, product(output.shape))
            steps += self._calls([Lowered(kernel, (replaced, output), ())])
        self.steps = tuple(steps)

    def _plan_memory(
        self,
        tasks: Sequence[Task],
        storages: BufferAssignment,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        layouts: Layouts,
    ) -> None:
        """A region's arena is one more piece of the arena around it."""
        places = {
            storages.of[node]: BufferSlice(space, i, nbytes=positive_part(upper_bound(layouts[node].nbytes)))
            for space, nodes in ((MemorySpace.INPUT, inputs), (MemorySpace.OUTPUT, outputs))
            for i, node in enumerate(nodes)
        }
        sizes: dict[Storage, Size] = {}
        pieces: dict[object, Piece] = {}
        for node, storage in storages.of.items():
            if isinstance(node.op, Constant):
                places[storage] = self._compiler.constant(node.op, layouts[node])
            elif storage not in places and storage not in pieces:
                sizes[storage] = positive_part(upper_bound(layouts[node].nbytes))
                size = round_up(sizes[storage], self._compiler.target.alignment)
                pieces[storage] = Piece(storage.first, storage.last, size)
        for time, task in enumerate(tasks):
            if arenas := [block.packing.size for block in self._compiler.blocks(task.node)]:
                pieces[task] = Piece(time, time, maximum(*arenas))
        self.packing: Packing = pack(list(pieces.values()))
        self._parts = {
            owner: BufferSlice(MemorySpace.ARENA, offset=offset, tenant=(i,))
            for i, (owner, offset) in enumerate(zip(pieces, self.packing.offsets, strict=True))
        }
        places |= {storage: replace(self._parts[storage], nbytes=size) for storage, size in sizes.items()}
        self._places: Mapping[Node, BufferSlice] = {node: places[storage] for node, storage in storages.of.items()}
        self._storages = storages

    def _places_of(self, nodes: Sequence[Node], sizes: Sequence[Unbacked] = ()) -> tuple[BufferSlice, ...]:
        return tuple(self._places[node] for node in (*nodes, *(self._words[size] for size in sizes)))

    def _calls(self, kernels: Sequence[Lowered]) -> Iterator[Step]:
        for lowered in kernels:
            kernel, storages = lowered.kernel, [self._storages.of[node] for node in lowered.buffers]
            kernel = kernel.reading_in_place({slot for slot, storage in enumerate(storages) if storage is storages[0]})
            if not kernel.changes_nothing:
                rechecks = self._checked.issuperset(check for check, _ in lowered.checks)
                self._checked.update(check for check, whole in lowered.checks if whole)
                yield KernelCall(
                    self._places_of(lowered.buffers, kernel.unbacked), kernel, lowered.layers, rechecks=rechecks
                )

    def _steps(self, task: Task) -> Sequence[Step]:
        node = task.node
        match node.op:
            case control.Call():
                return self._bodies(task, node.inputs)[0]
            case control.Match():
                return [Switch(self._places_of(node.inputs[:1]), self._bodies(task, node.inputs[1:]))]
            case control.Loop(_, most, counted):
                count = most if counted and most is not None and not unbacked(most) else -1
                return [While(self._places_of(node.inputs[:1]), self._bodies(task, node.inputs), count)]
            case control.Check(message):
                return [Fail(self._places_of(node.inputs), message)]
            case control.Infeed(channel) | control.Outfeed(channel):
                tensors = node.inputs or task.writes
                ports = tuple(Port(f"item {i}", x.dtype, x.shape) for i, x in enumerate(tensors))
                return [HostTransfer(self._places_of(tensors), isinstance(node.op, control.Infeed), channel, ports)]
            case control.Send(link, steers):
                return [Message(self._places_of(node.inputs), True, link, steers, node.layer)]
            case control.Recv(link):
                return [Message(self._places_of(task.writes), False, link, False, node.layer)]
            case control.Await(sends, receives):
                return [Wait((), sends, receives, node.layer)]
        return list(self._calls(task.kernels))

    def _bodies(self, task: Task, operands: Sequence[Node]) -> tuple[tuple[Step, ...], ...]:
        arena, outputs = self._parts[task], self._places_of(task.writes)
        return tuple(
            block.placed(self._places_of(operands, block.free), outputs, replace(arena, tenant=(*arena.tenant, i)))
            for i, block in enumerate(self._compiler.blocks(task.node))
        )

    def placed(
        self, inputs: Sequence[BufferSlice], outputs: Sequence[BufferSlice], arena: BufferSlice
    ) -> tuple[Step, ...]:
        """The steps, within the block that runs this one."""

        def moved(place: BufferSlice) -> BufferSlice:
            if place.space in (MemorySpace.INPUT, MemorySpace.OUTPUT):
                return (inputs if place.space is MemorySpace.INPUT else outputs)[place.index]
            if place.space is MemorySpace.ARENA:
                return replace(place, offset=arena.offset + place.offset, tenant=arena.tenant + place.tenant)
            return place

        return map_steps(self.steps, lambda step: replace(step, places=tuple(map(moved, step.places))))


def _checked(graph: Graph) -> Graph:
    verify(graph)
    return graph


def _macs(steps: Sequence[Step]) -> Size:
    """-1 where the count depends on data."""
    counts = []
    for step in steps:
        match step:
            case KernelCall():
                counts.append(step.kernel.macs)
            case Switch(_, bodies):
                counts.append(arms.pop() if len(arms := set(map(_macs, bodies))) == 1 else -1)
            case While(_, (body,), count) if (each := _macs(body)) != 0:
                counts.append(-1 if -1 in (each, count) else each * count)
    return -1 if -1 in counts or unbacked(*counts) else total(counts)
