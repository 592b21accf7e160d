"""The host's end of a running program's infeed and outfeed channels."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar, cast

from tandem.backends.protocol import Host
from tandem.compiler.ir.dtypes import Array
from tandem.support.transactions import serving

Result = TypeVar("Result")

_BACKLOG = 64
"""A program that is this many values ahead of its receivers waits for them."""


class InfeedSource(ABC):
    """The host's end of an infeed channel."""

    @property
    @abstractmethod
    def token(self) -> object:
        """The object that a transaction locks in order to read the feeder."""

    @abstractmethod
    def rewinder(self, run: "Channels") -> Callable[[], None]:
        """Notes that a run starts, and returns a function that takes the feeder back to here, if it can go back."""

    @abstractmethod
    def __call__(self) -> Sequence[Array]: ...

    @abstractmethod
    def peek(self, ahead: int, wait: bool) -> Sequence[Array] | None: ...

    @abstractmethod
    def skip(self) -> None: ...


class Channels(Host):
    """The `Host` of one run. Receivers are called in order on one other thread, and the run waits for them to end."""

    def __init__(self, ends: Sequence[Callable[..., Any]]) -> None:
        self.ends, self._failed = ends, False
        self._pending: deque[Future[None]] = deque()
        self._worker: ThreadPoolExecutor | None = None
        self._receivers, self._serving = object(), serving.get()
        self.settled = False
        """Whether the run has committed or failed."""

    @property
    def tokens(self) -> list[object]:
        """The objects that the run's transaction locks: one for the receivers, and one for each feeder."""
        return [self._receivers, *(end.token for end in self.ends if isinstance(end, InfeedSource))]

    def rewinding(self, call: Callable[[], Result]) -> Result:
        """Makes a call. If Ctrl-C or an exit stops it before its commit, data loaders go back to where they were."""
        rewinders = [end.rewinder(self) for end in self.ends if isinstance(end, InfeedSource)]
        try:
            return call()
        except (KeyboardInterrupt, SystemExit):
            if not self.settled:
                for rewind in rewinders:
                    rewind()
            raise
        finally:
            self.settled = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Waits for the receivers. If one has raised, the caller gets that exception, since it was the earlier."""
        if self._worker:
            self._worker.shutdown(cancel_futures=kind is KeyboardInterrupt)
            if kind is not KeyboardInterrupt:
                self.poll()

    def infeed(self, channel: int) -> Sequence[Array]:
        self.poll()
        arrays: Sequence[Array] = self.ends[channel]()
        return arrays

    def peek(self, channel: int, ahead: int, wait: bool) -> Sequence[Array] | None:
        self.poll()
        return cast(InfeedSource, self.ends[channel]).peek(ahead, wait)

    def skip(self, channel: int) -> None:
        cast(InfeedSource, self.ends[channel]).skip()

    def outfeed(self, channel: int, arrays: Sequence[Array]) -> None:
        self._worker = self._worker or ThreadPoolExecutor(1, "tandem-receiver")
        self._pending.append(self._worker.submit(self._deliver, channel, arrays))
        self.poll()

    def _deliver(self, channel: int, arrays: Sequence[Array]) -> None:
        if not self._failed:
            self._failed = True
            serving.set(self._serving | {self._receivers})
            self.ends[channel](arrays)
            self._failed = False

    def poll(self) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) > _BACKLOG):
            self._pending.popleft().result()
