"""The primitive that a scan kernel computes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import MEANINGS, Fn
from tandem.compiler.ir.primitives import Known, Primitive, TensorType


@dataclass(frozen=True)
class BlockScan(Primitive):
    """An inclusive scan in which a block of threads takes a whole row, or with `segment` one segment of a row.

    Each segment then starts from its element of the second operand, which holds the totals of all before it.
    """

    fn: Fn
    axis: int
    segment: int = 0

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return inputs[0]

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        x, function = inputs[0], MEANINGS[self.fn].numpy
        assert isinstance(function, np.ufunc)
        if not self.segment:
            return function.accumulate(x, self.axis, x.dtype)
        segments = np.split(x, range(self.segment, x.shape[self.axis], self.segment), self.axis)
        scans = np.concatenate([function.accumulate(part, self.axis, x.dtype) for part in segments], self.axis)
        return np.asarray(function(np.take(inputs[1], np.arange(x.shape[self.axis]) // self.segment, self.axis), scans))
