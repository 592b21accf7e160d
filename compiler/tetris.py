"""The memory planner: packs each buffer's lifetime-by-size rectangle into one arena.

Sizes are symbolic, so a packing cannot be a list of numbers. What is fixed at compile time is the order in which the
pieces fall; each then rests on the highest end among the earlier pieces that it shares a step with. That height is an
expression in the dims, so the arena follows the actual sizes. Several orders are tried at sample sizes across the
ranges, and the one whose worst waste is least is kept.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tandem.compiler.dtypes import Array
from tandem.compiler.symbolic import (
    Monomial,
    Size,
    evaluate,
    from_terms,
    highest,
    lowest,
    maximum,
    sample_points,
    symbols,
    terms,
    total,
)

_ALTERNATIVES = 6
"""An offset is the largest of at most this many polynomials."""
_SEARCH_EFFORT = 60_000
"""Pieces dropped while looking for a better order. It bounds the planner's time on any graph."""


@dataclass(frozen=True)
class Piece:
    first: int
    last: int
    """It is alive in both of these steps, and in those between."""
    size: Size


@dataclass(frozen=True)
class Packing:
    offsets: tuple[Size, ...]
    size: Size
    peaks: tuple[Size, ...]
    """The largest of these is the most bytes alive in one step, which no packing can beat."""


def pack(pieces: Sequence[Piece]) -> Packing:
    if not pieces:
        return Packing((), 0, (0,))
    steps = max(piece.last for piece in pieces) + 1
    skyline: list[tuple[Size, ...]] = [(0,)] * steps
    offsets: list[Size] = [0] * len(pieces)
    for i in _best_order(pieces, steps):
        first, last, size = pieces[i].first, pieces[i].last, pieces[i].size
        floor = _bounded(_undominated(height for heights in set(skyline[first : last + 1]) for height in heights))
        offsets[i] = maximum(*floor)
        skyline[first : last + 1] = [tuple(height + size for height in floor)] * (last + 1 - first)
    top = _bounded(_undominated(height for heights in set(skyline) for height in heights))
    return Packing(tuple(offsets), maximum(*top), _undominated(_alive(pieces, steps)))


def _alive(pieces: Sequence[Piece], steps: int) -> Iterator[Size]:
    changes: list[list[Size]] = [[] for _ in range(steps + 1)]
    for piece in pieces:
        changes[piece.first].append(piece.size)
        changes[piece.last + 1].append(-piece.size)
    alive: Size = 0
    for change in changes[:steps]:
        alive += total(change)
        yield alive


def _undominated(sizes: Iterable[Size]) -> tuple[Size, ...]:
    """Those of the sizes that might be the largest."""
    kept: list[Size] = []
    for size in sorted(set(sizes), key=lambda size: (-highest(size), str(size))):
        if not any(lowest(other - size) >= 0 for other in kept):
            kept.append(size)
    return tuple(kept)


def _bounded(heights: tuple[Size, ...]) -> tuple[Size, ...]:
    """Replaces the least of too many heights by one polynomial that is above them all."""
    if len(heights) <= _ALTERNATIVES:
        return heights
    cover: dict[Monomial, int] = defaultdict(int)
    for height in heights[_ALTERNATIVES - 1 :]:
        for monomial, factor in terms(height):
            cover[monomial] = max(cover[monomial], factor)
    if any(lowest(from_terms([(monomial, 1)])) < 0 for monomial in cover):
        return heights
    return (*heights[: _ALTERNATIVES - 1], from_terms(cover.items()))


def _best_order(pieces: Sequence[Piece], steps: int) -> list[int]:
    points = sample_points(sorted(symbols(*(piece.size for piece in pieces)), key=lambda dim: dim.name))
    sampled = {size: [evaluate(size, point) for point in points] for size in {piece.size for piece in pieces}}
    sizes = np.array([sampled[piece.size] for piece in pieces], np.float64)
    spans = [slice(piece.first, piece.last + 1) for piece in pieces]
    alive = np.zeros((steps, len(points)))
    for span, size in zip(spans, sizes, strict=True):
        alive[span] += size
    least = np.maximum(alive.max(axis=0), 1)

    def waste(order: Sequence[int]) -> tuple[float, float]:
        """The worst ratio of arena to live bytes, then how much of the skyline stands above the bound."""
        skyline = np.zeros_like(alive)
        for i in order:
            skyline[spans[i]] = skyline[spans[i]].max(axis=0) + sizes[i]
        ratios = skyline / least
        return float(ratios.max()), float(np.maximum(ratios - 1, 0).sum())

    trials = max(_SEARCH_EFFORT // len(pieces), 4)
    best, best_waste = list(range(len(pieces))), (np.inf, np.inf)
    for _, order in zip(range(trials), _orders(pieces, sizes), strict=False):
        if (order_waste := waste(order)) < best_waste:
            best, best_waste = order, order_waste
        if best_waste[0] <= 1.01:
            break
    return best


def _orders(pieces: Sequence[Piece], sizes: Array) -> Iterator[list[int]]:
    """Orders worth trying. Pieces of one size and lifetime, as repeated layers have, are ranked alike."""
    kinds = [(piece.size, piece.last - piece.first) for piece in pieces]
    spans = np.array([span + 1 for _, span in kinds])
    starts = np.array([piece.first for piece in pieces])
    for point in (-1, 0):
        for priority in (sizes[:, point], sizes[:, point] * spans, spans):
            yield _by_height(pieces, sizes[:, point], np.lexsort((starts, -priority)))
    generator = random.Random(0)
    while True:
        rank = {kind: generator.random() for kind in dict.fromkeys(kinds)}
        size = sizes[:, generator.randrange(sizes.shape[1])]
        yield _by_height(pieces, size, np.lexsort((starts, np.array([rank[kind] for kind in kinds]))))


def _by_height(pieces: Sequence[Piece], sizes: Array, order: Array) -> list[int]:
    """Puts each piece in the lowest gap that holds it, at one sample size, and lists the pieces from the bottom up."""
    taken: dict[int, list[tuple[float, float]]] = defaultdict(list)
    heights = [0.0] * len(pieces)
    for i in order.tolist():
        steps, size, height = range(pieces[i].first, pieces[i].last + 1), float(sizes[i]), 0.0
        for bottom, top in sorted({extent for step in steps for extent in taken[step]}):
            if bottom - height >= size:
                break
            height = max(height, top)
        heights[i] = height
        for step in steps:
            taken[step].append((height, height + size))
    return sorted(range(len(pieces)), key=heights.__getitem__)
