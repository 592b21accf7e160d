"""Splits the weights or the arena into several buffers, for a device that limits the size of one allocation."""

from collections.abc import Callable, Sequence

from tandem.compiler.ir.steps import MemorySpace, Step, walk
from tandem.compiler.ir.symbolic import Size

_PADDING = 256
"""A kernel may load whole vectors past a tensor's end, up to the next multiple of so many bytes."""


def split_space(
    steps: Sequence[Step], space: MemorySpace, nbytes: int, largest: int | None, known: Callable[[Size], int]
) -> tuple[range, ...]:
    """Returns the byte range of each buffer. A tensor lies in the last range that starts at or before it.

    No tensor is cut, so a range is longer than `largest` only if one tensor is. Ranges of the arena may overlap, where
    tensors with different lifetimes share addresses. Those simply stop sharing.
    """
    if largest is None or nbytes <= largest:
        return (range(nbytes),)
    ends: dict[int, int] = {}
    for place in (place for step in walk(steps) for place in step.places if place.space is space):
        start, size = known(place.offset), known(place.nbytes)
        ends[start] = max(ends.get(start, 0), start + size + -size % _PADDING)
    ranges: list[range] = []
    for start, end in sorted(ends.items()):
        if ranges and end - ranges[-1].start <= largest:
            ranges[-1] = range(ranges[-1].start, max(ranges[-1].stop, end))
        else:
            ranges.append(range(start, end))
    return tuple(ranges) or (range(nbytes),)  # A megakernel's steps name no buffer slices.
