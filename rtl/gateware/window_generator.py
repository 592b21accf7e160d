"""The window generator, which turns the matrix unit's loop nest into addresses, and so does im2col from the scratchpad.

Each step is acted on three times, a block's worth of steps apart: to read the weights, to load them into the array
and read the image, and to multiply. The transposers hold a block in between. No address takes a DSP block.
"""

from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import HEADER_LINES, Filter, Format
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import Layouts, convolution_of
from tandem.rtl.gateware.header import header_steps
from tandem.rtl.gateware.logic import Value, fit, log2, record, wire
from tandem.rtl.gateware.loop_nest import LoopNest
from tandem.rtl.gateware.operands import place_layout
from tandem.rtl.gateware.pipeline import Pipeline, count, delay

_ADDRESS_STEPS = 9
"""A pixel's address is known this many steps after its coordinates."""


def step_signature(config: ChipConfig) -> wiring.Signature:
    """Describes what one step reads, multiplies and writes.

    `b_row` and `a_row` are for the transposers, and `b_mask` and `a_mask` have the lanes along K that hold weights.
    A step that `emits` adds to the accumulators at `line`, unless it is in the `first_pass`. That starts from nothing
    or a float's bias, or if it `loads` from `sums_at`. A step that `stores` writes to `to_at`, up to `last_lane`.
    """
    layouts, reads = Layouts(config), ("header", "read_b", "load_column", "swap", "read_a", "inside")
    sums = ("emits", "first_pass", "loads", "stores", "next_loads", "next_stores", "chunk_ends", "last")
    return wiring.Signature(
        dict.fromkeys((*reads, *sums), Out(1))
        | dict.fromkeys(("b_at", "a_at", "sums_at", "to_at"), Out(place_layout(config)))
        | dict.fromkeys(("b_mask", "a_mask"), Out(config.array))
        | dict.fromkeys(("b_row", "a_row", "last_lane"), Out(layouts.lane))
        | {"line": Out(layouts.quarter - 2)}
    )


class _Term(NamedTuple):
    """A term of an address. `value` has its bits from `shift` up, and those below are zeros."""

    shift: int
    value: Value


