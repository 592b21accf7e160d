"""The control and status registers."""

from functools import reduce
from operator import or_

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa import registers
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit
from tandem.isa.registers import Control, Register
from tandem.rtl.gateware import axi, links
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import WORD_BITS
from tandem.rtl.gateware.counters import SLOTS, Counters
from tandem.rtl.gateware.logic import Value, among, log2, record, split, wire
from tandem.rtl.gateware.pipeline import delay
from tandem.rtl.gateware.scoreboard import PROGRESS
from tandem.rtl.gateware.sequencer import HOST_ACCESS

OUTCOME = wiring.Signature(
    dict.fromkeys(("running", "finishing", "read_beat", "write_beat"), Out(1))
    | dict.fromkeys(("pc", "index", "limit"), Out(32))
    | {"fault": Out(3), "word": Out(WORD_BITS), "has_word": Out(1)}
)
"""This is the state of a run. `finishing` marks its last cycle; `pc`, `index` and `limit` describe its fault.

A store or a message faults long after its dispatch, so it `has_word`: its own copy of its instruction.
"""


class ControlRegisters(Block):
    """An AXI4-Lite slave that takes one access at a time in each direction.

    For the host, a run lasts until the counters have settled.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        ports = {
            "bus": In(axi.lite(registers.address_bits(self.config))),
            "sequencer": Out(HOST_ACCESS),
            "run": In(OUTCOME),
        }
        ports["progress"] = In(PROGRESS).array(len(Unit))
        if config.links:
            ports |= {"links": In(links.STATUS).array(2), "link_stall": In(1)}
        super().__init__(ports | dict.fromkeys(("start", "stop", "interrupt"), Out(1)))

    def build(self, m: Module) -> None:
        """Builds the run state and the registers. A read is accepted, decoded, copied to a clear register, and ORed."""
        bus, run, sequencer = self.bus, self.run, self.sequencer
        address = Signal(registers.address_bits(self.config), name="read_address")
        running = Signal()
        decoded = delay(m, bus.arready, name="decoded")
        copied = delay(m, decoded, name="copied")
        accepts = wire(m, bus.arvalid & ~(bus.arready | decoded | copied | bus.rvalid))
        m.d.sync += [address.eq(bus.araddr), bus.arready.eq(accepts), bus.rvalid.eq(copied | bus.rvalid & ~bus.rready)]

        counting = delay(m, run.running & ~run.finishing, name="counting")
        cycles = Signal(registers.COUNTER_BITS)
        m.d.sync += cycles.eq(Mux(self.start, 0, Mux(counting, cycles + 1, cycles)))
        counters, settling = self._counters(m, accepts, counting) if self.config.counters else ({}, Const(0))
        ends = wire(m, running & ~run.running & ~settling)
        m.d.sync += running.eq(self.start | running & ~ends)
        self._writes(m, running, ends)

        status = record(m, registers.STATUS, running=running, interrupt=self.interrupt, fault=run.fault)
        arrays = {
            (Register.ID,): [registers.IDENTITY],
            (Register.CONFIG,): [registers.config_word(self.config)],
            (Register.FEATURES,): [registers.features_word(self.config)],
            (Register.STATUS,): [Cat(status)],
            (Register.PROGRAM,): [sequencer.program],
            (Register.LENGTH,): [sequencer.length],
            (Register.PC,): [sequencer.pc],
            (Register.FAULT_PC,): [run.pc],
            (Register.FAULT_INDEX,): [run.index],
            (Register.FAULT_LIMIT,): [run.limit],
            (Register.INSPECT,): [sequencer.inspect],
            (Register.UNIT_PC,): [Mux(unit.in_progress, unit.pc, 2**32 - 1) for unit in self.progress],
            (registers.COUNTER_ADDRESSES["cycles"],): split(cycles, 32),
            **counters,
        }
        if self.config.links:
            arrays[Register.LINK_PC,] = [Mux(side.waiting, side.pc, 2**32 - 1) for side in self.links]
        cases = [
            (among(address[2:], *(first // 4 + i for first in firsts)), word)
            for firsts, words in arrays.items()
            for i, word in enumerate(words)
        ]
        for shown, instruction in self._instructions(m):
            words = enumerate(split(instruction, 32), Register.INSTRUCTION // 4)
            cases += [(shown & (address[2:] == i), word) for i, word in words]
        m.d.comb += sequencer.scalars.read_register.eq(address[2:])
        cases.append((_is_scalar(address) & sequencer.scalars.read_register.any(), sequencer.scalars.read_data))
        copies = [delay(m, Mux(delay(m, chosen, name="chosen"), word, 0), name="copy") for chosen, word in cases]
        with m.If(copied):
            m.d.sync += bus.rdata.eq(reduce(or_, copies))

    def _instructions(self, m: Module) -> list[tuple[Value, Value]]:
        """Returns the words that may be at `inspect`, each with a bit that says whether it is.

        That is the word of instruction RAM, or the saved copy if a store or a message stopped there.
        """
        kept = [(self.run.has_word, self.run.pc, self.run.word)]
        if self.config.links:
            kept += [(side.waiting, side.pc, side.word) for side in self.links]
        found, taken = [], Const(0)
        for valid, pc, word in kept:
            is_there = delay(m, valid & (delay(m, pc, name="kept_pc") == self.sequencer.inspect), name="is_kept")
            found.append((is_there & ~taken, word))
            taken |= is_there
        return [*found, (~taken, self.sequencer.instruction)]

    def _writes(self, m: Module, running: Value, ends: Value) -> None:
        bus, sequencer, taking = self.bus, self.sequencer, Signal(name="taking")
        address = Signal(registers.address_bits(self.config), name="write_address")
        word = Signal(32)
        strobes = Signal(4)
        m.d.sync += [
            taking.eq(bus.awvalid & bus.wvalid & ~taking & ~bus.bvalid),
            address[2:].eq(bus.awaddr[2:]),  # A narrow write names its bytes by its strobes.
            word.eq(bus.wdata),
            strobes.eq(bus.wstrb),
        ]
        m.d.sync += bus.bvalid.eq(taking | bus.bvalid & ~bus.bready)
        assign(m, bus, awready=taking, wready=taking)
        to_scalar = delay(m, Mux(taking & _is_scalar(address) & ~running, strobes, 0), name="scalar_strobes")
        number, data = delay(m, [address[2:], word], name="scalar")
        assign(m, sequencer.scalars, write_strobes=to_scalar, write_register=number, write_data=data)
        assign(m, sequencer, running=self.run.running)
        for register in (Register.PROGRAM, Register.LENGTH, Register.INSPECT):
            held = getattr(sequencer, register.name.lower())
            for strobe, old, new in zip(strobes, split(held, 8), split(word, 8), strict=True):
                with m.If(taking & (address == register) & strobe):
                    m.d.sync += old.eq(new)
        bits = wire(m, Mux(taking & (address == Register.CONTROL) & strobes[0], word, 0))
        start, stop, acknowledge = (bits[log2(bit)] for bit in Control)
        m.d.sync += [self.start.eq(start & ~running), self.stop.eq(stop)]
        m.d.sync += self.interrupt.eq(ends | self.interrupt & ~self.start & ~acknowledge)

    def _counters(self, m: Module, reads: Value, counting: Value) -> tuple[dict[tuple[int, ...], list[Value]], Value]:
        """Adds the counters. Returns the halves that their addresses give, and whether they have yet to settle."""
        run, config = self.run, self.config
        activities = [getattr(unit, activity) for activity in registers.ACTIVITIES for unit in self.progress]
        claims = [*(self.progress[unit].busy for unit in registers.WORKERS), Cat(x.in_progress for x in self.progress)]
        claims = [*(claim.any() for claim in claims), *([self.link_stall] if config.links else [])]
        events, claims = delay(m, [[run.read_beat, run.write_beat, *activities], claims], name="happened")
        events += [claim & ~Cat(claims[:i]).any() for i, claim in enumerate([*claims, 1])]
        if config.links:
            link_stall = events.pop(-2)
            events += [*delay(m, [side.beat for side in self.links], name="link_beat"), link_stall]
        addresses = {name: x for name, x in registers.counter_addresses(config).items() if name != "cycles"}
        m.submodules.counters = counters = Counters([x // 8 % SLOTS for x in addresses.values()])
        assign(m, counters, events=Mux(counting, Cat(events), 0), clear=self.start, settle=run.finishing)
        assign(m, counters, read=reads, slot=self.bus.araddr[3:])
        units = dict.fromkeys(("read_bytes", "write_bytes"), config.bus_bytes)
        units |= dict.fromkeys(("sent_bytes", "received_bytes"), config.link_bytes)
        arrays = {}
        for unit in sorted({units.get(name, 1) for name in addresses}):
            group = tuple(x for name, x in addresses.items() if units.get(name, 1) == unit)
            arrays[group] = split(counters.total.shift_left(log2(unit))[: registers.COUNTER_BITS], 32)
        return arrays, counters.settling


def _is_scalar(address: Value) -> Value:
    return address[log2(Register.SCALARS) :] == 1
