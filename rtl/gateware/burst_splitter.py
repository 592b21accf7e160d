"""The burst splitter, the second half of a DMA engine: it cuts rows into AXI bursts and single-cycle pieces."""

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES
from tandem.rtl.gateware import axi
from tandem.rtl.gateware.address_generator import row_stream
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import Layouts
from tandem.rtl.gateware.logic import Value, least, log2, record, wire
from tandem.rtl.gateware.pipeline import Pipeline

BURST = data.StructLayout({"address": 32, "length": 8})
"""A burst's `length` is one less than its number of beats, as in AXI."""


def piece_layout(config: ChipConfig) -> data.StructLayout:
    """Describes a piece: the bytes of a row that lie within one bus beat and one scratchpad line.

    A `padding` piece does not use the bus: it is zeros for a load, and nothing for a store.
    """
    layouts = Layouts(config)
    place = {"bank": layouts.bank, "tile": layouts.length, "lane": log2(config.bus_bytes)}
    flags = dict.fromkeys(("padding", "bad_index", "fetch", "ends_beat", "ends_burst", "last"), 1)
    return data.StructLayout(place | {"size": log2(config.line_bytes) + 1} | flags)


class BurstSplitter(Block):
    """Cuts a piece in each cycle that has `room`, and delivers it in the next, with the burst if it `opens` one.

    `row_done` and `all_done` pulse with the last piece of a row, and of the command.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config, self.layouts = config, Layouts(config)
        inputs = {"command": In(self.layouts.transfer), "rows": In(row_stream(self.layouts)), "room": In(1)}
        flags = dict.fromkeys(("valid", "opens", "row_done", "all_done"), Out(1))
        super().__init__(inputs | flags | {"piece": Out(piece_layout(config)), "burst": Out(BURST)})

    def build(self, m: Module) -> None:
        x, config, p = self.command, self.config, Pipeline(m)
        flags = dict.fromkeys(("valid", "first", "padding", "bad_index", "ends_row", "last"), 1)
        run = Signal(data.StructLayout({"dram": 32, "tile": len(x.tile), "left": len(x.length)} | flags))
        lines = (WORD_BYTES, config.line_bytes)
        to_line = Mux(x.fetch, *(_until(run.tile, line) for line in lines))
        to_beat = wire(m, _until(run.dram, config.bus_bytes))
        most = wire(m, Mux(run.padding, to_line, least(m, to_line, to_beat)))
        in_line = Mux(x.fetch, *(_fits(run.tile, run.left, line) for line in lines))
        ends = wire(m, in_line & (run.padding | _fits(run.dram, run.left, config.bus_bytes)))  # A faster left <= most.
        advance = wire(m, run.valid & self.room)
        size = wire(m, Mux(ends, run.left, most)[: len(self.piece.size)])
        with m.If(advance):
            m.d.sync += [run.dram.eq(run.dram + most), run.tile.eq(run.tile + most), run.left.eq(run.left - most)]
            m.d.sync += run.first.eq(0)
        self._next_run(m, run, ~run.valid | advance & ends)
        p.step(
            valid=advance, run=run, size=size, ends=ends, ends_beat=ends | (most == to_beat), bank=x.bank, fetch=x.fetch
        )

        assign(m, self, row_done=p.valid & p.ends & p.run.ends_row, all_done=p.valid & p.ends & p.run.last)
        run, beat, page = p.run, log2(config.bus_bytes), min(axi.PAGE_BYTES, axi.MOST_BEATS * config.bus_bytes)
        in_page = run.dram[: log2(page)]
        piece = record(
            m,
            self.piece.shape(),
            **{name: getattr(p, name) for name in ("bank", "size", "fetch", "ends_beat")},
            tile=run.tile,
            lane=run.dram,
            padding=run.padding,
            bad_index=run.bad_index,
            ends_burst=p.ends | p.ends_beat & in_page[beat:].all(),
            last=p.ends & run.last,
        )
        length = least(m, (in_page[:beat] + run.left - 1)[beat:], ~in_page[beat:])
        burst = record(m, BURST, address=run.dram[beat:].shift_left(beat), length=length)
        assign(
            m,
            self,
            valid=p.valid,
            piece=piece,
            burst=burst,
            opens=p.valid & ~run.padding & (run.first | (in_page == 0)),
        )

    def _next_run(self, m: Module, run: Value, wanted: Value) -> None:
        """Cuts a row into up to three runs: padding before the window, the data inside it, and padding after it."""
        x, row, at = self.command, self.rows.payload, Signal.like(self.command.length)
        before, after = wire(m, at < x.first_byte), wire(m, at >= x.end_byte)
        end = wire(m, Mux(~row.inside | after, x.length, Mux(before, x.first_byte, x.end_byte)))
        ends_row = wire(m, end == x.length)
        places = {"dram": row.dram + at, "tile": row.tile + at, "left": end - at}
        flags = {"padding": ~row.inside | before | after, "bad_index": row.bad_index, "last": row.last & ends_row}
        following = record(m, run.shape(), **places, **flags, valid=self.rows.valid, first=1, ends_row=ends_row)
        m.d.comb += self.rows.ready.eq(wanted & ends_row)
        with m.If(wanted):
            m.d.sync += run.eq(following)
        with m.If(wanted & self.rows.valid):
            m.d.sync += at.eq(Mux(ends_row, 0, end))


def _fits(address: Value, size: Value, boundary: int) -> Value:
    bits = log2(boundary)
    return ~size[bits + 1 :].any() & (address[:bits] + size[: bits + 1] <= boundary)


def _until(address: Value, boundary: int) -> Value:
    return ~address[: log2(boundary)] + 1
