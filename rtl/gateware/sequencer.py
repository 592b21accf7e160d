"""The sequencer: instruction RAM, the registers, and a four-stage pipeline that runs the scalar instructions."""

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import OPERANDS, ChipConfig
from tandem.isa.encoding import WORD_BYTES, Opcode, encode
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import WORD_BITS
from tandem.rtl.gateware.decoder import Fields
from tandem.rtl.gateware.logic import Value, log2, wire
from tandem.rtl.gateware.memories import Ram
from tandem.rtl.gateware.pipeline import delay
from tandem.rtl.gateware.register_file import HOST_PORT, RegisterFile
from tandem.rtl.gateware.scalar import ScalarUnit, micro_op

ISSUE = wiring.Signature(
    {"valid": Out(1), "legal": Out(1), "pc": Out(32), "word": Out(WORD_BITS), "dispatched": In(1)}
    | {"operands": Out(signed(32)).array(OPERANDS)}
)
"""`valid` marks the first cycle in which an instruction has its operands, each a register plus an immediate.

A sequencer that is not pipelined holds all this until the instruction ends or is `dispatched`. Its word comes at least
two cycles early.
"""
HOST_ACCESS = wiring.Signature(
    dict.fromkeys(("program", "length", "inspect"), Out(32))
    | {"running": Out(1), "scalars": Out(HOST_PORT), "pc": In(32), "instruction": In(WORD_BITS)}
)


def code_port(config: ChipConfig) -> wiring.Signature:
    """Describes the write port of instruction RAM. `mask` has a bit for every four bytes."""
    ports = {"address": Out(log2(config.instruction_words)), "data": Out(WORD_BITS), "mask": Out(WORD_BYTES // 4)}
    return wiring.Signature(ports | {"done": Out(1)})


class Sequencer(Block):
    """An in-order pipeline with two stages to fetch, one to decode and one to execute. A jump flushes the first three.

    With a register port for each operand, they are read in decode. With fewer, execute begins by reading them.
    It comes out of reset about to execute a FETCH of the host's program.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        ports = {"host": In(HOST_ACCESS), "code": In(code_port(config)), "issue": Out(ISSUE)}
        super().__init__(ports | {"peeked": In(1), "word": In(32)})

    def build(self, m: Module) -> None:
        config, host, bits = self.config, self.host, log2(self.config.instruction_words)
        m.submodules.scalar_unit = unit = ScalarUnit(config)
        m.submodules.register_file = registers = RegisterFile(config)
        m.submodules.instruction_ram = ram = Ram(width=WORD_BITS, depth=config.instruction_words, granularity=32)
        # The stages carry one bit of the address more than the RAM has. The rest is set only by a jump that will fault.
        fetch_pc = Signal(bits + 1)
        decode_pc = Signal(bits + 1)
        far_pc = Signal(31 - bits)
        word = Signal(WORD_BITS, init=encode(Opcode.FETCH))
        booting = Signal(init=1)
        valid = Signal(3, init=0b010)
        executing = valid[-1]
        advance, jump = wire(m, ~executing | unit.ends), wire(m, unit.ends & unit.jumps)
        with m.If(advance):
            m.d.sync += [valid.eq(Mux(jump, 0, Cat(1, valid))), fetch_pc.eq(Mux(jump, unit.target, fetch_pc + 1))]
            m.d.sync += [word.eq(ram.read_data), decode_pc.eq(delay(m, fetch_pc, name="read_pc")), booting.eq(0)]
        with m.If(jump):
            m.d.sync += far_pc.eq(unit.target[bits + 1 :])
        assign(m, ram, write=self.code.mask, write_address=self.code.address, write_data=self.code.data)
        assign(m, ram, read=advance, read_address=Mux(host.running, fetch_pc, host.inspect))

        def executed(value: Value, name: str) -> Value:
            return delay(m, value, enable=advance, name=f"execute_{name}")

        fields, start = Fields(m, word), delay(m, advance & valid[-2] & ~jump, name="entered")
        is_far = delay(m, far_pc.any(), name="is_far")
        legal = executed(fields.legal() & ~decode_pc[bits] & ~is_far, "legal")
        pc = executed(Cat(decode_pc, far_pc), "pc")
        uop, issued = executed(micro_op(m, config, fields, decode_pc), "uop"), executed(word, "word")

        too_long = wire(m, host.length[bits:].any())
        length = delay(m, Cat(Mux(too_long, 0, host.length[:bits]), too_long), name="boot_length")
        assign(m, registers, write=unit.writes, register=unit.register, result=unit.result, boot=[host.program, length])
        wiring.connect(m, wiring.flipped(host.scalars), registers.host)
        if config.pipelined:
            assign(m, registers, word=word, booting=booting, pending=Mux(executing, uop.to, 0))
            operands = executed(list(registers.operands), "operand")
        else:
            assign(m, registers, word=issued, booting=executed(booting, "booting"), start=start)
            operands, start = list(registers.operands), registers.done

        assign(m, unit, start=start & legal, uop=uop, **dict(zip("abc", operands, strict=False)))
        assign(m, unit, peeked=self.peeked, word=self.word, fetched=self.code.done, dispatched=self.issue.dispatched)
        assign(m, self.issue, valid=start, legal=legal, pc=pc, word=issued, operands=operands)
        assign(m, host, instruction=ram.read_data, pc=delay(m, pc, enable=executing, name="latest_pc"))
