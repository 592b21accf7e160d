"""The compiler's pipeline, and its result: a list of kernel calls over planned memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tandem.compiler.copies import insert_copies
from tandem.compiler.fusion import fuse
from tandem.compiler.graph import Graph, Node, verify
from tandem.compiler.kernel import ContractionKernel, Kernel
from tandem.compiler.layout import Layouts
from tandem.compiler.lowering import Lowered, lower
from tandem.compiler.primitives import Constant
from tandem.compiler.rewrites import simplify
from tandem.compiler.signature import Costs, Signature
from tandem.compiler.symbolic import Size, product, round_up, total
from tandem.compiler.target import Target
from tandem.compiler.tetris import Piece, pack


class Space(Enum):
    INPUT = auto()
    OUTPUT = auto()
    WEIGHTS = auto()
    ARENA = auto()


@dataclass(frozen=True)
class Place:
    space: Space
    index: int = 0
    """Which input or output."""
    offset: Size = 0
    """Bytes into the weights or the arena."""


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    places: tuple[Place, ...]
    """Where each of the kernel's slots lies."""
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    signature: Signature
    calls: tuple[Call, ...]
    weights: bytes
    costs: Costs


def compile_graph(graph: Graph, target: Target) -> Program:
    signature = Signature.of(graph)
    graph = _checked(simplify(_checked(graph), target.precision))
    graph = _checked(insert_copies(graph, target))
    layouts = Layouts(graph, target)
    steps = [lower(group, layouts, target) for group in fuse(graph, target) if 0 not in group.value[0].shape]
    return _plan_memory(signature, graph, steps, layouts, target.alignment)


def _checked(graph: Graph) -> Graph:
    verify(graph)
    return graph


def _plan_memory(signature: Signature, graph: Graph, steps: Sequence[Lowered], layouts: Layouts, align: int) -> Program:
    places = {node: Place(Space.INPUT, i) for i, node in enumerate(graph.inputs)}
    places |= {node: Place(Space.OUTPUT, i) for i, node in enumerate(graph.outputs)}
    weights = bytearray()
    lifetimes: dict[Node, tuple[int, int]] = {}
    for time, step in enumerate(steps):
        for node in step.buffers:
            if node in places:
                continue
            if isinstance(node.op, Constant):
                places[node] = Place(Space.WEIGHTS, offset=len(weights))
                weights += layouts[node].pack(node.op.array)
                weights += bytes(-len(weights) % align)
            else:
                lifetimes[node] = (lifetimes.get(node, (time, time))[0], time)
    packing = pack([Piece(*lifetime, round_up(layouts[node].nbytes, align)) for node, lifetime in lifetimes.items()])
    places |= {node: Place(Space.ARENA, offset=offset) for node, offset in zip(lifetimes, packing.offsets, strict=True)}
    calls = tuple(Call(step.kernel, tuple(places[node] for node in step.buffers), step.layers) for step in steps)
    products = (step.kernel for step in steps if isinstance(step.kernel, ContractionKernel))
    macs = total(product(axis.extent for axis in kernel.all_axes) for kernel in products)
    return Program(signature, calls, bytes(weights), Costs(packing.size, packing.peaks, macs))
