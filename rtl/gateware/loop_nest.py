"""The loop nest of the matrix unit.

    for each chunk of N:
        the header's steps, in a conv that has one
        for each row of taps, for each tap or sliding group of taps in it, for each chunk of K:
            a pass: for each row of pixels, a step for each pixel of the output or, to slide, of the image

A matmul is a dense convolution with one tap, of one row of M pixels.
"""

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Filter
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import COORDINATE, Layouts, convolution_of
from tandem.rtl.gateware.header import command_has_header, header_steps
from tandem.rtl.gateware.logic import Value, fit, wire
from tandem.rtl.gateware.pipeline import Pipeline, count, delay

_STEP = ("starting", "in_header", "first_step", "loading", "walking", "emits", "row_ends", "walk_ends", "pass_ends")
"""A pass is `loading` weights in its first D steps, and `walking` until it has read its pixels. It may then idle."""
_PASS = ("first_pass", "last_run", "last_tap", "last_tap_row", "last_chunk")


def position_signature(layouts: Layouts) -> wiring.Signature:
    """Describes a step. It reads chunk `channels` of the pixel at `y` and `x`, and row `lane` of a block of weights.

    The last block of a tap, or of a row of sliding taps, ends at `last_lane`.
    """
    return wiring.Signature(
        dict.fromkeys((*_STEP, *_PASS), Out(1))
        | dict.fromkeys(("y", "x"), Out(signed(max(COORDINATE.width, layouts.quarter))))
        | dict.fromkeys(("lane", "last_lane"), Out(layouts.lane))
        | {"channels": Out(layouts.quarter)}
    )


