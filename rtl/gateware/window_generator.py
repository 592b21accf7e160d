"""The window generator: a convolution's loop nest, and the addresses that do im2col from the scratchpad.

    for each chunk of N:
        the header's steps
        for each row of taps, for each tap or sliding group of taps in it, for each chunk of K:
            a pass: for each row of pixels, a step for each pixel of the output or, to slide, of the image

As in a matmul, each step is acted on three times, a block's worth of steps apart: to read the weights, to load them
and read the image, and to multiply.
"""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import HEADER_LINES, Filter, Format
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import COORDINATE, Layouts
from tandem.rtl.gateware.logic import Value, below, fit, least, log2, record, wire
from tandem.rtl.gateware.operands import moved
from tandem.rtl.gateware.output_stage import OutputStage
from tandem.rtl.gateware.pipeline import Pipeline, delay

_HEADER_STEPS = max(HEADER_LINES, OutputStage.latency)
"""These steps read a chunk's header, while the chunk before drains from the output stage and frees the write port."""
_LINE = 4
"""An operand's address counts quarters of a line."""


def step_signature(layouts: Layouts, lanes: int) -> wiring.Signature:
    """Describes what one step reads, loads, multiplies and writes. With `finishes`, it writes an output."""
    flags = ("read_b", "b_in", "b_out", "read_a", "a_in", "a_out", "swap", "write", "accumulate")
    return wiring.Signature(
        dict.fromkeys((*flags, "finishes", "chunk_ends"), Out(1))
        | dict.fromkeys(("b_at", "a_at", "sums_at", "to_at"), Out(layouts.location))
        | dict.fromkeys(("b_mask", "a_mask", "mask"), Out(lanes))
        | {"column": Out(layouts.lane), "header_line": Out(HEADER_LINES)}
    )


