"""The core's SRAMs, ROMs and FIFOs. Each shape is a Verilog module, which an ASIC flow can replace with a macro."""

from collections.abc import Sequence

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from tandem.rtl.gateware.block import Block, Cell, assign
from tandem.rtl.gateware.logic import BLOCK_RAM, Value


class Ram(Cell):
    """A simple dual-port SRAM. `write` has a bit for each `granularity` bits, which are by default the whole word.

    `read_data` comes a cycle after `read`, and holds until the next. Bits that are written in the cycle of their read
    are unspecified, and so are those that were never written.
    """

    keeps_hierarchy = False

    def __init__(self, *, width: int, depth: int, granularity: int | None = None) -> None:
        self.depth, self.granularity = depth, granularity or width
        self.variant = f"_{depth}x{width}" + (f"_by_{self.granularity}" if self.granularity < width else "")
        reads = {"read": In(1), "read_address": In(range(depth)), "read_data": Out(width)}
        writes = {"write": In(width // self.granularity), "write_address": In(range(depth)), "write_data": In(width)}
        super().__init__(reads | writes)

    def build(self, m: Module) -> None:
        m.submodules.words = memory = Memory(shape=len(self.read_data), depth=self.depth, init=[], attrs=BLOCK_RAM)
        write, read = memory.write_port(granularity=self.granularity), memory.read_port()
        assign(m, write, en=self.write, addr=self.write_address, data=self.write_data)
        assign(m, read, en=self.read, addr=self.read_address)
        m.d.comb += self.read_data.eq(read.data)


class Rom(Cell):
    """A table that gives the word at `address` a cycle later. It is a case statement, which needs no initial values."""

    keeps_hierarchy = False

    def __init__(self, *, width: int, words: Sequence[int]) -> None:
        self.words, self.variant = words, f"_{len(words)}x{width}"
        super().__init__({"address": In(range(len(words))), "data": Out(width)})

    def build(self, m: Module) -> None:
        word = Signal.like(self.data, reset_less=True)
        with m.Switch(self.address):
            for address, contents in enumerate(self.words):
                with m.Case(address):
                    m.d.sync += word.eq(contents)
            with m.Default():
                m.d.sync += word.eq(0)
        m.d.comb += self.data.eq(word)


class Fifo(Block):
    """A first-word-fall-through FIFO in a register file, with the ports of Amaranth's `SyncFIFO`."""

    def __init__(self, *, width: int, depth: int) -> None:
        self.depth = depth
        writes = {"w_en": In(1), "w_data": In(width), "w_rdy": Out(1)}
        reads = {"r_en": In(1), "r_data": Out(width), "r_rdy": Out(1)}
        super().__init__(writes | reads | {"level": Out(range(depth + 1))})

    def build(self, m: Module) -> None:
        m.submodules.slots = slots = Memory(shape=len(self.w_data), depth=self.depth, init=[])
        tail = Signal(range(self.depth))
        head = Signal(range(self.depth))
        pushes, pops = self.w_en & self.w_rdy, self.r_en & self.r_rdy
        for pointer, moves in ((tail, pushes), (head, pops)):
            with m.If(moves):
                m.d.sync += pointer.eq(Mux(pointer == self.depth - 1, 0, pointer + 1))
        with m.If(pushes != pops):
            m.d.sync += self.level.eq(self.level + Mux(pops, -1, 1))
        assign(m, slots.write_port(), en=pushes, addr=tail, data=self.w_data)
        assign(m, read := slots.read_port(domain="comb"), addr=head)
        assign(m, self, r_data=read.data, w_rdy=self.level != self.depth, r_rdy=self.level != 0)


def distributed_ram(m: Module, name: str, depth: int, read_address: Value, **write: Value) -> Value:
    """Adds a memory that is read in the same cycle, given its write port's inputs. Returns what is read."""
    m.submodules[name] = memory = Memory(shape=len(write["data"]), depth=depth, init=[])
    assign(m, memory.write_port(), **write)
    assign(m, port := memory.read_port(domain="comb"), addr=read_address)
    return port.data
