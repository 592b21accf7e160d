"""The transport between processes: NCCL from GPU to GPU, and otherwise MPI through the hosts."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from tandem.backends.protocol import AnyArray, Backend, to_host

if TYPE_CHECKING:
    from tandem.backends.cuda.nccl import Connection
    from tandem.backends.mesh.mpi import Job

_ANSWER = 16384
"""The offset of the tags for handshake replies, which go against a transport's direction."""


class Transport:
    """One end of one direction of a link between two processes.

    Opening it waits for the other end. That cannot deadlock, since all devices start their messages in the same order.
    """

    def __init__(
        self, job: "Job", backend: Backend, process: int, tag: int, sends: bool, check: Callable[[], None]
    ) -> None:
        self._job, self._process, self._tag = job, process, tag
        self._connection: Connection | None = None
        there, back = (tag, tag + _ANSWER) if sends else (tag + _ANSWER, tag)
        job.send(ours := np.frombuffer(_gpu_of(backend), np.uint8), process, there)
        theirs = job.expect(len(ours), process, back, check)()
        if ours.any() and theirs.any() and (ours != theirs).any():
            self._connection = self._connect(
                backend, (process, tag, sends, ours.tobytes(), theirs.tobytes()), sends, check
            )

    def _connect(self, device: Any, key: object, sends: bool, check: Callable[[], None]) -> "Connection":
        from tandem.backends.cuda import nccl

        job = self._job
        if key not in job.connections:
            if sends:
                job.send(unique_id := nccl.new_id(), self._process, self._tag)
            else:
                unique_id = job.expect(nccl.ID_BYTES, self._process, self._tag, check)()
            job.connections[key] = nccl.Connection(device, unique_id, int(not sends))
        return job.connections[key]

    def send(self, payload: Any) -> None:
        if self._connection:
            self._job.track_send(self._connection.send(payload).is_done)
        else:
            self._job.send(to_host(payload), self._process, self._tag)

    def expect(self, size: int, check: Callable[[], None]) -> Callable[[], AnyArray]:
        if not self._connection:
            return self._job.expect(size, self._process, self._tag, check)
        payload, end = self._connection.receive(size)
        return partial(self._job.wait_for, end.is_done, check, payload)


@runtime_checkable
class NcclDevice(Protocol):
    """A device that NCCL can connect."""

    def nccl_identity(self) -> str: ...


def _gpu_of(backend: Backend) -> bytes:
    """Returns a hash of the device's identity to NCCL, or zeros if NCCL cannot connect it."""
    return hashlib.sha256(backend.nccl_identity().encode()).digest() if isinstance(backend, NcclDevice) else bytes(32)