class WindowGenerator(Block):
    """Gives a step a cycle. `command` must hold from `start` until the `last` step."""

    def __init__(self, config: ChipConfig, shortest_pass: int) -> None:
        self.config, self.layouts, self.shortest_pass = config, Layouts(config), shortest_pass
        self.array, self.bits = config.array, self.layouts.quarter
        self._b_stage = max(1, _ADDRESS_STEPS - self.array)
        self._multiply_stage = self._b_stage + 2 * self.array
        assert shortest_pass <= self._multiply_stage + 2  # The last pass has ended before the last step is multiplied.
        ports = {"command": In(self.layouts.matrix), "start": In(1)}
        super().__init__(ports | {"step": Out(step_signature(self.config))})

    def build(self, m: Module) -> None:
        nest = LoopNest(self.config, self.shortest_pass).drive(m, command=self.command, start=self.start)
        position = {name: getattr(nest.position, name) for name in nest.position.signature.members}
        conv = convolution_of(m, self.layouts, self.command)
        for part in (self._weights, self._image, self._sums):
            part(m, Pipeline(m, **position), conv)

    def _weights(self, m: Module, p: Pipeline, conv: Value) -> None:
        """Reads a block of b, and notes which of its lanes along K have weights. A window's taps end in the last."""
        b, transposed = self.command.b.first, self.command.b_transposed
        dense = wire(m, conv.function == Filter.DENSE)
        past_end = Mux(dense, p.last_run, p.last_tap) & (p.lane > p.last_lane)
        weighted = wire(m, p.loading & (dense | (p.lane >= ~conv.last_sliding_tap)) & ~past_end)
        p.step(weighted=weighted, reads=Mux(transposed, p.loading, weighted))
        p.put(row=Mux(p.loading & ~transposed, p.lane, 0))
        p.after(self._b_stage - p.depth)
        address = self._weight_address(m, p, conv).shift_left(self.layouts.lane)
        b_at = self._place(m, b.bank, Mux(p.in_header, self._header_address(m, p, conv), address))
        assign(m, self.step, header=p.in_header, read_b=p.reads, b_row=p.row, b_at=b_at)

        earlier = Signal(self.array - 1, name="weighted_lanes", reset_less=True)
        m.d.sync += earlier.eq((mask := Cat(earlier, p.weighted))[1:])
        p.after(self.array - 1)
        b_mask = delay(m, mask, enable=p.first_step, name="b_mask")
        p.step()
        assign(m, self.step, load_column=p.loading, b_mask=b_mask)
        p.after(self.array - 1)
        a_mask = delay(m, b_mask, enable=p.first_step, name="a_mask")
        p.step()
        assign(m, self.step, swap=p.first_step, a_mask=a_mask)

    def _header_address(self, m: Module, p: Pipeline, conv: Value) -> Value:
        bits = log2(header_steps(self.config) // HEADER_LINES)
        first = conv.header[2:].shift_left(bits)
        part = count(m, "header_part", len(first), when=p.in_header, restarts=p.starting, first=first)
        return part.shift_left(log2(self.config.line_bytes) - bits)

    def _weight_address(self, m: Module, p: Pipeline, conv: Value) -> Value:
        """Walks a conv's weights as one stream, and a matmul's block by block. A panel is all blocks of a chunk."""
        b, transposed = self.command.b, self.command.b_transposed
        block, panel = (Signal(self.bits, name=f"b_{name}", reset_less=True) for name in ("block", "panel"))
        chunk = wire(m, 1 << b.first.scale)
        distance = Mux(p.last_run & transposed, b.pitch.shift_left(self.layouts.lane), chunk)
        following = delay(m, (Mux(p.last_run, panel, block) + distance)[: self.bits], name="b_next_block")
        target = wire(m, Mux(p.starting, b.first.address, following))
        with m.If(p.starting | p.pass_ends):
            m.d.sync += block.eq(target)
        with m.If(p.starting | p.pass_ends & p.last_run):
            m.d.sync += panel.eq(target)
        jumps = p.starting | p.pass_ends & ~conv.enabled & (p.last_run | transposed)
        pitch = delay(m, Mux(conv.enabled, chunk, b.pitch), name="b_pitch")
        return count(m, "b_address", self.bits, when=p.reads, restarts=jumps, first=target, by=pitch)

    def _image(self, m: Module, p: Pipeline, conv: Value) -> None:
        """Turns coordinates into an address, in the time that the weights take to be transposed."""
        a, down, across = self.command.a, conv.down, conv.across
        p.step(
            within=[(p.y >= 0) & (p.y < down.size), (p.x >= 0) & (p.x < across.size)],
            y=p.y.as_unsigned() >> down.window.upsampling,
            x=(p.x.as_unsigned() >> across.window.upsampling)[: self.bits],
        )
        p.put(row=Mux(p.walking & self.command.a_transposed, p.lane, 0))
        p.put(inside=p.walking & (~conv.enabled | Cat(p.within).all()))
        channel_offset = delay(m, (p.channels << a.first.scale)[: self.bits], name="channel_offset")
        terms = [_Term(0, a.first.address), _Term(0, channel_offset)]
        terms += self._partial_products(m, p.x, a.pitch)
        p.step(beyond=p.y - conv.split_row)
        in_rest, terms = wire(m, conv.enabled & (p.beyond >= 0)), _added_in_pairs(m, terms)
        p.step(in_rest=in_rest, y=fit(Mux(in_rest, p.beyond, p.y), self.bits))
        terms = _added_in_pairs(m, terms) + self._partial_products(m, p.y, conv.a_row)
        p.step()
        while len(terms) > 1:
            terms = _added_in_pairs(m, terms)
            p.step()
        p.put(address=terms[0].value)

        p.after(self._multiply_stage - (self.array if self.config.transposed_a else 0) - p.depth)
        bank, address = Mux(p.in_rest, conv.rest, a.first.bank), p.address.shift_left(self.layouts.lane)
        assign(m, self.step, read_a=p.inside, a_row=p.row, a_at=self._place(m, bank, address))
        p.after(self._multiply_stage - p.depth)
        assign(m, self.step, inside=p.inside)

    def _partial_products(self, m: Module, index: Value, pitch: Value) -> list[_Term]:
        """Returns the terms of a product a step later. A register's clear does the AND, which so takes no logic."""
        terms = (Mux(bit, pitch[: self.bits - shift], 0) for shift, bit in enumerate(index))
        return [_Term(shift, delay(m, term, name="partial_product")) for shift, term in enumerate(terms)]

    def _sums(self, m: Module, p: Pipeline, conv: Value) -> None:
        """Steps through the accumulators and the outputs. A matmul's `to` holds its sums."""
        x, to, bits = self.command, self.command.to, self.bits
        p.put(last_pass=p.last_run & p.last_tap & p.last_tap_row)
        p.step(chunk_ends=p.walk_ends & p.last_pass, stores=p.emits & p.last_pass)
        p.after(self._multiply_stage - 2 - p.depth)
        row_begins, walk_begins = p.starting | p.row_ends, wire(m, p.starting | p.walk_ends)
        line = count(m, "line", bits - 2, when=p.emits, restarts=walk_begins)
        first_line = count(m, "first_line", bits - 2, when=p.chunk_ends, restarts=p.starting, skip=line)
        pixel = count(m, "to_pixel", bits, when=p.emits, restarts=row_begins, by=to.pitch)
        row = count(m, "to_row", bits, when=p.row_ends, restarts=walk_begins, by=conv.to_row)
        chunk = count(m, "to_chunk", bits, when=p.chunk_ends, restarts=p.starting, by=1 << to.first.scale)
        p.step(
            line=line,
            sums_line=(first_line + line)[: bits - 2],
            parts=[(pixel + row)[:bits], (to.first.address + chunk)[:bits]],
            loads=p.emits & p.first_pass & x.accumulate,
        )
        assign(m, self.step, next_loads=p.loads, next_stores=p.stores)
        p.step(address=(p.parts[0] + p.parts[1])[:bits], last=p.chunk_ends & p.last_chunk)
        output = self._place(m, to.first.bank, p.address.shift_left(self.layouts.lane), to.first.format)
        sums = self._place(m, conv.sums, p.sums_line.shift_left(log2(self.config.line_bytes)))
        assign(
            m,
            self.step,
            sums_at=Mux(conv.enabled, sums, output),
            to_at=Mux(conv.partial, sums, output),
            last_lane=Mux(p.last_chunk, x.last_column, Const(self.array - 1)),
            **{x: getattr(p, x) for x in ("emits", "first_pass", "loads", "stores", "line", "chunk_ends", "last")},
        )

    def _place(self, m: Module, bank: Value, address: Value, format: Value = Format.W32) -> Value:
        return record(m, place_layout(self.config), bank=bank, address=address, format=format)


def _added_in_pairs(m: Module, terms: list[_Term]) -> list[_Term]:
    """Builds one stage of an adder tree. An adder is only as wide as the shorter of its terms."""
    terms, sums = sorted(terms, key=lambda term: term.shift), []
    while terms:
        shift, value = terms.pop()
        if terms:
            longer = terms.pop()
            low = shift - longer.shift
            shift, value = longer.shift, Cat(longer.value[:low], (longer.value[low:] + value)[: len(value)])
        sums.append(_Term(shift, delay(m, value, name="partial_address")))
    return sums
