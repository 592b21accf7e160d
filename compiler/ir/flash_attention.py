"""The primitives of flash attention. They tell fusion that the scores are not to be materialised."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.primitives import Contraction, Known, MatMul, Primitive, Reduce, TensorType


@dataclass(frozen=True)
class Scores(Contraction):
    """The matmul QKᵀ, which the flash attention kernel that needs it computes a block at a time."""

    copy: int = 0
    """Each kernel has a copy of its own. This number keeps CSE from joining them again."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return MatMul().infer(inputs)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return MatMul().compute(inputs, known)


@dataclass(frozen=True)
class Attend(Contraction):
    """The matmul PV, whose lhs is computed from `Scores`. With `softmax`, each row of that first goes through one.

    A third operand multiplies the weights after the softmax, as dropout does.
    """

    softmax: bool
    safe: bool = True
    """Whether a fully masked row has weights of zero. Otherwise they are NaN, and its log-sum-exp is -inf."""
    logits: int = 0
    """With `softmax`, a number that it shares with the `Summary` of the same logits, which its kernel can store too."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return MatMul().infer([TensorType(inputs[1].dtype, inputs[0].shape), inputs[1]])

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        weights, values, *factors = inputs
        if self.softmax:
            peak, rest = np.split(_softmax_statistics(weights, self.safe), 2, -1)
            weights = np.exp(weights - peak - rest)
        weights = weights * factors[0] if factors else weights
        return MatMul().compute([dtypes.convert(weights, values.dtype), values], known)


@dataclass(frozen=True)
class Summary(Primitive):
    """A reduction along rows of scores. With `softmax`, it is their log-sum-exp."""

    fn: Fn
    axis: int
    softmax: bool
    safe: bool = True
    """Whether a fully masked row has weights of zero. Otherwise they are NaN, and its log-sum-exp is -inf."""
    logits: int = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return Reduce(self.fn, self.axis).infer(inputs)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        if self.softmax:
            return np.asarray(_softmax_statistics(inputs[0], self.safe).sum(-1))
        return Reduce(self.fn, self.axis).compute(inputs, known)


@dataclass(frozen=True)
class SplitLogSumExp(Summary):
    """The log-sum-exp of rows of scores as two terms along a last axis: the maximum, and the logarithm of the rest.

    In one number, a huge maximum would round the second away.
    """

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].dtype, (*super().infer(inputs).shape, 2))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return _softmax_statistics(inputs[0], self.safe)


def _softmax_statistics(x: Array, safe: bool) -> Array:
    """Each row's maximum and the log-sum-exp of what is left. If `safe`, both are 0 for a row that is all -inf."""
    peak = x.max(-1, initial=-np.inf, keepdims=True)
    peak = np.where(peak == -np.inf, 0, peak)
    total = np.exp(x - peak).sum(-1, keepdims=True)
    return np.concatenate([peak, np.log(np.maximum(total, 1) if safe else total)], -1)
