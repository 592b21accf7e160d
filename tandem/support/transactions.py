"""Transactions, which make the state changes of a call atomic under threads and signal handlers.

A transaction takes write locks on what it will change, reads its inputs under `STATE_LOCK`, and ends with one `commit`.

A commit is a single step, so an exception from a signal handler lands before it or after it. Buffer donation is not:
once a kernel has overwritten a weight, the call must reach its commit. Python has no way to hold signals off for a
stretch of code. `pthread_sigmask` only moves them to another thread, and their handlers still run on the main one. To
swap the handlers is global, and misses any that is installed meanwhile. So such work goes through `uninterrupted`,
which runs it on a thread where Python runs no handler.
"""

from __future__ import annotations

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from itertools import starmap
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from tandem.errors import ProgramError

Result = TypeVar("Result")
Change: TypeAlias = tuple[object, str, object]
"""An object, the name of one of its attributes, and the attribute's new value."""

STATE_LOCK = threading.RLock()
"""The lock on all tensors' values. No commit happens while another thread holds it."""
serving: contextvars.ContextVar[frozenset[object]] = contextvars.ContextVar("serving", default=frozenset())
"""The feeders and receivers that this thread works for. The calls that use them may be waiting for it."""

_WORKER = "tandem-commit"
_open: list[Transaction] = []


def commit(changes: Sequence[Change]) -> None:
    """Sets all the attributes in one loop in C, where Python runs no signal handler."""
    with STATE_LOCK:
        replaced = [getattr(owner, name) for owner, name, _ in changes]  # Freeing them in the loop could run Python.
        deque(starmap(object.__setattr__, changes), maxlen=0)
    del replaced


class Transaction:
    """Runs a function once no other transaction may change what it reads or writes. The first to ask goes first.

    `writes=None` stands for all state. Other transactions of the same thread may nest inside one that is `reentrant`.
    """

    def __init__(
        self, writes: Iterable[object] | None, reads: Iterable[object] = (), *, reentrant: bool = True
    ) -> None:
        self._writes, self._reads = None if writes is None else frozenset(writes), reads
        self._reentrant, self._admitted = reentrant, False
        thread = threading.current_thread()
        self._thread = threading.main_thread() if thread.name == _WORKER else thread
        self.lock = threading.Lock()
        """The transaction is open while this lock is held, so no interrupt can leave it open."""

    def run(self, function: Callable[[], Result]) -> Result:
        with self.lock:
            try:
                self.begin()
                return function()
            finally:
                self._writes, self._reads = frozenset(), ()  # It stays listed until the next one begins.

    def begin(self) -> None:
        """Waits for this transaction's turn. The caller holds `lock`."""
        with STATE_LOCK:
            _open[:] = [*(other for other in _open if other.lock.locked()), self]
        while blocker := self._blocker():
            with blocker.lock:
                pass

    def _blocker(self) -> Transaction | None:
        """Returns a transaction to wait for, or else admits this one."""
        with STATE_LOCK:
            others = [x for x in _open if x is not self and x.lock.locked()]
            # Whoever is queued may be waiting for the transaction that this one is nested in or serves.
            queues = not serving.get() and all(x._thread is not self._thread for x in others)
            for other in others:
                ahead = other._admitted or (queues and _open.index(other) < _open.index(self))
                if not ahead or not self._conflicts_with(other):
                    continue
                if other._is_served_here():
                    raise ProgramError(_IN_CALLBACK)
                if other._thread is not self._thread:
                    return other
                if not other._reentrant:
                    raise ProgramError(
                        "a signal handler cannot change tensors that the interrupted call is using; "
                        "set a flag or raise there, and change them after the call"
                    )
            self._admitted = True
            return None

    def _conflicts_with(self, other: Transaction) -> bool:
        if self._writes is None or other._writes is None:
            return True
        return not (other._writes.isdisjoint(self._writes) and other._writes.isdisjoint(self._reads))

    def _is_served_here(self) -> bool:
        return self._admitted and self.lock.locked() and not serving.get().isdisjoint(self._writes or ())


_IN_CALLBACK = (
    "a receiver or a feeder uses state that the running call changes, which has no new value until the call returns; "
    "pass the receiver what it needs, as in receiver(model.state_dict(), td.random.state_dict()), "
    "and let a feeder draw from a NumPy generator"
)


def check_readable(state: Collection[object]) -> None:
    """Raises if a feeder or a receiver reads state that its running call is about to replace."""
    if serving.get() and any(x._is_served_here() and not (x._writes or set()).isdisjoint(state) for x in tuple(_open)):
        raise ProgramError(_IN_CALLBACK)


def uninterrupted(function: Callable[[], Result]) -> Result:
    """Runs a function under `STATE_LOCK`, to its end or not at all.

    Python runs signal handlers only on the main thread, so that thread hands the function to a worker.
    """
    # A signal handler may have interrupted its thread under the lock, which the worker would then wait for in vain.
    if threading.current_thread() is not threading.main_thread() or STATE_LOCK._is_owned():  # type: ignore[attr-defined]
        with STATE_LOCK:
            return function()
    job = _Job(function)
    try:
        _jobs().put(job)
        job.done.acquire()
    except BaseException:
        job.cancelled = True
        with STATE_LOCK:  # A job that has started holds it to the end.
            raise
    return job.result()


class _Job(Generic[Result]):
    def __init__(self, function: Callable[[], Result]) -> None:
        self._function, self._context = function, contextvars.copy_context()
        self._error: BaseException | None = None
        self.cancelled, self.done = False, threading.Lock()
        self.done.acquire()

    def run(self) -> None:
        try:
            with STATE_LOCK:
                if not self.cancelled:
                    self._result = self._context.run(self._function)
        except BaseException as error:
            self._error = error
        self.done.release()

    def result(self) -> Result:
        if self._error is not None:
            raise self._error
        return self._result


@cache
def _jobs() -> SimpleQueue[_Job[Any]]:
    """Starts the worker, and returns its queue.

    An executor's locks are not safe to interrupt, and it stops before atexit.
    """
    jobs: SimpleQueue[_Job[Any]] = SimpleQueue()

    def work() -> None:
        while True:
            jobs.get().run()

    threading.Thread(target=work, name=_WORKER, daemon=True).start()
    return jobs


os.register_at_fork(after_in_child=_jobs.cache_clear)
