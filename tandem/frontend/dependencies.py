"""Records the Python values that a trace depends on, and turns them into guards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from functools import cache, partial
from numbers import Number
from operator import getitem, methodcaller
from typing import Any, TypeVar

import numpy as np

from tandem.frontend.reachability import SelfReporting, Walk, ignore_key, users_code
from tandem.frontend.tensor import Tensor
from tandem.runtime.bytecode import SINKS, Item
from tandem.runtime.guards import MISSING, FailingGuard, Guard, Guards, attempt, same

Result = TypeVar("Result")

_active: ContextVar[tuple[Dependencies, ...]] = ContextVar("dependencies", default=())


class Dependencies:
    """The Python values that one trace of a function reads.

    The values are walked before the trace and again after it, which shows what the trace itself has changed. If it
    has changed any, a third walk leaves out counting and logging, which shows whether the graph may depend on them.
    """

    def __init__(self, function: Any, arguments: Mapping[str, Any]) -> None:
        self._before = Walk()
        self._visits: dict[tuple[Hashable, ...], Callable[[Walk], Any]] = {}
        self._ignored: dict[int, object] = {}
        self._written_first: dict[Hashable, object | None] = {}
        """For each watched attribute, its owner if the trace wrote it before reading it, and otherwise None."""
        self._add((self,), methodcaller("visit_call", function, arguments))

    def record(self, tracing: Callable[[], Result]) -> tuple[Result, Guards]:
        """Runs the trace. It has a context of its own, so no interrupt can leave the caller inside a trace."""

        def run() -> Result:
            _active.set((*_active.get(), self))
            return tracing()

        result = copy_context().run(run)
        after = self._walk()
        used = cache(lambda: self._walk(SINKS - after.functions).guards)
        return result, Guards(x for key in list(after.guards) for x in self._settled(key, after, used))

    def _walk(self, sinks: Collection[str] = ()) -> Walk:
        walk = Walk(self._ignored, sinks)
        for visit in list(self._visits.values()):
            visit(walk)
        return walk

    def replay(self) -> None:
        """Passes these dependencies to the traces that are running, which use this one's result."""
        for outer in _active.get():
            for key, visit in self._visits.items():
                outer._add(key, visit)

    def _add(self, key: tuple[Hashable, ...], visit: Callable[[Walk], Any]) -> None:
        if key not in self._visits and self._written_first.setdefault(key[:2], None) is None:
            self._visits[key] = visit
            visit(self._before)

    def _settled(self, key: Any, after: Walk, used: Callable[[], Collection[Hashable]]) -> Iterator[Guard]:
        old, new = self._before.guards.get(key), after.guards[key]
        if old is None or same(old.value, new.value) or old.holds() or _was_built(old, after.containers.get(key)):
            yield new
        elif key[1] is not None:
            by_trace = isinstance(key[1], Item) or key[1] in after.stores
            # To gain an attribute changes the size of `__dict__`, and each attribute that is read has its own guard.
            is_used = key in used() and not old.label.startswith("len(vars(")
            yield from _of_changed(old, new, by_trace=by_trace, is_used=is_used)
        elif readers := _item_readers(old, after.containers.get(key)):
            for item, (before, read) in readers.items():
                was, now = Guard(old.label, read, before), Guard(old.label, read, attempt(read))
                is_used = key in used() or (key[0], Item(item)) in used()
                yield from [now] if was.holds() else _of_changed(was, now, by_trace=True, is_used=is_used)
        elif key in used():
            yield from _of_changed(old, new, by_trace=True, is_used=True)


def _was_built(old: Guard, container: Any) -> bool:
    """Whether the trace filled an empty list with objects, such as layers, and not with numbers or tensors."""
    was_empty = old.value is MISSING or same(old.value, 0) or (type(old.value) is tuple and not old.value)
    if type(container) is not list or not was_empty:
        return False
    return not _is_traced(container) and not any(isinstance(item, Number | np.ndarray) for item in container)


def _of_changed(old: Guard, new: Guard, *, by_trace: bool, is_used: bool) -> Iterator[Guard]:
    """Yields the guard, if any, of a value that changed during the trace."""
    if _is_traced(new.value):
        # The next call traces again, and is an error if it reads this tensor, since the assignment happens only once.
        if not _is_traced(old.value):
            yield old
    elif is_used:
        yield new if _is_copy(old.value, new.value) else FailingGuard(new.label, new.read, new.value)
    elif old.value is None or old.value is MISSING or type(new.value) is bool:
        yield new  # It was made on first use, or is a mode that the function sets.
    elif not by_trace:
        yield old  # Another thread changed it, and the trace may have seen either value.
    # Anything else is the function's own count or log, which a guard would have traced again and again.


def _item_readers(old: Guard, container: Any) -> dict[Hashable, tuple[Any, Callable[[], Any]]]:
    """Returns the old value and a reader of each item of a dict, or of a list that has kept its length."""
    if isinstance(container, dict):
        half = len(old.value) // 2
        before = dict(zip(old.value[:half], old.value[half:], strict=True))
        keys = (*before, *dict.keys(container))
        return {key: (before.get(key, MISSING), partial(dict.get, container, key, MISSING)) for key in keys}
    if isinstance(container, list) and len(container) == len(old.value):
        return {i: (value, partial(getitem, container, i)) for i, value in enumerate(old.value)}
    return {}


def _is_copy(a: Any, b: Any) -> bool:
    """Whether two values are equal, as those are that a function makes anew in each trace."""
    if type(a) is type(b) is np.ndarray:
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    if type(a) is type(b) is dict:
        return _is_copy([*a.items()], [*b.items()])
    if type(a) is type(b) and type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_is_copy, a, b))
    return same(a, b)


def _is_traced(value: Any) -> bool:
    """Whether a value is a traced tensor, or a container of some."""
    if type(value) in (tuple, list, dict):
        return any(map(_is_traced, value.values() if type(value) is dict else value))
    return issubclass(type(value), Tensor) and value.is_traced


def depend_on(owner: object, label: str, read: Callable[[], Any]) -> None:
    """Guards the traces that are running, if any, on the value that `read` returns."""
    key = id(owner), Item(label)
    for dependencies in _active.get():
        dependencies._add(key, methodcaller("guard", key, label, read))


def ignore(value: Any) -> None:
    """Tells the running traces that a callback or an iterable is used while the program runs.

    Any other use that the function has for it is still guarded.
    """
    ignored = ignore_key(value)
    for dependencies in _active.get():
        dependencies._ignored[id(ignored)] = ignored


class Watched(SelfReporting):
    """An object whose attributes are guarded as a trace reads them."""

    def __getattribute__(self, name: str) -> Any:
        for dependencies in _active.get():
            if name != "__class__":
                reader = users_code(sys._getframe(1))
                dependencies._add((id(self), name, id(reader)), methodcaller("visit_attribute", self, name, reader))
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A trace does not depend on what it writes before reading. A flag is guarded, so that it is set again."""
        if type(value) is not bool:
            for dependencies in _active.get():
                dependencies._written_first.setdefault((id(self), name), self)
        super().__setattr__(name, value)
