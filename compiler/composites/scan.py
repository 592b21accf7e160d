"""Scan: the running sum, product, maximum or minimum along an axis, also called a prefix sum."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tandem.compiler.composites.axes import (
    broadcast,
    flipped,
    in_blocks,
    is_nan,
    moved,
    narrow,
    positions,
    repeated,
    scatter_along_axis,
)
from tandem.compiler.ir.builders import call, reshaped
from tandem.compiler.ir.composite import Composite, SharedAxis, other_axes
from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.elementwise import NUMBERS, Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Concat, Reduce, Shape, TensorType, replace_axis
from tandem.compiler.ir.symbolic import positive_part, product, vmax
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.compiler.target import Target
from tandem.errors import ProgramError

_BLOCK = 16
"""The length of the blocks that a running sum works in."""


@dataclass(frozen=True)
class Scan(Composite):
    """An inclusive forward scan with ADD, MUL, MAX or MIN. Reverse and exclusive scans are views around one."""

    fn: Fn
    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        if self.fn not in (Fn.ADD, Fn.MUL, Fn.MAX, Fn.MIN):
            raise ProgramError(f"a scan adds, multiplies or takes extremes, and cannot use {self.fn.name.lower()}")
        if x.dtype not in NUMBERS or not 0 <= self.axis < len(x.shape):
            raise ProgramError(f"cannot scan axis {self.axis} of {x}")
        return x

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        return other_axes(shapes, self.axis)

    def is_native(self, node: Node, target: Target) -> bool:
        return target.scans and vmax(node.shape[self.axis]) > 1

    def decompose(self, *inputs: Node) -> Node:
        (x,) = inputs
        if self.fn is not Fn.ADD:
            return hillis_steele_scan(partial(call, self.fn), x, self.axis)
        last = len(x.shape) - 1
        return moved(_blocked_sum(moved(x, self.axis, last), inclusive=True), last, self.axis)


def _blocked_sum(x: Node, *, inclusive: bool) -> Node:
    """The running sum along the last axis: within blocks, and then over the blocks' totals.

    The work is linear in the length, and the rounding error grows only with its logarithm.
    """
    *outer, length = x.shape
    last = len(outer)
    if vmax(length) <= _BLOCK:
        square = (length, length)
        counts = call(Fn.LE if inclusive else Fn.LT, positions(square, 1), positions(square, 0))
        terms = repeated(x, last, length)
        return apply(Reduce(Fn.ADD, last + 1), call(Fn.SELECT, broadcast(counts, terms.shape), terms, 0))
    blocks = in_blocks(x, _BLOCK, 0)
    offsets = _blocked_sum(apply(Reduce(Fn.ADD, last + 1), blocks), inclusive=False)
    sums = call(Fn.ADD, _blocked_sum(blocks, inclusive=inclusive), repeated(offsets, last + 1, _BLOCK))
    return narrow(reshaped(sums, *outer, product(blocks.shape[-2:])), last, 0, length)


def hillis_steele_scan(combine: Callable[[Node, Node], Node], x: Node, axis: int) -> Node:
    """The inclusive scan of any associative `combine(earlier, later)`, in one pass for each bit of the length."""
    length = x.shape[axis]
    for bit in range(max(vmax(length) - 1, 0).bit_length()):
        rest = positive_part(length - (1 << bit))
        combined = combine(narrow(x, axis, 0, rest), narrow(x, axis, length - rest, rest))
        x = apply(Concat(axis), narrow(x, axis, 0, length - rest), combined)
    return x


def running_extreme_positions(x: Node, extremes: Node, axis: int) -> Node:
    """Where each running maximum or minimum of x comes from: the latest element that equals it, or the latest NaN."""
    found = call(Fn.OR, call(Fn.EQ, x, extremes), is_nan(x))
    return apply(Scan(Fn.MAX, axis), call(Fn.SELECT, found, positions(x.shape, axis), 0))


@vjp(Scan)
def scan_vjp(op: Scan, node: Node, cotangent: Node) -> Gradients:
    """The gradient of a running sum is a reverse one. That of a running extreme goes to the element it came from."""
    (x,) = node.inputs
    if op.fn is Fn.ADD:
        return (_reverse_sum(cotangent, op.axis),)
    if op.fn is Fn.MUL:
        return (_product_gradient(x, node, cotangent, op.axis),)
    return (scatter_along_axis(cotangent, running_extreme_positions(x, node, op.axis), op.axis, x.shape[op.axis]),)


def _reverse_sum(x: Node, axis: int) -> Node:
    return flipped(apply(Scan(Fn.ADD, axis), flipped(x, axis)), axis)


def _product_gradient(x: Node, products: Node, cotangent: Node, axis: int) -> Node:
    """The gradient at i is the product before i times s[i], where s[i] = cotangent[i] + x[i + 1] * s[i + 1].

    It divides by nothing, so it is the same polynomial at zeros as elsewhere, and its own derivatives are right too.
    """

    def composed(earlier: Node, later: Node) -> Node:
        """Each is a pair (a, b) along the first axis, which stands for the function a * s + b."""
        (a, b), (c, d) = ((narrow(pair, 0, 0, 1), narrow(pair, 0, 1, 1)) for pair in (earlier, later))
        return apply(Concat(0), call(Fn.MUL, a, c), call(Fn.ADD, call(Fn.SCALE, b, c), d))

    steps = (_after_a_one(flipped(x, axis), axis), flipped(cotangent, axis))
    pairs = apply(Concat(0), *(reshaped(part, 1, *x.shape) for part in steps))
    sums = reshaped(narrow(hillis_steele_scan(composed, pairs, axis + 1), 0, 1, 1), *x.shape)
    return call(Fn.SCALE, flipped(sums, axis), _after_a_one(products, axis))


def _after_a_one(x: Node, axis: int) -> Node:
    """The node shifted by one place along an axis, with a 1 in front."""
    rest = positive_part(x.shape[axis] - 1)
    one = filled(np.array(1, x.dtype), replace_axis(x.shape, axis, x.shape[axis] - rest))
    return apply(Concat(axis), one, narrow(x, axis, 0, rest))
