"""What a file leaves unsaid of its dimensions: that two are always equal, or that one ends with a table of positions.

A guess is made once an import has failed without it. It narrows the inputs that a model takes, and changes no result.
"""

from collections.abc import Sequence
from itertools import combinations

from tandem.compiler.primitives import Input, Shape
from tandem.compiler.symbolic import Dim, Size
from tandem.operators.building import Ranges


class Guesses:
    def __init__(self, given: Ranges) -> None:
        self._given, self.ranges = given, dict(given)
        self._ends: dict[str, tuple[int, int]] = {}
        self.operands: Sequence[Shape] = ()
        """Of the latest node."""

    def note_slice(self, length: Size, end: object) -> None:
        if isinstance(end, Dim) and isinstance(length, int) and end.min < length < end.max:
            self._ends[end.name] = min((end.min, length), self._ends.get(end.name, (end.min, length)))

    def amend(self, inputs: Sequence[Input]) -> bool:
        """After a failure. False if nothing is left to try."""
        ends, self._ends = {name: x for name, x in self._ends.items() if name not in self._given}, {}
        self.ranges |= ends
        facing = (pair for a, b in combinations(self.operands, 2) for pair in zip(a[::-1], b[::-1], strict=False))
        leading = dict.fromkeys(op.type.shape[0] for op in inputs if op.type.shape)
        return bool(ends) or any(self._tie(*pair) for pair in (*facing, *combinations(leading, 2)))

    def _tie(self, one: Size, other: Size) -> bool:
        if not (isinstance(one, Dim) and isinstance(other, Dim)) or one == other:
            return False
        chief, follower = sorted(
            (one.name, other.name), key=lambda name: (name not in self._given, name not in self.ranges)
        )
        if follower in self._given or follower in self._given.values():
            return False
        self.ranges = {name: chief if x == follower else x for name, x in self.ranges.items()} | {follower: chief}
        return True
