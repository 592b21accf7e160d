"""The sequencer: instruction RAM, the registers, and a four-stage pipeline that runs the scalar instructions."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import REGISTERS, WORD_BYTES, Alu, Opcode, encode
from tandem.rtl import scalar
from tandem.rtl.block import Block, assign
from tandem.rtl.decoder import PORTS, Fields
from tandem.rtl.logic import Value, choose, fit, least, log2, wire
from tandem.rtl.pipeline import delay

WORD_BITS = 8 * WORD_BYTES

ISSUE = wiring.Signature(
    {"valid": Out(1), "legal": Out(1), "pc": Out(32), "word": Out(WORD_BITS), "operands": Out(signed(32)).array(PORTS)}
)
"""Each instruction in its first cycle of execution, with every register that it reads added to its immediate."""
HOST_ACCESS = wiring.Signature(
    {
        **dict.fromkeys(("program", "length", "inspect", "write_data"), Out(32)),
        **dict.fromkeys(("read_register", "write_register"), Out(range(REGISTERS))),
        **dict.fromkeys(("running", "write"), Out(1)),
        **dict.fromkeys(("read_data", "pc"), In(32)),
        "instruction": In(WORD_BITS),
    }
)


def code_port(config: ChipConfig) -> wiring.Signature:
    """Writes instruction RAM. `mask` has a bit for every four bytes."""
    ports = {"address": Out(log2(config.instruction_words)), "data": Out(WORD_BITS), "mask": Out(WORD_BYTES // 4)}
    return wiring.Signature(ports | {"done": Out(1)})


class Sequencer(Block):
    """Fetch, decode, read registers, execute. One instruction a cycle; a jump empties the first three stages.

    It comes out of reset with a FETCH of the host's program in hand.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        ports = {"host": In(HOST_ACCESS), "code": In(code_port(config)), "issue": Out(ISSUE)}
        super().__init__(ports | {"peeked": In(1), "word": In(32)})

    def build(self, m: Module) -> None:
        host, words = self.host, self.config.instruction_words
        advance, jump, target = Signal(), Signal(), Signal(32)
        to, result = Signal(range(REGISTERS)), Signal(32)
        booting, valid, next_pc = Signal(init=1), Signal(3), Signal(32, reset_less=True)
        m.d.sync += booting.eq(0)
        with m.If(advance):
            m.d.sync += next_pc.eq(Mux(jump, target, next_pc + 1))
            m.d.sync += valid.eq(Mux(booting, 0b100, Mux(jump, 0, Cat(1, valid))))

        attributes = {"ram_style": "block", "no_rw_check": 1}
        m.submodules.ram = ram = Memory(shape=WORD_BITS, depth=words, init=[], attrs=attributes)
        assign(m, ram.write_port(granularity=32), addr=self.code.address, data=self.code.data, en=self.code.mask)
        assign(m, fetched := ram.read_port(), addr=Mux(host.running, next_pc, host.inspect), en=advance)
        pc = delay(m, next_pc, enable=advance, name="decode_pc")

        fields = Fields(m, fetched.data)
        decoded = [pc, fetched.data, fields.legal() & (pc < words), *fields.operands(self.config)]
        pc, word, legal, numbers, addends = delay(m, decoded, enable=advance, name="read")

        m.submodules.registers = registers = Memory(shape=32, depth=REGISTERS, init=[])
        written = wire(m, Mux(host.write, host.write_register, to))
        assign(m, registers.write_port(), addr=written, data=Mux(host.write, host.write_data, result), en=written != 0)
        ports = [registers.read_port(domain="comb") for _ in range(PORTS + 1)]
        m.d.comb += [port.addr.eq(number) for port, number in zip(ports, [*numbers, host.read_register], strict=True)]
        boot = [host.program, least(m, host.length, Const(words))]
        operands = []
        for i, (port, number, addend) in enumerate(zip(ports, numbers, addends, strict=False)):
            value = Mux((number == to) & (to != 0), result, port.data)
            if i < len(boot):
                value, addend = Mux(booting, 0, value), Mux(booting, boot[i], addend)
            operands.append((value + addend)[:32].as_signed())
        read = [Mux(booting, 0, pc), Mux(booting, encode(Opcode.FETCH), word), booting | legal, operands]
        pc, word, legal, operands = delay(m, read, enable=advance, name="execute")

        elapsed, executing = Signal(6), valid[-1]
        m.d.sync += elapsed.eq(Mux(advance, 0, elapsed + ~elapsed.all()))
        assign(m, self.issue, valid=executing & (elapsed == 0), legal=legal, pc=pc, word=word, operands=operands)
        finished, jumps, destination, register, value = self._execute(m, elapsed)
        live = wire(m, executing & legal)
        m.d.comb += [
            advance.eq(~executing | legal & finished),
            jump.eq(live & jumps),
            target.eq(destination),
            to.eq(Mux(live, register, 0)),
            result.eq(value),
        ]
        reached = delay(m, pc, enable=executing & host.running)
        assign(m, host, read_data=ports[-1].data, instruction=fetched.data, pc=reached)

    def _execute(self, m: Module, elapsed: Value) -> tuple[Value, Value, Value, Value, Value]:
        """Whether the instruction ends in this cycle, whether and where it jumps, and what it writes where."""
        fields, pc, (a, b, c, *_) = Fields(m, self.issue.word), self.issue.pc, self.issue.operands
        opcode, function, again, loops = fields.opcode, fields["function"], fields.is_(Opcode.NEXT), _LOOPS
        less, divides = wire(m, a < b), wire(m, function == Alu.DIV)
        quotient, product = scalar.divide(m, a, b, elapsed), scalar.multiply_add(m, a, b, c)
        index, tail, more = scalar.loop(m, a, b, c, again)
        ends = {
            Opcode.HALT: 0,
            Opcode.ALU: ~divides | (elapsed == quotient.due),
            Opcode.MAD: elapsed == product.due,
            loops: elapsed == tail.due,
            Opcode.PEEK: self.peeked,
            Opcode.FETCH: self.code.done,
        }
        finished = choose(m, opcode, ends, 1)
        taken = {
            Opcode.BRANCH: scalar.holds(m, function, a, b, less),
            (Opcode.CALL, Opcode.RETURN, Opcode.FETCH): 1,
            loops: more == again,
        }
        target = choose(m, opcode, {Opcode.RETURN: a, Opcode.FETCH: fields["resume"]}, pc + fields["target"])
        counting = elapsed == index.due
        written = {
            (Opcode.ALU, Opcode.MAD, Opcode.PEEK): Mux(finished, fields["to"][: log2(REGISTERS)], 0),
            Opcode.CALL: fields["link"],
            loops: Mux(counting, fields["index"], Mux(finished, fields["tail"], 0)),
        }
        slow = {Opcode.MAD: product.value, Opcode.PEEK: self.word, Opcode.CALL: pc + 1}
        value = choose(m, opcode, {**slow, loops: Mux(counting, index.value, tail.value)}, quotient.value)
        value = Mux(fields.is_(Opcode.ALU) & ~divides, scalar.simple(m, function, a, b, less), fit(value, 32))
        return finished, choose(m, opcode, taken), target, choose(m, opcode, written), value


_LOOPS = (Opcode.LOOP, Opcode.NEXT)
