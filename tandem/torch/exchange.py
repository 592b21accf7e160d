"""How tensors pass between PyTorch and a device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from tandem.backends.gpu.runtime import ArrayType, DeviceBuffer, DeviceProgram
from tandem.backends.protocol import AnyArray, Backend, Executable, to_host
from tandem.torch.values import TORCH_TYPES, element_type, to_array, to_tensor

ALIGNMENT = 16
"""The bytes of the widest load that a kernel makes."""


def exchange_with(device: Backend, place: torch.device | None) -> "Exchange":
    """Chooses how to exchange tensors that PyTorch has on the GPU `place`, or with None on the host."""
    shared = place is not None and device.name == str(place).removesuffix(":0")
    return SharedGpu(device, place) if shared and place else Exchange()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy of it that is row-major and aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


class Exchange:
    """Passes tensors through the host's memory."""

    place = torch.device("cpu")
    """The tensors that need the least copying are here."""

    def given(self, tensor: torch.Tensor) -> AnyArray:
        return to_array(tensor)

    def running(self, executable: Executable) -> AbstractContextManager[None]:
        return nullcontext()

    def taken(self, array: AnyArray) -> torch.Tensor:
        """Wraps a result for PyTorch. A host array is copied, since it may be a view of an input or of a constant."""
        return to_tensor(np.array(array) if isinstance(array, np.ndarray) else to_host(array))


class SharedGpu(Exchange):
    """Kernels read PyTorch's tensors where they lie, and write to tensors from its allocator.

    Tandem's stream waits for PyTorch's current one, and that then waits for Tandem's. The host waits only
    for a program that checks indices.
    """

    def __init__(self, device: Any, place: torch.device) -> None:
        self._device, self.place = device, place
        self._stream = torch.cuda.ExternalStream(device.stream.handle, place)  # type: ignore[no-untyped-call]

    def given(self, tensor: torch.Tensor) -> AnyArray:
        if tensor.device != self.place:
            return super().given(tensor)
        return self._lent(dense(tensor))

    @contextmanager
    def running(self, executable: Executable) -> Iterator[None]:
        assert isinstance(executable, DeviceProgram)
        executable.new_outputs = self._new_outputs
        try:
            yield
        finally:
            with self._device.active():
                torch.cuda.current_stream(self.place).wait_stream(self._stream)

    def taken(self, array: AnyArray) -> torch.Tensor:
        tensor: torch.Tensor = array.buffer.tensor if isinstance(array, DeviceBuffer) else super().taken(array)
        return tensor

    def _new_outputs(self, kinds: Sequence[ArrayType]) -> list[DeviceBuffer]:
        """Allocates the outputs and then waits, since PyTorch hands out memory that queued work may be using."""
        tensors = [torch.empty(shape, dtype=TORCH_TYPES[dtype], device=self.place) for dtype, shape in kinds]
        self._stream.wait_stream(torch.cuda.current_stream(self.place))
        return list(map(self._lent, tensors))

    def _lent(self, tensor: torch.Tensor) -> DeviceBuffer:
        return DeviceBuffer(self._device, _TensorMemory(tensor), element_type(tensor.dtype), tuple(tensor.shape))


class _TensorMemory:
    """The address of a dense tensor's first byte. It keeps the tensor's memory alive."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __int__(self) -> int:
        return self.tensor.data_ptr()
