"""A program as source code and a list of launches: all that running it needs, and what the cache stores."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

from tandem.backends.cstyle.tile import Schedule, Tile
from tandem.backends.records import decode, encode
from tandem.compiler.dtypes import DType
from tandem.compiler.graph import Graph
from tandem.compiler.kernel import Kernel
from tandem.compiler.measured import ceiling
from tandem.compiler.program import compile_graph
from tandem.compiler.signature import Costs, Signature
from tandem.compiler.steps import Call, Step, map_steps
from tandem.compiler.symbolic import Dim, Size, evaluate, sample_points, symbols
from tandem.compiler.target import Target
from tandem.files import read_container, write_container


@dataclass(frozen=True)
class Candidate:
    """A schedule and its cost. Of a kernel's candidates, each call takes the cheapest at its sizes."""

    schedule: Schedule
    cost: Size = 0
    exact: bool = False
    """Whether it is the only one that is right for some sizes, and so must be kept whatever sampling says."""


@dataclass(frozen=True)
class Variant:
    """A kernel under one schedule. Its arguments are its buffers, the fault record if it has one, and its dims."""

    name: str
    source: str
    threads: int
    shared_bytes: int
    tiles: Size
    cost: Size


@dataclass(frozen=True)
class Function:
    variants: tuple[Variant, ...]
    slots: int
    """Its buffers, the words of its measured sizes included."""
    checks_indices: bool
    dims: tuple[Dim, ...]


@dataclass(frozen=True)
class Launch(Step):
    function: int


@dataclass(frozen=True)
class Manifest:
    signature: Signature
    costs: Costs
    prelude: str
    functions: tuple[Function, ...]
    launches: tuple[Step, ...]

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


class Dialect(ABC):
    """What a language and a kind of device add to the shared renderer. Its repr is part of the cache key."""

    suffix: str

    @abstractmethod
    def target(self, precision: DType) -> Target: ...

    @abstractmethod
    def candidates(self, kernel: Kernel) -> list[Candidate]: ...

    @abstractmethod
    def prelude(self) -> str: ...

    @abstractmethod
    def buffer(self, pointer: str, name: str) -> tuple[str, str]:
        """How an entry point receives a buffer: its parameters, and the pointer that they give."""

    @abstractmethod
    def entry(self, name: str, schedule: Schedule, shared_bytes: int, parameters: str, arguments: str) -> str:
        """An entry point that calls `name_tile(tile, thread, shared, arguments)`, one tile to a block."""


def device_code(*names: str) -> str:
    return "\n".join(files("tandem.backends").joinpath(name).read_text(encoding="utf-8") for name in names)


def generate(graph: Graph, dialect: Dialect, precision: DType) -> tuple[Manifest, bytes]:
    """The manifest and the weights."""
    program = compile_graph(graph, dialect.target(precision))
    numbers: dict[Kernel, int] = {}
    functions = []
    for call in program.calls:
        if call.kernel not in numbers:
            functions.append(_function(call.kernel, f"k{len(numbers)}{_label(call.layers)}", dialect))
            numbers[call.kernel] = len(numbers)
    launches = map_steps(program.steps, lambda x: Launch(x.places, numbers[x.kernel]) if isinstance(x, Call) else x)
    return Manifest(program.signature, program.costs, dialect.prelude(), tuple(functions), launches), program.weights


def _label(layers: Sequence[str]) -> str:
    """Part of an identifier, from the last layer that the kernel computes."""
    return re.sub(r"[^A-Za-z0-9]+", "_", f"_{layers[-1][-48:]}").rstrip("_") if layers else ""


def _function(kernel: Kernel, name: str, dialect: Dialect) -> Function:
    candidates = [replace(candidate, cost=ceiling(candidate.cost)) for candidate in dialect.candidates(kernel)]
    dims = [s for s in symbols(*(candidate.cost for candidate in candidates)) if s not in kernel.dims]
    winners = [
        min(candidates, key=lambda c: evaluate(c.cost, point))
        for point in sample_points([*kernel.dims, *sorted(dims, key=str)])
    ]
    kept = [candidate for candidate in candidates if candidate.exact or candidate in winners]
    checks = bool(kernel.lookups)
    variants = (_variant(kernel, f"{name}_v{i}", c, checks, dialect) for i, c in enumerate(kept))
    return Function(tuple(variants), len(kernel.slots) + len(kernel.measured), checks, kernel.dims)


def _variant(kernel: Kernel, name: str, candidate: Candidate, checks: bool, dialect: Dialect) -> Variant:
    schedule, tile = candidate.schedule, Tile(kernel)
    if kernel.measured:  # The launch is sized for the bounds.
        tile.line(f"if (tile >= {tile.size(schedule.tiles(kernel))}) return;")
    schedule.write(tile)
    if (shared := schedule.shared_bytes(kernel)) and kernel.measured:
        tile.line("BARRIER();")  # Without it PoCL takes every branch between the last one and that return for uniform.
    buffers = [(f"GLOBAL {'const ' * (i > 0)}{tile.slot_type(i)}*", f"p{i}") for i in range(len(kernel.slots))]
    arguments = [(f"{pointer} RESTRICT {name}", *dialect.buffer(pointer, name)) for pointer, name in buffers]
    for size in map(tile.names.__getitem__, kernel.measured):
        declared, word = dialect.buffer("GLOBAL const i32*", size)
        arguments.append((f"{tile.index} {size}", declared, f"*{word}"))
    arguments += [("GLOBAL i64* fault", *dialect.buffer("GLOBAL i64*", "fault"))] * checks
    arguments += [(f"{tile.index} {dim}", f"i64 {dim}", dim) for dim in map(tile.names.__getitem__, kernel.dims)]
    parameters, declared, passed = (", ".join(column) for column in zip(*arguments, strict=True))
    lines = [
        f"// {schedule}",
        f"INLINE void {name}_tile({tile.index} tile, int thread, SHARED char* shared,\n    {parameters}) {{",
        *tile.lines,
        "}\n",
        dialect.entry(name, schedule, shared, declared, passed),
    ]
    return Variant(name, "\n".join(lines), schedule.threads, shared, ceiling(schedule.tiles(kernel)), candidate.cost)
