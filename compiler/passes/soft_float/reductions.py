"""Reductions and matmuls of float32, on the numbers' bits.

Sums are in block floating point: their terms are aligned to the greatest exponent among them, and added as integers.
"""

from functools import reduce

import numpy as np

from tandem.compiler.composites.axes import broadcast, narrow, reduced
from tandem.compiler.composites.fixed_point import negated_where_negative, shifted_sum
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped
from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Gather, MatMul, Reduce, Scatter, replace_axis, require
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.passes.soft_float.arithmetic import BIAS, INFINITY, add, exponent_of, from_fixed, ordered, unpacked

_FEW_TERMS = 9
_OPERAND_BITS, _LOW_BITS = 13, 7
"""A matmul keeps so many bits of the largest magnitude in a row, of which so many are in a byte of their own."""


def extreme(op: Reduce, x: Node) -> Node:
    """Returns a maximum or a minimum. That of no elements is an infinity."""
    found = apply(op, ordered(x))
    return ordered(call(Fn.MAX, found, -INFINITY) if op.fn is Fn.MAX else call(Fn.MIN, found, INFINITY))


def _aligned(x: Node, axis: int, bits: int) -> tuple[Node, Node]:
    """Returns integers of so many bits and a sign, and for each row along the axis how many lie after the point."""
    return _aligned_to(x, call(Fn.MAX, reduced(Fn.MAX, exponent_of(x), axis), 0), bits)


def _aligned_to(x: Node, greatest: Node, bits: int) -> tuple[Node, Node]:
    significand, exponent = unpacked(x)
    shift = call(Fn.MIN, call(Fn.SUB, broadcast(call(Fn.ADD, greatest, 30 - bits), x.shape), exponent), 62)
    words = call(Fn.RESCALE, negated_where_negative(significand, x), 1 << 6, shift)
    return words, call(Fn.SUB, BIAS + bits - 1, greatest)


def total(x: Node, axis: int) -> Node:
    """Sums along an axis. A few terms are added one by one, since a row kernel would spend its time on latency."""
    if isinstance(length := x.shape[axis], int) and 0 < length <= _FEW_TERMS:
        return reshaped(reduce(add, (narrow(x, axis, i, 1) for i in range(length))), *replace_axis(x.shape, axis))
    terms, bits = _aligned(x, axis, 30)
    sums, shift = shifted_sum(terms, axis)
    return reshaped(from_fixed(sums, call(Fn.SUB, bits, shift)), *replace_axis(x.shape, axis))


def scatter_add(op: Scatter, table: Node, indices: Node, values: Node) -> Node:
    """Adds to each entry the sum of its values, which are aligned to the greatest exponent among them."""
    zeros = filled(np.array(0, dtypes.int32), table.shape)

    def of_each_value(entries: Node) -> Node:
        return apply(Gather(op.axis, op.site), entries, indices)

    def sums(words: Node) -> Node:
        return apply(op, zeros, indices, cast(words, dtypes.int32))

    # A scatter takes no maximum, so a binary search finds it from counts.
    greatest, exponents = zeros, exponent_of(values)
    for bit in reversed(range(8)):
        guess = call(Fn.OR, greatest, 1 << bit)
        greatest = call(Fn.SELECT, call(Fn.LT, 0, sums(call(Fn.LE, of_each_value(guess), exponents))), guess, greatest)
    counts = sums(filled(np.array(1, dtypes.int32), values.shape))
    greatest = call(Fn.ADD, greatest, call(Fn.MAX, call(Fn.SUB, exponent_of(from_fixed(counts)), BIAS), 0))
    words, _ = _aligned_to(values, of_each_value(greatest), 30)
    return add(table, from_fixed(sums(words), call(Fn.SUB, BIAS + 29, greatest)))


def matmul(a: Node, b: Node) -> Node:
    """Multiplies by three matmuls of bytes, which leave out the product of the low ones."""
    last, depth = len(a.shape) - 1, vmax(a.shape[-1])
    require(depth <= 1 << 17, f"a float matmul of {depth:,} terms does not fit the int32 sums of a chip without floats")
    (x, x_bits), (y, y_bits) = _aligned(a, last, _OPERAND_BITS), _aligned(b, last - 1, _OPERAND_BITS)
    (x_high, x_low), (y_high, y_low) = _bytes(x), _bytes(y)
    high = apply(MatMul(), x_high, y_high)
    cross = call(Fn.ADD, apply(MatMul(), x_high, y_low), apply(MatMul(), x_low, y_high))
    dropped = max(depth.bit_length() + 2 * _OPERAND_BITS - _LOW_BITS - 30, 0)
    sums = call(Fn.ADD, call(Fn.SHL, high, _LOW_BITS - dropped), call(Fn.RESCALE, cross, 1, dropped))
    x_bits = call(Fn.SUB, x_bits, _LOW_BITS + dropped)
    return from_fixed(sums, call(Fn.ADD, broadcast(x_bits, sums.shape), broadcast(y_bits, sums.shape)))


def _bytes(x: Node) -> tuple[Node, Node]:
    high = call(Fn.RESCALE, x, 1, _LOW_BITS)
    return cast(high, dtypes.int8), cast(call(Fn.SUB, x, call(Fn.SHL, high, _LOW_BITS)), dtypes.int8)
