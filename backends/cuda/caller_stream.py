"""Runs a program at fixed sizes on its caller's stream and in its caller's memory, as one CUDA graph."""

import ctypes
import weakref

from cuda.bindings import driver

from tandem.backends.cuda.graphs import GraphLauncher, Replay
from tandem.backends.cuda.nvrtc import checked
from tandem.backends.cuda.runtime import CudaDevice
from tandem.backends.gpu.plan import NO_FAULT, Batch, Plan, raise_fault
from tandem.backends.gpu.runtime import DeviceProgram

_NO_TIMING = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING


def needs_host(program: DeviceProgram, plan: Plan) -> bool:
    """Whether a run has a step that the host carries out, or a loop that it must be able to stop."""
    batches = (*plan.batches, *plan.tail, *plan.donating)
    return bool(program.manifest.megakernel) or any(batch.loops or not batch.on_device for batch in batches)


class StreamCall:
    """A program that does not need the host. The caller keeps calls from overlapping, and makes the device current.

    If it checks indices, a call waits for the last kernel that does, after it has queued the rest. With
    `defers_errors` it does not wait, and the next call raises the error.
    """

    def __init__(self, program: DeviceProgram, plan: Plan, *, defers_errors: bool) -> None:
        device, launcher = program.device, program.launch
        assert isinstance(device, CudaDevice) and isinstance(launcher, GraphLauncher)
        self._program, self._plan, self._defers_errors = program, plan, defers_errors
        head, tail = plan.batches, (*plan.tail, *plan.donating)
        if defers_errors or not program.may_fault:
            head, tail = (*head, *tail), ()
        self._head, self._tail = (Replay(launcher, _joined(x)) for x in (head, tail))
        shared = _resources.get(program) or _resources.setdefault(program, _Resources(program, device))
        self._weights, self._state, self._context = shared.weights, shared.state, shared.context
        self._record = shared.record

    def __call__(self, arena: int, ports: tuple[int, ...], stream: int) -> None:
        """Takes the addresses of the arena, and of the inputs and then the outputs."""
        addresses = (self._weights, arena, self._state, *ports)
        driver.cuCtxSetCurrent(self._context)
        if not (record := self._record):
            return self._head(addresses, stream)
        if self._defers_errors:
            self._raise(record.wait(), stream)
        self._head(addresses, stream)
        record.read(self._state, stream)
        if not self._defers_errors:
            self._tail(addresses, stream)
            self._raise(record.wait(), stream)
        return None

    def _raise(self, fault: list[int], stream: int) -> None:
        if fault[0]:
            checked(driver.cuMemsetD8Async(self._state, 0, NO_FAULT.nbytes, stream))
            raise_fault(fault, self._plan.messages)


def _joined(batches: tuple[Batch, ...]) -> Batch:
    return Batch(tuple(step for batch in batches for step in batch.steps), on_device=True)


class _Resources:
    """What the calls of one program share. Its buffers return to the pool only when every stream is done with them."""

    def __init__(self, program: DeviceProgram, device: CudaDevice) -> None:
        with device.active():
            buffers = *program.weight_buffers(), program.state
            device.stream.synchronize()  # The caller's stream does not wait for the uploads.
            self.weights, self.state = map(int, buffers)
            self.context = checked(driver.cuCtxGetCurrent())
            self.record = _FaultRecord() if program.may_fault else None
        weakref.finalize(self, _drain, device, buffers).atexit = False


_resources = weakref.WeakKeyDictionary[DeviceProgram, _Resources]()


def _drain(device: CudaDevice, _: object) -> None:
    with device.current():
        driver.cuCtxSynchronize()


class _FaultRecord:
    """A copy of a program's fault record in pinned memory, with the event that says when it has arrived."""

    def __init__(self) -> None:
        self._address = int(checked(driver.cuMemHostAlloc(NO_FAULT.nbytes, 0)))
        self._words = (ctypes.c_int64 * len(NO_FAULT)).from_address(self._address)
        self._words[0], self._event = 0, checked(driver.cuEventCreate(_NO_TIMING))
        weakref.finalize(self, driver.cuMemFreeHost, self._address)
        weakref.finalize(self, driver.cuEventDestroy, self._event)

    def read(self, state: int, stream: int) -> None:
        checked(driver.cuMemcpyDtoHAsync(self._address, state, NO_FAULT.nbytes, stream))
        checked(driver.cuEventRecord(self._event, stream))

    def wait(self) -> list[int]:
        """Returns the record that was last read, and only once."""
        checked(driver.cuEventSynchronize(self._event))
        fault, self._words[0] = self._words[:], 0
        return fault
