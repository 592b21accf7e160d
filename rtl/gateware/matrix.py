"""The matrix unit: a weight-stationary array, with its transposers and its accumulators.

    read b ─ transposer ─ unpack ─ align ─ shadow weights
    read a ─ transposer ─ unpack ─ align ─ columns ─ add ─┬─ write, or output stage and write
                          biases, read sums, or ──────┤   │
                                                   accumulators

A pass holds one block of b in the array while the rows of a stream past. The accumulators hold one chunk of N from its
first pass to its last, so only those two passes move sums through a port. In a convolution that is not dense, a sliding
window for each column takes the place of a's aligner.

The window generator and the transposers move in steps, which last as many cycles as the ports need. The rest is a
pipeline that never stalls.
"""

from collections.abc import Collection
from typing import Any, TypeAlias

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Format
from tandem.rtl.gateware import scratchpad
from tandem.rtl.gateware.aligner import CLASSES, CODE_BITS, Aligner, Unpacker, element_of
from tandem.rtl.gateware.array import ArrayColumn
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import Layouts, unit_port
from tandem.rtl.gateware.header import BiasFifo, HeaderLoader, header_steps
from tandem.rtl.gateware.logic import Value, split, wire
from tandem.rtl.gateware.matrix_issue import IssueStage, read_formats
from tandem.rtl.gateware.memories import Ram
from tandem.rtl.gateware.operands import WORDS, OperandReader, read_cycles
from tandem.rtl.gateware.pipeline import Pipeline, delay
from tandem.rtl.gateware.result_writer import ResultWriter, finishing_cycles
from tandem.rtl.gateware.sliding_window import FloatWindow, IntegerWindow
from tandem.rtl.gateware.transposer import Transposer

_Run: TypeAlias = dict[str, Any]
"""These are the members of a run's signature, by name."""
_RECALL_CYCLES = 2
"""The accumulators' RAM, and the register after it, take this long."""


