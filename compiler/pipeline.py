"""The compiler's only driver: every pass by name, from a traced graph to a program, and each stage as text.

`PROGRAM_PASSES` see the whole program at once. The graph and each region in it then go through `GRAPH_PASSES`, and
through `KERNEL_PASSES`, which fuse it into kernels, order those and plan their memory.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tandem.compiler.fusion.fallback import materialize_attention, tighter_limits
from tandem.compiler.fusion.grouping import FusionLimits, Group, fuse
from tandem.compiler.fusion.horizontal import fuse_horizontally
from tandem.compiler.fusion.lowering import Lowered
from tandem.compiler.fusion.multi_output import fuse_multi_output
from tandem.compiler.fusion.printer import format_groups, format_tasks
from tandem.compiler.fusion.tasks import Task, make_tasks
from tandem.compiler.ir import control, dtypes
from tandem.compiler.ir.buffer_layout import Layouts
from tandem.compiler.ir.graph import Graph, Node, apply, is_verifying, verify
from tandem.compiler.ir.kernel import copy_kernel
from tandem.compiler.ir.kernel_printer import format_steps
from tandem.compiler.ir.primitives import Input
from tandem.compiler.ir.signature import Costs, Signature
from tandem.compiler.ir.steps import KernelCall, Step, count_macs, map_steps, walk
from tandem.compiler.ir.symbolic import maximum, product
from tandem.compiler.ir.unbacked import Unbacked, only_unbacked
from tandem.compiler.memory.buffer_assignment import BufferAssignment
from tandem.compiler.memory.communication_overlap import with_waits
from tandem.compiler.memory.dependencies import task_dependencies
from tandem.compiler.memory.donation import donations
from tandem.compiler.memory.emission import Block, StepEmitter
from tandem.compiler.memory.ordering import order_tasks
from tandem.compiler.memory.planning import Weights, plan_memory
from tandem.compiler.passes.atomic_scatters import use_atomic_scatters
from tandem.compiler.passes.block_floating_point import with_accurate_matmuls
from tandem.compiler.passes.cascades import form_cascades
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.compiler.passes.flash_attention import fuse_attention
from tandem.compiler.passes.gather_rows import gather_whole_rows
from tandem.compiler.passes.horizontal_gemm import fuse_horizontal_gemms
from tandem.compiler.passes.implicit_gemm import lower_convolutions
from tandem.compiler.passes.known_indices import fold_known_indices
from tandem.compiler.passes.layout import propagate_layouts
from tandem.compiler.passes.legalize import legalize
from tandem.compiler.passes.matmul_rows import split_matmul_rows
from tandem.compiler.passes.overflow import with_overflow_checks
from tandem.compiler.passes.padding import fold_padding
from tandem.compiler.passes.pointwise_concats import inline_concats
from tandem.compiler.passes.precision import in_precision
from tandem.compiler.passes.prologues import fuse_prologues
from tandem.compiler.passes.quantization.folding import fold_quantization
from tandem.compiler.passes.raise_composites import raise_composites
from tandem.compiler.passes.reshape_sinking import sink_reshapes
from tandem.compiler.passes.scans import lower_scans
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.passes.soft_float import emulate_remaining, soften_floats
from tandem.compiler.passes.split_k import split_reductions
from tandem.compiler.passes.weight_only import with_weight_only_matmuls
from tandem.compiler.target import Target


@dataclass(frozen=True)
class Program:
    """A compiled graph: a tree of steps over planned memory."""

    signature: Signature
    steps: tuple[Step, ...]
    weights: bytes
    costs: Costs

    @property
    def launches(self) -> tuple[KernelCall, ...]:
        return tuple(step for step in walk(self.steps) if isinstance(step, KernelCall))

    @property
    def calls(self) -> tuple[KernelCall, ...]:
        """Every call of a kernel, those that share a launch one by one."""
        return tuple(call for launch in self.launches for call in launch.calls)

    @property
    def donations(self) -> tuple[tuple[int, int], ...]:
        return donations(self.steps)

    def __str__(self) -> str:
        return format_steps(self.steps)


class _Region:
    """One graph on its way through `KERNEL_PASSES`, each of which is a method."""

    graph: Graph
    groups: list[Group | Node]
    tasks: list[Task]
    buffers: BufferAssignment
    block: Block

    def __init__(self, graph: Graph, builder: "_Builder", *, looped: bool) -> None:
        self.graph, self.target, self._builder, self._looped = graph, builder.target, builder, looped
        self._limits: dict[Node, FusionLimits] = {}
        self._given = {size: apply(Input(size.name, control.DEVICE_SCALAR)) for size in only_unbacked(graph.dims)}

    @property
    def _inputs(self) -> tuple[Node, ...]:
        return *self.graph.inputs, *self._given.values()

    @property
    def _scalars(self) -> dict[Unbacked, Node]:
        """The device scalar that holds each unbacked size."""
        read = {x.op.symbol: x.inputs[0] for x in self.graph.effects if isinstance(x.op, control.ReadSize)}
        return self._given | read

    @property
    def _carried(self) -> dict[Node, Node]:
        """The input that each output replaces, if the graph is a loop's body."""
        return dict(zip(self.graph.outputs, self.graph.inputs, strict=False)) if self._looped else {}

    def fuse(self) -> None:
        self.groups = fuse(self.graph, self.target, self._limits)

    def fuse_outputs(self) -> None:
        self.groups = fuse_multi_output(self.groups, self.graph, self.target)

    def lower(self) -> None:
        self._layouts = Layouts(self.graph, self.target)
        self.tasks = make_tasks(self.groups, self.graph, self._layouts, self.target, self._scalars)

    def fit(self) -> None:
        """Fuses the graph again, with a fallback for each kernel that the target cannot take, until none is left."""
        assert self.target.fits
        while True:
            kernels = (lowered for task in self.tasks for lowered in task.kernels)
            misfits = [x.group for x in kernels if x.group and not self.target.fits(x.kernel)]
            if (graph := materialize_attention(self.graph, misfits, self.target)) is not self.graph:
                self.graph = graph
            elif limits := tighter_limits(misfits):
                self._limits |= {node: new.within(self._limits.get(node, new)) for node, new in limits.items()}
            else:
                return
            self.fuse()
            self.fuse_outputs()
            self.lower()

    def fuse_horizontally(self) -> None:
        predecessors = task_dependencies(self.tasks).predecessors
        self.tasks = fuse_horizontally(self.tasks, predecessors, self.graph, self._layouts, self.target)

    def order(self) -> None:
        self.tasks = list(with_waits(order_tasks(self.tasks, self._carried, self.target)))

    def assign_buffers(self) -> None:
        self.buffers = BufferAssignment(self.tasks, self._inputs, self.graph.outputs, self._carried, self._layouts)
        if self.target.overwrites:
            self.buffers.overwrite_operands(self.target)

    def plan_memory(self) -> None:
        regions = {task: blocks for task in self.tasks if (blocks := self._builder.blocks(task.node))}
        arenas = {task: maximum(*(block.packing.size for block in blocks)) for task, blocks in regions.items()}
        outputs = () if self._looped else self.graph.outputs
        plan = plan_memory(
            self.tasks, self.buffers, self._inputs, outputs, arenas, self._layouts, self._builder.weights
        )
        emitter = StepEmitter(self.graph, plan, self._scalars, regions, self.target)
        copies = (
            Lowered(copy_kernel(self._layouts[output].dtype, product(output.shape)), (replaced, output), ())
            for output, replaced in self._carried.items()
        )
        self.block = Block((*emitter.steps(self.tasks), *emitter.launches(copies)), plan.packing, tuple(self._given))

    def show_groups(self) -> str:
        return format_groups(self.groups, self.graph)

    def show_tasks(self) -> str:
        return format_tasks(self.tasks, self.graph)

    def show_buffers(self) -> str:
        aliases = {node: storage.port or storage.nodes[0] for node, storage in self.buffers.of.items()}
        return format_tasks(self.tasks, self.graph, aliases)

    def show_steps(self) -> str:
        return format_steps(self.block.steps)


