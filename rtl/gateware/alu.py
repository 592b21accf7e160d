"""A vector lane's ALU, for functions of two and three operands, and the reduction tree."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from tandem.isa.encoding import MULTIPLIER, RESCALING, Lane
from tandem.rtl.gateware import floats
from tandem.rtl.gateware.block import Block, Cell
from tandem.rtl.gateware.logic import Value, among, choose, log2, pairs, wire
from tandem.rtl.gateware.pipeline import Pipeline, delay
from tandem.rtl.gateware.requantizer import Requantizer

_FUSED = (Lane.FADD, Lane.FSUB, Lane.FMUL, Lane.FMA, Lane.FNMA)
_SCALINGS = (Lane.RESCALE, Lane.REQUANTIZE)
_IDENTITIES = {
    Lane.FADD: floats.SIGN,
    Lane.FMAX: floats.SIGN | floats.INFINITY,
    Lane.FMIN: floats.INFINITY,
    Lane.IMAX: 2**31,
    Lane.IMIN: 2**31 - 1,
}


class Alu(Cell):
    """A pipelined ALU that takes one element a cycle. For a function that it does not implement, it passes `a` on.

    Floating-point additions and multiplications share a fused multiply-add, and integer multiplications its multiplier.
    """

    latency = 3 + floats.ADD_CYCLES

    def __init__(self, fused_steps: bool = True) -> None:
        self.fused_steps = fused_steps
        super().__init__({"function": In(6), "a": In(32), "b": In(32), "c": In(32), "result": Out(32)})

    def build(self, m: Module) -> None:
        function, a, b = self.function, self.a, self.b
        if self.fused_steps:
            function, a = _expand_fused_step(m, function, a, b)
        p = Pipeline(m, function=function, a=a, b=b)
        addends = {Lane.FADD: b, Lane.FSUB: b ^ floats.SIGN, Lane.FMUL: floats.SIGN}
        x = floats.unpack(m, wire(m, Cat(a[:31], a[31] ^ (function == Lane.FNMA))))
        y = floats.unpack(m, wire(m, Mux(among(function, Lane.FADD, Lane.FSUB), floats.ONE, b)))
        p.put(multiplies=wire(m, function == Lane.IMUL), scales=wire(m, among(function, *_SCALINGS)))
        factor, integers = data.View(MULTIPLIER, b), wire(m, p.multiplies | p.scales)
        p.put(double_rounding=factor.double_rounding, clamps=function == Lane.REQUANTIZE)
        p.step(
            x=x._replace(significand=Mux(integers, _centered(m, function, a, self.c), x.significand).as_signed()),
            y=y._replace(significand=Mux(integers, Mux(p.scales, factor.multiplier, b), y.significand).as_signed()),
            addend=choose(m, function, addends, self.c),
            order=_order(m, function, a, b),
        )
        a, b, (less, equal, nan) = p.a, p.b, p.order
        zeros = ~(a[23:31] | b[23:31]).any()
        results: dict[Any, Value] = {
            **_reductions(a, b, p.order),
            Lane.FLT: less & ~zeros & ~nan,
            Lane.FLE: (less | equal | zeros) & ~nan,
            Lane.FEQ: (equal | zeros) & ~nan,
            Lane.ISUB: (a - b)[:32],
            Lane.ILT: less,
            Lane.IEQ: equal,
            Lane.AND: a & b,
            Lane.OR: a | b,
            Lane.XOR: a ^ b,
            Lane.SHL: (a << b[:5])[:32],
            (Lane.SHR, Lane.SAR): (Cat(a, a[31] & (p.function == Lane.SAR)).as_signed() >> b[:5])[:32],
            Lane.SELECT: Mux(p.addend.any(), a, b),
        }
        plain, product = choose(m, p.function, results, a), floats.multiply(m, p.x, p.y)
        p.step(plain=plain, fused=among(p.function, *_FUSED), product=product)
        p.put(plain=Mux(p.multiplies, p.product.significand[:32], p.plain))
        requantizer = Requantizer().drive(
            m, product=p.product.significand, double_rounding=p.double_rounding, clamps=p.clamps, settings=p.addend
        )
        product = p.product._replace(significand=p.product.significand[:48])
        p.after(floats.ADD_CYCLES, total=floats.add(m, product, floats.unpack(m, p.addend)))
        assert requantizer.latency == floats.ADD_CYCLES
        p.step(result=Mux(p.fused, floats.pack(m, p.total), Mux(p.scales, requantizer.result, p.plain)))
        m.d.comb += self.result.eq(p.result)
        assert p.depth == self.latency


class ReductionNode(Cell):
    """A node of the reduction tree, which combines one pair a cycle."""

    latency = floats.ADD_CYCLES + 1

    def __init__(self) -> None:
        super().__init__({"function": In(6), "a": In(32), "b": In(32), "result": Out(32)})

    def build(self, m: Module) -> None:
        p = Pipeline(m, function=self.function, a=self.a, b=self.b)
        total = floats.add(m, floats.unpack(m, self.a), floats.unpack(m, self.b))
        p.step(order=_order(m, self.function, self.a, self.b))
        p.put(plain=choose(m, p.function, _reductions(p.a, p.b, p.order)), adds=p.function == Lane.FADD)
        p.after(floats.ADD_CYCLES - 1)
        p.step(result=Mux(p.adds, floats.pack(m, total), p.plain))
        m.d.comb += self.result.eq(p.result)
        assert p.depth == self.latency


class ReductionTree(Block):
    """A binary tree that reduces one chunk a cycle."""

    def __init__(self, lanes: int) -> None:
        self.latency = ReductionNode.latency * log2(lanes)
        super().__init__({"function": In(6), "words": In(32).array(lanes), "result": Out(32)})

    def build(self, m: Module) -> None:
        function, words = self.function, list(self.words)
        while len(words) > 1:
            words = pairs(lambda a, b: ReductionNode().drive(m, function=function, a=a, b=b).result, words)  # noqa: B023
            function = delay(m, function, ReductionNode.latency if len(words) > 1 else 0)
        m.d.comb += self.result.eq(words[0])


def identity(m: Module, function: Value) -> Value:
    """Returns the identity element of a reduction."""
    return choose(m, function, _IDENTITIES)


def _expand_fused_step(m: Module, function: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Rewrites fscale, copysign and fabsmin as another function of an `a` with another sign."""
    plain = {Lane.FSCALE: Mux(a[23:31].any(), Lane.FMUL, Lane.MOVE), Lane.FABSMIN: Lane.FMIN}
    sign = choose(m, function, {Lane.COPYSIGN: b[31], Lane.FABSMIN: 0}, a[31])
    return choose(m, function, plain, function), wire(m, Cat(a[:31], sign[0]))


