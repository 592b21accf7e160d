"""A FIFO for wide entries that come seldom. It keeps them in one narrow block RAM, a slice to a word."""

from functools import reduce
from operator import or_

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib.wiring import In, Out

from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.logic import among, split
from tandem.rtl.gateware.memories import Ram
from tandem.rtl.gateware.pipeline import delay

TURNS = 12
"""The `turn` of a serial FIFO counts this many cycles, over and over."""


class SerialFifo(Block):
    """Copies a slice a cycle from `w_data` to the place after its last entry, and from its first entry to `r_data`.

    So `w_data` must have been stable for `slices` cycles, up to that of `w_en`, and `r_data` is valid `slices` + 2
    cycles after the `r_en` or `w_en` that gave it a new first entry. Its user keeps it from overflow and underflow.
    """

    def __init__(self, *, width: int, depth: int, slices: int = TURNS) -> None:
        assert slices in (1, 2, 4, TURNS)
        self.depth, self.slices = depth, slices
        ports = {"w_en": In(1), "w_data": In(width), "r_en": In(1), "r_data": Out(width)}
        super().__init__(ports | {"turn": In(range(TURNS))})

    def build(self, m: Module) -> None:
        tail = Signal(range(self.depth + 1))
        head = Signal.like(tail)
        m.d.sync += [tail.eq(tail + self.w_en), head.eq(head + self.r_en)]
        bits, width = (self.slices - 1).bit_length(), -(-len(self.w_data) // self.slices)
        turns = (range(i, TURNS, self.slices) for i in range(self.slices))
        chosen = delay(m, [among(self.turn, *x) for x in turns], name="chosen")
        number = delay(m, self.turn, name="slice")[:bits]

        # Each slice has a register that is clear except in its turn, which makes a cheap multiplexer.
        parts = zip(chosen, split(self.w_data, width), strict=False)
        written = reduce(or_, (delay(m, Mux(bit, part, 0), name="outgoing") for bit, part in parts))
        m.submodules.ram = ram = Ram(width=width, depth=1 << bits + len(tail))
        address = delay(m, Cat(number, tail), name="write_address")
        assign(m, ram, write=1, write_address=address, write_data=written, read=1, read_address=Cat(number, head))
        arriving = delay(m, chosen, name="arriving")
        held = [delay(m, ram.read_data, enable=bit, name="first_entry") for bit in arriving]
        m.d.comb += self.r_data.eq(Cat(held))
