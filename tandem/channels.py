"""The host's end of a running program's feeders and receivers."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self, cast

from tandem.backends.protocol import Host
from tandem.compiler.dtypes import Array

_BACKLOG = 64
"""A program that is this many values ahead of its receivers waits for them."""


class Supply(Protocol):
    """The end of a channel that feeds."""

    def __call__(self) -> Sequence[Array]: ...

    def peek(self, ahead: int, wait: bool) -> Sequence[Array] | None: ...

    def skip(self) -> None: ...


class Channels(Host):
    """For one run. Receivers are called in order on one other thread, and the run does not end before that."""

    def __init__(self, ends: Sequence[Callable[..., Any]]) -> None:
        self._ends, self._failed = ends, False
        self._pending: deque[Future[None]] = deque()
        self._worker: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """A receiver's exception is the earlier one, so it is the one that the caller gets."""
        if self._worker:
            self._worker.shutdown(cancel_futures=kind is KeyboardInterrupt)
            if kind is not KeyboardInterrupt:
                self.poll()

    def feed(self, channel: int) -> Sequence[Array]:
        self.poll()
        arrays: Sequence[Array] = self._ends[channel]()
        return arrays

    def peek(self, channel: int, ahead: int, wait: bool) -> Sequence[Array] | None:
        self.poll()
        return cast(Supply, self._ends[channel]).peek(ahead, wait)

    def skip(self, channel: int) -> None:
        cast(Supply, self._ends[channel]).skip()

    def receive(self, channel: int, arrays: Sequence[Array]) -> None:
        self._worker = self._worker or ThreadPoolExecutor(1, "tandem-receiver")
        self._pending.append(self._worker.submit(self._deliver, channel, arrays))
        self.poll()

    def _deliver(self, channel: int, arrays: Sequence[Array]) -> None:
        if not self._failed:
            self._failed = True
            self._ends[channel](arrays)
            self._failed = False

    def poll(self) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) > _BACKLOG):
            self._pending.popleft().result()
