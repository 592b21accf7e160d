"""The matrix unit: a weight-stationary array, with its transposers and its loop nest.

    read b ─ transposer ─ aligner ─ shadow weights
    read a ─ transposer ─ aligner ─ columns ─ add ─ write
                                     read to ─┘

A pass holds one block of b in the array while the rows of a stream past. The loop indices are delayed twice, by a
block's worth of steps each: b is read first, then b is loaded while a is read, and then a is multiplied.
"""

from typing import NamedTuple

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Format
from tandem.rtl.gateware import floats, operands, scratchpad
from tandem.rtl.gateware.array import CLASSES, Aligner, ArrayColumn
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import Layouts, unit_port
from tandem.rtl.gateware.logic import Value, among, greatest, wire
from tandem.rtl.gateware.loop_counter import LoopCounter
from tandem.rtl.gateware.operands import OperandReader, OperandWriter, lanes_within, locate
from tandem.rtl.gateware.pipeline import Pipeline, delay
from tandem.rtl.gateware.transposer import RowQueue, Transposer

_ACCUMULATE_CYCLES = operands.READ_CYCLES + floats.ADD_CYCLES + 1 + operands.WRITE_CYCLES
"""An accumulator's new value can be read this many cycles after its old one."""
_RUN = ("exponent", "values", *CLASSES)


class _Position(NamedTuple):
    """The indices of one step of the loop nest."""

    valid: Value
    row: Value
    run: Value
    """This counts blocks along K."""
    chunk: Value
    """This counts blocks along N."""


class MatrixUnit(Block):
    def __init__(self, config: ChipConfig) -> None:
        self.config, self.layouts = config, Layouts(config)
        reads, write = Out(scratchpad.read_port(config)).array(3), Out(scratchpad.write_port(config))
        super().__init__({"unit": In(unit_port(self.layouts.matrix)), "reads": reads, "write": write})

    def build(self, m: Module) -> None:
        p, lanes = Pipeline(m), self.config.array
        align_a, align_b, columns = Aligner(lanes), Aligner(lanes), [ArrayColumn(lanes) for _ in range(lanes)]
        self._issue_stage(m, p, lag=2 + align_a.latency + columns[0].lead)
        a, b = self._read(m, 0, p.read_a, p.a_at), self._read(m, 1, p.read_b, p.b_at)
        p.after(operands.READ_CYCLES)

        a_transposer = (Transposer if self.config.transposed_a else RowQueue)(lanes)
        a_transposer.drive(m, words=a, write=p.a_in, read=p.a_out, transpose=p.transpose_a, clear=p.final)
        b_transposer = Transposer(lanes)
        b_transposer.drive(m, words=b, write=p.b_in, read=p.b_out, transpose=p.transpose_b, clear=p.final)
        p.step()
        align_a.drive(m, integers=p.integers, infinities=p.infinities, mask=p.a_mask, words=a_transposer.transposed)
        align_b.drive(m, integers=p.integers, infinities=p.infinities, mask=p.b_mask, words=b_transposer.transposed)
        p.after(align_a.latency)

        for number, column in enumerate(columns):
            column.drive(m, load=p.b_out & (p.column == number), swap=p.swap)
            assign(m, column.weights, **{name: getattr(align_b.run, name) for name in _RUN})
        p.step(**{name: getattr(align_a.run, name) for name in _RUN})
        for column in columns:
            assign(m, column, integers=p.integers)
            assign(m, column.row, **{name: getattr(p, name) for name in _RUN})
        p.after(columns[0].lead - operands.READ_CYCLES)
        starts = self._read(m, 2, p.write, p.to_at)
        p.after(operands.READ_CYCLES)
        for column, start in zip(columns, starts, strict=True):
            assign(m, column, start=Mux(p.accumulate, start, 0))
        p.after(columns[0].latency - columns[0].lead)

        totals = [column.total for column in columns]
        writer = OperandWriter(self.config, words_only=True).drive(m, en=p.write, at=p.to_at, mask=p.mask, words=totals)
        wiring.connect(m, writer.port, wiring.flipped(self.write))
        m.d.comb += self.unit.done.eq(p.final)

    def _issue_stage(self, m: Module, p: Pipeline, lag: int) -> None:
        """Builds the first stage, which decides what each step reads, loads and multiplies."""
        counter, lanes, bits = LoopCounter(m, self.unit), self.config.array, self.layouts.lane
        x, count, step = counter.command, self.layouts.count, counter.step
        first = _Position(counter.iterating, Signal(count), Signal(count - bits), Signal(count - bits))
        counter.loop(first[1:], self._lasts(m, self.unit.command), flush=Mux(x.empty, 0, 2 * lanes))
        second = delay(m, first, lanes, enable=step, name="second")
        third = delay(m, second, lanes, enable=step, name="third")

        b_row = wire(m, Cat(first.row[:bits], Mux(x.b_transposed, first.chunk, first.run)))
        a_row = wire(m, Mux(x.a_transposed, Cat(second.row[:bits], second.run), second.row))
        reading_b = wire(m, first.valid & (first.row < lanes))
        p.step(
            b_at=locate(m, x.b, b_row, Mux(x.b_transposed, first.run, first.chunk)),
            read_b=reading_b & counter.read_slot(x.a.first.bank == x.b.first.bank, lag),
            b_in=step & reading_b,
            b_out=step & second.valid & (second.row < lanes),
            transpose_b=~x.b_transposed,
            b_mask=lanes_within(m, x.last_depth, second.run, lanes),
            column=second.row[:bits],
            a_at=locate(m, x.a, a_row, Mux(x.a_transposed, second.row[bits:], second.run)),
            read_a=second.valid & counter.read_slot(0, lag),
            a_in=step & second.valid,
            a_out=step & third.valid,
            transpose_a=x.a_transposed,
            a_mask=lanes_within(m, x.last_depth, third.run, lanes),
            swap=step & third.valid & (third.row == 0),
            to_at=locate(m, x.to, third.row, third.chunk),
            write=step & third.valid & (third.row <= x.last_row),
            accumulate=x.accumulate | third.run.any(),
            mask=lanes_within(m, x.last_column, third.chunk, lanes),
            integers=among(x.a.first.format, Format.I8, Format.U8),
            infinities=x.infinities,
            final=counter.final,
        )

    def _lasts(self, m: Module, x: Value) -> list[Value]:
        """Returns the loop bounds. A pass lasts long enough to load the next block, accumulate, and transpose a."""
        lanes, bits = self.config.array, self.layouts.lane
        row = greatest(m, x.last_row, max(lanes, _ACCUMULATE_CYCLES) - 1) | Mux(x.a_transposed, lanes - 1, 0)
        return [row, x.last_depth[bits:], x.last_column[bits:]]

    def _read(self, m: Module, port: int, en: Value, at: Value) -> list[Value]:
        reader = OperandReader(self.config, words_only=port == 2).drive(m, en=en, at=at)
        wiring.connect(m, reader.port, wiring.flipped(self.reads[port]))
        return list(reader.words)
