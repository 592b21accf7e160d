"""CUDA devices: their context, buffers and code."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

import pycuda.driver as cuda

from tandem.backends.cstyle.module import Manifest, Module, device_code
from tandem.backends.cstyle.runtime import Buffer, Device, Launcher
from tandem.backends.cuda import nvrtc
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.replay import Replayer
from tandem.compiler.dtypes import Array
from tandem.errors import DeviceError


def open_device(index: int) -> "CudaDevice":
    try:
        cuda.init()
    except cuda.Error as error:
        raise DeviceError(f"cuda is absent: {error}") from error
    if index >= cuda.Device.count():
        raise DeviceError(f"cuda:{index} is absent: this machine has {cuda.Device.count()} NVIDIA GPUs")
    return CudaDevice(f"cuda:{index}" if index else "cuda", cuda.Device(index))


class CudaDevice(Device):
    """Works in the device's primary context, which it shares with other CUDA libraries, on a stream of its own."""

    dialect: Cuda
    steers = True

    def __init__(self, name: str, device: Any) -> None:
        major, minor = device.compute_capability()
        self.name = name
        self.description = f"{device.name()} (sm_{major}{minor}, NVRTC {nvrtc.version()})"
        self.dialect = Cuda(
            10 * major + minor,
            device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT),
            device.get_attribute(cuda.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        )
        self._context, self._lock = device.retain_primary_context(), RLock()
        with self.active():
            self.stream = cuda.Stream()
        self._spare: dict[int, list[Any]] = defaultdict(list)
        self._loaded = cache(cuda.module_from_buffer)  # For good: PyCUDA cannot unload code from another thread.
        self._steering = cache(self._steering_kernel)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._lock:  # A capture must see no other thread's work on the stream.
            self._context.push()
            try:
                yield
            except cuda.Error as error:
                raise DeviceError(f"{self.name} failed: {error}") from error
            finally:
                cuda.Context.pop()

    def build(self, manifest: Manifest) -> tuple[bytes, ...]:
        return nvrtc.compile_manifest(manifest, self.dialect.architecture)

    def load(self, module: Module) -> Launcher:
        return Replayer(module.manifest, map(self._loaded, module.binaries), self._steering, self.stream)

    def _steering_kernel(self, name: str) -> Any:
        code = nvrtc.compile_source(device_code("cuda/steering.cuh"), self.dialect.architecture)
        return self._loaded(code).get_function(name).prepare("QPP")

    def allocate(self, size: int) -> Buffer:
        """From a pool of our own: PyCUDA's aborts if a buffer is dropped while no context is current."""
        size += -size % max(1 << size.bit_length() >> 4, 512)
        if not (spare := self._spare[size]):
            try:
                spare.append(cuda.mem_alloc(size))
            except cuda.MemoryError:
                for others in self._spare.values():
                    others.clear()
                spare.append(cuda.mem_alloc(size))
        return _Lease(spare.pop(), spare)

    def write(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        cuda.memcpy_htod_async(int(buffer) + offset, data, self.stream)  # Pageable memory is staged before it returns.

    def read(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        cuda.memcpy_dtoh_async(data, int(buffer) + offset, self.stream)
        self.stream.synchronize()


class _Lease:
    def __init__(self, memory: Any, pool: list[Any]) -> None:
        self._memory, self._pool = memory, pool

    def __int__(self) -> int:
        return int(self._memory)

    def __del__(self) -> None:
        self._pool.append(self._memory)
