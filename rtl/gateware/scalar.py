"""The sequencer's execute stage, which runs the scalar instructions."""

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from tandem.isa.encoding import REGISTER, Alu, Condition, Opcode
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.decoder import Fields
from tandem.rtl.gateware.logic import Value, choose, record, wire
from tandem.rtl.gateware.pipeline import delay

_LOOPS = (Opcode.LOOP, Opcode.NEXT)
_KINDS = {
    "multiplies": (Opcode.MAD,),
    "loops": _LOOPS,
    "again": (Opcode.NEXT,),
    "branches": (Opcode.BRANCH,),
    "calls": (Opcode.CALL,),
    "returns": (Opcode.RETURN,),
    "peeks": (Opcode.PEEK,),
    "fetches": (Opcode.FETCH,),
}
MICRO_OP = data.StructLayout(
    dict.fromkeys((*_KINDS, "simple", "divides", "single"), 1)
    | {"function": 4, "to": REGISTER, "index": REGISTER, "target": 32, "link": 32}
)
"""A micro-op is an instruction decoded a stage early. `single` ones take one cycle; `to` is written in the last."""


def micro_op(m: Module, fields: Fields, pc: Value, legal: Value) -> Value:
    """Decodes an instruction. An illegal one never ends, and neither does a halt."""
    function, alu = fields["function"], legal & fields.is_(Opcode.ALU)
    kinds = {name: legal & fields.is_(*opcodes) for name, opcodes in _KINDS.items()}
    divides, slow = wire(m, alu & (function == Alu.DIV)), fields.is_(Opcode.HALT, Opcode.MAD, Opcode.PEEK, Opcode.FETCH)
    written = {(Opcode.ALU, Opcode.MAD, Opcode.PEEK): fields["to"], Opcode.CALL: fields["link"], _LOOPS: fields["tail"]}
    return record(
        m,
        MICRO_OP,
        **kinds,
        simple=alu & ~divides,
        divides=divides,
        single=legal & ~divides & ~slow & ~fields.is_(*_LOOPS),
        function=function,
        to=choose(m, fields.opcode, written),
        index=fields["index"],
        target=Mux(fields.is_(Opcode.FETCH), fields["resume"], pc + fields["target"]),
        link=pc + 1,
    )


class ScalarUnit(Block):
    """Executes a micro-op, which must stay stable with its operands from its `first` cycle until it `ends`.

    `result` goes to `register` in any cycle in which that is not r0. `jumps` and `target` are valid only at the end.
    """

    def __init__(self) -> None:
        inputs = {"valid": In(1), "uop": In(MICRO_OP)} | dict.fromkeys("abc", In(signed(32)))
        answers = {"peeked": In(1), "word": In(32), "fetched": In(1)}
        outputs = dict.fromkeys(("first", "ends", "jumps"), Out(1)) | dict.fromkeys(("target", "result"), Out(32))
        super().__init__(inputs | answers | outputs | {"register": Out(REGISTER)})

    def build(self, m: Module) -> None:
        x, a, b, elapsed = self.uop, self.a, self.b, Signal(6)
        m.d.sync += elapsed.eq(Mux(self.ends | ~self.valid, 0, elapsed + ~elapsed.all()))
        first = wire(m, elapsed == 0)

        product = delay(m, (delay(m, (a[:32] * b[:32])[:32]) + self.c)[:32])
        index = delay(m, Mux(x.again, self.c + b, 0))
        left = delay(m, a - index)
        tail = Mux(b < left, b, left)
        quotient = _divide(m, a, b, first)
        counting = wire(m, x.loops & (elapsed == 1))
        due = delay(m, (x.multiplies | x.loops) & (elapsed == 1) | x.divides & (elapsed == len(quotient)))

        less, equal = wire(m, a < b), wire(m, a == b)
        holds = choose(m, x.function[:2], {Condition.EQ: equal, Condition.NE: ~equal, Condition.LT: less}, ~less)
        computed = wire(m, x.single | due | x.peeks & self.peeked)
        slow = Mux(
            x.multiplies, product, Mux(x.divides, quotient, Mux(x.calls, x.link, Mux(x.peeks, self.word, index)))
        )
        assign(
            m,
            self,
            first=self.valid & first,
            ends=computed | x.fetches & self.fetched,
            jumps=x.calls | x.returns | x.fetches | x.branches & holds | x.loops & ((left > 0) == x.again),
            target=Mux(x.returns, a, x.target),
            result=Mux(x.simple, _simple(m, x.function, a, b, less), Mux(x.loops & ~counting, tail, slow)),
            register=Mux(self.valid, Mux(computed, x.to, Mux(counting, x.index, 0)), 0),
        )


def _simple(m: Module, function: Value, a: Value, b: Value, less: Value) -> Value:
    results = {
        Alu.SUB: (a - b)[:32],
        Alu.MIN: Mux(less, a, b)[:32],
        Alu.MAX: Mux(less, b, a)[:32],
        Alu.AND: (a & b)[:32],
        Alu.OR: (a | b)[:32],
        Alu.XOR: (a ^ b)[:32],
        Alu.SHL: (a << b[:5])[:32],
        Alu.SAR: (a >> b[:5])[:32],
    }
    return choose(m, function, results, (a + b)[:32])


def _divide(m: Module, a: Value, b: Value, first: Value) -> Value:
    """Builds a restoring divider that rounds down, a bit a cycle. For a positive d, a negative n gives ~(~n // d)."""
    quotient, remainder, divisor = (Signal(32, reset_less=True) for _ in range(3))
    inverted = Signal()
    numerator = wire(m, Mux(b < 0, -a, a))
    shifted = Cat(quotient[-1], remainder)
    difference = wire(m, shifted - divisor)
    with m.If(first):
        m.d.sync += [
            quotient.eq(Mux(b == 0, 0, Mux(numerator < 0, ~numerator, numerator))),
            inverted.eq((numerator < 0) & (b != 0)),
            divisor.eq(abs(b) | (b == 0)),
            remainder.eq(0),
        ]
    with m.Else():
        m.d.sync += remainder.eq(Mux(difference < 0, shifted, difference))
        m.d.sync += quotient.eq(Cat(difference >= 0, quotient))
    return quotient ^ inverted.replicate(32)
