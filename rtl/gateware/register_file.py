"""The scalar registers, and the ports through which an instruction's operands are read."""

from functools import partial
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from tandem.isa.config import OPERANDS, ChipConfig
from tandem.isa.encoding import OPCODE_BITS, REGISTER, REGISTERS
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import WORD_BITS
from tandem.rtl.gateware.datapath import one_hot_mux
from tandem.rtl.gateware.decoder import SCALAR_OPCODES, decode_operand, sources
from tandem.rtl.gateware.logic import Value, among, wire
from tandem.rtl.gateware.memories import Ram
from tandem.rtl.gateware.pipeline import delay

HOST_PORT = wiring.Signature(
    dict.fromkeys(("read_register", "write_register"), Out(REGISTER))
    | {"write_strobes": Out(4), "write_data": Out(32), "read_data": In(32)}
)
"""`read_data` comes a cycle after `read_register`, and is unspecified for r0."""


class RegisterFile(Block):
    """Gives the `operands` of an instruction: each is a register plus an immediate, to which `boot` is added.

    With a port for each operand, they come in the same cycle as the `word`, and `result` is bypassed if it is
    `pending`. With fewer, the word must stay from `start` until `done`, and the operands stay until the next start.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        writing = {"write": In(1), "register": In(REGISTER), "result": In(32), "host": In(HOST_PORT)}
        reading = {"word": In(WORD_BITS), "booting": In(1), "boot": In(32).array(2)}
        control = {"pending": In(REGISTER)} if config.pipelined else {"start": In(1), "done": Out(1)}
        super().__init__(writing | reading | control | {"operands": Out(signed(32)).array(OPERANDS)})

    def build(self, m: Module) -> None:
        host = self.host
        hosts = wire(m, host.write_strobes.any())
        write = {
            "write": wire(m, host.write_strobes | self.write.replicate(4)),
            "write_address": wire(m, Mux(hosts, host.write_register, self.register)),
            "write_data": wire(m, Mux(hosts, host.write_data, self.result)),
        }
        m.d.comb += host.read_data.eq(_copy(m, "host_copy", write, host.read_register))
        if self.config.pipelined:
            self._read_at_once(m, write)
        else:
            self._read_in_steps(m, write)

    def _read_at_once(self, m: Module, write: dict[str, Value]) -> None:
        m.submodules.registers = registers = Memory(shape=32, depth=REGISTERS, init=[])
        port = registers.write_port(granularity=8)
        assign(m, port, en=write["write"], addr=write["write_address"], data=write["write_data"])
        for i, operand in enumerate(self.operands):
            number, immediate = self._decode(m, {i: 1}, lambda x: x)
            assign(m, port := registers.read_port(domain="comb"), addr=number)
            stored = Mux(number == self.pending, self.result, port.data)
            m.d.comb += operand.eq(Mux(number.any(), stored, 0) + immediate)

    def _read_in_steps(self, m: Module, write: dict[str, Value]) -> None:
        """Pipelines the steps through four stages: choose the fields, read the RAM, leave it, and add."""
        ports, opcode = self.config.register_ports, self.word[:OPCODE_BITS]
        needed = {x: max((number for number, _ in sources(x)), default=0) // ports for x in SCALAR_OPCODES}
        steps, finishing = [self.start], []
        for i in range((OPERANDS - 1) // ports):
            enough = among(opcode, *(x for x in needed if needed[x] == i))
            finishing.append(steps[i] & enough)
            steps.append(delay(m, steps[i] & ~enough, name=f"step_{i + 1}"))
        m.d.comb += self.done.eq(delay(m, Cat(*finishing, steps[-1]).any(), 4, name="finished"))
        arrivals = delay(m, steps, 3, name="arrives")
        for port in range(ports):
            wanted = dict(zip(range(port, OPERANDS, ports), steps, strict=False))
            number, immediate = self._decode(m, wanted, partial(delay, m, name="chosen"))
            stored = _copy(m, f"copy_{port}", write, number)
            stored = delay(m, Mux(delay(m, number, name="number").any(), stored, 0), name="stored")
            total = wire(m, (stored + delay(m, immediate, 2, name="immediate"))[:32])
            for i in wanted:
                held = Signal(32, name=f"operand_{i}", reset_less=True)
                with m.If(arrivals[i // ports]):
                    m.d.sync += held.eq(total)
                with m.If(self.start):
                    m.d.sync += held.eq(0)
                m.d.comb += self.operands[i].eq(held)

    def _decode(self, m: Module, wanted: dict[int, Value], stage: Any) -> tuple[Value, Value]:
        number, immediate = decode_operand(m, self.config, self.word, wanted, stage)
        boot = [(stage(self.booting & wanted[i]), x) for i, x in enumerate(self.boot) if i in wanted]
        return number, immediate | wire(m, one_hot_mux(*boot))


def _copy(m: Module, name: str, write: dict[str, Value], number: Value) -> Value:
    """Adds a copy of the registers, and returns one of them a cycle later."""
    m.submodules[name] = ram = Ram(width=32, depth=REGISTERS, granularity=8)
    assign(m, ram, **write, read=1, read_address=number)
    return ram.read_data
