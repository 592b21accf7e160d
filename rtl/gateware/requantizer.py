"""The requantizer, which turns the product of an integer and a fixed-point multiplier back into an integer."""

from amaranth.hdl import Cat, Module, Mux, signed
from amaranth.lib.wiring import In, Out

from tandem.isa.encoding import REQUANTIZATION
from tandem.rtl.gateware.block import Cell
from tandem.rtl.gateware.logic import Value, fit, wire
from tandem.rtl.gateware.pipeline import Pipeline


class Requantizer(Cell):
    """Shifts one product a cycle right, with rounding. With `clamps`, it then clamps it and adds the zero point.

    The multiplier is outside, so that a vector lane can use the one that it has.
    """

    latency = 3

    def __init__(self) -> None:
        inputs = {"product": In(signed(64)), "double_rounding": In(1), "clamps": In(1), "settings": In(REQUANTIZATION)}
        super().__init__(inputs | {"result": Out(32)})

    def build(self, m: Module) -> None:
        p, product = Pipeline(m, clamps=self.clamps, settings=self.settings), self.product
        # The shift keeps one bit below the result, to round by. Double rounding first adds 2³⁰ away from zero.
        nudge = Mux(self.double_rounding, Mux(product[-1], -1, 1), 0)
        upper = wire(m, (product.shift_right(30) + nudge).shift_right(1))
        p.step(coarse=Mux(p.settings.shift[5], fit(upper, 64), product.shift_left(1)[:64]))
        halves = p.coarse
        for bit in reversed(range(5)):  # With the longest distance first, each level is narrower than the last.
            halves = wire(m, Mux(p.settings.shift[bit], halves[1 << bit :], halves[: -(1 << bit)]))
        p.step(rounded=(halves + 1)[1:33])
        p.step(result=Mux(p.clamps, fit(_clamped(m, p.rounded, p.settings) + p.settings.zero, 32), p.rounded))
        m.d.comb += self.result.eq(p.result)
        assert p.depth == self.latency


def _clamped(m: Module, word: Value, settings: Value) -> Value:
    """Clamps a word. It is first saturated to the width of the bounds, which keeps the comparators narrow."""
    low, high, digits = settings.low, settings.high, len(settings.low) - 1
    fits = word[digits:].all() | ~word[digits:].any()
    near = wire(m, Cat(Mux(fits, word[:digits], (~word[-1]).replicate(digits)), word[-1]).as_signed())
    return wire(m, Mux((near > high) | (low > high), high, Mux(near < low, low, near)))
