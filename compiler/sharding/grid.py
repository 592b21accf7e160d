"""The devices of a mesh, numbered in row-major order and joined in a ring along each of its axes."""

import math
from dataclasses import dataclass

DATA, TENSOR, PIPELINE = PLANS = ("data", "tensor", "pipeline")
"""A mesh axis with one of these names is partitioned by the plan of that name."""


@dataclass(frozen=True)
class Grid:
    """A torus of devices. Link 2i of a device leads to the next along axis i, and link 2i + 1 to the previous one."""

    axes: tuple[tuple[str, int], ...]
    """Each axis has a name and a length, which is at least 2."""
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
        """Returns the rank at the other end of a link, which knows that link as `link ^ 1`."""
        axis, backward = divmod(link, 2)
        here = self.position(rank, axis)
        return rank + ((here + (-1 if backward else 1)) % self.axes[axis][1] - here) * self.stride(axis)

    def last_link(self, source: int, rank: int) -> int:
        """Returns the link by which a message from `source` arrives, having gone the shorter way round each ring."""
        axis = next(i for i in range(len(self.axes)) if self.position(source, i) != self.position(rank, i))
        length = self.axes[axis][1]
        return 2 * axis + (2 * ((self.position(rank, axis) - self.position(source, axis)) % length) <= length)

    def __str__(self) -> str:
        return " × ".join(f"{name} {length}" for name, length in self.axes) or "one device"
