"""A vector lane's copy of the table of a lookup."""

from amaranth.hdl import Module
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from tandem.isa.encoding import TABLE_BYTES
from tandem.rtl.gateware.block import Cell, assign
from tandem.rtl.gateware.logic import BLOCK_RAM
from tandem.rtl.gateware.pipeline import Pipeline

TABLE_WORDS = TABLE_BYTES // 4


class LookupTable(Cell):
    """A RAM that is written a word at a time, and gives the byte at one index a cycle."""

    latency = 2

    def __init__(self) -> None:
        ports = {"write": In(1), "address": In(range(TABLE_WORDS)), "word": In(32)}
        super().__init__(ports | {"index": In(range(TABLE_BYTES)), "entry": Out(8)})

    def build(self, m: Module) -> None:
        m.submodules.words = memory = Memory(shape=32, depth=TABLE_WORDS, init=[], attrs=BLOCK_RAM)
        assign(m, memory.write_port(), en=self.write, addr=self.address, data=self.word)
        assign(m, port := memory.read_port(), addr=self.index[2:])
        p = Pipeline(m)
        p.step(byte=self.index[:2])
        p.step(entry=port.data.word_select(p.byte, 8))
        m.d.comb += self.entry.eq(p.entry)
        assert p.depth == self.latency
