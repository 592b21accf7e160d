"""The devices of a mesh, numbered in row-major order and joined in a ring along each of its axes."""

import math
from dataclasses import dataclass

DATA, TENSOR, PIPELINE = PLANS = ("data", "tensor", "pipeline")
"""An axis with one of these names brings its plan."""


@dataclass(frozen=True)
class Grid:
    """Link 2i of a device leads to the next along axis i, and link 2i + 1 to the one before."""

    axes: tuple[tuple[str, int], ...]
    """The name and the length of each. None has only one device."""
    micro_batches: int = 1

    @property
    def size(self) -> int:
        return math.prod(length for _, length in self.axes)

    @property
    def links(self) -> int:
        return 2 * len(self.axes)

    def stride(self, axis: int) -> int:
        return math.prod(length for _, length in self.axes[axis + 1 :])

    def position(self, rank: int, axis: int) -> int:
        return rank // self.stride(axis) % self.axes[axis][1]

    def neighbour(self, rank: int, link: int) -> int:
        """It knows the link as `link ^ 1`."""
        axis, backward = divmod(link, 2)
        here = self.position(rank, axis)
        return rank + ((here + (-1 if backward else 1)) % self.axes[axis][1] - here) * self.stride(axis)

    def last_link(self, source: int, rank: int) -> int:
        """The one by which a message from `source` arrives, having gone the shorter way round each ring."""
        axis = next(i for i in range(len(self.axes)) if self.position(source, i) != self.position(rank, i))
        length = self.axes[axis][1]
        return 2 * axis + (2 * ((self.position(rank, axis) - self.position(source, axis)) % length) <= length)

    def __str__(self) -> str:
        return " × ".join(f"{name} {length}" for name, length in self.axes) or "one device"
