"""Integer building blocks, written so that they map onto few LUTs: adders, shifters and a multiplier."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux

from tandem.rtl.gateware.logic import Value, fit, wire
from tandem.rtl.gateware.pipeline import Pipeline

MULTIPLY_CYCLES = 2
_DSP_BITS = 17
"""A signed 18×18 multiplier takes this many bits of an unsigned factor."""


class Shifted(NamedTuple):
    """A value on its way through a right shifter, with a sticky bit for what was shifted out."""

    value: Value
    sticky: Value = Const(0)


def shift_right(
    m: Module, x: Shifted, distance: Value, bits: Iterable[int], width: int, background: Value = 0
) -> Shifted:
    """Builds the levels of a barrel shifter for these bits of the distance, from the highest.

    Each level keeps only what can still reach the low `width` bits. The sticky bit is set by any bit that is shifted
    out and differs from `background`.
    """
    value, sticky = x
    for bit in sorted(bits, reverse=True):
        places, shape = 1 << bit, value.shape()
        sticky = wire(m, sticky | distance[bit] & (fit(value, places) != fit(-Cat(background), places)))
        value = wire(m, Mux(distance[bit], value.shift_right(places), value)[: min(width + places - 1, len(value))])
        if shape.signed:
            value = value.as_signed()
    return Shifted(value, sticky)


def shift_left(m: Module, value: Value, distance: Value, width: int) -> Value:
    """Builds a barrel shifter that gives `width` bits. With the shortest distance first, it widens late."""
    signed = value.shape().signed
    for bit, taken in enumerate(distance):
        value = wire(m, Mux(taken, value.shift_left(1 << bit), value)[:width])
        if signed:
            value = value.as_signed()
    return fit(value, width)


def priority_encoder(m: Module, bits: Sequence[Value]) -> tuple[Value, Value]:
    """Returns whether any bit is set, and the position of the highest that is."""
    if len(bits) == 1:
        return bits[0], Cat()
    levels = (len(bits) - 1).bit_length() - 1
    (low_any, low), (high_any, high) = (
        priority_encoder(m, bits[: 1 << levels]),
        priority_encoder(m, bits[1 << levels :]),
    )
    return wire(m, low_any | high_any), wire(m, Cat(Mux(high_any, high, low), high_any))


def add_with_carry(m: Module, a: Value, b: Value, carry: Value, width: int) -> Value:
    """Adds in one carry chain, and gives `width` bits."""
    return wire(m, (Cat(carry, fit(a, width)) + Cat(1, fit(b, width)))[1 : 1 + width])


def inverted_if(condition: Value, value: Value) -> Value:
    return Cat(value) ^ condition.replicate(len(value))


def one_hot_mux(*pairs: tuple[Value, Value]) -> Value:
    """Builds an AND-OR multiplexer of (select, value) pairs, which gives 0 if none is selected."""
    return reduce(or_, (Mux(select, value, 0) for select, value in pairs), Const(0))


def multiply(m: Module, a: Value, b: Value) -> Value:
    """Multiplies signed numbers of 18 to 35 bits, which should come from registers, in four DSP blocks."""
    p, cut = Pipeline(m), _DSP_BITS
    (a_low, a_high), (b_low, b_high) = ((x[:cut], x[cut:].as_signed()) for x in (a, b))
    p.step(low=a_low * b_low, high=a_high * b_high, low_high=a_low * b_high, high_low=a_high * b_low)
    middle = wire(m, p.low_high + p.high_low)
    upper = Cat(p.low[cut:], p.high).as_signed() + middle
    p.step(product=Cat(p.low[:cut], upper)[: len(a) + len(b)].as_signed())
    return p.product
