"""What calibration keeps of a tensor, in memory that does not grow with the number of samples."""

from collections.abc import Sequence

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array

_DROPPED_BITS = 18
"""A bin is the floats that differ only in so many last bits. That leaves 32 bins to an octave, at any magnitude."""
_BINS = 1 << (32 - _DROPPED_BITS)


class Histogram:
    """The distribution of all the finite elements of one or more tensors."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: Array) -> None:
        values = np.ascontiguousarray(values, dtypes.float32).reshape(-1)
        if not np.isfinite(values).all():
            values = values[np.isfinite(values)]
        self.low, self.high = float(values.min(initial=self.low)), float(values.max(initial=self.high))
        self._counts += np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)

    def bins(self) -> tuple[Array, Array]:
        """The middle and the count of each bin that is not empty."""
        (used,) = np.nonzero(self._counts)
        middles = (used.astype(np.uint32) << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(dtypes.float32)
        return np.clip(middles.astype(np.float64), self.low, self.high), self._counts[used]


class ChannelStatistics:
    """The range and the first two moments of each channel of a tensor."""

    def __init__(self, axes: Sequence[int]) -> None:
        self._axes, self.count = axes, 0
        self.low, self.high = np.array(np.inf), np.array(-np.inf)
        self._sums, self._squares = np.zeros(()), np.zeros(())

    def add(self, values: Array) -> None:
        if values.size:
            others = tuple(axis for axis in range(values.ndim) if axis not in self._axes)
            self.low, self.high = np.minimum(self.low, values.min(others)), np.maximum(self.high, values.max(others))
            self._sums = self._sums + values.sum(others, dtypes.float64)
            self._squares = self._squares + np.square(values, dtype=dtypes.float64).sum(others)
            self.count += values.size // self.low.size

    @property
    def mean(self) -> Array:
        return self._sums / self.count

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self._squares / self.count - self.mean**2, 0))
