"""The functions that LiteRT's integer kernels take from gemmlowp's fixed-point arithmetic, bit for bit.

All but the inverse square root work on arrays of int64, and serve to fill tables.
"""

import math
from dataclasses import dataclass

import numpy as np

from tandem.compiler.composites.quantized_arithmetic import round_away
from tandem.compiler.ir.builders import call
from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node


@dataclass(frozen=True)
class FixedPoint:
    """Arithmetic on signed words. A word is a fraction from -1 to 1, unless it is said to have integer bits."""

    bits: int
    """The bits of a word, less its sign."""

    @property
    def one(self) -> int:
        return (1 << self.bits) - 1

    def constant(self, value: float) -> int:
        return int(round_away(round(value * 2**31) * 2.0 ** (self.bits - 31)))

    def times(self, a: Array | int, b: Array | int) -> Array:
        """The product, with ties rounded up. It has the integer bits of both factors."""
        return np.asarray(np.multiply(a, b) + (1 << self.bits - 1) >> self.bits)

    def scaled(self, x: Array, power: Array | int) -> Array:
        """`x * 2**power`, saturated, and with ties rounded away from 0."""
        return np.asarray(np.clip(round_away(np.ldexp(x, power)), -1 - self.one, self.one), np.int64)

    def _exp(self, x: Array, integer_bits: int) -> Array:
        """The exponential of x <= 0: a Taylor series within a quarter, and a factor for each higher bit."""
        point = self.bits - integer_bits
        quarter, centre = 1 << point - 2, self.constant(math.exp(-1 / 8))
        rest = x % quarter - quarter
        t = self.scaled(rest, integer_bits) + self.constant(1 / 8)
        square = self.times(t, t)
        higher = self.times(square, t) + self.scaled(self.times(square, square), -2)
        series = t + self.scaled(self.times(higher, self.constant(1 / 3)) + square, -1)
        y = self.scaled(centre + self.times(centre, series), 0)
        for power in range(-2, min(integer_bits, 5)):
            y = np.where(rest - x >> point + power & 1, self.times(y, self.constant(math.exp(-(2.0**power)))), y)
        return np.where(x == 0, self.one, np.where(x < -32 << point, 0, y))

    def _two_over_one_plus(self, x: Array) -> Array:
        """`2 / (1 + x)` for x >= 0, with two integer bits, by three steps of Newton's method."""
        half = x + self.one + 1 >> 1
        y = self.constant(48 / 17 / 4) + self.times(half, self.constant(-32 / 17 / 4))
        for _ in range(3):
            y = y + self.scaled(self.times(y, self.constant(1 / 4) - self.times(half, y)), 2)
        return y

    def one_over_one_plus(self, x: Array) -> Array:
        return self.scaled(self._two_over_one_plus(x), 1)

    def sigmoid(self, x: Array, integer_bits: int) -> Array:
        y = self.one_over_one_plus(self._exp(-np.abs(x), integer_bits))
        return np.where(x == 0, self.constant(1 / 2), np.where(x < 0, self.one - y, y))

    def tanh(self, x: Array, integer_bits: int) -> Array:
        y = self._two_over_one_plus(self._exp(-np.abs(x), integer_bits + 1)) - self.constant(1 / 4)
        return np.asarray(np.sign(x) * self.scaled(y, 2))


INT16, INT32 = FixedPoint(bits=15), FixedPoint(bits=31)
MOST_ROOTED = 1 << 29


def inverse_square_root(x: Node) -> tuple[Node, Node]:
    """`1 / sqrt(x)` for int32 below `MOST_ROOTED`, as a multiplier of 31 bits and a further right shift."""

    def times(a: Node, b: Node | int) -> Node:
        return call(Fn.RESCALE, a, b, 31)

    def doubled(y: Node, count: int) -> Node:
        return call(Fn.SELECT, call(Fn.LE, y, INT32.one >> count), call(Fn.SHL, y, count), INT32.one)

    is_small, shift = call(Fn.LE, x, 1), filled(np.array(11, x.dtype), x.shape)
    x = call(Fn.MAX, x, 2)
    for pairs in (8, 4, 2, 1):
        has_room = call(Fn.LT, x, MOST_ROOTED >> 2 * pairs)
        x = call(Fn.SELECT, has_room, call(Fn.SHL, x, 2 * pairs), x)
        shift = call(Fn.SELECT, has_room, call(Fn.SUB, shift, pairs), shift)
    half, root = call(Fn.SHR, call(Fn.ADD, x, 2), 2), filled(np.array(1 << 28, x.dtype), x.shape)
    for _ in range(5):  # Newton's method, with three integer bits.
        cube = doubled(times(times(root, root), root), 6)
        root = doubled(call(Fn.SUB, times(root, 3 << 27), times(half, cube)), 3)
    root = call(Fn.SHL, times(root, INT32.constant(math.sqrt(1 / 2))), call(Fn.MAX, call(Fn.NEG, shift), 0))
    return call(Fn.SELECT, is_small, INT32.one, root), call(Fn.MAX, shift, 0)
