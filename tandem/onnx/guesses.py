"""What a file leaves unsaid of its dimensions: that two are always equal, or that one ends with a table of positions.

A guess is made once an import has failed without it. It narrows the inputs that a model takes, and changes no result.
"""

from itertools import combinations, product

from tandem.compiler.symbolic import Dim, Size, symbols
from tandem.errors import ModelError, UnequalSizes, cause_of
from tandem.operators.building import Ranges


class Guesses:
    def __init__(self, given: Ranges) -> None:
        self._given, self.ranges = given, dict(given)
        self._ends: dict[Dim, int] = {}

    def note_slice(self, length: Size, end: object) -> None:
        if isinstance(end, Dim) and isinstance(length, int) and end.min < length < end.max:
            self._ends[end] = min(length, self._ends.get(end, length))

    def amend(self, error: ModelError) -> bool:
        """False if the error suggests nothing."""
        groups = cause.groups if (cause := cause_of(error, UnequalSizes)) else []
        pairs = [(_dims(a), _dims(b)) for group in groups for a, b in combinations(group, 2)]
        return any(self._shorten(dim) for a, b in pairs for dim in a if dim in b) or any(self._tie(*x) for x in pairs)

    def _shorten(self, dim: Dim) -> bool:
        if dim not in self._ends or dim.name in self._given:
            return False
        self.ranges[dim.name] = dim.min, self._ends[dim]
        return True

    def _tie(self, ours: list[Dim], theirs: list[Dim]) -> bool:
        """Of several that only one side has, those with the same range are likeliest to be one."""
        pairs = product((x for x in ours if x not in theirs), (x for x in theirs if x not in ours))
        for pair in sorted(pairs, key=lambda pair: pair[0].max != pair[1].max):
            chief, follower = sorted((x.name for x in pair), key=lambda x: (x not in self._given, x not in self.ranges))
            if follower not in self._given:
                self.ranges[follower] = chief
                return True
        return False


def _dims(size: Size) -> list[Dim]:
    return sorted((x for x in symbols(size) if isinstance(x, Dim)), key=str)
