"""The GPU driver, and its result: source code and a list of launches, which is what the cache stores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from tandem.backends.gpu.dialect import Candidate, Dialect
from tandem.backends.gpu.expressions import label
from tandem.backends.gpu.implicit_gemm import is_strided
from tandem.backends.gpu.megakernel.basic_blocks import ControlFlowGraph
from tandem.backends.gpu.megakernel.costs import StageCosts
from tandem.backends.gpu.megakernel.renderer import MegakernelRenderer
from tandem.backends.gpu.megakernel.ring_buffers import Ring
from tandem.backends.gpu.megakernel.scheduler import best_schedule, schedule_that_pays
from tandem.backends.gpu.tensor_maps import TensorMap
from tandem.backends.protocol import Mode
from tandem.backends.records import decode, encode
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.kernel import AtomicScatterKernel, AttentionKernel, GroupedMatmulKernel, Kernel
from tandem.compiler.ir.signature import Costs, Signature
from tandem.compiler.ir.steps import HostTransfer, KernelCall, Step, map_steps, walk
from tandem.compiler.ir.symbolic import Dim, Size, evaluate, sample_points, symbols, vmax
from tandem.compiler.ir.unbacked import upper_bound
from tandem.compiler.pipeline import Compilation, Program
from tandem.compiler.target import Target
from tandem.compiler.tile.builders.gemm import SimtGemm
from tandem.errors import CompileError
from tandem.support.files import read_container, write_container

_MOST_WORK = 2
"""A megakernel saves only waiting, so it is not tried where kernels work this many times as long as they wait."""


Choose: TypeAlias = Callable[[Kernel, list[Candidate]], list[Candidate]]
"""A function from a kernel's default candidates to those that it is to have."""


@dataclass(frozen=True)
class Variant:
    """A kernel under one schedule. Its arguments are its maps, its buffers, any fault record, and its dims."""

    name: str
    source: str
    threads: int
    shared_bytes: int
    tiles: Size
    cost: Size
    maps: tuple[TensorMap, ...] = ()
    calls: int = 1
    """The calls that a horizontally fused launch makes, along the second axis of its grid."""
    schedule: str = ""
    """The schedule as text, for the workbench."""
    starts_early: bool = True
    """Whether programmatic dependent launch may start it while the previous kernel runs. Its blocks then crowd onto the
    first SMs that come free, which costs a compute-bound kernel of small blocks more than the launch's latency."""


@dataclass(frozen=True)
class Function:
    variants: tuple[Variant, ...]
    slots: int
    """The number of its buffers, the device scalars of its unbacked sizes included."""
    checks_indices: bool
    dims: tuple[Dim, ...]


@dataclass(frozen=True)
class Launch(Step):
    function: int
    may_fail: bool = True


@dataclass(frozen=True)
class Megakernel(Step):
    """The whole program as one function, which takes a call's buffers, the basic block to start at, and the dims."""

    scope: str
    loops: bool
    transfers: tuple[HostTransfer, ...]
    """The host transfers, of which it names one when it pauses for the host."""
    rings: tuple[Ring, ...]
    messages: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    signature: Signature
    costs: Costs
    prelude: str
    functions: tuple[Function, ...]
    launches: tuple[Step, ...]
    donations: tuple[tuple[int, int], ...] = ()
    """For buffer donation, the outputs that may be written over an input, each with that input."""

    @property
    def megakernel(self) -> Megakernel | None:
        return next((step for step in self.launches if isinstance(step, Megakernel)), None)

    @property
    def variants(self) -> list[Variant]:
        return [variant for function in self.functions for variant in function.variants]

    @property
    def source(self) -> str:
        return "\n".join([self.prelude, *(variant.source for variant in self.variants)])


@dataclass(frozen=True)
class Module:
    manifest: Manifest
    weights: bytes
    binaries: tuple[bytes, ...]
    """What the device's own compiler made of the source."""

    def save(self, path: Path) -> None:
        sections = {"weights": self.weights} | {str(i): binary for i, binary in enumerate(self.binaries)}
        write_container(path, encode(self.manifest), sections)

    @classmethod
    def load(cls, path: Path) -> Module:
        header, sections = read_container(path)
        weights = sections.pop("weights")
        return Module(decode(Manifest, header), weights, tuple(sections[str(i)] for i in range(len(sections))))


