"""Guards: cheap checks that the Python values which a trace read are still the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter, call, is_
from typing import Any

import numpy as np

from tandem.compiler.ir.dtypes import Array

MISSING = object()
"""The value of an attribute, item or variable that does not exist."""


def same(a: Any, b: Any) -> bool:
    """Whether two values give the same trace. Numbers and strings count by their bits, and objects by identity."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
    if issubclass(type(a), float | complex | np.generic):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return type(a) in (int, str, bytes, range) and bool(a == b)


def attempt(read: Callable[[], Any]) -> Any:
    """Returns what a reader gives, or MISSING if it fails, as for an empty cell or a list that has shrunk."""
    try:
        return read()
    except Exception:
        return MISSING


@dataclass
class Guard:
    """Checks that a reader still gives `value`. `label` names the value in a warning."""

    label: str
    read: Callable[[], Any]
    value: Any

    def holds(self) -> bool:
        return same(attempt(self.read), self.value)


class ArrayGuard(Guard):
    """Checks every byte of an array, since NumPy keeps no version and any view can write to it."""

    def __init__(self, label: str, read: Callable[[], Array]) -> None:
        array = read()
        super().__init__(label, read, (array.shape, array.dtype, array.tobytes()))

    def holds(self) -> bool:
        array, (shape, dtype, data) = self.read(), self.value
        if array.shape != shape or array.dtype != dtype:
            return False
        return bool(data.startswith(array.ravel().view(np.uint8)))  # A memcmp, with no copy of a contiguous array.


class FailingGuard(Guard):
    """A guard that never holds. The trace changed a value that it uses, so only another trace can change it again."""

    def holds(self) -> bool:
        return False


class Guards:
    """The guards of one trace. Most compare one object's identity, and all of those are checked in one loop in C."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._simple, self._others = list[Guard](), list[Guard]()
        for guard in guards:
            is_simple = type(guard) is Guard and attempt(guard.read) is guard.value
            (self._simple if is_simple else self._others).append(guard)
        self._readers = [x.read for x in self._simple]

    def hold(self) -> bool:
        return next(self.failures(), None) is None

    def failures(self) -> Iterator[Guard]:
        try:
            identical = all(map(is_, map(call, self._readers), map(attrgetter("value"), self._simple)))
        except Exception:
            identical = False
        for guard in self._others if identical else (*self._simple, *self._others):
            if not guard.holds():
                yield guard
