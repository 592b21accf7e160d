"""The sequencer's arithmetic. An instruction holds its operands still while `elapsed` counts its cycles from 0."""

from typing import NamedTuple

from amaranth.hdl import Cat, Module, Mux, Signal

from tandem.isa.encoding import Alu, Condition
from tandem.rtl.logic import Value, choose, wire
from tandem.rtl.pipeline import Pipeline


class Result(NamedTuple):
    value: Value
    due: int
    """The cycle in which it is there."""


def simple(m: Module, function: Value, a: Value, b: Value, less: Value) -> Value:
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


def holds(m: Module, condition: Value, a: Value, b: Value, less: Value) -> Value:
    return choose(m, condition, {Condition.EQ: a == b, Condition.NE: a != b, Condition.LT: less}, ~less)


def multiply_add(m: Module, a: Value, b: Value, c: Value) -> Result:
    p = Pipeline(m)
    p.step(product=(a[:32] * b[:32])[:32])
    p.step(total=(p.product + c)[:32])
    return Result(p.total, p.depth)


def divide(m: Module, a: Value, b: Value, elapsed: Value) -> Result:
    """Rounds down, a bit a cycle. With the divisor made positive, a negative n gives ~(~n // divisor)."""
    quotient, remainder, divisor = (Signal(32, reset_less=True) for _ in range(3))
    inverted = Signal()
    numerator = wire(m, Mux(b < 0, -a, a))
    shifted = Cat(quotient[-1], remainder)
    difference = wire(m, shifted - divisor)
    with m.If(elapsed == 0):
        m.d.sync += [
            quotient.eq(Mux(b == 0, 0, Mux(numerator < 0, ~numerator, numerator))),
            inverted.eq((numerator < 0) & (b != 0)),
            divisor.eq(abs(b) | (b == 0)),
            remainder.eq(0),
        ]
    with m.Else():
        m.d.sync += [
            remainder.eq(Mux(difference < 0, shifted, difference)),
            quotient.eq(Cat(difference >= 0, quotient)),
        ]
    return Result(quotient ^ inverted.replicate(32), 1 + len(quotient))


def loop(m: Module, total: Value, step: Value, index: Value, again: Value) -> tuple[Result, Result, Value]:
    """The new index, the tail, and, when the tail is there, whether another trip is due."""
    p = Pipeline(m)
    p.step(index=Mux(again, index + step, 0))
    counted = Result(p.index, p.depth)
    p.step(left=total - p.index)
    return counted, Result(Mux(step < p.left, step, p.left), p.depth), p.left > 0
