"""The parts of a profile, and how each stands against the roofline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Roof(NamedTuple):
    """The most that a whole device does in a second."""

    nbytes: float
    operations: float


@dataclass(frozen=True)
class Part:
    """A kernel, or in a single kernel a stage or a barrier. Its figures are totals over all its runs."""

    layers: tuple[str, ...]
    """The model's names for what it computes, or the lines of a Python function. Any text."""
    kind: str
    """map, row, contraction, scatter or barrier."""
    shape: str
    blocks: range | None
    """Those that run it, in a single kernel."""
    start: float
    """Seconds from the start, if each part made all its runs at one go."""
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
        """The side of the roofline that it lies under."""
        return "memory" if self.nbytes * self.roof.operations >= self.operations * self.roof.nbytes else "compute"

    @property
    def efficiency(self) -> float:
        """The time that the roofline allows, over the time taken."""
        return self.rate(max(self.nbytes / self.roof.nbytes, self.operations / self.roof.operations))

    def rate(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0


def length(parts: Sequence[Part]) -> float:
    return max((part.start + part.seconds for part in parts), default=0.0)
