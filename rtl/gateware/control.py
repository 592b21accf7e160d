"""The control and status registers, and the performance counters."""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa import registers
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit
from tandem.isa.registers import Control, Register
from tandem.rtl.gateware import axi, links
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import WORD_BITS
from tandem.rtl.gateware.logic import Value, choose, log2, record, split, wire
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
    """An AXI4-Lite slave that takes one access at a time in each direction."""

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
        self._writes(m)
        bus, run, sequencer = self.bus, self.run, self.sequencer
        status = record(m, registers.STATUS, running=run.running, interrupt=self.interrupt, fault=run.fault)
        contents = {
            Register.ID: [registers.IDENTITY],
            Register.CONFIG: [registers.config_word(self.config)],
            Register.FEATURES: [registers.features_word(self.config)],
            Register.STATUS: [Cat(status)],
            Register.PROGRAM: [sequencer.program],
            Register.LENGTH: [sequencer.length],
            Register.PC: [sequencer.pc],
            Register.FAULT_PC: [run.pc],
            Register.FAULT_INDEX: [run.index],
            Register.FAULT_LIMIT: [run.limit],
            Register.INSPECT: [sequencer.inspect],
            Register.INSTRUCTION: split(self._inspected(m), 32),
            Register.UNIT_PC: [Mux(unit.in_progress, unit.pc, 2**32 - 1) for unit in self.progress],
            **{registers.counter_addresses(self.config)[x.name]: split(x, 32) for x in self._counters(m)},
        }
        if self.config.links:
            contents[Register.LINK_PC] = [Mux(side.waiting, side.pc, 2**32 - 1) for side in self.links]
        words = {first // 4 + i: word for first, group in contents.items() for i, word in enumerate(group)}
        address = Signal(registers.address_bits(self.config))
        m.d.comb += sequencer.read_register.eq(address[2:])
        word = Mux(_is_scalar(address), sequencer.read_data, choose(m, address[2:], words))
        m.d.sync += [address.eq(bus.araddr), bus.arready.eq(bus.arvalid & ~bus.arready & ~bus.rvalid)]
        m.d.sync += bus.rvalid.eq(bus.arready | bus.rvalid & ~bus.rready)
        with m.If(bus.arready):
            m.d.sync += bus.rdata.eq(word)

    def _inspected(self, m: Module) -> Value:
        """Returns the word of instruction RAM at `inspect`, or the saved copy if a store or a message stopped there."""
        kept = [(side.waiting, side.pc, side.word) for side in self.links] if self.config.links else []
        instruction = self.sequencer.instruction
        for valid, pc, word in [*kept, (self.run.has_word, self.run.pc, self.run.word)]:
            instruction = Mux(delay(m, valid & (pc == self.sequencer.inspect)), word, instruction)
        return wire(m, instruction)

    def _writes(self, m: Module) -> None:
        bus, sequencer, taking = self.bus, self.sequencer, Signal()
        address, word, strobes = Signal(registers.address_bits(self.config)), Signal(32), Signal(4)
        m.d.sync += [
            taking.eq(bus.awvalid & bus.wvalid & ~taking & ~bus.bvalid),
            address[2:].eq(bus.awaddr[2:]),  # A narrow write names its bytes by its strobes.
            word.eq(bus.wdata),
            strobes.eq(bus.wstrb),
        ]
        m.d.sync += bus.bvalid.eq(taking | bus.bvalid & ~bus.bready)
        assign(m, bus, awready=taking, wready=taking)
        to_scalar = Mux(taking & _is_scalar(address) & ~self.run.running, strobes, 0)
        assign(m, sequencer, running=self.run.running)
        assign(m, sequencer, write_strobes=to_scalar, write_register=address[2:], write_data=word)
        for register in (Register.PROGRAM, Register.LENGTH, Register.INSPECT):
            held = getattr(sequencer, register.name.lower())
            for strobe, old, new in zip(strobes, split(held, 8), split(word, 8), strict=True):
                with m.If(taking & (address == register) & strobe):
                    m.d.sync += old.eq(new)
        bits = wire(m, Mux(taking & (address == Register.CONTROL) & strobes[0], word, 0))
        start, stop, acknowledge = (bits[log2(bit)] for bit in Control)
        assign(m, self, start=start & ~self.run.running, stop=stop)
        m.d.sync += self.interrupt.eq(self.run.finishing | self.interrupt & ~self.start & ~acknowledge)

    def _counters(self, m: Module) -> list[Value]:
        run, config = self.run, self.config
        events = [getattr(unit, activity) for activity in registers.ACTIVITIES for unit in self.progress]
        claims = [*(self.progress[unit].busy for unit in registers.WORKERS), Cat(x.in_progress for x in self.progress)]
        claims = [*(claim.any() for claim in claims), *([self.link_stall] if config.links else []), 1]
        events += [claim & ~Cat(claims[:i]).any() for i, claim in enumerate(claims)]
        if config.links:
            link_stall = events.pop(-2)
            events += [*(side.beat for side in self.links), link_stall]
        steps = dict.fromkeys(("read_bytes", "write_bytes"), config.bus_bytes)
        steps |= dict.fromkeys(("sent_bytes", "received_bytes"), config.link_bytes)
        counters = []
        names = registers.counter_addresses(config)
        for name, event in zip(names, [1, run.read_beat, run.write_beat, *events], strict=True):
            counter, happened = Signal(registers.COUNTER_BITS, name=name), Signal()
            m.d.sync += happened.eq(event & run.running & ~run.finishing)
            m.d.sync += counter.eq(Mux(self.start, 0, counter + happened * steps.get(name, 1)))
            counters.append(counter)
        return counters


def _is_scalar(address: Value) -> Value:
    return address[log2(Register.SCALARS) :] == 1