@dataclass(frozen=True)
class GpuProgram:
    """What the GPU driver makes of a graph. Running, profiling, autotuning, export and the workbench all take it."""

    program: Program
    manifest: Manifest
    megakernel: MegakernelRenderer | None

    @cached_property
    def calls(self) -> dict[int, KernelCall]:
        """For separate kernels, the step of the program behind each launch of the manifest, by the launch's id."""
        pairs = zip(walk(self.manifest.launches), walk(self.program.steps), strict=True)
        return {id(launch): call for launch, call in pairs if isinstance(call, KernelCall)}


def compile_for_gpu(
    graph: Graph, dialect: Dialect, precision: DType, mode: Mode, choose: Choose | None = None, *, timed: bool = False
) -> GpuProgram:
    """Compiles a graph to separate kernels or to a megakernel. With `timed`, a megakernel clocks its stages."""
    compilation = Compilation(graph, target_for(dialect, precision, mode))
    program = compilation.program(fuses_launches=mode != "single")
    staged, source = program, None
    if mode == "auto" and _may_suit_a_megakernel(program, dialect):
        if any(len(launch.written) > 1 for launch in program.launches):
            staged = compilation.program(fuses_launches=False)
        source = megakernel_source(staged, dialect, mode, timed=timed)
    elif mode == "single":
        source = megakernel_source(staged, dialect, mode, timed=timed)
    if source:
        return GpuProgram(staged, as_megakernel(staged, dialect, source), source)
    return GpuProgram(program, replace(as_kernels(program, dialect, choose), donations=program.donations), None)


def generate(
    graph: Graph, dialect: Dialect, precision: DType, mode: Mode = "graph", choose: Choose | None = None
) -> tuple[Manifest, bytes]:
    """The manifest and the weights, which are all that running a graph needs."""
    compiled = compile_for_gpu(graph, dialect, precision, mode, choose)
    return compiled.manifest, compiled.program.weights


def target_for(dialect: Dialect, precision: DType, mode: Mode) -> Target:
    """Returns the dialect's target for a mode.

    A megakernel has no kernel that needs a launch of its own, and no access that is not strided.
    """
    target = dialect.target(precision)
    if mode != "single":
        return target
    return replace(
        target, max_head_dim=0, convolves=False, pads=False, prologues=False, grouped_matmuls=False, atomics=False
    )


def program_for(graph: Graph, dialect: Dialect, precision: DType, mode: Mode) -> Program:
    """The program before any source is generated. In the mode auto it is that of separate kernels."""
    return Compilation(graph, target_for(dialect, precision, mode)).program(fuses_launches=mode != "single")


def _may_suit_a_megakernel(program: Program, dialect: Dialect) -> bool:
    """A quick test that spares a program of large kernels from being fused a second time, as stages."""
    machine = dialect.machine
    if any(map(_needs_own_launch, {call.kernel for call in program.calls})):
        return False
    separate = StageCosts(machine).as_separate_kernels(ControlFlowGraph(program.steps))
    return separate.working <= _MOST_WORK * separate.waiting


def _needs_own_launch(kernel: Kernel) -> bool:
    if isinstance(kernel, AttentionKernel | GroupedMatmulKernel | AtomicScatterKernel):
        return True
    return not all(is_strided(kernel, access) for access in kernel.accesses)


