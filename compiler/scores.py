"""The primitives of fused attention. Each means what its parent does, and tells fusion that no scores are stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem.compiler import dtypes
from tandem.compiler.dtypes import Array
from tandem.compiler.primitives import Known, MatMul, Reduce, TensorType


@dataclass(frozen=True)
class Scores(MatMul):
    """A shallow product, which the kernel that needs it makes a block at a time."""


@dataclass(frozen=True)
class Attend(MatMul):
    """A product whose lhs is made of scores. With `softmax`, that of each of its rows is taken first."""

    softmax: bool

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return super().infer([TensorType(inputs[1].dtype, inputs[0].shape), inputs[1]])

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        weights, values = inputs
        weights = np.exp(weights - _log_sum(weights)[..., None]) if self.softmax else weights
        return super().compute([dtypes.convert(weights, values.dtype), values], known)


@dataclass(frozen=True)
class Summary(Reduce):
    """A reduction along rows of scores. With `softmax`, what to take from them for their exponentials to sum to 1."""

    softmax: bool

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return _log_sum(inputs[0]) if self.softmax else super().compute(inputs, known)


def _log_sum(x: Array) -> Array:
    total = np.logaddexp.reduce(x.astype(np.float64), -1)
    return np.where(total == -np.inf, 0, total).astype(x.dtype)
