"""From a graph to a binary: each distinct kernel becomes a subroutine, which is called with base registers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from tandem.backends.chip.codegen.emit import Emitter
from tandem.backends.chip.codegen.flash_attention import Unfused, widest_head
from tandem.backends.chip.codegen.instruction_selection import FORMATS
from tandem.backends.chip.codegen.ir import TooLarge, Variable
from tandem.backends.chip.codegen.subroutines import subroutine
from tandem.backends.chip.link.interface import STAND_INS, as_float32, describe, held_bytes
from tandem.backends.chip.link.main_program import MainProgram
from tandem.backends.chip.link.overlays import Code, lay_out
from tandem.backends.protocol import Options
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.signature import Signature
from tandem.compiler.ir.steps import BufferSlice, Fail, HostTransfer, MemorySpace, walk
from tandem.compiler.ir.symbolic import (
    PositivePart,
    Quotient,
    Size,
    Symbol,
    from_terms,
    round_up,
    substitute,
    terms,
    vmax,
)
from tandem.compiler.passes.overflow import inputs_cast_to_float32
from tandem.compiler.pipeline import Program, compile_graph
from tandem.compiler.target import CostModel, Target
from tandem.errors import CompileError
from tandem.isa import binary as abi
from tandem.isa.binary import Binary
from tandem.isa.config import ChipConfig

_WEIGHTS, _WORKSPACE = Variable("weights", max=abi.ADDRESS_SPACE), Variable("workspace", max=abi.ADDRESS_SPACE)
_SHARED_REGISTERS = 12
"""For parts of addresses that many calls need. They are worked out once, when the program starts."""


def compile_binary(graph: Graph, options: Options) -> Binary:
    """Where a fused kernel turns out too large for the chip, the graph is fused again under tighter limits."""
    config = options.chip
    target = Target(
        "the chip",
        options.precision,
        types=tuple(FORMATS),
        legalized_types=STAND_INS,
        rounds_float64=options.rounds_float64,
        matrix_types=tuple(dtype for dtype in FORMATS if dtype != dtypes.int32),
        alignment=abi.ALIGNMENT,
        row_alignment=config.bus_bytes,
        shared_exponents=not options.tf32,
        head_width=widest_head(config),
        costs=_cost_model(config),
        least_scores=0,
        attends_again=False,
        caches_loads=False,
        max_outputs=5,
        convolves=True,
        pads=config.windows,
        turns_lhs=config.transposed_a,
    )
    rounded = range(len(graph.inputs)) if options.rounds_float64 else inputs_cast_to_float32(graph)
    signature = Signature.of(graph)
    inputs = tuple(as_float32(port) if i in rounded else port for i, port in enumerate(signature.inputs))
    while True:
        try:
            return _link(replace(compile_graph(graph, target), signature=replace(signature, inputs=inputs)), options)
        except Unfused:
            target = replace(target, head_width=0)
        except TooLarge as error:
            if target.max_operations == 1:
                raise CompileError(
                    f"even one operation of this program needs more {error} than the chip has"
                ) from error
            operations, operands = target.max_operations // 2, max(target.max_operands - 2, 4)
            target = replace(target, max_operations=operations, max_operands=operands)
            target = replace(target, head_width=0, max_outputs=1) if operations < 32 else target


def _cost_model(config: ChipConfig) -> CostModel:
    """A kernel's fixed cost is that of filling and draining its pipeline of tiles, taken as 128 KiB on any chip."""
    return CostModel(
        launch_cycles=(128 << 10) / config.bus_bytes,
        bytes_per_cycle=config.bus_bytes,
        operations_per_cycle=config.array,
        macs_per_cycle=config.array**2,
        matmul_tile=(config.array, config.array),
        overlaps_epilogues=True,
    )


def _link(program: Program, options: Options) -> Binary:
    signature, config, precision = program.signature, options.chip, options.precision
    ports = (*signature.inputs, *signature.outputs)
    offsets: list[Size] = [0, *accumulate(round_up(held_bytes(port), abi.ALIGNMENT) for port in ports)]
    asks = any(isinstance(step, HostTransfer | Fail) for step in walk(program.steps))
    offsets.append(offsets[-1] + abi.ALIGNMENT * asks)  # The mailbox, and then the arena.
    workspace = offsets[-1] + program.costs.arena
    _check_size(program, workspace)
    registers: dict[Size, int] = {_WEIGHTS: abi.WEIGHTS_REGISTER, _WORKSPACE: abi.WORKSPACE_REGISTER}
    registers |= {dim: abi.FIRST_DIM_REGISTER + i for i, dim in enumerate(signature.dims)}
    arena = Variable("arena", max=abi.ADDRESS_SPACE)

    def address(place: BufferSlice) -> Size:
        if place.space in (MemorySpace.WEIGHTS, MemorySpace.ARENA):
            return (_WEIGHTS if place.space is MemorySpace.WEIGHTS else arena) + place.offset
        return _WORKSPACE + offsets[place.index + len(signature.inputs) * (place.space is MemorySpace.OUTPUT)]

    start = Emitter(config, registers, {})
    start.compute(_WORKSPACE + offsets[-1], start.register_of(arena))
    for size in _worth_keeping([address(place) for call in program.calls for place in call.places]):
        start.compute(size, start.register_of(size))
    main = MainProgram(program, config, start.registers, address, _WORKSPACE + offsets[-2])
    parts = [Code(start.words()), *main.parts(program.steps)]
    kernels = dict.fromkeys(call.kernel for call in program.calls)
    subroutines = {kernel: subroutine(kernel, config, precision, start.registers) for kernel in kernels}
    words, notes, sections = lay_out(parts, subroutines, config)

    def in_workspace(place: BufferSlice) -> Size:
        return substitute(address(place), {arena: offsets[-1], _WORKSPACE: 0})

    requests = {x: list(map(in_workspace, x.places)) for x in main.requests}
    fields = describe(program, offsets, workspace, requests, rounds_float64=options.rounds_float64)
    return Binary(
        config, tuple(words), program.weights, notes=tuple(sorted(notes.items())), sections=tuple(sections), **fields
    )


def _check_size(program: Program, workspace: Size) -> None:
    needed = len(program.weights) + vmax(workspace)
    longest = max((vmax(axis.extent) for call in program.calls for axis in call.kernel.all_axes), default=0)
    if max(needed + 2**24, longest) > abi.ADDRESS_SPACE:
        ranges = ", ".join(f"{dim.name} {dim.min}:{dim.max}" for dim in program.signature.dims)
        raise CompileError(
            f"the program needs {max(needed, longest) / 2**30:.1f} GiB, and the chip has {abi.ADDRESS_SPACE >> 30}"
            + f"; narrow the ranges ({ranges})" * bool(ranges)
        )


def _parts(size: Size) -> Iterator[Size]:
    """The parts of a size that take instructions to compute, inner ones first."""
    for monomial, _ in terms(size):
        for atom in monomial:
            if isinstance(atom, Quotient | PositivePart):
                yield from _parts(atom.value if isinstance(atom, PositivePart) else atom.numerator)
                yield atom
        if len(monomial) > 1:
            yield from_terms([(monomial, 1)])


def _worth_keeping(addresses: Sequence[Size]) -> list[Size]:
    counts = Counter(part for address in addresses for part in _parts(address) if not isinstance(part, Symbol))
    kept = {part for part, count in counts.most_common(_SHARED_REGISTERS) if count > 1}
    return [part for part in counts if part in kept]
