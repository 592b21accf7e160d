"""The way into the matrix array: unpacking of elements, and the alignment of runs to block floating point."""

from functools import partial

from amaranth.hdl import Cat, Const, Module, Mux, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import ALIGNED_BITS, Format
from tandem.rtl.gateware import floats
from tandem.rtl.gateware.block import Block, Cell, assign
from tandem.rtl.gateware.datapath import inverted_if, one_hot_mux
from tandem.rtl.gateware.formats import ONE_HOT, SMALL_FLOATS
from tandem.rtl.gateware.logic import Value, fit, greatest, record, wire
from tandem.rtl.gateware.pipeline import Pipeline, delay, tree_cycles

UNIT = floats.BIAS + ALIGNED_BITS - 1
"""A run's integers count in units of 2 to the power of its exponent minus this."""
CLASSES = ("positive", "negative", "special")
"""These classes decide whether a dot product is infinite or NaN. A zero has none, and a NaN only `special`."""
CODE_BITS = 8
INTEGER = signed(CODE_BITS + 1)
"""An 8-bit code less its zero point has this shape."""
ELEMENT_BITS = 1 + 8 + ALIGNED_BITS
"""The array looks at no more of a float32 than its sign, its exponent and the top of its fraction."""
UNPACKED = data.StructLayout({"significand": ALIGNED_BITS + 1, "exponent": 8} | dict.fromkeys(CLASSES, 1))
"""The significand is a magnitude, with one bit below its last to round by."""


def run_signature(lanes: int, *, has_floats: bool) -> wiring.Signature:
    """Describes a run as integers. With floats it also has an exponent, and a bit of each class for each lane."""
    if not has_floats:
        return wiring.Signature({"values": Out(INTEGER).array(lanes)})
    values = Out(signed(ALIGNED_BITS + 1)).array(lanes)
    return wiring.Signature({"values": values, "exponent": Out(8)} | dict.fromkeys(CLASSES, Out(lanes)))


def element_of(word: Value, is_byte: Value) -> Value:
    """Keeps `ELEMENT_BITS` of a word that holds a byte at its bottom, or else a wider float at its top."""
    cut = len(word) - ELEMENT_BITS
    top = Cat(word[cut] | word[23:31].all() & word[:cut].any(), word[cut + 1 :])  # A NaN must keep a fraction.
    return Cat(Mux(is_byte, word[:CODE_BITS], top[:CODE_BITS]), top[CODE_BITS:])


