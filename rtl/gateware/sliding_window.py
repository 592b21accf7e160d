"""The sliding windows of a depthwise convolution, in which a column is a channel and its multipliers are the taps."""

from functools import partial

from amaranth.hdl import Cat, Module, Mux
from amaranth.lib.wiring import In, Out

from tandem.isa.encoding import ALIGNED_BITS
from tandem.rtl.gateware.aligner import (
    CLASSES,
    INTEGER,
    UNIT,
    UNPACKED,
    distance_below,
    rounded_to_signed,
    run_signature,
)
from tandem.rtl.gateware.block import Cell, assign
from tandem.rtl.gateware.datapath import inverted_if
from tandem.rtl.gateware.logic import Value, fit, greatest, wire
from tandem.rtl.gateware.pipeline import Pipeline, delay, tree_cycles

assert UNIT % 4 == 3, "an integer must enter a float window without a shift"
assert ALIGNED_BITS == 17, "a tap's shifter is built for four hexadecimal digits and a bit"


class IntegerWindow(Cell):
    """A shift register that takes a channel's element with each `en`, and gives the latest `taps` of them as a run.

    The newest is in the last lane.
    """

    def __init__(self, taps: int) -> None:
        super().__init__({"en": In(1), "element": In(INTEGER), "run": Out(run_signature(taps, has_floats=False))})

    def build(self, m: Module) -> None:
        assign(m, self.run, values=_latest(m, self.element, len(self.run.values), self.en, "tap"))


class FloatWindow(Cell):
    """A window whose run is in block floating point, and comes `latency` cycles after its newest element.

    Lanes outside `mask` are zeros, and `row` is ORed into the run, in the LUTs of the shifters' last level.
    An element is truncated to a hexadecimal exponent and given its sign once, as it enters. So a tap's shifter has only
    two levels, and since it rounds down it needs no adder.
    """

    def __init__(self, taps: int, latency: int) -> None:
        self.latency, run = latency, run_signature(taps, has_floats=True)
        super().__init__({"en": In(1), "mask": In(taps), "element": In(UNPACKED), "row": In(run), "run": Out(run)})

    def build(self, m: Module) -> None:
        taps, p = len(self.mask), Pipeline(m, en=self.en, mask=self.mask, element=self.element)
        p.after(self.latency - 3 - tree_cycles(taps))

        def masked(newest: Value, name: str) -> list[Value]:
            return [Mux(present, x, 0) for present, x in zip(p.mask, _latest(m, newest, taps, p.en, name), strict=True)]

        x = p.element
        p.step(
            exponents=masked(x.exponent[2:], "exponent"),
            magnitude=Cat(x.significand[0], x.significand[1:] >> ~x.exponent[:2]),
            negative_element=x.negative,
            **{name: Cat(masked(x[name], name)) for name in CLASSES},
        )
        p.put(flipped=wire(m, inverted_if(p.negative_element, fit(p.magnitude, ALIGNED_BITS + 2))))
        p.tree("largest", partial(greatest, m), p.exponents)
        distances = [distance_below(m, p.largest, exponent) for exponent in p.exponents]
        p.step(
            value=rounded_to_signed(p.flipped),
            digits=[Mux(x[2:].any(), 3, x[:2]) for x in distances],
            far=[x[2:].any() for x in distances],
            four=[x == 4 for x in distances],
        )
        values = map(_before_shifting, _latest(m, p.value, taps, p.en, "value"), p.far, p.four)
        lanes = zip(values, p.digits, p.mask, strict=True)
        p.step(
            coarse=[Mux(present, _shifted(x, digits[1], 8), 0) for x, digits, present in lanes],
            exponent=Cat(p.mask.any().replicate(2), p.largest),
        )
        shifting = zip(p.coarse, p.digits, self.row.values, strict=True)
        assign(
            m,
            self.run,
            values=[_shifted(x, digits[0], 4) | other for x, digits, other in shifting],
            **{name: getattr(p, name) | getattr(self.row, name) for name in ("exponent", *CLASSES)},
        )
        assert p.depth == self.latency


def _latest(m: Module, newest: Value, count: int, en: Value, name: str) -> list[Value]:
    """Returns the taps of a shift register, of which the last is its input."""
    taps = [newest]
    while len(taps) < count:
        taps.insert(0, delay(m, taps[0], enable=en, name=name))
    return taps


def _shifted(value: Value, shifts: Value, places: int) -> Value:
    return Mux(shifts, value.as_signed().shift_right(places), value.as_signed())[: len(value)]


def _before_shifting(value: Value, far: Value, four: Value) -> Value:
    """Prepares the bits that a shift by three digits leaves, so that it stands in for one by four or more."""
    sign = value[-1]
    return Cat(value[:12], Mux(far, Cat(Mux(four, value[16], sign), sign.replicate(4)), value[12:17]), sign)
