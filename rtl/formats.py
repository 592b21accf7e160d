"""Between the 32-bit words that units compute on and the formats that the scratchpad holds."""

from amaranth.hdl import Cat, Const, Module, Mux
from amaranth.lib.wiring import In, Out

from tandem.isa.encoding import Format
from tandem.rtl import floats
from tandem.rtl.block import Cell
from tandem.rtl.logic import Value, choose, fit, leading_one, wire

_HALF_OFFSET = floats.BIAS - 15
"""From a float16's exponent to a float32's."""


class Widener(Cell):
    """One element, in the low bits of `stored`, to a word. Latency 1; it holds its result while `en` is low."""

    def __init__(self) -> None:
        super().__init__({"en": In(1), "format": In(3), "stored": In(32), "word": Out(32)})

    def build(self, m: Module) -> None:
        stored = self.stored
        words = {
            Format.BF16: stored[:16].shift_left(16),
            Format.F16: _from_half(m, stored[:16]),
            Format.I8: fit(stored[:8].as_signed(), 32),
            Format.U8: stored[:8],
        }
        word = choose(m, self.format, words, stored)
        with m.If(self.en):
            m.d.sync += self.word.eq(word)


class Narrower(Cell):
    """A word to one element, in the low bits of `stored`. Latency 1."""

    def __init__(self) -> None:
        super().__init__({"format": In(3), "word": In(32), "stored": Out(32)})

    def build(self, m: Module) -> None:
        word, nan = self.word, wire(m, floats.is_nan(self.word))
        halves = {
            Format.BF16: Mux(nan, floats.NAN >> 16, floats.round_even(word, 16)),
            Format.F16: Mux(nan, 0x7E00, _to_half(m, word)),
        }
        m.d.sync += self.stored.eq(choose(m, self.format, halves, word))


def _from_half(m: Module, half: Value) -> Value:
    fraction, exponent = half[:10], half[10:15]
    normalized = (Cat(Const(0, 23 - i), fraction[:i], Const(_HALF_OFFSET - 9 + i, 8)) for i in range(10))
    subnormal = choose(m, fraction, {leading_one(10, i): word for i, word in enumerate(normalized)})
    normal = Cat(Const(0, 13), fraction, Mux(exponent.all(), 255, exponent + _HALF_OFFSET))
    return Mux(exponent.all() & fraction.any(), floats.NAN, Cat(Mux(exponent.any(), normal, subnormal), half[15]))


def _to_half(m: Module, word: Value) -> Value:
    exponent = wire(m, word[23:31] - _HALF_OFFSET)
    distance = wire(m, Mux(exponent > 0, 0, Mux(exponent < -14, 15, 1 - exponent))[:4])
    significand = floats.shift_sticky(m, wire(m, Cat(word[:12].any(), word[12:23], 1)), distance)
    rounded = floats.round_even(wire(m, Cat(significand[:12], Mux(exponent > 0, exponent[:5], 0))), 2)
    return Cat(Mux(exponent > 30, 0x7C00, rounded[:15]), word[31])
