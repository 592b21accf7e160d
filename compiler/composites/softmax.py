"""Softmax and log-softmax along one axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tandem.compiler.composites.axes import broadcast, reduced
from tandem.compiler.composites.scalar_functions import is_pointwise
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, reshaped
from tandem.compiler.ir.composite import Composite, SharedAxis, other_axes
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply, post_order
from tandem.compiler.ir.primitives import Concat, Identity, MatMul, Shape, TensorType, View
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.ir.views import before_batching
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.compiler.target import Target
from tandem.errors import ProgramError

_LEAST_POSITIONS = 64
"""Flash attention takes at least this many queries and keys. With fewer, its tiles would be mostly empty."""


def fills_tiles(shape: Shape) -> bool:
    """Whether the last two axes are long enough to be the queries and the keys of flash attention."""
    return len(shape) > 1 and min(map(vmax, shape[-2:])) >= _LEAST_POSITIONS


def matmuls_behind(logits: Node) -> list[Node]:
    """The matmuls that elementwise steps and views make some logits from."""

    def sources(node: Node) -> tuple[Node, ...]:
        return node.inputs if is_pointwise(node) or isinstance(node.op, View | Identity) else ()

    return [node for node in post_order([logits], sources) if isinstance(node.op, MatMul)]


def _is_linear_layer(matmul: Node) -> bool:
    return len(before_batching(matmul.inputs[1]).shape) == 2


@dataclass(frozen=True)
class _Normalization(Composite):
    """The parameters and the steps that softmax and log-softmax have in common."""

    axis: int
    safe: bool = True
    """Whether a row that is all -inf, as a fully masked one is, has weights of zero. Otherwise they are NaN."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        if x.dtype not in (dtypes.float32, dtypes.float64) or not 0 <= self.axis < len(x.shape):
            raise ProgramError(f"cannot take a softmax along axis {self.axis} of {x}")
        return x

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        return other_axes(shapes, self.axis)

    def shards_whole(self, node: Node) -> bool:
        """Only attention's stays whole. Tensor parallelism may split the classes of any other, such as a loss's."""
        return not all(map(_is_linear_layer, matmuls_behind(node.inputs[0])))

    def _may_be_attention(self, logits: Node, *, target: Target) -> bool:
        """Whether it waits for the flash attention pass, which fuses or decomposes it."""
        along_keys = self.axis == len(logits.shape) - 1 and fills_tiles(logits.shape)
        return bool(target.max_head_dim) and along_keys and logits.dtype == dtypes.float32

    def _maximum(self, x: Node) -> Node:
        shift = reduced(Fn.MAX, x, self.axis)
        return call(Fn.SELECT, call(Fn.EQ, shift, -math.inf), 0, shift) if self.safe else shift

    def _minus_maximum(self, x: Node) -> Node:
        return call(Fn.SUB, x, broadcast(self._maximum(x), x.shape))

    def _denominator(self, exponentials: Node) -> Node:
        total = reduced(Fn.ADD, exponentials, self.axis)
        # The largest element gives exp(0), so only a fully masked row sums to less than 1.
        return call(Fn.MAX, total, 1) if self.safe else total


@dataclass(frozen=True)
class Softmax(_Normalization):
    """`exp(x) / sum(exp(x))` along an axis, computed after subtracting the maximum."""

    def is_native(self, node: Node, target: Target) -> bool:
        return self._may_be_attention(*node.inputs, target=target)

    def decompose(self, *inputs: Node) -> Node:
        exponentials = call(Fn.EXP, self._minus_maximum(*inputs))
        inverse = call(Fn.DIV, 1, self._denominator(exponentials))
        return call(Fn.MUL, exponentials, broadcast(inverse, exponentials.shape))


@dataclass(frozen=True)
class LogSoftmax(_Normalization):
    """`x - log(sum(exp(x)))` along an axis, computed after subtracting the maximum."""

    def decompose(self, *inputs: Node) -> Node:
        shifted = self._minus_maximum(*inputs)
        return call(Fn.SUB, shifted, broadcast(call(Fn.LOG, self._denominator(call(Fn.EXP, shifted))), shifted.shape))


@dataclass(frozen=True)
class LogSumExp(_Normalization):
    """The log-sum-exp of each row of attention's logits, from which its gradient computes the weights again.

    `[..., query, key]` gives `[..., term, query]`. Two terms are the maximum and the rest, which that would round away
    if it were huge.
    """

    terms: int = 1

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        x = super().infer(inputs)
        return TensorType(x.dtype, (*x.shape[:-2], self.terms, x.shape[-2]))

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        return ((axis, axis) for axis in range(self.axis - 1))

    def is_native(self, node: Node, target: Target) -> bool:
        return self._may_be_attention(*node.inputs, target=target)

    def decompose(self, *inputs: Node) -> Node:
        terms = self._maximum(*inputs), call(Fn.LOG, self._denominator(call(Fn.EXP, self._minus_maximum(*inputs))))
        rows = [reshaped(x, *x.shape[:-2], 1, x.shape[-2]) for x in terms]
        return call(Fn.ADD, *rows) if self.terms == 1 else apply(Concat(self.axis - 1), *rows)


@vjp(Softmax)
def softmax_vjp(op: Softmax, node: Node, cotangent: Node) -> Gradients:
    """The gradient is `(g - sum(g * y)) * y`, where g is the cotangent and y the softmax."""
    expectation = broadcast(reduced(Fn.ADD, call(Fn.SCALE, cotangent, node), op.axis), node.shape)
    return (call(Fn.SCALE, call(Fn.SUB, cotangent, expectation), node),)


@vjp(LogSoftmax)
def log_softmax_vjp(op: LogSoftmax, node: Node, cotangent: Node) -> Gradients:
    """The gradient is `g - sum(g) * exp(y)`, where g is the cotangent and y the log-softmax."""
    total = broadcast(reduced(Fn.ADD, cotangent, op.axis), node.shape)
    return (call(Fn.SUB, cotangent, call(Fn.SCALE, total, call(Fn.EXP, node))),)