@dataclass(frozen=True)
class GraphPass:
    """A pass from graph to graph, which runs for the targets that it `applies` to."""

    name: str
    run: Callable[[Graph, Target], Graph]
    applies: Callable[[Target], object] = lambda target: True


@dataclass(frozen=True)
class KernelPass:
    """A pass from fusion onward, with the function that prints its result."""

    name: str
    run: Callable[[_Region], None]
    show: Callable[[_Region], str]
    applies: Callable[[Target], object] = lambda target: True


def _then_simplified(rewrite: Callable[[Graph], Graph]) -> Callable[[Graph, Target], Graph]:
    return lambda graph, target: graph if (new := rewrite(graph)) is graph else simplify(new, target.precision)


PROGRAM_PASSES = (
    GraphPass("traced", lambda graph, target: graph),
    GraphPass("raised", lambda graph, target: raise_composites(graph)),
    GraphPass("integers", lambda graph, target: fold_quantization(graph, floats=target.has_floats)),
    GraphPass("soft-float", soften_floats, applies=lambda target: not target.has_floats),
    GraphPass("padding", lambda graph, target: fold_padding(graph)),
    GraphPass("decomposed", decompose_unsupported),
    GraphPass("mixed", lambda graph, target: in_precision(graph, target.precision)[0]),
)
GRAPH_PASSES = (
    GraphPass("simplified", lambda graph, target: simplify(graph, target.precision)),
    GraphPass("indices", _then_simplified(fold_known_indices), applies=lambda target: target.caches_loads),
    GraphPass("epilogues", _then_simplified(split_matmul_rows), applies=lambda target: target.caches_loads),
    GraphPass("cascades", form_cascades, applies=lambda target: target.cascades),
    GraphPass("checked", with_overflow_checks, applies=lambda target: target.legalized_types),
    GraphPass("emulated", emulate_remaining, applies=lambda target: not target.has_floats),
    GraphPass("precise", with_accurate_matmuls, applies=lambda target: target.shared_exponents),
    GraphPass("weight-only", with_weight_only_matmuls, applies=lambda target: not target.caches_loads),
    GraphPass("siblings", fuse_horizontal_gemms),
    GraphPass("attention", fuse_attention),
    GraphPass("windows", lower_convolutions, applies=lambda target: target.convolves),
    GraphPass("gathers", gather_whole_rows, applies=lambda target: target.costs.index_cycles),
    GraphPass("orders", propagate_layouts),
    GraphPass("reshapes", lambda graph, target: sink_reshapes(graph), applies=lambda target: target.caches_loads),
    GraphPass("atomics", use_atomic_scatters, applies=lambda target: target.atomics),
    GraphPass("parts", split_reductions),
    GraphPass("scans", lower_scans, applies=lambda target: target.scans),
    GraphPass("concats", inline_concats, applies=lambda target: target.pads and target.caches_loads),
    GraphPass("prologues", fuse_prologues, applies=lambda target: target.prologues),
    GraphPass("copies", legalize),
)
KERNEL_PASSES = (
    KernelPass("fused", _Region.fuse, _Region.show_groups),
    KernelPass("multi-output", _Region.fuse_outputs, _Region.show_groups, applies=lambda x: x.max_outputs > 1),
    KernelPass("lowered", _Region.lower, _Region.show_tasks),
    KernelPass("fitted", _Region.fit, _Region.show_tasks, applies=lambda x: x.fits),
    KernelPass("horizontal", _Region.fuse_horizontally, _Region.show_tasks, applies=lambda x: x.launch_pointers),
    KernelPass("scheduled", _Region.order, _Region.show_tasks),
    KernelPass("assigned", _Region.assign_buffers, _Region.show_buffers),
    KernelPass("planned", _Region.plan_memory, _Region.show_steps),
)


