"""Allocates an OpenCL device's buffers, within its largest allocation and its whole memory."""

from typing import Any
from weakref import WeakSet

import pyopencl as cl
import pyopencl.tools

from tandem.errors import DeviceError, OutOfMemoryError


class _Unpooled(cl.Buffer):  # type: ignore[misc]
    """A buffer that the pool would round up past the device's limit. Unlike its base, it can be weakly referenced."""


class Memory:
    """A pool of one device's buffers."""

    def __init__(self, name: str, queue: Any) -> None:
        device, flags = queue.device, cl.mem_flags.READ_WRITE
        self._name, self._largest, self._total = name, device.max_mem_alloc_size, device.global_mem_size
        if device.type & cl.device_type.CPU:
            flags |= cl.mem_flags.ALLOC_HOST_PTR  # Otherwise PoCL allocates at the first use, and aborts if it cannot.
        self._context, self._flags = queue.context, flags
        self._pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue, flags))
        self._unpooled: WeakSet[_Unpooled] = WeakSet()

    def allocate(self, size: int) -> Any:
        if size > self._largest:
            raise DeviceError(
                f"{self._name} allows a buffer {self._largest:,} bytes, and this program needs one of {size:,}; split "
                "its largest tensor or use a narrower dtype, and leave the mode at auto"
            )
        rounded = self._pool.alloc_size(self._pool.bin_number(size))
        self._make_room(size, rounded)
        try:
            if rounded <= self._largest:
                return self._pool.allocate(size)
            self._unpooled.add(buffer := _Unpooled(self._context, self._flags, size))
        except (cl.MemoryError, cl.RuntimeError) as error:  # The second is OUT_OF_HOST_MEMORY or OUT_OF_RESOURCES.
            raise OutOfMemoryError(self._name, f"it cannot allocate {size:,} bytes") from error
        return buffer

    def _make_room(self, size: int, rounded: int) -> None:
        """Frees the pool or raises, if an allocation would pass the device's memory.

        A CPU's driver promises more than there is, and the system kills the process that uses it.
        """
        unpooled = sum(buffer.size for buffer in self._unpooled) if self._unpooled else 0
        if self._pool.managed_bytes + unpooled + rounded > self._total:
            self._pool.free_held()
            if (used := self._pool.active_bytes + unpooled) + size > self._total:
                raise OutOfMemoryError(
                    self._name, f"{used:,} of {self._total:,} bytes are used, and {size:,} more needed"
                )
