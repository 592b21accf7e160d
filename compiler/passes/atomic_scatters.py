"""Rewrites scatters of many indices to use integer atomics, which give the same bits whatever order they land in.

An assignment first finds the last writer of each element. A sum of floats is reproducible summation: it finds the
largest exponent that reaches each element, and adds in 64-bit fixed point at that scale.
"""

from functools import partial

import numpy as np

from tandem.compiler.composites.axes import broadcast, is_nan, positions, repeated
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.atomic_scatter import AtomicScatter
from tandem.compiler.ir.builders import call, cast, reshaped, zeros
from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Concat, Gather, Iota, Reduce, Scatter, replace_axis
from tandem.compiler.ir.symbolic import product, vmax
from tandem.compiler.target import Target

_LEAST_INDICES = 128
"""Fewer are taken in order, so that a small program may still be a megakernel."""
_FEW_ROWS = 4
"""Into a table of so few rows, as that of token types is, each row is a sum over all the values."""
_WIDE = 32
_NARROW_CYCLES, _WIDE_CYCLES = 230, 10
"""What a scatter that takes its indices in order needs for each on an H100, with rows shorter than `_WIDE` and not."""
_LAUNCHES, _TABLE_BYTES, _VALUE_BYTES = 5, 32, 64
"""The kernels of a rewritten scatter, and the traffic for each element that they are as slow as."""
_UNTOUCHED, _LEAST_EXPONENT, _NOT_FINITE = -151, -150, 129
"""The exponent of an element that no value reaches, that of zero, and the one that stands for infinities and NaN."""
_HIGH_WORD = 1 << 32
"""Where an element's sum is not finite, its low word counts +inf and its high word -inf. A NaN counts as both."""


def use_atomic_scatters(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(lambda node: _rewritten(node.op, node, target) if type(node.op) is Scatter else node)


def _rewritten(op: Scatter, node: Node, target: Target) -> Node:
    table, indices, values = node.inputs
    if not _LEAST_INDICES <= vmax(indices.shape[0]) < 2**31 - 1:
        return node
    if op.adds and vmax(table.shape[op.axis]) <= _FEW_ROWS:
        return _masked_sums(op, *node.inputs)
    if op.adds and node.dtype in (dtypes.int32, dtypes.int64):
        return apply(AtomicScatter(op.axis, op.site, fn=Fn.ADD), *node.inputs)
    if not _atomics_are_quicker(op, table, values, target):
        return node
    if not op.adds:
        return _last_writes(op, *node.inputs)
    return _fixed_point_sum(op, *node.inputs) if node.dtype == dtypes.float32 else node


def _atomics_are_quicker(op: Scatter, table: Node, values: Node, target: Target) -> bool:
    is_wide = vmax(product(replace_axis(table.shape, op.axis))) >= _WIDE
    in_order = vmax(values.shape[op.axis]) * (_WIDE_CYCLES if is_wide else _NARROW_CYCLES)
    traffic = _TABLE_BYTES * vmax(product(table.shape)) + _VALUE_BYTES * vmax(product(values.shape))
    return _LAUNCHES * target.costs.streaming_cycles(traffic / _LAUNCHES) < in_order


def _masked_sums(op: Scatter, table: Node, indices: Node, values: Node) -> Node:
    (count,), length, axis = indices.shape, table.shape[op.axis], op.axis
    rows = apply(Gather(0, op.site), positions((length,), 0), indices)  # This checks and wraps them.
    is_own = call(Fn.EQ, repeated(rows, 0, length), positions((length, count), 0))
    terms = repeated(values, axis, length)
    is_own = broadcast(reshaped(is_own, length, count, *(1 for _ in table.shape[axis + 1 :])), terms.shape)
    return call(Fn.ADD, table, apply(Reduce(Fn.ADD, axis + 1), call(Fn.SELECT, is_own, terms, 0)))


def _last_writes(op: Scatter, table: Node, indices: Node, values: Node) -> Node:
    """Numbers the rows from 1, so that 0 stands for none and picks a row of zeros."""
    length, wide = table.shape[op.axis], dtypes.arithmetic_type(table.dtype)
    numbers = cast(apply(Iota(1, 1, indices.shape[0])), dtypes.int32)
    writers = apply(AtomicScatter(0, op.site, fn=Fn.MAX), zeros((length,), dtypes.int32), indices, numbers)
    rows = apply(Concat(op.axis), zeros(replace_axis(values.shape, op.axis, 1), values.dtype), values)
    is_written = reshaped(call(Fn.LT, 0, writers), length, *(1 for _ in table.shape[op.axis + 1 :]))
    written = cast(apply(Gather(op.axis), rows, writers), wide)
    return cast(call(Fn.SELECT, broadcast(is_written, table.shape), written, cast(table, wide)), table.dtype)


def _fixed_point_sum(op: Scatter, table: Node, indices: Node, values: Node) -> Node:
    """Keeps as many bits below an element's largest term as leave room for the sum of all rows."""
    digits = 61 - vmax(indices.shape[0]).bit_length()
    atomic = partial(AtomicScatter, op.axis, op.site)
    untouched = filled(np.array(_UNTOUCHED, dtypes.int32), table.shape)
    exponents = apply(atomic(fn=Fn.MAX), untouched, indices, _exponents(values))
    own = apply(Gather(op.axis, op.site), exponents, indices)
    fixed = cast(call(Fn.ROUND, _scaled(values, call(Fn.SUB, digits, own))), dtypes.int64)
    terms = call(Fn.SELECT, call(Fn.EQ, own, _NOT_FINITE), _counts_of_infinities(values), fixed)
    sums = apply(atomic(fn=Fn.ADD), zeros(table.shape, dtypes.int64), indices, terms)
    finite = _scaled(cast(sums, table.dtype), call(Fn.SUB, exponents, digits))
    total = call(Fn.SELECT, call(Fn.EQ, exponents, _NOT_FINITE), _infinite_sum(sums), finite)
    return call(Fn.SELECT, call(Fn.EQ, exponents, _UNTOUCHED), table, call(Fn.ADD, table, total))


def _exponents(x: Node) -> Node:
    size = call(Fn.ABS, x)
    exponent = call(Fn.MAX, call(Fn.FLOOR, call(Fn.LOG2, size)), _LEAST_EXPONENT)
    return cast(call(Fn.SELECT, call(Fn.LT, size, np.inf), exponent, _NOT_FINITE), dtypes.int32)


def _scaled(x: Node, exponent: Node) -> Node:
    """Multiplies by a power of two, in two steps, since that power itself may be beyond the range of floats."""
    half = call(Fn.SHR, exponent, 1)
    for part in (half, call(Fn.SUB, exponent, half)):
        x = call(Fn.MUL, x, call(Fn.EXP2, cast(part, x.dtype)))
    return x


def _counts_of_infinities(x: Node) -> Node:
    above, below = (cast(call(Fn.OR, call(Fn.EQ, x, end), is_nan(x)), dtypes.int64) for end in (np.inf, -np.inf))
    return call(Fn.ADD, above, call(Fn.MUL, below, _HIGH_WORD))


def _infinite_sum(counts: Node) -> Node:
    has_above, has_below = call(Fn.LT, 0, call(Fn.AND, counts, _HIGH_WORD - 1)), call(Fn.LE, _HIGH_WORD, counts)
    nan = filled(np.array(np.nan, dtypes.float32), counts.shape)
    return call(Fn.SELECT, has_below, call(Fn.SELECT, has_above, nan, -np.inf), np.inf)
