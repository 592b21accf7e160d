"""One direction of a link between the GPUs of two processes, through NCCL.

Each has a communicator and a stream to itself, so that a ring's messages travel at once, beside the kernels.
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
    """What the two ends of a wire find each other by."""
    call("ncclGetUniqueId", ctypes.byref(found := _Id()))
    return np.array(found.internal, np.uint8)


def identity(device: CudaDevice) -> str:
    """NCCL refuses two ends with the same one. Where it is absent this fails, before the other end waits for it."""
    _library()
    return f"{os.environ.get('NCCL_HOSTID') or socket.gethostname()} {device.bus}"


class Wire:
    def __init__(self, device: CudaDevice, meeting: Array, end: int, ends: int = 2) -> None:
        """The sender is end 0. It waits for the other end to do likewise."""
        self._device, self._peer, self.comm = device, ends - 1 - end, ctypes.c_void_p()
        with device.current():
            call("ncclCommInitRank", ctypes.byref(self.comm), ends, _Id.from_buffer_copy(meeting.tobytes()), end)
            self._stream = int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def send(self, parcel: PeerBuffer) -> Event:
        return self._move("ncclSend", parcel)

    def receive(self, size: int) -> tuple[PeerBuffer, Event]:
        with self._device.active():
            parcel = PeerBuffer(self._device, self._device.allocate(max(size, 1)), size, self._device.stream.handle)
        return parcel, self._move("ncclRecv", parcel)

    def _move(self, name: str, parcel: PeerBuffer) -> Event:
        with self._device.current():
            parcel.ready.hold_up(self._stream)
            call(name, int(parcel.buffer), parcel.shape[0], _UINT8, self._peer, self.comm, self._stream)
            return Event(self._stream, parcel)


def cut(wires: Iterable[Wire]) -> None:
    """Ends what is under way, which would keep the process from exiting. In a group, so that none waits for another."""
    library = _library()
    library.ncclGroupStart()
    for wire in wires:
        library.ncclCommAbort(wire.comm)
    library.ncclGroupEnd()
