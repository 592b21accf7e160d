"""How parcels reach another process: from GPU to GPU through NCCL, and otherwise through the hosts and MPI."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tandem.backends.protocol import Backend, Stored, to_host

if TYPE_CHECKING:
    from tandem.backends.cuda.nccl import Wire
    from tandem.backends.mesh.mpi import Job

_ANSWER = 16384
"""Added to a tag, for what goes against a line's direction."""


class Transport:
    """One end of one direction of a link.

    To open it waits for the other end. That cannot deadlock, since all devices start their messages in one order.
    """

    def __init__(
        self, job: "Job", backend: Backend, process: int, tag: int, sends: bool, check: Callable[[], None]
    ) -> None:
        self._job, self._process, self._tag = job, process, tag
        self._wire: Wire | None = None
        there, back = (tag, tag + _ANSWER) if sends else (tag + _ANSWER, tag)
        job.send(ours := np.frombuffer(_gpu_of(backend), np.uint8), process, there)
        theirs = job.expect(len(ours), process, back, check)()
        if ours.any() and theirs.any() and (ours != theirs).any():
            self._wire = self._connect(backend, (process, tag, sends, ours.tobytes(), theirs.tobytes()), sends, check)

    def _connect(self, device: Any, key: object, sends: bool, check: Callable[[], None]) -> "Wire":
        from tandem.backends.cuda import nccl

        job = self._job
        if key not in job.wires:
            if sends:
                job.send(meeting := nccl.new_id(), self._process, self._tag)
            else:
                meeting = job.expect(nccl.ID_BYTES, self._process, self._tag, check)()
            job.wires[key] = nccl.Wire(device, meeting, int(not sends))
        return job.wires[key]

    def send(self, parcel: Any) -> None:
        if self._wire:
            self._job.follow(self._wire.send(parcel).passed)
        else:
            self._job.send(to_host(parcel), self._process, self._tag)

    def expect(self, size: int, check: Callable[[], None]) -> Callable[[], Stored]:
        if not self._wire:
            return self._job.expect(size, self._process, self._tag, check)
        parcel, end = self._wire.receive(size)
        return partial(self._job.once, end.passed, check, parcel)


def _gpu_of(backend: Any) -> bytes:
    """Zeros unless it is a CUDA device."""
    if not backend.name.startswith("cuda"):
        return bytes(32)
    from tandem.backends.cuda import nccl

    return hashlib.sha256(nccl.identity(backend).encode()).digest()