class LoopNest(Block):
    """Takes a step a cycle from the one after `start`, and gives each one's position a cycle later.

    No pass has fewer steps than `shortest_pass`.
    """

    def __init__(self, config: ChipConfig, shortest_pass: int) -> None:
        self.config, self.layouts, self.shortest_pass = config, Layouts(config), shortest_pass
        ports = {"command": In(self.layouts.matrix), "start": In(1)}
        super().__init__(ports | {"position": Out(position_signature(self.layouts))})

    def build(self, m: Module) -> None:
        conv, p = convolution_of(m, self.layouts, self.command), Pipeline(m, starting=self.start)
        pass_begins, last_pass = Signal(), Signal()
        self._pass(m, p, conv, pass_begins)
        self._outer_loops(m, p, conv, last_pass)
        self._coordinates(m, p, conv)

        headed, in_header = command_has_header(m, self.config, self.command, conv), Signal()
        chunk_begins = wire(m, self.start | p.pass_ends & last_pass & ~self.position.last_chunk)
        steps = header_steps(self.config)
        header_step = count(m, "header_step", steps.bit_length(), when=1, restarts=~in_header)
        header_ends = wire(m, in_header & (header_step == steps - 1))
        m.d.sync += in_header.eq(chunk_begins & headed | in_header & ~header_ends)
        m.d.comb += pass_begins.eq(chunk_begins & ~headed | header_ends | p.pass_ends & ~last_pass)
        p.step(in_header=in_header)
        assign(m, self.position, **{name: getattr(p, name) for name in self.position.signature.members})

    def _pass(self, m: Module, p: Pipeline, conv: Value, begins: Value) -> None:
        """Steps through the pixels, and then idles if the pass is too short."""
        x, lanes, bits = self.command, self.config.array, self.layouts.quarter - 2
        walking, idling, loading, long_enough, due = (
            Signal(name=name) for name in ("walking", "idling", "loading", "long_enough", "due")
        )
        emits, row_ends, walk_ends = wire(m, walking & due), Signal(), Signal()
        # The transposer takes only whole blocks.
        last_of_matmul = x.last_row | Mux(x.a_transposed, lanes - 1, 0)
        last_pixel, last_row = Mux(conv.enabled, conv.last_pixel, last_of_matmul), Mux(conv.enabled, x.last_row, 0)
        m.d.comb += row_ends.eq(emits & self._is_last(m, "pixel", last_pixel[:bits], when=emits))
        m.d.comb += walk_ends.eq(row_ends & self._is_last(m, "row", last_row[:bits], when=row_ends))

        # A sliding window first fills, and then gives an output for each stride.
        slides, skip, filling = wire(m, conv.last_sliding_tap.any()), conv.across.window.skip, Signal(reset_less=True)
        row_begins = wire(m, self.start | row_ends)
        taken = count(m, "taken", len(skip), when=walking, restarts=self.start | emits, first=1)
        with m.If(self.start | emits):
            m.d.sync += [due.eq(~slides | ~row_begins & (skip == 0)), filling.eq(row_begins)]
        with m.Elif(walking):
            m.d.sync += due.eq(taken == Mux(filling, conv.last_sliding_tap, skip))

        first_step = delay(m, begins, name="first_step")
        elapsed = count(m, "elapsed", (self.shortest_pass - 1).bit_length(), when=1, restarts=begins)
        pass_ends = wire(m, long_enough & (walk_ends | idling))
        m.d.sync += [
            walking.eq(begins | walking & ~walk_ends),
            idling.eq(~long_enough & (walk_ends | idling)),
            loading.eq(begins | loading & (elapsed != lanes - 1)),
            long_enough.eq(~begins & (long_enough | (elapsed == self.shortest_pass - 2))),
        ]
        p.put(first_step=first_step, loading=loading, lane=elapsed[: self.layouts.lane], walking=walking, slides=slides)
        p.put(emits=emits, row_ends=row_ends, walk_ends=walk_ends, pass_ends=pass_ends)

    def _is_last(self, m: Module, name: str, last: Value, *, when: Value) -> Value:
        """Counts from 0 to `last`, again and again, and returns whether it is there. It compares a step ahead."""
        last, is_last = wire(m, last), Signal(name=f"is_last_{name}", reset_less=True)
        restarts = wire(m, self.start | when & is_last)
        following = count(m, f"next_{name}", len(last), when=when, restarts=restarts, first=1)
        with m.If(self.start | when):
            m.d.sync += is_last.eq(Mux(self.start | is_last, last == 0, following == last))
        return is_last

    def _outer_loops(self, m: Module, p: Pipeline, conv: Value, last_pass: Value) -> None:
        """Counts the passes. Their indices seldom change, so these loops can use comparisons that are steps old."""
        x, old, bits, lane = self.command, self.position, self.layouts.quarter, self.layouts.lane
        down, across = conv.down.window, conv.across.window
        last_of_row = delay(m, old.last_run & old.last_tap, name="last_of_row")
        m.d.sync += last_pass.eq(last_of_row & old.last_tap_row)
        tap_begins, tap_row_begins, chunk_begins = (
            wire(m, self.start | p.pass_ends & last) for last in (old.last_run, last_of_row, last_pass)
        )
        run = count(m, "run", bits, when=p.pass_ends, restarts=tap_begins)
        taps_left = Signal.like(across.last_tap, name="taps_left", reset_less=True)
        with m.If(tap_begins):
            m.d.sync += taps_left.eq(Mux(tap_row_begins, across.last_tap, taps_left + ~fit(conv.last_sliding_tap, 8)))
        tap_row = count(m, "tap_row", len(down.last_tap), when=tap_row_begins, restarts=chunk_begins)
        chunk = count(m, "chunk", bits, when=chunk_begins, restarts=self.start)
        dense = wire(m, conv.function == Filter.DENSE)
        p.put(tap_begins=tap_begins, tap_row_begins=tap_row_begins, chunk_begins=chunk_begins, run=run)
        p.put(
            first_pass=delay(m, chunk_begins, enable=self.start | p.pass_ends, name="first_pass"),
            last_run=run == x.last_depth[lane:][:bits],
            last_tap=taps_left <= conv.last_sliding_tap,
            last_tap_row=tap_row == down.last_tap,
            last_chunk=chunk == x.last_column[lane:][:bits],
            last_lane=Mux(dense, x.last_depth, ~conv.last_sliding_tap + taps_left[:lane])[:lane],
            channels=Mux(dense, run, chunk),
        )

    def _coordinates(self, m: Module, p: Pipeline, conv: Value) -> None:
        """Finds the pixel that a step reads. A transposed a is read a block at a time, with K for its pixels."""
        bits, lane, down, across = len(self.position.x), self.layouts.lane, conv.down, conv.across

        def axis(name: str, when: Value, restarts: Value, skip: Value, first: Value = 0) -> Value:
            return count(m, name, bits, when=when, restarts=restarts, skip=skip, first=first)

        pixel_x = axis("pixel_x", p.walking, self.start | p.row_ends, Mux(p.slides, 0, across.window.skip))
        pixel_y = axis("pixel_y", p.row_ends, self.start | p.walk_ends, down.window.skip)
        tap_x = axis("tap_x", p.tap_begins, p.tap_row_begins, conv.last_sliding_tap | across.window.gap, across.start)
        tap_y = axis("tap_y", p.tap_row_begins, p.chunk_begins, down.window.gap, down.start)
        if self.config.transposed_a:
            transposed, rounded_up = self.command.a_transposed, Signal(reset_less=True)
            with m.If(self.start | p.walking):
                is_last = transposed & (pixel_x[: self.layouts.quarter] == self.command.last_row)
                m.d.sync += rounded_up.eq(~self.start & ~p.walk_ends & (rounded_up | is_last))
            p.put(emits=p.emits & ~rounded_up, channels=Mux(transposed, pixel_x[lane:], p.channels))
            pixel_x = Mux(transposed, Cat(pixel_x[:lane], p.run), pixel_x)
        p.put(y=(tap_y + pixel_y)[:bits], x=(tap_x + pixel_x)[:bits])