class MatrixUnit(Block):
    """Runs matmuls and convolutions. Its read ports are for a, for b and its headers, and for sums."""

    def __init__(self, config: ChipConfig) -> None:
        self.config, self.layouts = config, Layouts(config)
        self._formats = read_formats(config)
        ports = {"reads": Out(scratchpad.read_port(config, config.port_bytes)).array(3)}
        ports["write"] = Out(scratchpad.write_port(config, config.port_bytes))
        super().__init__({"unit": In(unit_port(self.layouts.matrix))} | ports)

    def build(self, m: Module) -> None:
        config = self.config
        columns = [ArrayColumn(config) for _ in range(config.array)]
        lead, latency = columns[0].lead, columns[0].latency
        shortest_pass = max(config.array, _RECALL_CYCLES + latency - lead + 1)
        align_cycles = Aligner.cycles(config.array) if config.floats else 0
        row_cycles = read_cycles(self._formats) + align_cycles + 2
        lag = row_cycles + lead - 1 - read_cycles(WORDS)  # Sums are read this long after a and b.

        issued = IssueStage(m, config, self.unit, shortest_pass=shortest_pass, lag=lag).registers
        p, sums = Pipeline(m, **issued), Pipeline(m, **issued)
        self._feed(m, p, columns, align_cycles)
        assert p.depth == row_cycles
        p.after(latency - 1)
        # A header is written two blocks and this pipeline ahead of its chunk.
        ahead = 2 * config.array + p.depth + finishing_cycles(config)
        shortest_chunk = header_steps(config) + shortest_pass
        slots = 1 << (-(-ahead // shortest_chunk)).bit_length()
        inputs = {name: getattr(p, name) for name in ("finishes", "integers", "last_lane")}
        writer, biases = ResultWriter(config, slots).drive(m, en=p.stores, at=p.to_at, **inputs), None
        assign(m, writer, totals=[column.total for column in columns], pops_header=p.chunk_ends & p.has_header)
        if config.convolution:
            load_header = delay(m, issued["header"], scratchpad.READ_CYCLES, name="load_header")
            header = HeaderLoader(config, slots).drive(m, load=load_header, data=self.reads[1].data).header
            wiring.connect(m, header, writer.header)
            if config.floats:
                biases = BiasFifo(config, slots).drive(m)
                wiring.connect(m, header, biases.header)
        sums.after(lag)
        self._accumulate(m, sums, columns, biases)
        wiring.connect(m, writer.port, wiring.flipped(self.write))
        # `final` came a cycle after its step, and the next instruction takes two from `done` to start and to read.
        p.after(writer.latency + scratchpad.WRITE_CYCLES - 4)
        m.d.comb += self.unit.done.eq(p.final)

    def _read(self, m: Module, port: int, formats: Collection[Format], en: Value, at: Value) -> list[Value]:
        reader = OperandReader(self.config, self.config.array, formats, self.config.port_bytes).drive(m, en=en, at=at)
        wiring.connect(m, reader.port, wiring.flipped(self.reads[port]))
        return list(reader.words)

    def _feed(self, m: Module, p: Pipeline, columns: list[ArrayColumn], align_cycles: int) -> None:
        """Takes a and b from their ports to the columns."""
        config, lanes = self.config, self.config.array
        a, b = self._read(m, 0, self._formats, p.read_a, p.a_at), self._read(m, 1, self._formats, p.read_b, p.b_at)
        p.after(read_cycles(self._formats))
        a, b = self._elements(a, p.a_is_byte), self._elements(b, p.b_is_byte)
        if config.transposed_a:
            a = Transposer(lanes, width=len(a[0])).drive(m, en=p.advances, row=p.a_row, words=a).transposed
        b = Transposer(lanes, width=len(b[0])).drive(m, en=p.advances, row=p.b_row, words=b).transposed
        a_mask = Mux(p.inside, p.a_mask | p.depthwise.replicate(lanes), 0)
        a = self._unpack(m, p, a, format=p.a_format, zero=p.a_zero, mask=a_mask, ones=0, truncates=p.depthwise)
        b = self._unpack(m, p, b, format=p.b_format, zero=p.b_zero, mask=p.b_mask, ones=p.unweighted, truncates=0)
        p.step()
        row, weights = self._aligned(m, a), self._aligned(m, b)
        windows = [self._window(m, p, element, align_cycles) for element in a] if config.convolution else []
        p.after(align_cycles)

        loaded = Signal(lanes, init=1, name="next_column")
        with m.If(p.load_column):
            m.d.sync += loaded.eq(loaded.rotate_left(1))
        for column, is_next in zip(columns, loaded, strict=True):
            column.drive(m, load=p.load_column & is_next, swap=p.swap)
            assign(m, column.weights, **weights)
        for column, run in zip(columns, self._rows(m, p, row, windows), strict=True):
            assign(m, column.row, **run)
        p.step(padding=p.maximum & ~p.inside)
        for column in columns:
            assign(m, column, integers=p.integers, maximum=p.maximum, padding=p.padding)

    def _elements(self, words: list[Value], is_byte: Value) -> list[Value]:
        return [element_of(word, is_byte) if self.config.floats else word[:CODE_BITS] for word in words]

    def _unpack(self, m: Module, p: Pipeline, elements: list[Value], **inputs: Value) -> list[Value]:
        return list(Unpacker(self.config).drive(m, elements=list(elements), infinities=p.infinities, **inputs).unpacked)

    def _aligned(self, m: Module, unpacked: list[Value]) -> _Run:
        if not self.config.floats:
            return {"values": unpacked}
        run = Aligner(len(unpacked)).drive(m, unpacked=unpacked).run
        return {name: getattr(run, name) for name in run.signature.members} | {"values": list(run.values)}

    def _window(self, m: Module, p: Pipeline, element: Value, latency: int) -> Any:
        taps, inputs = self.layouts.taps, {"en": p.advances, "element": element}
        if not self.config.floats:
            return IntegerWindow(taps).drive(m, **inputs)
        return FloatWindow(taps, latency).drive(m, mask=Mux(p.depthwise, p.a_mask[-taps:], 0), **inputs)

    def _rows(self, m: Module, p: Pipeline, row: _Run, windows: list[Any]) -> list[_Run]:
        """Gives each column the row of a, or in its last lanes its own window. The other lanes then have no weights."""
        if not windows:
            return [{name: delay(m, x, name=f"row_{name}") for name, x in row.items()}] * self.config.array
        others = self.config.array - self.layouts.taps
        shared = delay(m, row["values"][:others], name="row")
        runs = (self._float_taps if self.config.floats else self._integer_taps)(m, p, row, windows, others)
        return [
            run | {"values": shared + delay(m, run["values"], name=f"column_{i}_taps")} for i, run in enumerate(runs)
        ]

    def _integer_taps(self, m: Module, p: Pipeline, row: _Run, windows: list[Any], others: int) -> list[_Run]:
        lanes = (zip(window.run.values, row["values"][others:], strict=True) for window in windows)
        return [{"values": [Mux(p.depthwise, *pair) for pair in pairs]} for pairs in lanes]

    def _float_taps(self, m: Module, p: Pipeline, row: _Run, windows: list[Any], others: int) -> list[_Run]:
        """Returns the values of each column's last lanes, and a cycle later the exponent and classes of all."""
        dense = {name: wire(m, Mux(p.depthwise, 0, row[name])) for name in ("exponent", *CLASSES)}
        shared = {name: delay(m, dense[name][:others], name=f"row_{name}") for name in CLASSES}
        dense |= {name: dense[name][others:] for name in CLASSES}
        values, runs = [wire(m, Mux(p.depthwise, 0, x)[: len(x)]) for x in row["values"][others:]], []
        for number, window in enumerate(windows):
            assign(m, window.row, **dense, values=values)
            own = {name: delay(m, getattr(window.run, name), name=f"column_{number}_{name}") for name in dense}
            runs.append(own | {x: Cat(shared[x], own[x]) for x in CLASSES} | {"values": list(window.run.values)})
        return runs

    def _accumulate(self, m: Module, p: Pipeline, columns: list[ArrayColumn], biases: BiasFifo | None) -> None:
        """Gives the columns their sums so far, and keeps their totals."""
        config = self.config
        loaded = self._read(m, 2, WORDS, p.read_sums, p.sums_at)
        p.after(read_cycles(WORDS) + 1 - _RECALL_CYCLES)
        ram = Ram(width=8 * config.line_bytes, depth=config.bank_bytes // config.line_bytes)
        m.submodules.accumulators = ram
        assign(m, ram, read=p.emits & ~p.first_pass, read_address=p.line)
        p.step(fresh=p.first_pass & ~p.loads, least=p.maximum & p.integers)
        firsts = [Cat(Const(0, 31), p.least)] * config.array
        if biases:
            is_biased = wire(m, p.has_header & ~p.integers)
            firsts = [Mux(is_biased, bias, first) for bias, first in zip(biases.biases, firsts, strict=True)]
            assign(m, biases, pop=p.emits & p.chunk_ends & p.has_header)
        starts = zip(firsts, loaded, split(ram.read_data, 32), strict=True)
        p.step(starts=[Mux(p.fresh, first, Mux(p.loads, *pair)) for first, *pair in starts])
        for column, start in zip(columns, p.starts, strict=True):
            assign(m, column, start=start)
        p.after(columns[0].latency - columns[0].lead)
        assign(m, ram, write=p.emits, write_address=p.line, write_data=Cat(column.total for column in columns))
