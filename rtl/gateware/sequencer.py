"""The sequencer: instruction RAM, the registers, and a four-stage pipeline that runs the scalar instructions."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import REGISTERS, WORD_BYTES, Opcode, encode
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import WORD_BITS
from tandem.rtl.gateware.decoder import PORTS, Fields
from tandem.rtl.gateware.logic import BLOCK_RAM, Value, least, log2, wire
from tandem.rtl.gateware.pipeline import delay
from tandem.rtl.gateware.scalar import ScalarUnit, micro_op

ISSUE = wiring.Signature(
    {"valid": Out(1), "legal": Out(1), "pc": Out(32), "word": Out(WORD_BITS), "operands": Out(signed(32)).array(PORTS)}
)
"""This shows each instruction in its first cycle of execution, with each register added to its immediate."""
HOST_ACCESS = wiring.Signature(
    {
        **dict.fromkeys(("program", "length", "inspect", "write_data"), Out(32)),
        **dict.fromkeys(("read_register", "write_register"), Out(range(REGISTERS))),
        "running": Out(1),
        "write_strobes": Out(4),
        **dict.fromkeys(("read_data", "pc"), In(32)),
        "instruction": In(WORD_BITS),
    }
)


def code_port(config: ChipConfig) -> wiring.Signature:
    """Describes the write port of instruction RAM. `mask` has a bit for every four bytes."""
    ports = {"address": Out(log2(config.instruction_words)), "data": Out(WORD_BITS), "mask": Out(WORD_BYTES // 4)}
    return wiring.Signature(ports | {"done": Out(1)})


class Sequencer(Block):
    """An in-order pipeline of fetch, decode, register read and execute. A jump flushes the first three stages.

    It comes out of reset about to execute a FETCH of the host's program.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        ports = {"host": In(HOST_ACCESS), "code": In(code_port(config)), "issue": Out(ISSUE)}
        super().__init__(ports | {"peeked": In(1), "word": In(32)})

    def build(self, m: Module) -> None:
        host, unit, words = self.host, ScalarUnit(), self.config.instruction_words
        booting, valid, next_pc = Signal(init=1), Signal(3), Signal(32, reset_less=True)
        executing = valid[-1]
        advance, jump = wire(m, ~executing | unit.ends), wire(m, executing & unit.jumps)
        m.d.sync += booting.eq(0)
        with m.If(advance):
            m.d.sync += next_pc.eq(Mux(jump, unit.target, next_pc + 1))
            m.d.sync += valid.eq(Mux(booting, 0b100, Mux(jump, 0, Cat(1, valid))))

        m.submodules.ram = ram = Memory(shape=WORD_BITS, depth=words, init=[], attrs=BLOCK_RAM)
        assign(m, ram.write_port(granularity=32), addr=self.code.address, data=self.code.data, en=self.code.mask)
        assign(m, fetched := ram.read_port(), addr=Mux(host.running, next_pc, host.inspect), en=advance)
        pc, word = delay(m, next_pc, enable=advance, name="decode_pc"), fetched.data

        pc, word, numbers = delay(m, [pc, word, Fields(m, word).registers(self.config)], enable=advance)
        pc, word = wire(m, Mux(booting, 0, pc)), wire(m, Mux(booting, encode(Opcode.FETCH), word))
        fields = Fields(m, word)
        legal = wire(m, fields.legal() & (pc < words))
        operands = self._read(m, unit, numbers, fields.addends(self.config), booting)
        read = [pc, word, legal, micro_op(m, fields, pc, legal), operands]
        pc, word, legal, decoded, operands = delay(m, read, enable=advance, name="execute")

        answers = {"peeked": self.peeked, "word": self.word, "fetched": self.code.done}
        unit.drive(m, valid=executing, uop=decoded, **dict(zip("abc", operands, strict=False)), **answers)
        assign(m, self.issue, valid=unit.first, legal=legal, pc=pc, word=word, operands=operands)
        assign(m, host, instruction=fetched.data, pc=delay(m, pc, enable=executing))

    def _read(self, m: Module, unit: Any, numbers: list[Value], addends: list[Value], booting: Value) -> list[Value]:
        """Builds the register file. Returns each operand: a register, or its bypassed new value, plus its addend."""
        host = self.host
        m.submodules.registers = registers = Memory(shape=32, depth=REGISTERS, init=[])
        hosts = wire(m, host.write_strobes.any())
        to, strobes = wire(m, Mux(hosts, host.write_register, unit.register)), Mux(hosts, host.write_strobes, 0b1111)
        written = Mux(hosts, host.write_data, unit.result)
        assign(m, registers.write_port(granularity=8), addr=to, data=written, en=Mux(to != 0, strobes, 0))
        assign(m, port := registers.read_port(domain="comb"), addr=host.read_register)
        m.d.comb += host.read_data.eq(port.data)
        boot, operands = [host.program, delay(m, least(m, host.length, Const(self.config.instruction_words)))], []
        for i, (number, addend) in enumerate(zip(numbers, addends, strict=True)):
            assign(m, port := registers.read_port(domain="comb"), addr=number)
            stored, bypass = port.data, unit.valid & (number == unit.uop.to) & (number != 0)
            if i < len(boot):
                stored, addend = Mux(booting, 0, stored), Mux(booting, boot[i], addend)
            operands.append((Mux(bypass, unit.result, stored) + addend)[:32].as_signed())
        return operands
