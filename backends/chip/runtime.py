"""The host's side of a run on the simulated chip: it lays out memory, starts the chip once, and reads the results."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from tandem import progress
from tandem.backends.cache import cached
from tandem.backends.chip.interface import Interface, held_bytes, held_type
from tandem.backends.chip.link import compile_binary
from tandem.backends.protocol import Options, Stats, Stored, to_host
from tandem.compiler import dtypes
from tandem.compiler.dtypes import Array
from tandem.compiler.graph import Graph
from tandem.compiler.signature import Port, Sizes
from tandem.compiler.symbolic import Size, evaluate
from tandem.errors import FileError, IndexRangeError, InputError
from tandem.isa import binary as abi
from tandem.isa.binary import Binary
from tandem.isa.encoding import Fault
from tandem.sim.faults import ChipFault
from tandem.sim.machine import Machine


def build_binary(graph: Graph, options: Options) -> Binary:
    def build() -> Binary:
        with progress.task("Compiling for the chip"):
            return compile_binary(graph, options.chip, options.precision)

    return cached(Binary, (graph.fingerprint, options), build)


def _aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % abi.ALIGNMENT)


class SimulatedProgram:
    def __init__(self, binary: Binary) -> None:
        self.binary, self.interface, self.machine = binary, Interface.of(binary), Machine(binary.config)
        self.signature = self.interface.signature
        self.cycle_limit: int | None = None
        program = _aligned(binary.program)
        self.memory = np.frombuffer(program + _aligned(binary.weights), np.uint8).copy()
        self._bases = {
            abi.PROGRAM_REGISTER: 0,
            abi.WEIGHTS_REGISTER: len(program),
            abi.WORKSPACE_REGISTER: self.memory.size,
        }
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Stored], sizes: Sizes) -> tuple[list[Stored], Stats]:
        interface, known = self.interface, partial(evaluate, values=sizes)
        with self._lock:
            memory = self._memory_for(known(interface.workspace))
            for port, offset, array in zip(self.signature.inputs, interface.input_offsets, inputs, strict=True):
                self._buffer(memory, port, offset, sizes)[...] = _held(port, to_host(array))
            dims = {i: sizes[dim] for i, dim in enumerate(self.signature.dims, abi.FIRST_DIM_REGISTER)}
            self.machine.start(memory, 0, len(self.binary.words), self._bases | dims)
            self._wait(known(interface.costs.macs))
            outputs = zip(self.signature.outputs, interface.output_offsets, strict=True)
            results: list[Stored] = [self._buffer(memory, port, at, sizes).astype(port.dtype) for port, at in outputs]
            return results, self._stats(sizes)

    def _memory_for(self, workspace: int) -> Array:
        """Exactly as much as this run needs, so that a stray access is a bus error."""
        size = self._bases[abi.WORKSPACE_REGISTER] + workspace
        if workspace < 0 or size > abi.ADDRESS_SPACE:
            raise FileError(f"the binary asks for a workspace of {workspace} bytes, which the chip cannot address")
        if size > self.memory.size:
            kept, self.memory = self.memory[: size - workspace], np.zeros(size, np.uint8)
            self.memory[: kept.size] = kept
        return self.memory[:size]

    def _buffer(self, memory: Array, port: Port, offset: Size, sizes: Sizes) -> Array:
        workspace = memory[self._bases[abi.WORKSPACE_REGISTER] :]
        start, length, shape = evaluate(offset, sizes), evaluate(held_bytes(port), sizes), port.shape_at(sizes)
        if min(start, *shape, 0) < 0 or start + length > workspace.size:
            raise FileError(f"the binary puts {port.name!r} outside its workspace of {workspace.size} bytes")
        return workspace[start : start + length].view(held_type(port)).reshape(shape)

    def _wait(self, macs: int) -> None:
        machine = self.machine
        with progress.task("Simulating", macs or None) as report:
            try:
                machine.run(self.cycle_limit, lambda: report(machine.state.counters.macs))
            except ChipFault as fault:
                if fault.fault is Fault.INDEX:
                    raise IndexRangeError(*fault.operands) from fault
                raise

    def _stats(self, sizes: Sizes) -> Stats:
        costs, machine = self.interface.costs, self.machine
        macs = evaluate(costs.macs, sizes)
        return Stats(
            launches=1,
            arena_bytes=evaluate(costs.arena, sizes),
            live_bytes=costs.live_bytes(sizes),
            cycles=machine.cycles,
            macs=macs,
            utilization=macs / (machine.cycles * machine.config.array**2),
            busy_cycles=machine.busy_cycles,
            dram_read_bytes=machine.state.counters.read_bytes,
            dram_write_bytes=machine.state.counters.write_bytes,
        )


def _held(port: Port, array: Array) -> Array:
    if (misfit := dtypes.first_misfit(array, held_type(port))) is not None:
        raise InputError(
            f"the chip holds {port.dtype} as {held_type(port)}, and {misfit} in input {port.name!r} does not fit"
        )
    return dtypes.convert(array, held_type(port))


class SimBackend:
    name = "sim"
    description = "the chip, simulated bit for bit and cycle for cycle"

    def compile(self, graph: Graph, options: Options) -> SimulatedProgram:
        return SimulatedProgram(build_binary(graph, options))

    def place(self, array: Array) -> Stored:
        return array.copy()
