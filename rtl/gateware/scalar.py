"""The sequencer's execute stage, which runs the scalar instructions."""

from functools import partial

from amaranth.hdl import Cat, Const, Module, Mux, Signal, signed
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import REGISTER, TARGET, Alu, Condition, Opcode
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.datapath import one_hot_mux
from tandem.rtl.gateware.decoder import SCALAR_OPCODES, Fields
from tandem.rtl.gateware.logic import Value, among, choose, fit, record, wire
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
_FUNCTIONS = {
    "sums": (Alu.ADD, Alu.SUB),
    "keeps_less": (Alu.MIN,),
    "keeps_greater": (Alu.MAX,),
    "keeps_common": (Alu.AND, Alu.OR),
    "keeps_different": (Alu.XOR, Alu.OR),
    "shifts_left": (Alu.SHL,),
    "shifts_right": (Alu.SAR,),
    "divides": (Alu.DIV,),
}
MICRO_OP = data.StructLayout(
    dict.fromkeys((*_KINDS, *_FUNCTIONS, "adds_b", "subtracts", "single", "serial", "dispatches"), 1)
    | {"condition": 2, "to": REGISTER, "index": REGISTER, "pc": TARGET.width, "distance": TARGET}
)
"""A micro-op is an instruction decoded a stage early. `to` is written in its last cycle.

A jump goes to `pc` + `distance`. It is `single` if it ends with the adder, and `serial` if it takes a bit a cycle.
"""


def micro_op(m: Module, config: ChipConfig, fields: Fields, pc: Value) -> Value:
    """Decodes an instruction. A halt never ends."""
    function, alu = fields["function"], fields.is_(Opcode.ALU)
    x = {name: fields.is_(*opcodes) for name, opcodes in _KINDS.items()}
    x |= {name: wire(m, alu & among(function, *functions)) for name, functions in _FUNCTIONS.items()}
    waiting = (Opcode.HALT, Opcode.PEEK, Opcode.FETCH)
    dispatches = Const(0) if config.pipelined else ~fields.is_(*SCALAR_OPCODES, *waiting)
    serial = x["divides"] if config.pipelined else x["divides"] | x["multiplies"] | x["shifts_left"] | x["shifts_right"]
    subtracts = x["branches"] | alu & among(function, Alu.SUB, Alu.MIN, Alu.MAX)
    written = {(Opcode.ALU, Opcode.MAD, Opcode.PEEK): fields["to"], Opcode.CALL: fields["link"], _LOOPS: fields["tail"]}
    return record(
        m,
        MICRO_OP,
        **x,
        adds_b=subtracts | x["sums"],
        subtracts=subtracts,
        single=~serial & ~dispatches & ~fields.is_(*waiting, *_LOOPS, Opcode.MAD),
        serial=serial,
        dispatches=dispatches,
        condition=function,
        to=choose(m, fields.opcode, written),
        index=fields["index"],
        pc=Mux(x["fetches"], 0, pc),
        distance=fields["target"] | fields["resume"],
    )