def compile_graph(graph: Graph, target: Target) -> Program:
    """Runs every pass, and returns the program for a target."""
    return Compilation(graph, target).program()


def passes(graph: Graph, target: Target) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass on its way to fusion."""
    yield from _run(GRAPH_PASSES, (yield from _run(PROGRAM_PASSES, graph, target)), _storing(target))


def stages(graph: Graph, target: Target) -> Iterator[tuple[str, str]]:
    """The text of the program after each pass. Only the last shows what has become of its regions."""
    for name, result in passes(graph, target):
        yield name, str(result)
    region = _Region(result, _Builder(Compilation(graph, target), _storing(target)), looped=False)
    for done in _run_on_region(region):
        yield done.name, done.show(region)


class Compilation:
    """Compiles one graph, and keeps what the graph passes make, so that it can be fused in more than one way."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._regions: dict[str, Graph] = {}

    def program(self, *, fuses_launches: bool = True) -> Program:
        """Fuses the graph into kernels, and plans their memory.

        Without `fuses_launches` there is no multi-output or horizontal fusion, as a megakernel needs.
        """
        target = _storing(self._target if fuses_launches else replace(self._target, max_outputs=1, launch_pointers=0))
        builder = _Builder(self, target)
        block = builder.block(self._legalized, looped=False)
        costs = Costs(block.packing.size, block.packing.peaks, count_macs(block.steps))
        steps = map_steps(
            block.steps,
            lambda x: replace(x, kernel=target.rewrite_kernel(x.kernel)) if isinstance(x, KernelCall) else x,
        )
        return Program(Signature.of(self._graph), steps, builder.weights.data.getvalue(), costs)

    @cached_property
    def _legalized(self) -> Graph:
        return _last(passes(self._graph, self._target))

    def legalized_region(self, region: Graph) -> Graph:
        if region.fingerprint not in self._regions:
            self._regions[region.fingerprint] = _last(_run(GRAPH_PASSES, region, _storing(self._target)))
        return self._regions[region.fingerprint]


