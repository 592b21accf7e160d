"""A bounded cache of the compiled variants of one function, which warns once about repeated recompilation."""

import warnings
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tandem.errors import user_line

Variant = TypeVar("Variant")

LIMIT = 64
"""The number of variants that a function keeps. The least recently used one goes first."""
WARN_AT = 10
"""The compilation of one function at which the warning is given."""


class RecompileWarning(UserWarning):
    """One function has been compiled many times."""


class Variants(Generic[Variant]):
    """An LRU cache, in which a variant serves a call if its key is equal and its guards hold.

    The entries are an immutable tuple that is replaced whole, so threads and signal handlers need no lock.
    """

    def __init__(self, name: str, limit: int = LIMIT, per_key: int = LIMIT, verb: str = "compiled") -> None:
        self.name, self.limit, self.per_key, self.verb, self.compiles = name, limit, per_key, verb, 0
        self._entries: tuple[tuple[int, Hashable, Variant], ...] = ()
        self._warned = False

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, holds: Callable[[Variant], bool], key: Hashable = None) -> Variant | None:
        """Returns the most recently used variant under this key whose guards hold."""
        entries, wanted = self._entries, hash(key)
        for i, (hashed, other, variant) in enumerate(entries):
            if hashed == wanted and other == key and holds(variant):
                if i:
                    self._entries = (entries[i], *entries[:i], *entries[i + 1 :])
                return variant
        return None

    def add(self, variant: Variant, cause: Callable[[Variant], str], key: Hashable = None) -> Variant:
        """Keeps a newly compiled variant. `cause(previous)` says why the last one used did not serve, and the fix."""
        entries, wanted = self._entries, hash(key)
        same_key = [i for i, (hashed, other, _) in enumerate(entries) if hashed == wanted and other == key]
        kept = [entry for i, entry in enumerate(entries) if i not in same_key[self.per_key - 1 :]]
        self._entries = ((wanted, key, variant), *kept[: self.limit - 1])
        self.compiles += 1
        if self.compiles >= WARN_AT and entries and not self._warned:
            self._warned = True
            previous = entries[same_key[0] if same_key else 0][2]
            message = f"{self.name} has been {self.verb} {self.compiles} times, last because {cause(previous)}"
            warnings.warn(message + user_line(), RecompileWarning, stacklevel=2)
        return variant
