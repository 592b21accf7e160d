"""Format converters between the 32-bit words that units compute on and the element types in the scratchpad."""

from amaranth.hdl import Cat, Const, Module, Mux
from amaranth.lib.wiring import In, Out

from tandem.isa.encoding import Format
from tandem.rtl.gateware import floats
from tandem.rtl.gateware.block import Cell
from tandem.rtl.gateware.logic import Value, choose, fit, leading_one, wire

_LAYOUTS = {Format.F16: (5, 10), Format.E4M3: (4, 3), Format.E5M2: (5, 2)}
"""Each small float has this many exponent bits and fraction bits."""
_CEILINGS = {Format.F16: 0x7C00, Format.E4M3: 0x7E, Format.E5M2: 0x7B}
"""A number that overflows becomes this: infinity in float16, and the largest finite value in fp8."""


class Widener(Cell):
    """Widens the element in the low bits of `stored` to a word, in one cycle. It holds its result while `en` is low."""

    def __init__(self) -> None:
        super().__init__({"en": In(1), "format": In(3), "stored": In(32), "word": Out(32)})

    def build(self, m: Module) -> None:
        stored = self.stored
        half = wire(m, Mux(self.format == Format.E5M2, Cat(Const(0, 8), stored[:8]), stored[:16]))
        words = {
            Format.BF16: stored[:16].shift_left(16),
            **dict.fromkeys((Format.F16, Format.E5M2), _widened(m, half, Format.F16)),
            Format.E4M3: _widened(m, stored[:8], Format.E4M3),
            Format.I8: fit(stored[:8].as_signed(), 32),
            Format.U8: stored[:8],
        }
        word = choose(m, self.format, words, stored)
        with m.If(self.en):
            m.d.sync += self.word.eq(word)


class Narrower(Cell):
    """Narrows a word to an element in the low bits of `stored`, in one cycle."""

    def __init__(self) -> None:
        super().__init__({"format": In(3), "word": In(32), "stored": Out(32)})

    def build(self, m: Module) -> None:
        word, nan = self.word, wire(m, floats.is_nan(self.word))
        smaller = {
            Format.BF16: Mux(nan, floats.NAN >> 16, floats.round_even(word, 16)),
            Format.F16: Mux(nan, 0x7E00, _narrowed(m, word, Format.F16)),
            **{x: Mux(nan, 0x7F, _narrowed(m, word, x)) for x in (Format.E4M3, Format.E5M2)},
        }
        m.d.sync += self.stored.eq(choose(m, self.format, smaller, word))


def _widened(m: Module, small: Value, format: Format) -> Value:
    """Widens a small float. E4M3 has no infinity, and its top exponent holds numbers but for one NaN."""
    width, digits = _LAYOUTS[format]
    fraction, exponent, offset = small[:digits], small[digits:-1], _offset(width)
    normalized = (Cat(Const(0, 23 - i), fraction[:i], Const(offset - digits + 1 + i, 8)) for i in range(digits))
    subnormal = choose(m, fraction, {leading_one(digits, i): word for i, word in enumerate(normalized)})
    top, nan = (0, small[:-1].all()) if format is Format.E4M3 else (exponent.all(), exponent.all() & fraction.any())
    normal = Cat(Const(0, 23 - digits), fraction, Mux(top, 255, exponent + offset))
    return Mux(nan, floats.NAN, Cat(Mux(exponent.any(), normal, subnormal), small[-1]))


def _narrowed(m: Module, word: Value, format: Format) -> Value:
    (width, digits), ceiling = _LAYOUTS[format], _CEILINGS[format]
    exponent, cut, steps = wire(m, word[23:31] - _offset(width)), 22 - digits, (digits + 2).bit_length()
    farthest = (1 << steps) - 1
    distance = wire(m, Mux(exponent > 0, 0, Mux(exponent < 1 - farthest, farthest, 1 - exponent))[:steps])
    significand = floats.shift_sticky(m, wire(m, Cat(word[:cut].any(), word[cut:23], 1)), distance)
    rounded = floats.round_even(wire(m, Cat(significand[: digits + 2], Mux(exponent > 0, exponent[:width], 0))), 2)
    over = exponent > 30 if format is Format.F16 else word[23 - digits : 31] >= ceiling + (_offset(width) << digits)
    return Cat(Mux(over, ceiling, rounded[: width + digits]), word[31])


def _offset(width: int) -> int:
    """Returns the difference between float32's exponent bias and that of an exponent of this width."""
    return floats.BIAS - (1 << width - 1) + 1
