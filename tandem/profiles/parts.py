"""The parts of a GPU's profile, and where each lies on the roofline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Roof(NamedTuple):
    """A device's roofline: its peak bytes and its peak operations in a second."""

    nbytes: float
    operations: float


@dataclass(frozen=True)
class Part:
    """A kernel, or a stage or a barrier of a megakernel. Its figures are totals over all its runs."""

    layers: tuple[str, ...]
    """The model's names for what the part computes, or the lines of a Python function. They are any text."""
    kind: str
    """The kernel's family, or "barrier"."""
    shape: str
    blocks: range | None
    """The thread blocks that run the part, in a megakernel."""
    start: float
    """The seconds from the start of the call, as if each part made all its runs in a row."""
    seconds: float
    runs: int
    nbytes: int
    operations: int
    roof: Roof

    @property
    def name(self) -> str:
        return self.layers[-1] if self.layers else self.kind

    @property
    def limit(self) -> str:
        """Whether the roofline makes the part memory-bound or compute-bound."""
        return "memory" if self.nbytes * self.roof.operations >= self.operations * self.roof.nbytes else "compute"

    @property
    def efficiency(self) -> float:
        """The least time that the roofline allows, divided by the time taken."""
        return self.rate(max(self.nbytes / self.roof.nbytes, self.operations / self.roof.operations))

    def rate(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0


def length(parts: Sequence[Part]) -> float:
    return max((part.start + part.seconds for part in parts), default=0.0)