class ScalarUnit(Block):
    """Executes a micro-op, which must stay stable with its operands from `start` until it `ends`.

    `jumps` and `target` are valid only at the end. If the sequencer is not pipelined, each micro-op takes two cycles
    more, for a register after the adders and one on the outputs.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.pipelined = config.pipelined
        inputs = {"start": In(1), "uop": In(MICRO_OP)} | dict.fromkeys("abc", In(signed(32)))
        answers = dict.fromkeys(("peeked", "fetched", "dispatched"), In(1)) | {"word": In(32)}
        outputs = dict.fromkeys(("ends", "jumps", "writes"), Out(1)) | dict.fromkeys(("target", "result"), Out(32))
        super().__init__(inputs | answers | outputs | {"register": Out(REGISTER)})

    def build(self, m: Module) -> None:
        x, a, b = self.uop, self.a, self.b
        staged = partial(delay, m, cycles=int(not self.pipelined))
        # One adder adds, subtracts and compares. For a divider it gives a, less 1 if b is negative.
        addend = Mux(x.adds_b, fit(b, 33) ^ x.subtracts.replicate(33), (x.divides & b[-1]).replicate(33))
        total = staged(_add(m, fit(a, 33), addend, x.subtracts), name="total")
        added, less, equal = staged(self.start, name="added"), total[32], staged(a == b, name="equal")

        shifted, accumulated, iterated = self._iterate(m, total, wire(m, added & x.serial))
        if self.pipelined:
            factor = Mux(x.multiplies, delay(m, (a[:32] * b[:32])[:32], name="product"), b)
            adds_c, due = x.multiplies | x.again, iterated | delay(m, added & x.multiplies, 2, name="multiplied")
            serial = [(x.shifts_left, (a << b[:5])[:32]), (x.shifts_right, (a >> b[:5])[:32]), (x.divides, shifted)]
        else:  # An alu has no c, so a shift to the right can leave through the adder that a product needs.
            factor, adds_c = Mux(x.loops, b, accumulated.as_signed()), ~x.loops | x.again
            due = iterated & x.divides | delay(m, iterated & ~x.divides, name="multiplied")
            serial = [(x.shifts_left | x.divides, shifted)]
        with_c = delay(m, Mux(adds_c, self.c + factor, 0), name="with_c")
        gives_c = x.multiplies if self.pipelined else x.multiplies | x.shifts_right

        remaining = delay(m, a - with_c, name="remaining")
        whole_step, goes_on = staged(b < remaining, name="whole_step"), staged(remaining > 0, name="goes_on")
        counting = delay(m, added & x.loops, name="counting")
        counted = delay(m, counting, name="counted")

        keeps_a = x.keeps_less & less | x.keeps_greater & ~less
        keeps_b = x.keeps_less & ~less | x.keeps_greater & less | counted & whole_step
        results = [
            (x.sums, total[:32]),
            (x.keeps_common, (a & b)[:32]),
            (x.keeps_different, (a ^ b)[:32]),
            (keeps_a, a[:32]),
            (keeps_b, b[:32]),
            (gives_c | counting, with_c[:32]),
            (counted & ~whole_step, remaining[:32]),
            (x.calls, x.pc + 1),
            (x.peeks, self.word),
            *serial,
        ]
        computed = wire(m, added & x.single | counted | due | x.peeks & self.peeked)
        holds = choose(m, x.condition, {Condition.EQ: equal, Condition.NE: ~equal, Condition.LT: less}, ~less)
        outputs = {
            "ends": computed | x.fetches & self.fetched | x.dispatches & self.dispatched,
            "jumps": x.calls | x.returns | x.fetches | x.branches & holds | x.loops & (goes_on == x.again),
            "target": Mux(x.returns, a, staged(x.pc + x.distance, name="destination")),
            "result": wire(m, one_hot_mux(*results)),
            "writes": computed | counting,
            "register": Mux(counting, x.index, x.to),
        }
        assign(m, self, **{name: staged(value, name=f"last_{name}") for name, value in outputs.items()})

    def _iterate(self, m: Module, total: Value, start: Value) -> tuple[Value, Value, Value]:
        """Shifts `total` left into an accumulator, for 32 cycles. Returns both registers, and a pulse at the end.

        A division is non-restoring and rounds down: for a positive d, a negative n gives ~(~n // d). The quotient is
        shifted in. A product gathers in the accumulator, as does a shift to the right, which first repeats the sign.
        """
        x, b, serial = self.uop, self.b, int(not self.pipelined)
        multiplies, left, right = (flag & serial for flag in (x.multiplies, x.shifts_left, x.shifts_right))
        shifted = Signal(32, reset_less=True)
        accumulated = Signal(32, reset_less=True)
        negative = Signal()
        working = Signal()
        count = Signal(range(32))
        subtracts = wire(m, x.divides & (accumulated[-1] == b[-1]))
        addend = Mux(x.divides | multiplies & shifted[-1], b[:32] ^ subtracts.replicate(32), 0)
        incoming = ~multiplies & (shifted[-1] ^ x.divides & negative)
        step = _add(m, Cat(incoming, accumulated[:-1]), addend, subtracts)
        quotient_bit = delay(m, x.divides & b.any(), name="has_quotient") & (step[-1] == negative ^ b[-1])
        early = count < b[:5]
        m.d.sync += [working.eq(start | working & ~count.all()), count.eq(count + working)]
        with m.If(start):
            m.d.sync += [shifted.eq(total), negative.eq(total[32]), accumulated.eq(0)]
        with m.Elif(working):
            m.d.sync += accumulated.eq(step)
            with m.If(Mux(early, ~right, ~left)):
                m.d.sync += shifted.eq(Cat(quotient_bit, shifted))
        return shifted, accumulated, delay(m, count.all(), name="iterated")


def _add(m: Module, a: Value, b: Value, carry: Value) -> Value:
    """Builds one adder with a carry input. The sum is as wide as a."""
    return wire(m, (Cat(carry, a) + Cat(carry, b))[1 : len(a) + 1])