def megakernel_source(
    program: Program, dialect: Dialect, mode: Mode, *, timed: bool = False
) -> MegakernelRenderer | None:
    """The program as a megakernel, or None if it is to run as separate kernels."""
    machine = dialect.machine
    if any(map(_needs_own_launch, {call.kernel for call in program.calls})):
        return None
    signature = program.signature
    ports = len(signature.inputs) + len(signature.outputs) + len(signature.dims)
    if mode == "single" and ports > machine.most_buffers:
        raise CompileError(
            f"a megakernel on this device takes at most {machine.most_buffers} tensors, not {ports}; "
            "leave the mode at auto"
        )
    if mode == "graph" or ports > machine.most_buffers:
        return None
    schedule = (best_schedule if mode == "single" else schedule_that_pays)(ControlFlowGraph(program.steps), machine)
    if not schedule:
        return None
    source, largest = MegakernelRenderer(schedule, signature, dialect, timed=timed), dialect.largest_buffer
    if mode == "auto" and largest and max(len(program.weights), vmax(source.arena_bytes)) > largest:
        return None  # It takes the weights and the arena as one buffer each.
    return source


def as_megakernel(program: Program, dialect: Dialect, source: MegakernelRenderer) -> Manifest:
    """The manifest that runs a program as this megakernel."""
    signature, text = program.signature, source.text(dialect.megakernel_prelude())
    variant = Variant(source.name, text, source.machine.threads, source.shared_bytes, source.scope.blocks, 0)
    function = Function(
        (variant,), 2 + len(signature.inputs) + len(signature.outputs), source.may_fault, signature.dims
    )
    step = Megakernel(
        (), source.scope.name, source.loops, tuple(source.transfers), source.rings, tuple(source.messages)
    )
    costs = replace(program.costs, arena=source.arena_bytes, peaks=source.peaks)
    return Manifest(signature, costs, dialect.prelude(), (function,), (step,))


def as_kernels(program: Program, dialect: Dialect, choose: Choose | None = None) -> Manifest:
    """The manifest that runs a program as separate kernels, with the source of each."""
    numbers: dict[tuple[Kernel, int], int] = {}
    functions = []

    def launch(step: Step) -> Step:
        if not isinstance(step, KernelCall):
            return step
        if (key := (step.kernel, len(step.calls))) not in numbers:
            defaults, name = dialect.candidates(step.kernel), f"k{len(numbers)}{label(step.layers)}_{_shape(step)}"
            functions.append(_function(*key, name, dialect, choose(step.kernel, defaults) if choose else defaults))
            numbers[key] = len(numbers)
        return Launch(step.places, numbers[key], step.may_fail)

    launches = map_steps(program.steps, launch)
    return Manifest(program.signature, program.costs, dialect.prelude(), tuple(functions), launches)


def _shape(call: KernelCall) -> str:
    """Spells a kernel's family and extents for its name, which is all that a GPU's own profiler shows of it."""
    extents = (str(x.extent) if isinstance(x.extent, int) else "n" for x in call.kernel.all_axes)
    return "_".join(filter(None, [call.kernel.family, "x".join(extents)]))


def _function(kernel: Kernel, calls: int, name: str, dialect: Dialect, candidates: list[Candidate]) -> Function:
    candidates = [replace(candidate, cost=upper_bound(candidate.cost)) for candidate in candidates]
    dims = [s for s in symbols(*(candidate.cost for candidate in candidates)) if s not in kernel.dims]
    winners = [
        min(candidates, key=lambda c: (c.tuned, evaluate(c.cost, point)))
        for point in sample_points([*kernel.dims, *sorted(dims, key=str)])
    ]
    kept = [candidate for candidate in candidates if candidate.exact or candidate.tuned or candidate in winners]
    variants = (_variant(kernel, calls, f"{name}_v{i}", c, dialect) for i, c in enumerate(kept))
    return Function(
        tuple(variants), calls * len(kernel.slots) + len(kernel.unbacked), bool(kernel.indirect_indices), kernel.dims
    )


def _variant(kernel: Kernel, calls: int, name: str, candidate: Candidate, dialect: Dialect) -> Variant:
    schedule = candidate.schedule
    source, function = dialect.kernel_source(name, kernel, schedule, calls)
    tiles = upper_bound(schedule.tiles(kernel))
    return Variant(
        name,
        source,
        schedule.threads,
        function.shared_bytes,
        tiles,
        candidate.cost,
        function.maps,
        calls,
        str(schedule),
        starts_early=not isinstance(schedule, SimtGemm),
    )