class _Builder:
    """Holds what the regions of one program share: the weights, and the blocks of equal regions."""

    def __init__(self, compilation: Compilation, target: Target) -> None:
        self.target, self.weights, self._compilation = target, Weights(target.alignment), compilation
        self._blocks: dict[tuple[str, bool], Block] = {}

    def block(self, graph: Graph, *, looped: bool) -> Block:
        deque(_run_on_region(region := _Region(graph, self, looped=looped)), maxlen=0)
        return region.block

    def blocks(self, node: Node) -> list[Block]:
        """One for each region that a node runs."""
        if not isinstance(node.op, control.RegionOp):
            return []
        looped = isinstance(node.op, control.Loop)
        for region in node.op.regions:
            if (key := (region.fingerprint, looped)) not in self._blocks:
                self._blocks[key] = self.block(self._compilation.legalized_region(region), looped=looped)
        return [self._blocks[region.fingerprint, looped] for region in node.op.regions]


def _run(table: Sequence[GraphPass], graph: Graph, target: Target) -> Generator[tuple[str, Graph], None, Graph]:
    """Yields the name and the result of each pass that applies to the target, and returns the last graph."""
    for step in table:
        if step.applies(target):
            graph = step.run(graph, target)
            if is_verifying():
                verify(graph)
            yield step.name, graph
    return graph


def _run_on_region(region: _Region) -> Iterator[KernelPass]:
    for step in KERNEL_PASSES:
        if step.applies(region.target):
            step.run(region)
            yield step


def _last(graphs: Iterator[tuple[str, Graph]]) -> Graph:
    """Returns the last graph, and keeps none of the others, whose constants may be large."""
    return deque(graphs, maxlen=1)[0][1]


def _storing(target: Target) -> Target:
    """The target after the pass `mixed`: fp8 is only for the operands of matmuls, and the rest is stored in bf16."""
    return replace(target, precision=dtypes.bfloat16) if target.precision in dtypes.FLOAT8 else target