class Unpacker(Block):
    """Subtracts the zero point from a run of codes, or splits floats into their fields, in one cycle.

    Lanes outside `mask` become 0, and with `ones`, which needs an integer format, the others become 1. On a chip with
    floats an integer takes the exponent at which its last bit is worth 1. Without `infinities`, an infinity is a NaN.
    With `truncates`, a float has no bit to round by.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config, lanes = config, config.array
        inputs = {"format": In(ONE_HOT), "zero": In(INTEGER), "mask": In(lanes)}
        inputs |= dict.fromkeys(("ones", "infinities", "truncates"), In(1))
        inputs["elements"] = In(ELEMENT_BITS if config.floats else CODE_BITS).array(lanes)
        super().__init__(inputs | {"unpacked": Out(UNPACKED if config.floats else INTEGER).array(lanes)})

    def build(self, m: Module) -> None:
        format, small = self.format, [x for x in SMALL_FLOATS if x in self.config.formats]
        for element, present, unpacked in zip(self.elements, self.mask, self.unpacked, strict=True):
            code = Cat(element[:CODE_BITS], element[CODE_BITS - 1] & format.i8)
            value = wire(m, Mux(self.ones, 1, code - self.zero)[: INTEGER.width])
            if self.config.floats:
                value = one_hot_mux(
                    (format.i8 | format.u8, self._integer(m, value)),
                    (format.w32 | format.bf16, self._float(m, element)),
                    *((format[x.name.lower()], self._small_float(m, element, x)) for x in small),
                )
            m.d.comb += unpacked.eq(delay(m, Mux(present, value, 0), name="unpacked"))

    def _integer(self, m: Module, value: Value) -> Value:
        """A negative integer becomes its complement and a half, which rounds away from zero to its magnitude."""
        sign = value[-1]
        significand, positive = Cat(sign, inverted_if(sign, value[:-1])), value.any() & ~sign
        return record(m, UNPACKED, significand=significand, exponent=UNIT, positive=positive, negative=sign)

    def _float(self, m: Module, element: Value) -> Value:
        fraction, exponent = element[:ALIGNED_BITS], element[ALIGNED_BITS:-1]
        # The largest significand does not round up, since it would no longer fit.
        guard = fraction[0] & ~fraction[1:].all() & ~self.truncates
        significand = Mux(exponent.any(), Cat(guard, fraction[1:], 1), 0)
        classes = self._classes(m, element[-1], exponent.any(), exponent.all(), fraction.any())
        return record(m, UNPACKED, significand=significand, exponent=exponent, **classes)

    def _small_float(self, m: Module, element: Value, format: Format) -> Value:
        """Leaves a subnormal as it is. It aligns to the same bits as if it were normalized, since they all fit."""
        bits, digits = element[:8] if format.size == 1 else element[-16:], SMALL_FLOATS[format].fraction_bits
        fraction, exponent, top = bits[:digits], bits[digits:-1], bits[-2]
        normal, special = wire(m, exponent.any()), bits[:-1].all() if format is Format.E4M3 else exponent.all()
        rebiased = Cat(exponent[0] | ~normal, exponent[1:-1], (~top).replicate(8 - len(exponent)), top)
        significand = Cat(fraction, normal).shift_left(ALIGNED_BITS - digits)
        classes = self._classes(m, bits[-1], bits[:-1].any(), special, fraction.any())
        return record(m, UNPACKED, significand=significand, exponent=rebiased, **classes)

    def _classes(self, m: Module, sign: Value, nonzero: Value, special: Value, has_fraction: Value) -> dict[str, Value]:
        ordered = wire(m, nonzero & ~(special & (has_fraction | ~self.infinities)))
        return {"positive": ordered & ~sign, "negative": ordered & sign, "special": special}


class Aligner(Cell):
    """Converts one run of unpacked floats a cycle to block floating point."""

    def __init__(self, lanes: int) -> None:
        self.latency = self.cycles(lanes)
        super().__init__({"unpacked": In(UNPACKED).array(lanes), "run": Out(run_signature(lanes, has_floats=True))})

    @staticmethod
    def cycles(lanes: int) -> int:
        return tree_cycles(lanes) + 3

    def build(self, m: Module) -> None:
        p = Pipeline(m, **{name: [x[name] for x in self.unpacked] for name in ("significand", "exponent")})
        p.put(**{name: Cat(x[name] for x in self.unpacked) for name in CLASSES})
        p.tree("largest", partial(greatest, m), p.exponent)
        distances = [distance_below(m, p.largest, exponent) for exponent in p.exponent]
        coarse = [_shifted_coarsely(x, distance) for x, distance in zip(p.significand, distances, strict=True)]
        p.step(coarse=coarse, distances=[distance[:4] for distance in distances])
        lanes = zip(p.coarse, p.distances, p.negative, strict=True)
        p.step(flipped=[inverted_if(sign, fit(x >> distance, len(x) + 1)) for x, distance, sign in lanes])
        p.step(values=[rounded_to_signed(x) for x in p.flipped])
        assign(m, self.run, exponent=p.largest, values=p.values, **{name: getattr(p, name) for name in CLASSES})
        assert p.depth == self.latency


def distance_below(m: Module, largest: Value, exponent: Value) -> Value:
    """Subtracts exponents, and inverts only the operand which all lanes share."""
    return wire(m, ~(~largest + exponent)[: len(exponent)])


def rounded_to_signed(flipped: Value) -> Value:
    """Rounds off the last bit of a magnitude that is inverted if it is negative, since -(x + up) is ~x + ~up."""
    return (flipped[1:] + flipped[0])[: len(flipped) - 1]


def _shifted_coarsely(significand: Value, distance: Value) -> Value:
    """Shifts right by a distance's multiples of 16. For most bits that is a register's clear."""
    kept = len(significand) - 16
    low = Mux(distance[5:].any(), 0, Mux(distance[4], significand[16:], significand[:kept]))
    return Cat(low, Mux(distance[4:].any(), Const(0), significand[kept:]))
