"""Floating-point building blocks: binary32 with subnormals flushed to zero, rounded once to nearest even."""

from collections.abc import Iterable
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux

from tandem.rtl.gateware.logic import Value, fit, wire
from tandem.rtl.gateware.pipeline import Pipeline

BIAS = 127
NAN, INFINITY, SIGN, ONE = 0x7FC00000, 0x7F800000, 1 << 31, BIAS << 23
NORMALIZE_CYCLES = 2
ADD_CYCLES = 1 + NORMALIZE_CYCLES
_EXPONENT_BITS = 11
_GUARD_BITS = 3


class UnpackedFloat(NamedTuple):
    """A float as separate fields, with a significand of any width."""

    sign: Value
    exponent: Value
    """This is the biased exponent of the significand's top bit."""
    significand: Value
    zero: Value = Const(0)
    infinite: Value = Const(0)
    nan: Value = Const(0)
    """`nan` overrides `infinite`, which overrides `zero`, which overrides the exponent and the significand."""


def unpack(m: Module, word: Value) -> UnpackedFloat:
    exponent = word[23:31]
    zero = wire(m, exponent == 0)
    significand = wire(m, Mux(zero, 0, Cat(word[:23], 1)))
    return UnpackedFloat(word[31], exponent, significand, zero, exponent.all(), is_nan(word))


def is_nan(word: Value) -> Value:
    return word[23:31].all() & word[:23].any()


def flushed(word: Value) -> Value:
    return Cat(Mux(word[23:31].any(), word[:31], 0), word[31])


def precedes(a: Value, b: Value, real: Value = 1) -> Value:
    """Orders two flushed floats, with -0 first, or without `real` two integers. Equal words may give either answer."""
    return (a.as_signed() < b.as_signed()) ^ (real & a[31] & b[31])


def pack(m: Module, x: UnpackedFloat) -> Value:
    """Rounds a normalized value to a word."""
    significand = x.significand.shift_left(max(26 - len(x.significand), 0))
    rounded = wire(m, round_even(Cat(significand[:-1], fit(x.exponent, _EXPONENT_BITS)), len(significand) - 24))
    exponent = rounded[23 : 23 + _EXPONENT_BITS].as_signed()
    finite = Mux(x.zero | (exponent < 1), 0, Mux(exponent > 254, INFINITY, rounded[:31]))
    return wire(m, Mux(x.nan, NAN, Cat(Mux(x.infinite, INFINITY, finite), x.sign)))


def round_even(value: Value, dropped: int) -> Value:
    return value[dropped:] + (value[dropped - 1] & (value[: dropped - 1].any() | value[dropped]))


def shift_sticky(m: Module, value: Value, distance: Value) -> Value:
    """Shifts right, and sets the lowest (sticky) bit if any bit that was shifted out was set."""
    for i, bit in enumerate(distance):
        value = wire(m, Mux(bit, value[1 << i :] | value[: 1 << i].any(), value))
    return value


def shift_up(m: Module, x: UnpackedFloat, bits: Iterable[int]) -> UnpackedFloat:
    """Shifts out leading zeros. `bits` are the bits of the distance to try, from the highest."""
    value, distance = x.significand, 0
    for bit in bits:
        empty = wire(m, value[-(1 << bit) :] == 0)
        value, distance = wire(m, Mux(empty, value.shift_left(1 << bit)[: len(value)], value)), distance | empty << bit
    return x._replace(exponent=_exponent(m, x.exponent - distance), significand=value)


def normalize(m: Module, x: UnpackedFloat) -> UnpackedFloat:
    p, bits = Pipeline(m), range((len(x.significand) - 1).bit_length())
    p.step(coarse=shift_up(m, x._replace(significand=wire(m, x.significand)), reversed(bits[4:])))
    fine = shift_up(m, p.coarse, reversed(bits[:4]))
    p.step(normalized=fine._replace(zero=~fine.significand[-1]))
    return UnpackedFloat(*p.normalized)


def from_integer(m: Module, number: Value, exponent: Value = 0) -> UnpackedFloat:
    """Converts a signed integer times a power of two to a normalized float."""
    return normalize(m, UnpackedFloat(number[-1], Const(BIAS + len(number) - 1) + exponent, abs(number)))


def multiply(m: Module, a: UnpackedFloat, b: UnpackedFloat) -> UnpackedFloat:
    """Multiplies exactly. The product's significand may have one leading zero."""
    zero, infinite = a.zero | b.zero, a.infinite | b.infinite
    exponent = _exponent(m, a.exponent + b.exponent - (BIAS - 1))
    return UnpackedFloat(
        a.sign ^ b.sign, exponent, a.significand * b.significand, zero, infinite, a.nan | b.nan | zero & infinite
    )


def add(m: Module, a: UnpackedFloat, b: UnpackedFloat) -> UnpackedFloat:
    """Adds and normalizes, keeping enough bits to round.

    `a` may have one leading zero if it is twice as wide as `b`.
    """
    p, width = Pipeline(m), len(a.significand) + _GUARD_BITS
    left, right = (x.significand.shift_left(width - len(x.significand)) for x in (a, b))
    ahead, bits = wire(m, a.exponent - b.exponent), width.bit_length()
    swap, gap = wire(m, a.zero | ~b.zero & (ahead < 0)), wire(m, Mux(ahead < 0, b.exponent - a.exponent, ahead))
    distance = wire(m, Mux(gap[bits:].any(), 2**bits - 1, gap[:bits]))
    p.step(
        big=Mux(swap, right, left),
        small=shift_sticky(m, wire(m, Mux(swap, left, right)), distance),
        exponent=Mux(swap, b.exponent, a.exponent),
        sign=Mux(swap, b.sign, a.sign),
        subtract=a.sign ^ b.sign,
        infinite=a.infinite | b.infinite,
        nan=a.nan | b.nan | a.infinite & b.infinite & (a.sign ^ b.sign),
        special_sign=Mux(a.infinite, a.sign, Mux(b.infinite, b.sign, a.sign & b.sign)),
    )
    difference = wire(m, p.big - p.small)
    borrow = p.subtract & difference[-1]
    magnitude = Mux(p.subtract, Mux(borrow, p.small - p.big, difference)[:width], p.big + p.small)
    total = normalize(m, UnpackedFloat(p.sign ^ borrow, p.exponent + 1, magnitude, infinite=p.infinite, nan=p.nan))
    p.after(NORMALIZE_CYCLES)
    return total._replace(sign=Mux(total.zero | total.infinite, p.special_sign, total.sign))


def _exponent(m: Module, value: Value) -> Value:
    return wire(m, fit(wire(m, value), _EXPONENT_BITS).as_signed())
