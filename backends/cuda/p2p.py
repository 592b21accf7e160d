"""A message that stays in a GPU's memory on its way to another part of a mesh."""

import weakref
from typing import Any

from cuda.bindings import driver

from tandem.backends.cuda.nvrtc import checked
from tandem.backends.gpu.runtime import Buffer, Device, DeviceBuffer
from tandem.compiler.ir import dtypes


class Event:
    """A point in a stream's work. It holds on to whatever that work uses."""

    def __init__(self, stream: Any, *uses: object) -> None:
        self._event, self._uses = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)), uses
        weakref.finalize(self, driver.cuEventDestroy, self._event)
        checked(driver.cuEventRecord(self._event, stream))

    def passed(self) -> bool:
        if (result := driver.cuEventQuery(self._event))[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            return False
        checked(result)
        return True

    def hold_up(self, stream: Any) -> None:
        checked(driver.cuStreamWaitEvent(stream, self._event, 0))


class PeerBuffer(DeviceBuffer):
    def __init__(self, owner: Device, buffer: Buffer, size: int, stream: Any) -> None:
        """It is ready once the stream has done what it has been given so far."""
        super().__init__(owner, buffer, dtypes.uint8, (size,))
        self.ready, self.context = Event(stream), checked(driver.cuCtxGetCurrent())
