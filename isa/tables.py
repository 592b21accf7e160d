"""The integer tables behind exp2, log2, reciprocal and reciprocal square root.

Each table cuts [0, 1) into 128 segments and holds a quadratic for each. A quadratic passes through its segment's first
point, so powers of two come out exact.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

INDEX_BITS = 7
OFFSET_BITS = 18
FRACTION_BITS = INDEX_BITS + OFFSET_BITS
POINT = 28
"""Coefficients and results have this many bits after the binary point. Results lie between 1/2 and 2."""
_HALF_ULP = 1 << (POINT - 25)
"""This is added to every constant term, so that truncating a result to 24 bits nearly rounds it."""


class Table(IntEnum):
    EXP2 = 0
    LOG2 = 1
    RECIP = 2
    RSQRT_EVEN = 3
    RSQRT_ODD = 4


def _log2_ratio(fraction: NDArray[Any]) -> NDArray[Any]:
    """Returns log2(m) / (m - 1) for m in [3/4, 3/2). A significand of 3/2 or more is halved."""
    t = np.where(fraction < 0.5, fraction, (fraction - 1) / 2)
    return np.where(t == 0, 1, np.log1p(t) / np.where(t == 0, 1, t)) / np.log(2)  # type: ignore[no-any-return]


_FUNCTIONS: dict[Table, Callable[[NDArray[Any]], NDArray[Any]]] = {
    Table.EXP2: np.exp2,
    Table.LOG2: _log2_ratio,
    Table.RECIP: lambda f: 1 / (1 + f),
    Table.RSQRT_EVEN: lambda f: 1 / np.sqrt(1 + f),
    Table.RSQRT_ODD: lambda f: 1 / np.sqrt(2 + 2 * f),
}


@cache
def coefficients() -> NDArray[np.int64]:
    """Returns rows of constant, linear and square coefficients, with a column for each segment of each table."""
    nodes = np.array([0, 0.4, 0.875])
    points = (np.arange(2**INDEX_BITS) + nodes[:, None]) / 2**INDEX_BITS
    values = np.hstack([_FUNCTIONS[table](points) for table in Table])
    result = np.rint(np.linalg.solve(np.vander(nodes, increasing=True), values) * 2**POINT).astype(np.int64)
    result[0] += _HALF_ULP
    return np.asarray(result)


def interpolate(table: Any, fraction: NDArray[np.int64]) -> NDArray[np.float64]:
    """Evaluates a table, truncated to 24 significant bits. `table` may differ from element to element."""
    segment, offset = (table << INDEX_BITS) + (fraction >> OFFSET_BITS), fraction & (2**OFFSET_BITS - 1)
    constant, linear, square = (row.take(segment) for row in coefficients())
    value = constant + ((linear + (square * offset >> OFFSET_BITS)) * offset >> OFFSET_BITS)
    truncated = np.asarray(value, np.float64).view(np.int64) & -(1 << 29)
    return truncated.view(np.float64) * 2.0**-POINT
