"""Cleanup that runs when an object is dropped, and that no signal can interrupt."""

from collections.abc import Callable


class Finalizer:
    """Calls a built-in function, such as a list's `pop`, when its last reference is dropped.

    A `__del__` method written in Python would not do for objects that are dropped at every call. Python may run a
    signal handler in it, and discards whatever that raises, so Ctrl-C would sometimes be lost.
    """

    __slots__ = ("__del__",)

    def __init__(self, cleanup: Callable[[], object]) -> None:
        self.__del__ = cleanup
