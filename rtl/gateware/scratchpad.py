"""The scratchpad: SRAM banks, and the crossbar between them and the units.

The scoreboard gives a bank to one instruction at a time, so no port conflicts arise and there is no arbiter. Each port
has a width of its own, and a bank is as wide as the widest.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.rtl.gateware.block import Block
from tandem.rtl.gateware.logic import Value, log2, pick, split, wire
from tandem.rtl.gateware.memories import Ram
from tandem.rtl.gateware.pipeline import delay

READ_CYCLES = 3
WRITE_CYCLES = 2
"""A read sees a write that was issued this many cycles before it."""


def _address(config: ChipConfig, width: int) -> dict[str, wiring.Member]:
    return {"en": Out(1), "bank": Out(log2(config.banks)), "address": Out(log2(config.bank_bytes // width))}


def read_port(config: ChipConfig, width: int) -> wiring.Signature:
    """Describes a port that reads `width` bytes, in which its address counts. Registers should drive it."""
    return wiring.Signature(_address(config, width) | {"data": In(8 * width)})


def write_port(config: ChipConfig, width: int) -> wiring.Signature:
    """Describes a port that writes those of `width` bytes that are in its mask."""
    return wiring.Signature(_address(config, width) | {"data": Out(8 * width), "mask": Out(width)})


class _Write(NamedTuple):
    """A write, whose address and mask are those of a bank's word, across which its data are to be repeated."""

    en: Value
    bank: Value
    address: Value
    mask: Value
    data: Value


class _Bank(NamedTuple):
    output: Value
    parts: dict[int, Value]
    """These come a cycle after `output`: the part of it that was asked for, by each narrower width in bits."""


class Scratchpad(Block):
    """The banks, with a port for each width in `reads` and in `writes`."""

    def __init__(self, config: ChipConfig, reads: Sequence[int], writes: Sequence[int]) -> None:
        self.config, self.width = config, max(*reads, *writes)
        ports = {f"reads_{i}": In(read_port(config, width)) for i, width in enumerate(reads)}
        super().__init__(ports | {f"writes_{i}": In(write_port(config, width)) for i, width in enumerate(writes)})
        self.reads = [getattr(self, f"reads_{i}") for i in range(len(reads))]
        self.writes = [getattr(self, f"writes_{i}") for i in range(len(writes))]

    def build(self, m: Module) -> None:
        writes = [self._widened(m, port) for port in self.writes]
        last = delay(m, writes.pop(), name="last_write")
        banks = [self._bank(m, number, self._write(m, number, writes, last)) for number in range(self.config.banks)]
        for i, port in enumerate(self.reads):
            owner = delay(m, port.bank, name=f"read_{i}_bank")
            if len(port.data) == 8 * self.width:
                # A register's clear is free on an FPGA, and an OR takes half the LUTs of a multiplexer.
                copies = (Mux(owner == number, bank.output, 0) for number, bank in enumerate(banks))
                found = reduce(or_, delay(m, list(copies), name=f"read_{i}_from"))
            else:
                found = pick(m, delay(m, owner), [bank.parts[len(port.data)] for bank in banks])
            m.d.comb += port.data.eq(delay(m, found, name=f"read_{i}_data"))

    def _widened(self, m: Module, port: wiring.PureInterface) -> _Write:
        copies = self.width // len(port.mask)
        part, address = port.address[: log2(copies)], port.address[log2(copies) :]
        mask = wire(m, Cat(Mux(part == i, port.mask, 0) for i in range(copies)))
        return _Write(port.en, port.bank, address, mask, port.data)

    def _write(self, m: Module, number: int, others: Sequence[_Write], last: _Write) -> dict[str, Value]:
        """Returns a bank's write port, a cycle after `others`. With three ports, each of its bits takes one LUT.

        The bank has its own register for each of those ports, which is clear unless that port writes to it.
        """
        hit, *hits = (wire(m, x.en & (x.bank == number)) for x in (last, *others))
        port = {}
        for field, name in (("mask", "write"), ("address", "write_address"), ("data", "write_data")):
            gated = [Mux(chosen, getattr(x, field), 0) for chosen, x in zip(hits, others, strict=True)]
            terms = [Mux(hit, getattr(last, field), 0), *delay(m, gated, name=f"bank_{number}_{field}")]
            if field == "data":
                terms = [x.replicate(8 * self.width // len(x)) for x in terms]
            port[name] = reduce(or_, terms)
        return port

    def _bank(self, m: Module, number: int, write: dict[str, Value]) -> _Bank:
        """Adds a bank. It narrows its word once for all narrow ports, which is cheaper than a multiplexer in each."""
        narrowest = min(len(port.data) for port in self.reads)
        levels = log2(8 * self.width // narrowest)
        reading = [wire(m, port.en & (port.bank == number)) for port in self.reads]
        addresses = [Cat(Const(0, log2(len(port.data) // narrowest)), port.address) for port in self.reads]
        address = wire(m, reduce(or_, (Mux(hit, x, 0) for hit, x in zip(reading, addresses, strict=True))))
        ram = Ram(width=8 * self.width, depth=self.config.bank_bytes // self.width, granularity=8)
        ram.drive(m, read=Cat(reading).any(), read_address=address[levels:], **write)
        return _Bank(ram.read_data, self._parts(m, ram.read_data, address[:levels], f"bank_{number}"))

    def _parts(self, m: Module, word: Value, address: Value, name: str) -> dict[int, Value]:
        """Narrows a bank's word by halves. Its register's clear makes the choice down to the widest narrow port."""
        address, parts = delay(m, address, name=f"{name}_part"), {}
        widest = max((len(port.data) for port in self.reads if len(port.data) < len(word)), default=len(word))
        if (bits := log2(len(word) // widest)) > 1:
            copies = [Mux(address[-bits:] == i, part, 0) for i, part in enumerate(split(word, widest))]
            word = parts[widest] = wire(m, reduce(or_, delay(m, copies, name=f"{name}_word")))
            address = address[:-bits]
        else:
            word = delay(m, word, name=f"{name}_word")
        for upper in reversed(delay(m, list(address), name=f"{name}_half")):
            word = wire(m, Mux(upper, *reversed(split(word, len(word) // 2))))
            parts[len(word)] = word
        return parts
