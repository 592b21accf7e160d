"""Where the pieces of a program's input or output lie, and how a host cuts an array into them and puts it together."""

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
    split: Split | None
    """With none, each part is a copy."""
    parts: tuple[Tiling, ...]


Tiling: TypeAlias = int | Tiles
"""A number is the rank of the device that has a piece."""


@dataclass(frozen=True)
class Ports:
    """Each device takes and gives its pieces in the order of the whole program's inputs and outputs."""

    signature: Signature
    inputs: tuple[Tiling, ...]
    outputs: tuple[Tiling, ...]


def ranks_of(tiling: Tiling) -> list[int]:
    """Of each piece, in the order in which the functions below give and take them."""
    return [tiling] if isinstance(tiling, int) else [rank for part in tiling.parts for rank in ranks_of(part)]


def refined(tiling: Tiling, finer: Callable[[int], Tiling]) -> Tiling:
    if isinstance(tiling, int):
        return finer(tiling)
    return Tiles(tiling.split, tuple(refined(part, finer) for part in tiling.parts))


def cut(array: Array, tiling: Tiling, known: Known) -> Iterator[Array]:
    if isinstance(tiling, int):
        yield np.asarray(array, order="C")
        return
    for member, part in enumerate(tiling.parts):
        piece = array
        if split := tiling.split:
            start, share, outer = map(known, (split.start(member), split.share(member), split.outer))
            window = (*[slice(None)] * (split.axis + 1), slice(start, start + share))
            piece = _with_axes(array, split.axis, 1, outer, known(split.period))[window]
            piece = _with_axes(piece, split.axis, 2, outer * share)
        yield from cut(piece, part, known)


def assembled(pieces: Iterator[Callable[[], Array]], tiling: Tiling, known: Known) -> Callable[[], Array]:
    """Of copies, only the first is read."""
    if isinstance(tiling, int):
        return next(pieces)
    parts = [assembled(pieces, part, known) for part in tiling.parts]
    if not (split := tiling.split):
        return parts[0]

    def whole() -> Array:
        outer = known(split.outer)
        shares = [_with_axes(part(), split.axis, 1, outer, known(split.share(i))) for i, part in enumerate(parts)]
        return _with_axes(np.concatenate(shares, split.axis + 1), split.axis, 2, outer * known(split.period))

    return whole


def _with_axes(array: Array, axis: int, count: int, *sizes: int) -> Array:
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + count :])
