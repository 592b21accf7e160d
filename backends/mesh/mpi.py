"""The other processes of a mesh, through mpi4py.

Every process takes the same *turns*: calls, and readings of sharded tensors. One that fails or exits tells the others
how many it completed, so that none waits for it in a later turn.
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
    from tandem.backends.cuda.nccl import Wire

Awaited = TypeVar("Awaited")

_FAREWELL, _BROADCAST = 32767, 32766
"""Tags. MPI promises no larger ones."""
_READING = "some processes make a call while others read a sharded tensor; all must save or read it together"
_CALLING = "the processes differ in a call's code, arguments, weights or seed; give each the same whole batch and seed"
_jobs: list[tuple[Any, "Job"]] = []


def job_of(comm: Any) -> "Job":
    if not (job := next((job for known, job in _jobs if known == comm), None)):
        _jobs.append((comm, job := Job(comm)))
    return job


class Job:
    def __init__(self, comm: Any) -> None:
        self._comm, self.rank, self.size = comm.Dup(), comm.Get_rank(), comm.Get_size()
        self.local_rank: int = self._comm.Split_type(MPI.COMM_TYPE_SHARED).Get_rank()
        """Among the processes on this machine."""
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._sends: list[Callable[[], bool]] = []
        self.wires: dict[object, Wire] = {}
        """NCCL's connections, which every program of the job shares."""
        self._turns, self._ended, self._lock = 0, "", Lock()
        self._gone: dict[int, tuple[int, str]] = {}
        atexit.register(self._exit)

    @contextmanager
    def turn(self, digest: int | None = None) -> Iterator[None]:
        """That of a call, with a digest of its inputs, or else of a reading."""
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
            if self.wires:
                from tandem.backends.cuda import nccl

                nccl.cut(self.wires.values())
            raise
        self._turns += 1

    def send(self, parcel: Array, rank: int, tag: int) -> None:
        self.follow(self._comm.Isend(parcel, rank, tag).Test)

    def follow(self, sent: Callable[[], bool]) -> None:
        """The turn does not end before this holds."""
        with self._lock:
            self._sends = [*(earlier for earlier in self._sends if not earlier()), sent]

    def expect(self, size: int, rank: int, tag: int, check: Callable[[], None]) -> Callable[[], Array]:
        request = self._comm.Irecv(parcel := np.empty(size, np.uint8), rank, tag)
        return partial(self.once, request.Test, check, parcel)

    def once(self, arrived: Callable[[], bool], check: Callable[[], None], parcel: Awaited) -> Awaited:
        self._wait(arrived, check)
        return parcel

    def broadcast(self, array: Array | None, root: int) -> Array:
        with self.turn():
            if array is not None:
                self._sends += (self._comm.isend(array, rank, _BROADCAST).Test for rank in self._others)
                return array
            self._wait(lambda: self._comm.Iprobe(root, _BROADCAST))
            return np.asarray(self._comm.recv(None, root, _BROADCAST))

    def _wait(self, done: Callable[[], object], check: Callable[[], object] = bool) -> None:
        while not done():
            check()
            with self._lock:
                while self._comm.Iprobe(MPI.ANY_SOURCE, _FAREWELL):
                    self._hear_farewell()
                for rank, (turns, why) in self._gone.items():
                    if turns <= self._turns:
                        raise DeviceError(f"process {rank} of the job {why}")
            time.sleep(0)

    def _hear_farewell(self) -> None:
        rank, *words = self._comm.recv(None, MPI.ANY_SOURCE, _FAREWELL)
        self._gone[rank] = tuple(words)

    def _leave(self, why: str) -> None:
        self._ended = why
        for rank in self._others:
            self._comm.send((self.rank, self._turns, why), rank, _FAREWELL)

    def _exit(self) -> None:
        if not self._ended and not MPI.Is_finalized():
            self._leave("has exited")
            while len(self._gone) < len(self._others):
                self._hear_farewell()