class WindowGenerator(Block):
    """Takes a step in each cycle that is `active`, which must fall after the `last` one.

    `command` must then hold for two blocks' worth of cycles more. No pass has fewer steps than `shortest_pass`.
    """

    def __init__(self, config: ChipConfig, shortest_pass: int) -> None:
        self.lanes, self.layouts, self.shortest_pass = config.array, Layouts(config), shortest_pass
        ports = {"command": In(self.layouts.matrix), "active": In(1), "last": Out(1)}
        super().__init__(ports | {"step": Out(step_signature(self.layouts, self.lanes))})

    def build(self, m: Module) -> None:
        p = Pipeline(m, valid=self.active)
        self._loop_nest(m, p)
        self._read_weights(m, p)
        self._locate_pixel(m, p)
        p.after(self.lanes - p.depth)
        self._read_image(m, p)
        p.after(self.lanes)
        self._multiply(m, p)

    def _loop_nest(self, m: Module, p: Pipeline) -> None:
        x, layouts, conv = self.command, self.layouts, self.command.convolution
        down, across, slides = conv.down.window, conv.across.window, wire(m, conv.last_lane.any())
        header_step, step, walked = Signal(range(_HEADER_STEPS + 1)), Signal(range(self.shortest_pass + 1)), Signal()
        skipped, column, row = Signal.like(across.skip), Signal(layouts.quarter), Signal(layouts.quarter)
        run, chunk = (Signal(layouts.count - layouts.lane, name=name) for name in ("run", "chunk"))
        tap, tap_row = Signal.like(across.last_tap), Signal.like(down.last_tap)

        in_header = wire(m, self.active & ~conv.partial & (header_step != _HEADER_STEPS))
        in_pass, long_enough = wire(m, self.active & ~in_header), wire(m, step >= self.shortest_pass - 1)
        walking = wire(m, in_pass & ~walked)
        # A sliding window first fills, and then gives an output for each stride.
        emits = wire(m, walking & (~slides | (skipped == Mux(column.any(), across.skip, conv.last_lane))))
        row_ends = wire(m, emits & (column == conv.last_pixel))
        walk_ends = wire(m, row_ends & (row == x.last_row[: layouts.quarter]))
        pass_ends = wire(m, long_enough & (walked | walk_ends))
        taps_left = wire(m, (across.last_tap - tap)[: len(tap)])
        last_run, last_tap = wire(m, run == x.last_depth[layouts.lane :]), wire(m, taps_left <= conv.last_lane)
        last_tap_row, last_chunk = wire(m, tap_row == down.last_tap), wire(m, chunk == x.last_column[layouts.lane :])
        tap_ends, last_pass = wire(m, pass_ends & last_run), wire(m, last_run & last_tap & last_tap_row)
        tap_row_ends, chunk_ends = wire(m, tap_ends & last_tap), wire(m, pass_ends & last_pass)
        m.d.comb += self.last.eq(chunk_ends & last_chunk)

        _count(m, header_step, when=in_header | chunk_ends, wraps=chunk_ends)
        _count(m, step, when=in_pass & (step != self.shortest_pass) | pass_ends, wraps=pass_ends)
        _count(m, walked, when=walk_ends | pass_ends, wraps=pass_ends)
        _count(m, skipped, when=walking, wraps=emits)
        _count(m, column, when=emits, wraps=row_ends)
        _count(m, row, when=row_ends, wraps=walk_ends)
        _count(m, run, when=pass_ends, wraps=last_run)
        _count(m, tap, when=tap_ends, wraps=last_tap, by=conv.last_lane + 1)
        _count(m, tap_row, when=tap_row_ends, wraps=last_tap_row)
        _count(m, chunk, when=chunk_ends, wraps=last_chunk)
        pixel_x, pixel_y, tap_x, tap_y = (Signal(COORDINATE.width, name=name) for name in ("x", "y", "tap_x", "tap_y"))
        _count(m, pixel_x, when=walking, wraps=row_ends, by=Mux(slides, 0, across.skip) + 1)
        _count(m, pixel_y, when=row_ends, wraps=walk_ends, by=down.skip + 1)
        _count(m, tap_x, when=tap_ends, wraps=last_tap, by=Mux(slides, conv.last_lane, across.gap) + 1)
        _count(m, tap_y, when=tap_row_ends, wraps=last_tap_row, by=down.gap + 1)

        dense = conv.function == Filter.DENSE
        last_of_run = Mux(last_run, x.last_depth[: layouts.lane], self.lanes - 1)
        p.put(
            header_line=wire(m, Cat(in_header & (header_step == line) for line in range(HEADER_LINES))),
            loads=wire(m, in_pass & (step < self.lanes)),
            swap=in_pass & (step == 0),
            lane=step[: layouts.lane],
            last_weight=wire(m, Mux(dense, last_of_run, least(m, taps_left, conv.last_lane))[: layouts.lane]),
            y=conv.down.start + tap_y + pixel_y,
            x=conv.across.start + tap_x + pixel_x,
            channels=Mux(dense, run, chunk),
            walking=walking,
            emits=emits,
            row_ends=row_ends,
            walk_ends=walk_ends,
            pass_ends=pass_ends,
            accumulate=x.accumulate | Cat(run, tap, tap_row).any(),
            last_pass=last_pass,
            last_chunk=last_chunk,
        )

    def _read_weights(self, m: Module, p: Pipeline) -> None:
        """Reads the stream b. A window has its newest pixel in lane 0, so its weights are read last tap first."""
        b, conv, layouts = self.command.b.first, self.command.convolution, self.layouts
        header, block, in_header = Signal(layouts.quarter), Signal(layouts.quarter), wire(m, p.header_line.any())
        _count(m, header, when=in_header | self.last, wraps=self.last, by=_LINE)
        _count(m, block, when=p.pass_ends, wraps=self.last, by=p.last_weight + 1)
        row = Mux(conv.function == Filter.DENSE, p.lane, conv.last_lane - p.lane)[: layouts.lane]
        weights = moved(m, b, (block + row) << b.scale)
        b_at = Mux(in_header, self._line(m, b.bank, conv.header + header), weights)
        assign(m, self.step, b_at=b_at, read_b=in_header | p.loads, b_in=p.loads, header_line=p.header_line)

    def _locate_pixel(self, m: Module, p: Pipeline) -> None:
        """Turns coordinates into an address, in the time that the weights take to be transposed."""
        a, conv, bits = self.command.a, self.command.convolution, self.layouts.quarter
        p.step(y=fit(p.y, COORDINATE.width).as_signed(), x=fit(p.x, COORDINATE.width).as_signed())
        p.step(
            inside=p.walking & (p.y >= 0) & (p.y < conv.down.size) & (p.x >= 0) & (p.x < conv.across.size),
            y=p.y[:-1] >> conv.down.window.upsampling,
            x=fit(p.x[:-1] >> conv.across.window.upsampling, bits),
        )
        beyond = wire(m, p.y - conv.split_row)
        p.step(in_rest=beyond >= 0, y=fit(Mux(beyond >= 0, beyond, p.y), bits))
        p.step(row=(p.y * conv.a_row)[:bits], pixel=(p.x * a.pitch + (p.channels << a.first.scale))[:bits])
        p.put(offset=(p.row + p.pixel)[:bits])

    def _read_image(self, m: Module, p: Pipeline) -> None:
        a, conv = self.command.a.first, self.command.convolution
        a_at = moved(m, a, p.offset, bank=Mux(p.in_rest, conv.rest, a.bank))
        top = wire(m, Mux(conv.function == Filter.DENSE, p.last_weight, conv.last_lane))
        bottom = wire(m, (top - p.last_weight)[: len(top)])
        p.put(weighted=wire(m, below(wire(m, top + 1), self.lanes) & ~below(bottom, self.lanes)))
        assign(m, self.step, b_out=p.loads, column=p.lane, b_mask=p.weighted, a_at=a_at, read_a=p.inside, a_in=p.valid)

    def _multiply(self, m: Module, p: Pipeline) -> None:
        """Masks the padding, and steps through the accumulators and the outputs."""
        x, conv, bits = self.command, self.command.convolution, self.layouts.quarter
        inside = [p.inside]
        while len(inside) < self.layouts.taps:
            inside.append(delay(m, inside[-1], name="inside"))
        present = Mux(conv.function == Filter.DENSE, p.inside.replicate(self.lanes), Cat(inside))

        chunk_ends, finishes = wire(m, p.walk_ends & p.last_pass), wire(m, p.last_pass & ~conv.partial)
        line, first_line = Signal(bits - 2), Signal(bits - 2)
        _count(m, line, when=p.emits, wraps=p.walk_ends)
        _count(m, first_line, when=chunk_ends & (x.accumulate | conv.partial), wraps=p.last_chunk, by=line + 1)
        sums_at = self._line(m, conv.sums, (first_line + line).shift_left(log2(_LINE)))
        pixel, row, chunk = (Signal(bits, name=f"to_{name}") for name in ("pixel", "row", "chunk"))
        _count(m, pixel, when=p.emits, wraps=p.row_ends, by=x.to.pitch)
        _count(m, row, when=p.row_ends, wraps=p.walk_ends, by=conv.to_row)
        _count(m, chunk, when=chunk_ends, wraps=p.last_chunk, by=1 << x.to.first.scale)
        last_lanes = below(wire(m, x.last_column[: self.layouts.lane] + 1), self.lanes)
        assign(
            m,
            self.step,
            a_out=p.valid,
            a_mask=p.weighted & present,
            swap=p.swap,
            write=p.emits,
            accumulate=p.accumulate,
            sums_at=sums_at,
            to_at=Mux(finishes, moved(m, x.to.first, pixel + row + chunk), sums_at),
            mask=Mux(p.last_chunk, last_lanes, 2**self.lanes - 1),
            finishes=p.emits & finishes,
            chunk_ends=chunk_ends & finishes,
        )

    def _line(self, m: Module, bank: Value, address: Value) -> Value:
        return record(m, self.layouts.location, bank=bank, address=address, format=Format.W32, scale=2)


def _count(m: Module, counter: Value, *, when: Value, wraps: Value, by: Value = 1) -> None:
    """Advances a counter, or returns it to zero. Every counter is back at zero after the last step."""
    with m.If(when):
        m.d.sync += counter.eq(Mux(wraps, 0, counter + by))
