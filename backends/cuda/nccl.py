"""NCCL connections between the GPUs of two processes.

Each direction of a link has its own communicator and stream, so that a ring's messages overlap each other and the
kernels.
"""

import ctypes
import os
import socket
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from tandem.backends.cuda.nvrtc import checked
from tandem.backends.cuda.p2p import Event, PeerBuffer
from tandem.backends.cuda.runtime import CudaDevice
from tandem.compiler.ir.dtypes import Array
from tandem.errors import DeviceError

ID_BYTES, _UINT8 = 128, 1


class _Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_uint8 * ID_BYTES),)


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    except DynamicLibNotFoundError as error:
        raise DeviceError("GPUs in several processes need NCCL: install tandem-compiler[nccl]") from error
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.ncclSend.argtypes = library.ncclRecv.argtypes = pointer, ctypes.c_size_t, number, number, pointer, pointer
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        raise DeviceError(f"{name} failed: {_library().ncclGetErrorString(code).decode()}; NCCL_DEBUG=WARN says more")


def new_id() -> Array:
    """Returns a NCCL unique id, by which the two ends of a connection find each other."""
    call("ncclGetUniqueId", ctypes.byref(found := _Id()))
    return np.array(found.internal, np.uint8)


def identity(device: CudaDevice) -> str:
    """Returns the host and the bus of a GPU. NCCL refuses a connection whose two ends have the same ones.

    If NCCL is absent this fails, before the other end starts to wait.
    """
    _library()
    return f"{os.environ.get('NCCL_HOSTID') or socket.gethostname()} {device.bus}"


class Connection:
    """One end of a one-way connection."""

    def __init__(self, device: CudaDevice, unique_id: Array, end: int, ends: int = 2) -> None:
        """Waits for the other end to connect. The sender is end 0."""
        self._device, self._peer, self.comm = device, ends - 1 - end, ctypes.c_void_p()
        with device.current():
            call("ncclCommInitRank", ctypes.byref(self.comm), ends, _Id.from_buffer_copy(unique_id.tobytes()), end)
            self._stream = int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def send(self, payload: PeerBuffer) -> Event:
        return self._move("ncclSend", payload)

    def receive(self, size: int) -> tuple[PeerBuffer, Event]:
        with self._device.active():
            payload = PeerBuffer(self._device, self._device.allocate(max(size, 1)), size, self._device.stream.handle)
        return payload, self._move("ncclRecv", payload)

    def _move(self, name: str, payload: PeerBuffer) -> Event:
        with self._device.current():
            payload.ready.make_wait(self._stream)
            call(name, int(payload.buffer), payload.shape[0], _UINT8, self._peer, self.comm, self._stream)
            return Event(self._stream, payload)


def abort(connections: Iterable[Connection]) -> None:
    """Aborts the transfers in flight, which would keep the process from exiting."""
    library = _library()
    library.ncclGroupStart()  # In a group, no abort waits for another.
    for connection in connections:
        library.ncclCommAbort(connection.comm)
    library.ncclGroupEnd()
