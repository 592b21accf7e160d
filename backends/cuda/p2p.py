"""Peer-to-peer (P2P) buffers, which carry a mesh's messages from GPU to GPU without a copy on the host."""

import weakref
from typing import Any

from cuda.bindings import driver

from tandem.backends.cuda.nvrtc import checked
from tandem.backends.gpu.runtime import Buffer, Device, DeviceBuffer
from tandem.compiler.ir import dtypes


class Event:
    """A CUDA event, recorded on a stream. It keeps alive the objects that the work before it uses."""

    def __init__(self, stream: Any, *uses: object) -> None:
        self._event, self._uses = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)), uses
        weakref.finalize(self, driver.cuEventDestroy, self._event)
        checked(driver.cuEventRecord(self._event, stream))

    def is_done(self) -> bool:
        if (result := driver.cuEventQuery(self._event))[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            return False
        checked(result)
        return True

    def make_wait(self, stream: Any) -> None:
        """Makes a stream's later work wait for this event."""
        checked(driver.cuStreamWaitEvent(stream, self._event, 0))


class PeerBuffer(DeviceBuffer):
    """The bytes of a message in a GPU's memory, with the event after which they can be read."""

    def __init__(self, device: Device, buffer: Buffer, size: int, stream: Any) -> None:
        """The buffer is ready once the stream has finished the work queued on it so far."""
        super().__init__(device, buffer, dtypes.uint8, (size,))
        self.ready, self.context = Event(stream), checked(driver.cuCtxGetCurrent())
