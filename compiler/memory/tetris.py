"""The memory planner: packs each buffer's lifetime-by-size rectangle into one arena.

Sizes are symbolic, so a packing cannot be a list of numbers. What is fixed at compile time is the order in which the
pieces fall; each then rests on the highest end among the earlier pieces that it shares a step with. That height is an
expression in the dims, so the arena follows the actual sizes. Several orders are tried at sample sizes across the
ranges, and the one whose worst waste is least is kept.
"""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.symbolic import (
    Size,
    above_least,
    evaluate,
    from_terms,
    maximum,
    product,
    room,
    sample_points,
    symbols,
    terms,
    vmin,
)

_ALTERNATIVES = (1, 2, 6)
"""An offset is the largest of so many polynomials: the first of these numbers that adds no more waste than `_SLACK`."""
_SLACK = 1.02
_SEARCH_EFFORT = 30_000
"""The pieces dropped in the search for a better order. A large graph gets three orders, each quadratic in NumPy."""


@dataclass(frozen=True)
class Piece:
    first: int
    last: int
    """The piece is live from step `first` to this one, both included."""
    size: Size


@dataclass(frozen=True)
class Packing:
    offsets: tuple[Size, ...]
    size: Size
    peaks: tuple[Size, ...]
    """The largest of these is the most bytes alive in one step, which no packing can beat."""


class _Terms:
    """Sizes as rows of coefficients, of a constant and of terms that start at 0. A *height* is the largest of some."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        expanded = {size: above_least(size) for size in dict.fromkeys(sizes)}
        monomials = list(dict.fromkeys([(), *(monomial for found in expanded.values() for monomial in found)]))
        self._units = [product(atom - vmin(atom) for atom in monomial) for monomial in monomials]
        self._rooms = np.array(list(map(room, monomials)), np.float64)
        points = sample_points(sorted(symbols(*self._units), key=lambda dim: dim.name))
        self.samples = np.array([[evaluate(unit, point) for point in points] for unit in self._units], np.float64)
        self.rows = np.array([[expanded[size].get(monomial, 0) for monomial in monomials] for size in sizes], np.int64)
        self._sizes: dict[bytes, Size] = {}

    def size(self, height: Array) -> Size:
        if (key := height.tobytes()) not in self._sizes:
            pairs = (zip(self._units, row, strict=True) for row in height.tolist())
            sums = (from_terms((m, c * factor) for unit, factor in row for m, c in terms(unit)) for row in pairs)
            self._sizes[key] = maximum(*sums)
        return self._sizes[key]

    def undominated(self, rows: Array) -> Array:
        """The rows that might be the largest at some sizes, the highest first."""
        rows, kept = rows[np.argsort(-rows @ self._rooms, kind="stable")], []
        while len(rows):
            kept.append(rows[0])
            lead = rows[0] - rows
            rows = rows[lead[:, 0] + np.minimum(lead[:, 1:], 0) @ self._rooms[1:] < 0]
        return np.array(kept)

    def highest(self, alternatives: int, heights: Sequence[Array]) -> Array:
        """The maximum of some heights. If it has too many rows, one upper bound replaces the lowest of them."""
        if len(heights) == 1:
            return heights[0]
        rows = self.undominated(np.concatenate(heights))
        if len(rows) <= alternatives:
            return rows
        return np.concatenate([rows[: alternatives - 1], rows[alternatives - 1 :].max(0, keepdims=True)])


def pack(pieces: Sequence[Piece]) -> Packing:
    if not pieces:
        return Packing((), 0, (0,))
    basis = _Terms([piece.size for piece in pieces])
    changes = np.zeros((max(piece.last for piece in pieces) + 2, basis.rows.shape[1]), np.int64)
    np.add.at(changes, [piece.first for piece in pieces], basis.rows)
    np.subtract.at(changes, [piece.last + 1 for piece in pieces], basis.rows)
    peaks = basis.undominated(changes.cumsum(0))
    least = np.maximum((peaks @ basis.samples).max(0), 1)
    waste, order = _best_order(pieces, basis.rows @ basis.samples, least)
    for alternatives in _ALTERNATIVES:
        floors, top = _drop(pieces, order, basis.rows[:, None], partial(basis.highest, alternatives))
        if (top @ basis.samples / least).max() <= waste * _SLACK:
            break
    return Packing(tuple(map(basis.size, floors)), basis.size(top), tuple(map(basis.size, peaks[:, None])))


def _drop(
    pieces: Sequence[Piece], order: Sequence[int], sizes: Array, highest: Callable[[Sequence[Array]], Array]
) -> tuple[list[Array], Array]:
    """Where each piece comes to rest, and the top. A piece levels the skyline that it lands on, so time is linear."""
    starts, heights = [0], [np.zeros_like(sizes[0])]
    floors = heights * len(pieces)
    for i in order:
        first, end = pieces[i].first, pieces[i].last + 1
        left, right = bisect_right(starts, first) - 1, bisect_left(starts, end)
        floors[i] = highest(heights[left:right])
        beyond, kept = bisect_right(starts, end), left + (starts[left] < first)
        starts[kept:beyond], heights[kept:beyond] = [first, end], [floors[i] + sizes[i], heights[beyond - 1]]
    return floors, highest(heights)


def _best_order(pieces: Sequence[Piece], sizes: Array, least: Array) -> tuple[float, list[int]]:
    """The least waste, as a ratio of the arena to the live bytes at the sample points, and the order that has it."""
    trials = []
    for _, order in zip(range(max(_SEARCH_EFFORT // len(pieces), 3)), _orders(pieces, sizes), strict=False):
        waste = _drop(pieces, order, sizes, np.maximum.reduce)[1] / least
        trials.append((float(waste.max()), waste.sum(), order))
        if waste.max() <= _SLACK:
            break
    worst, _, order = min(trials)
    return worst, order


def _orders(pieces: Sequence[Piece], sizes: Array) -> Iterator[list[int]]:
    """Orders worth trying. Pieces of one size and lifetime, as repeated layers have, are ranked alike."""
    kinds = [(piece.size, piece.last - piece.first) for piece in pieces]
    lives = np.array([(piece.first, piece.last) for piece in pieces])
    starts, spans = lives[:, 0], lives[:, 1] - lives[:, 0] + 1
    for point in (-1, 0):
        for priority in (sizes[:, point], sizes[:, point] * spans, spans):
            yield _by_height(lives, sizes[:, point], np.lexsort((starts, -priority)))
    generator = random.Random(0)
    while True:
        rank = {kind: generator.random() for kind in dict.fromkeys(kinds)}
        size = sizes[:, generator.randrange(sizes.shape[1])]
        yield _by_height(lives, size, np.lexsort((starts, np.array([rank[kind] for kind in kinds]))))


def first_fit(starts: Array, ends: Array, size: float) -> float:
    """The lowest offset at which `size` bytes meet none of some ranges, which may overlap each other."""
    floors = np.append(0, np.sort(ends))  # Where the nth lowest start is past n - 1 ends, nothing lies between.
    return float(floors[np.argmax(np.append(np.sort(starts), np.inf) - floors >= size)])


def _by_height(lives: Array, sizes: Array, order: Array) -> list[int]:
    """Puts each piece in the lowest gap that holds it, at one sample size, and lists the pieces from the bottom up."""
    firsts, lasts = lives[order].T.copy()
    sizes, bottoms = sizes[order], np.zeros(len(order))
    for i, size in enumerate(sizes):
        met = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]))
        bottoms[i] = first_fit(bottoms[met], bottoms[met] + sizes[met], size)
    result: list[int] = order[np.lexsort((order, bottoms))].tolist()
    return result