def _centered(m: Module, function: Value, a: Value, c: Value) -> Value:
    """Returns the integer to multiply. Only rescale first subtracts a zero point and shifts left."""
    x = data.View(RESCALING, wire(m, Mux(function == Lane.RESCALE, c[: RESCALING.size], 0)))
    return ((a - x.zero)[:32] << x.left_shift)[:32]


def _order(m: Module, function: Value, a: Value, b: Value) -> list[Value]:
    """Returns whether a is less than b, whether they are equal, and whether either is NaN. -0 is less than +0."""
    real = wire(m, among(function, Lane.FMAX, Lane.FMIN, Lane.FLT, Lane.FLE, Lane.FEQ))
    x, y = (wire(m, Mux(real, floats.flushed(w) ^ w[31].replicate(31), w).as_signed()) for w in (a, b))
    return [x < y, x == y, floats.is_nan(a) | floats.is_nan(b)]


def _reductions(a: Value, b: Value, order: list[Value]) -> dict[Lane, Value]:
    less, _, nan = order
    return {
        Lane.FMAX: Mux(nan, floats.NAN, Mux(less, floats.flushed(b), floats.flushed(a))),
        Lane.FMIN: Mux(nan, floats.NAN, Mux(less, floats.flushed(a), floats.flushed(b))),
        Lane.IADD: (a + b)[:32],
        Lane.IMAX: Mux(less, b, a),
        Lane.IMIN: Mux(less, a, b),
    }
