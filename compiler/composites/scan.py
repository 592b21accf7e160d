"""Scan: the running sum, product, maximum or minimum along an axis, also called a prefix sum."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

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
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped
from tandem.compiler.ir.composite import Composite, SharedAxis, other_axes
from tandem.compiler.ir.elementwise import NUMBERS, Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Concat, Reduce, Shape, TensorType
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
        return (_product_gradient(op, node, cotangent),)
    return (scatter_along_axis(cotangent, running_extreme_positions(x, node, op.axis), op.axis, x.shape[op.axis]),)


def _reverse_sum(x: Node, axis: int) -> Node:
    return flipped(apply(Scan(Fn.ADD, axis), flipped(x, axis)), axis)


def _product_gradient(op: Scan, node: Node, cotangent: Node) -> Node:
    """Each later product is divided by the factor. A row's first zero takes them from a scan in which it is 1."""
    (x,) = node.inputs
    zero = call(Fn.EQ, x, 0)
    first_zero = call(Fn.AND, zero, call(Fn.EQ, apply(Scan(Fn.ADD, op.axis), cast(zero, dtypes.int32)), 1))
    at_zero, elsewhere = (
        _reverse_sum(call(Fn.SCALE, cotangent, products), op.axis)
        for products in (apply(op, call(Fn.SELECT, first_zero, 1, x)), node)
    )
    return call(Fn.SELECT, first_zero, at_zero, call(Fn.SCALE, elsewhere, call(Fn.DIV, 1, call(Fn.SELECT, zero, 1, x))))
