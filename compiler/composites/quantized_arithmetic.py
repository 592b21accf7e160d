"""Arithmetic on quantised tensors in int32, with the rounding of LiteRT's reference kernels.

As with elementwise operators, two operands have one shape, and broadcasts are nodes of their own.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from tandem.compiler.composites.axes import broadcast, moved, narrow, reduce_axes
from tandem.compiler.composites.integer_ops import BYTES, Lookup, fixed_point, rescaled, saturated
from tandem.compiler.composites.quantization import Encoding
from tandem.compiler.composites.reduce_window import ReduceWindow
from tandem.compiler.composites.window import WindowDim, WindowDims, widths
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped
from tandem.compiler.ir.constants import constant_array, filled, is_constant
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply, compute_node
from tandem.compiler.ir.primitives import Constant, require
from tandem.compiler.ir.symbolic import product, vmax
from tandem.compiler.ir.views import base_of

_ADD_HEADROOM, _SQUARE_HEADROOM = 20, 7
"""The bits by which two operands are shifted left before they are brought to one scale."""
_MOST_AVERAGED = 1 << 20
"""The largest window for which a multiplier of 31 bits divides every sum of bytes exactly."""


@dataclass(frozen=True)
class ClampedEncoding(Encoding):
    """An encoding whose codes may be kept between `low` and `high`, as a fused activation does."""

    low: int | None = None
    high: int | None = None

    def centred(self, codes: Node) -> Node:
        """The codes less the zero point, in int32."""
        return call(Fn.SUB, cast(codes, dtypes.int32), self.zero)

    def saturated(self, steps: Node) -> Node:
        """The codes for int32 multiples of the scale."""
        return saturated(steps, self.zero, self.dtype, self.low, self.high)

    def requantized(self, x: Node, factor: ArrayLike) -> Node:
        """The codes for int32 values, each unit of which is `factor` times the scale. It rounds twice."""
        return self.saturated(rescaled(x, factor, double_rounding=True))


def all_codes(dtype: DType) -> Array:
    """Every value of a type, from the least."""
    require(dtype.itemsize <= 2, f"quantised {dtype} is not supported")
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def lookup(codes: Node, table: Array) -> Node:
    """Maps bytes through a table. Two tables in a row become one, and one that changes nothing is left out."""
    if _is_fixed_lookup(codes):
        table = table[constant_array(codes.inputs[1]).astype(np.int32) - np.iinfo(codes.dtype).min]
        codes = codes.inputs[0]
    if np.array_equal(table, all_codes(codes.dtype)):
        return codes
    return apply(Lookup(), codes, apply(Constant(table)))


def _is_fixed_lookup(x: Node) -> bool:
    return isinstance(x.op, Lookup) and is_constant(x.inputs[1])


def tabulated(function: Callable[..., Node], *operands: Node) -> Node:
    """Applies an elementwise function of codes, as one `Lookup` if all its operands follow from one tensor of bytes.

    That covers an operation with a scalar, and `x * sigmoid(x)`.
    """
    scalars = {x: base.array for x in operands if isinstance(base := base_of(x).op, Constant) and base.array.size == 1}
    sources = {x.inputs[0] if _is_fixed_lookup(x) else x for x in operands if x not in scalars}
    if len(sources) != 1 or (source := sources.pop()).dtype not in BYTES:
        return function(*operands)

    def column(x: Node) -> Node:
        if x in scalars:
            return filled(scalars[x].reshape(()), (256,))
        return apply(Constant(all_codes(x.dtype))) if x is source else x.inputs[1]

    table = function(*map(column, operands))
    return lookup(source, compute_node(table, {}, int)) if table.dtype in BYTES else function(*operands)


def _aligned(
    a: Node, a_params: ClampedEncoding, b: Node, b_params: ClampedEncoding, headroom: int
) -> tuple[Node, Node, float]:
    """Two tensors as int32 multiples of one scale, and that scale."""
    common = 2 * max(a_params.scale, b_params.scale)
    a, b = (
        rescaled(call(Fn.SHL, params.centred(x), headroom), params.scale / common, double_rounding=True)
        for x, params in ((a, a_params), (b, b_params))
    )
    return a, b, common / 2**headroom


def quantized_add(
    a: Node, a_params: ClampedEncoding, b: Node, b_params: ClampedEncoding, result: ClampedEncoding, fn: Fn = Fn.ADD
) -> Node:
    """The sum of two tensors of bytes, or with `Fn.SUB` their difference."""
    if fn is Fn.ADD and is_constant(a):
        a, a_params, b, b_params = b, b_params, a, a_params

    def add(a: Node, b: Node) -> Node:
        a, b, scale = _aligned(a, a_params, b, b_params, _ADD_HEADROOM)
        return result.requantized(call(fn, a, b), scale / result.scale)

    return tabulated(add, a, b)


def quantized_squared_difference(
    a: Node, a_params: ClampedEncoding, b: Node, b_params: ClampedEncoding, result: ClampedEncoding
) -> Node:
    def square(a: Node, b: Node) -> Node:
        a, b, scale = _aligned(a, a_params, b, b_params, _SQUARE_HEADROOM)
        difference = call(Fn.SUB, a, b)
        return result.requantized(call(Fn.MUL, difference, difference), scale * scale / result.scale)

    return tabulated(square, a, b)


def quantized_mul(
    a: Node, a_params: ClampedEncoding, b: Node, b_params: ClampedEncoding, result: ClampedEncoding
) -> Node:
    """The product of two tensors of bytes."""
    if is_constant(a):
        a, a_params, b, b_params = b, b_params, a, a_params
    factor = a_params.scale * b_params.scale / result.scale
    return tabulated(
        lambda a, b: result.requantized(call(Fn.MUL, a_params.centred(a), b_params.centred(b)), factor), a, b
    )


def quantized_average_pool(codes: Node, window: WindowDims, result: ClampedEncoding) -> Node:
    """The mean of the codes in each window over the last axes, with ties away from 0. The padding does not count.

    The result has the operand's scale and zero point, so only the type and the limits of `result` matter.
    """
    sums, image = apply(ReduceWindow(window, Fn.ADD), codes), codes.shape[-len(window) :]
    taps = prod(widths(window))
    is_padded = any(dim.is_padded(size) for dim, size in zip(window, image, strict=True))
    if taps <= _MOST_AVERAGED and not is_padded:
        means = rounded_quotient(sums, taps)
    elif taps <= _MOST_AVERAGED and all(isinstance(x, int) for x in image) and vmax(product(image)) <= _MOST_AVERAGED:
        counts = np.ones((), np.int64)
        for dim, size in zip(window, image, strict=True):
            counts = np.multiply.outer(counts, _taps_inside(dim, int(size)))
        means = rounded_quotient(sums, np.maximum(counts, 1))
    else:
        sizes = broadcast(apply(ReduceWindow(window, Fn.ADD), filled(np.ones((), dtypes.int8), image)), sums.shape)
        means = call(Fn.FLOOR_DIV, call(Fn.ADD, call(Fn.ABS, sums), call(Fn.SHR, sizes, 1)), sizes)
        means = call(Fn.SELECT, call(Fn.LT, sums, 0), call(Fn.NEG, means), means)
    return saturated(means, 0, result.dtype, result.low, result.high)


def rounded_quotient(x: Node, divisor: Array | int) -> Node:
    """The nearest quotient of int32 below 2²⁸. The factor is too large by just enough to move a tie away from 0."""
    return rescaled(x, (1 + 2**-30) / divisor)


def _taps_inside(dim: WindowDim, size: int) -> Array:
    """For each window, how many of its taps are not padding."""
    starts = np.arange(int(dim.count)) * dim.stride - int(dim.padding)
    return np.asarray(
        np.minimum(-((starts - size) // dim.dilation), dim.width) - np.maximum(-(starts // dim.dilation), 0)
    )


def _centred_sums(codes: Node, params: ClampedEncoding, axes: Collection[int]) -> Node:
    """Sums the codes less their zero point. Two static axes of four are one window, so that they can be pooled."""
    sizes = [codes.shape[axis] for axis in sorted(axes)]
    if len(codes.shape) != 4 or len(sizes) != 2 or not all(isinstance(size, int) and size for size in sizes):
        return reduce_axes(Fn.ADD, params.centred(codes), axes)
    image = moved(moved(codes, max(axes), 3), min(axes), 2)
    sums = apply(ReduceWindow(tuple(WindowDim(int(size), 1) for size in sizes), Fn.ADD), image)
    return call(Fn.ADD, sums, -params.zero * int(product(sizes)))


def quantized_sum(codes: Node, params: ClampedEncoding, axes: Collection[int], result: ClampedEncoding) -> Node:
    """The sum over some axes, which it drops."""
    return _without(result.requantized(_centred_sums(codes, params, axes), params.scale / result.scale), codes, axes)


def quantized_mean(codes: Node, params: ClampedEncoding, axes: Collection[int], result: ClampedEncoding) -> Node:
    """The mean over some axes, which it drops. The count divides the multiplier, which is rounded down."""
    sums, count = _centred_sums(codes, params, axes), product(codes.shape[axis] for axis in axes)
    require(vmax(count) <= _MOST_AVERAGED * 8, f"the sum of {vmax(count):,} codes may not fit 32 bits")
    multiplier, shift = map(int, fixed_point(params.scale / result.scale))
    counts = np.maximum(np.arange(vmax(count) + 1) if not isinstance(count, int) else count, 1)
    extra = np.minimum(np.frexp(counts)[1].astype(np.int64) - 1, 62 - shift)
    operands = [apply(Constant(np.asarray(x, np.int32))) for x in ((multiplier << extra) // counts, shift + extra)]
    if not isinstance(count, int):
        operands = [narrow(table, 0, count, 1) for table in operands]
    means = call(Fn.RESCALE_DOUBLE, sums, *(broadcast(reshaped(x), sums.shape) for x in operands))
    return _without(result.saturated(means), codes, axes)


def _without(reduced: Node, x: Node, axes: Collection[int]) -> Node:
    return reshaped(reduced, *(size for axis, size in enumerate(x.shape) if axis not in axes))


def rounded_product(x: Node, factor: ArrayLike, result: ClampedEncoding, reach: tuple[ArrayLike, ArrayLike]) -> Node:
    """The codes for `x * factor` as float64 gives it, with ties away from 0. Factors may vary along the last axis.

    `reach` is the least and the greatest value of x. A multiplier of 31 bits is right for all of them if it is right
    on both sides of each step from one code to the next, and nearly always one of those nearest to the factor is. Where
    none is, each value that would be rounded wrongly is first replaced by its neighbour.
    """
    factor, least, greatest = (np.reshape(y, (-1, 1)) for y in (factor, *reach))
    if len(factor) == 1:
        least, greatest = least.min(), greatest.max()
    steps = all_codes(result.dtype)[1:].astype(np.int64) - result.zero
    firsts = np.clip(np.ceil((steps - 0.5) / np.maximum(factor, 2.0**-64)), -(2**31) + 2, 2**31 - 2).astype(np.int64)
    firsts += round_away(firsts * factor) < steps
    firsts -= round_away((firsts - 1) * factor) >= steps
    matters = (least <= firsts) & (firsts - 1 <= greatest) & (np.abs(firsts) < 2**31 - 3)
    nearest, shift = (y.astype(np.int64) for y in fixed_point(factor))

    def faults(multiplier: Array) -> Array:
        """For each step, 1 if it comes a value too late, -1 if a value too early, and otherwise 0."""
        at, before = (y * multiplier + (1 << shift >> 1) >> shift for y in (firsts, firsts - 1))
        return np.asarray(((at < steps).astype(np.int64) - (before >= steps)) * matters)

    multiplier = nearest
    for other in (np.minimum(nearest + 1, 2**31 - 1), np.maximum(nearest - 1, 2**30)):
        is_better = np.abs(faults(other)).sum(1, keepdims=True) < np.abs(faults(multiplier)).sum(1, keepdims=True)
        multiplier = np.where(is_better, other, multiplier)
    moves = faults(multiplier)
    order = np.argsort(moves == 0, axis=1, kind="stable")[:, : np.count_nonzero(moves, axis=1).max()]
    for move, first in zip(*(np.take_along_axis(y, order, 1).T for y in (moves, firsts)), strict=True):
        wrong = first - (move < 0)
        old, new = (broadcast(apply(Constant(y.astype(np.int32))), x.shape) for y in (wrong, wrong + move))
        x = call(Fn.SELECT, call(Fn.EQ, x, old), new, x)
    factors = np.ldexp(multiplier, -shift).reshape(-1)
    return result.saturated(rescaled(x, factors[0] if (factors == factors[0]).all() else factors))


def round_away(x: ArrayLike) -> Array:
    """Rounds floats to whole numbers, with ties away from 0, as C's `round` does."""
    whole = np.trunc(x)
    return np.asarray(whole + np.trunc(2 * (x - whole)))
