"""Tilings: which rank has which shard of a program's input or output, and how a host shards and reassembles it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.primitives import Known
from tandem.compiler.ir.signature import Signature
from tandem.compiler.sharding.placements import Split


@dataclass(frozen=True)
class Tiles:
    """One level of a tiling, along one mesh axis."""

    split: Split | None
    """None means that the parts are replicas."""
    parts: tuple[Tiling, ...]


Tiling: TypeAlias = int | Tiles
"""An integer is the rank that has the piece."""


@dataclass(frozen=True)
class Ports:
    """The tilings of a program's inputs and outputs. Each rank takes and gives its pieces in their order."""

    signature: Signature
    inputs: tuple[Tiling, ...]
    outputs: tuple[Tiling, ...]


def ranks_of(tiling: Tiling) -> list[int]:
    """Returns the rank of each piece, in the order in which `cut` gives them and `assembled` takes them."""
    return [tiling] if isinstance(tiling, int) else [rank for part in tiling.parts for rank in ranks_of(part)]


def refined(tiling: Tiling, finer: Callable[[int], Tiling]) -> Tiling:
    """Replaces each rank of a tiling by a tiling along one more mesh axis."""
    if isinstance(tiling, int):
        return finer(tiling)
    return Tiles(tiling.split, tuple(refined(part, finer) for part in tiling.parts))


def cut(array: Array, tiling: Tiling, known: Known) -> Iterator[Array]:
    """Yields the pieces of an array."""
    if isinstance(tiling, int):
        yield np.asarray(array, order="C")
        return
    for shard, part in enumerate(tiling.parts):
        piece = array
        if split := tiling.split:
            start, length, outer = map(known, (split.start(shard), split.length(shard), split.outer))
            window = (*[slice(None)] * (split.axis + 1), slice(start, start + length))
            piece = _with_axes(array, split.axis, 1, outer, known(split.period))[window]
            piece = _with_axes(piece, split.axis, 2, outer * length)
        yield from cut(piece, part, known)


def assembled(pieces: Iterator[Callable[[], Array]], tiling: Tiling, known: Known) -> Callable[[], Array]:
    """Returns a function that reassembles an array from its pieces. Of replicas, it reads only the first."""
    if isinstance(tiling, int):
        return next(pieces)
    parts = [assembled(pieces, part, known) for part in tiling.parts]
    if not (split := tiling.split):
        return parts[0]

    def whole() -> Array:
        outer = known(split.outer)
        shards = [_with_axes(part(), split.axis, 1, outer, known(split.length(i))) for i, part in enumerate(parts)]
        return _with_axes(np.concatenate(shards, split.axis + 1), split.axis, 2, outer * known(split.period))

    return whole


def _with_axes(array: Array, axis: int, count: int, *sizes: int) -> Array:
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + count :])
