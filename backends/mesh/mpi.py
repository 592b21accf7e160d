"""Runs a mesh across processes, through mpi4py.

Every process enters the same collective operations in the same order: calls, and reads of sharded tensors. A process
that fails or exits tells the others how many it has completed, so that none waits for it in a later one.
"""

import atexit
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from tandem.compiler.ir.dtypes import Array
from tandem.errors import DeviceError

if TYPE_CHECKING:
    from tandem.backends.cuda.nccl import Connection

Awaited = TypeVar("Awaited")

_EXIT, _BROADCAST = 32767, 32766
"""Message tags. MPI guarantees no larger ones."""
_READING = "some processes make a call while others read a sharded tensor; all must save or read it together"
_CALLING = "the processes differ in a call's code, arguments, weights or seed; give each the same whole batch and seed"
_jobs: list[tuple[Any, "Job"]] = []


def job_of(comm: Any) -> "Job":
    """Returns the one `Job` of a communicator."""
    if not (job := next((job for known, job in _jobs if known == comm), None)):
        _jobs.append((comm, job := Job(comm)))
    return job


class Job:
    """This process's connection to the other processes of a mesh."""

    def __init__(self, comm: Any) -> None:
        self._comm, self.rank, self.size = comm.Dup(), comm.Get_rank(), comm.Get_size()
        self.local_rank: int = self._comm.Split_type(MPI.COMM_TYPE_SHARED).Get_rank()
        """This process's rank among those on its machine."""
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._sends: list[Callable[[], bool]] = []
        self.connections: dict[object, Connection] = {}
        """NCCL's connections, which every program of the job shares."""
        self._completed, self._ended, self._lock = 0, "", Lock()
        self._gone: dict[int, tuple[int, str]] = {}
        atexit.register(self._exit)

    @contextmanager
    def collective(self, digest: int | None = None) -> Iterator[None]:
        """Encloses a collective operation, which is a call if it has the digest of its inputs, and otherwise a read."""
        if self._ended:
            raise DeviceError(f"the job is over, since this process {self._ended}")
        try:
            own, every = np.array([-1 if digest is None else digest]), np.empty(self.size, np.int64)
            self._wait(self._comm.Iallgather(own, every).Test)
            if (every != own).any():
                raise DeviceError(_READING if -1 in every else _CALLING)
            yield
            while self._sends:
                self._wait(self._sends.pop())
        except BaseException as error:
            self._leave(f"failed: {str(error) or type(error).__name__}")
            set_abort_status(1)  # Messages are under way that nothing will take.
            if self.connections:
                from tandem.backends.cuda import nccl

                nccl.abort(self.connections.values())
            raise
        self._completed += 1

    def send(self, payload: Array, rank: int, tag: int) -> None:
        self.track_send(self._comm.Isend(payload, rank, tag).Test)

    def track_send(self, sent: Callable[[], bool]) -> None:
        """Keeps the current collective operation from ending until `sent` returns true."""
        with self._lock:
            self._sends = [*(earlier for earlier in self._sends if not earlier()), sent]

    def expect(self, size: int, rank: int, tag: int, check: Callable[[], None]) -> Callable[[], Array]:
        request = self._comm.Irecv(payload := np.empty(size, np.uint8), rank, tag)
        return partial(self.wait_for, request.Test, check, payload)

    def wait_for(self, arrived: Callable[[], bool], check: Callable[[], None], payload: Awaited) -> Awaited:
        """Returns the payload once it has arrived. `check` is called meanwhile, and may raise."""
        self._wait(arrived, check)
        return payload

    def broadcast(self, array: Array | None, root: int) -> Array:
        with self.collective():
            if array is not None:
                self._sends += (self._comm.isend(array, rank, _BROADCAST).Test for rank in self._others)
                return array
            self._wait(lambda: self._comm.Iprobe(root, _BROADCAST))
            return np.asarray(self._comm.recv(None, root, _BROADCAST))

    def _wait(self, done: Callable[[], object], check: Callable[[], object] = bool) -> None:
        while not done():
            check()
            with self._lock:
                while self._comm.Iprobe(MPI.ANY_SOURCE, _EXIT):
                    self._receive_exit()
                for rank, (completed, why) in self._gone.items():
                    if completed <= self._completed:
                        raise DeviceError(f"process {rank} of the job {why}")
            time.sleep(0)

    def _receive_exit(self) -> None:
        rank, *words = self._comm.recv(None, MPI.ANY_SOURCE, _EXIT)
        self._gone[rank] = tuple(words)

    def _leave(self, why: str) -> None:
        self._ended = why
        for rank in self._others:
            self._comm.send((self.rank, self._completed, why), rank, _EXIT)

    def _exit(self) -> None:
        if not self._ended and not MPI.Is_finalized():
            self._leave("has exited")
            while len(self._gone) < len(self._others):
                self._receive_exit()
