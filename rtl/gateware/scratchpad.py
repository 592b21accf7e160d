"""The scratchpad: SRAM banks, and the crossbar between them and the units.

The scoreboard gives a bank to one instruction at a time, so no port conflicts arise and there is no arbiter.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from amaranth.hdl import Cat, Module, Mux
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.rtl.gateware.block import Block, Cell, assign
from tandem.rtl.gateware.logic import BLOCK_RAM, Value, log2, pick, wire
from tandem.rtl.gateware.pipeline import delay

READ_CYCLES = 3
WRITE_CYCLES = 2
"""A read sees a write that was issued this many cycles before it."""


def _address(config: ChipConfig) -> dict[str, wiring.Member]:
    return {"en": Out(1), "bank": Out(log2(config.banks)), "line": Out(log2(config.bank_bytes // config.line_bytes))}


def read_port(config: ChipConfig) -> wiring.Signature:
    return wiring.Signature(_address(config) | {"data": In(8 * config.line_bytes)})


def write_port(config: ChipConfig) -> wiring.Signature:
    return wiring.Signature(_address(config) | {"data": Out(8 * config.line_bytes), "mask": Out(config.line_bytes)})


class Bank(Cell):
    """A simple dual-port SRAM, which reads one line and writes one each cycle. Reads take two cycles."""

    def __init__(self, config: ChipConfig) -> None:
        self.lines, width = config.bank_bytes // config.line_bytes, 8 * config.line_bytes
        ports = {"read": In(1), "read_line": In(range(self.lines)), "read_data": Out(width)}
        super().__init__(ports | {"write": In(width // 8), "write_line": In(range(self.lines)), "data": In(width)})

    def build(self, m: Module) -> None:
        m.submodules.lines = memory = Memory(shape=len(self.data), depth=self.lines, init=[], attrs=BLOCK_RAM)
        assign(m, memory.write_port(granularity=8), en=self.write, addr=self.write_line, data=self.data)
        assign(m, port := memory.read_port(), en=self.read, addr=self.read_line)
        m.d.comb += self.read_data.eq(delay(m, port.data))


class Scratchpad(Block):
    def __init__(self, config: ChipConfig, readers: int, writers: int) -> None:
        self.config = config
        super().__init__(
            {"reads": In(read_port(config)).array(readers), "writes": In(write_port(config)).array(writers)}
        )

    def build(self, m: Module) -> None:
        writes = [delay(m, [port.en, port.bank, port.line, port.mask, port.data]) for port in self.writes]
        enables, banks, lines, masks, data = zip(*writes, strict=True)
        outputs = []
        for number in range(self.config.banks):
            reading = [wire(m, port.en & (port.bank == number)) for port in self.reads]
            writing = [wire(m, en & (bank == number)) for en, bank in zip(enables, banks, strict=True)]
            bank = Bank(self.config).drive(
                m,
                read=Cat(reading).any(),
                read_line=reduce(or_, (Mux(hit, port.line, 0) for hit, port in zip(reading, self.reads, strict=True))),
                write=_first(writing, masks, 0),
                write_line=_first(writing[:-1], lines[:-1], lines[-1]),
                data=_first(writing[:-1], data[:-1], data[-1]),
            )
            outputs.append(bank.read_data)
        for port in self.reads:
            m.d.comb += port.data.eq(delay(m, pick(m, delay(m, port.bank, READ_CYCLES - 1), outputs)))


def _first(hits: Sequence[Value], values: Sequence[Value], default: Value) -> Value:
    return reduce(lambda rest, pair: Mux(*pair, rest), zip(hits, values, strict=True), default)
