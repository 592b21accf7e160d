"""Gives every cycle one cause: the first unit that works in it, or else latency, a link or the sequencer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.isa.registers import CAUSES, WORKERS
from tandem.sim.timing import Issue

_LINKS = len(WORKERS)


class Causes:
    """It keeps only the instructions that are still in progress, so a run may be any length."""

    def __init__(self) -> None:
        self.settled = 0
        self._totals = np.zeros(len(CAUSES) + 1, np.int64)
        self._open = np.zeros((0, 4), np.int64)

    def add(self, issues: Sequence[Issue]) -> None:
        if issues:
            units, _, starts, retires, _, frees = zip(*issues, strict=True)
            self._open = np.vstack([self._open, np.transpose([list(bytes(units)), starts, frees, retires])])

    def hold(self, spans: Sequence[tuple[int, int]]) -> None:
        """In these the links held up the sequencer."""
        if spans:
            self._open = np.vstack([self._open, *([_LINKS, first, first, end] for first, end in spans)])

    def until(self, times: Sequence[int]) -> NDArray[Any]:
        """For each time, the cycles of each cause before it, with those of the links last.

        All that starts before the times must have been added.
        """
        (units, starts, frees, retires), ends = self._open.T, np.array(times, np.int64)
        working = (np.isin(units, WORKERS[: i + 1]) for i in range(len(WORKERS)))
        spans = [(starts[chosen], frees[chosen]) for chosen in working]
        spans += [(starts[units != _LINKS], retires[units != _LINKS]), (starts, retires)]
        covered = [_covered(np.maximum(first, self.settled), last, ends) for first, last in spans]
        *others, links, sequencer = np.diff([*covered, ends - self.settled], axis=0, prepend=0)
        return np.asarray(self._totals + np.transpose([*others, sequencer, links]))

    def settle(self, time: int) -> None:
        """Nothing earlier will be asked for."""
        self._totals, self.settled = self.until([time])[0], time
        self._open = self._open[self._open[:, -1] > time]


def _covered(starts: NDArray[Any], ends: NDArray[Any], times: NDArray[Any]) -> NDArray[Any]:
    """How many cycles before each time lie in some span."""
    order = np.argsort(starts)
    starts = np.append(0, starts[order])
    reach = np.maximum.accumulate(np.maximum(np.append(0, ends[order]), starts))
    fresh = np.cumsum(reach - np.maximum(starts, np.append(0, reach[:-1])))
    last = np.searchsorted(starts, times, "right") - 1
    return np.asarray(fresh[last] - np.maximum(reach[last] - times, 0))
