"""The CUDA driver behind the GPU runtime: a device's context, streams, memory pool and loaded code."""

import ctypes
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import RLock
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver

from tandem.backends.cuda import nvrtc
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.graphs import GraphLauncher
from tandem.backends.cuda.launches import launch_control
from tandem.backends.cuda.megakernel import MegakernelLauncher
from tandem.backends.cuda.nvrtc import checked
from tandem.backends.cuda.p2p import Event, PeerBuffer
from tandem.backends.cuda.ring_buffers import Rings
from tandem.backends.gpu.dialect import device_code
from tandem.backends.gpu.module import Manifest, Module
from tandem.backends.gpu.plan import Batch
from tandem.backends.gpu.runtime import Buffer, Device, Launcher, MegakernelStarter
from tandem.backends.protocol import AnyArray
from tandem.compiler.ir.dtypes import Array, DType
from tandem.errors import DeviceError, OutOfMemoryError, UnsupportedDeviceError
from tandem.profiles.parts import Roof
from tandem.support.finalizer import Finalizer

_MEMORY_TYPE = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
_STOP = np.array([3], np.int64)
_DELAY_CYCLES, _DELAY_CYCLES_PER_BUFFER = 200_000, 2000
"""The cycles for which the GPU spins before a timed kernel, so that the kernel does not wait for the host."""
_TENSOR_LANES = {80: 1024, 90: 2048, 100: 4096}
"""The tensor cores' multiply-accumulates in a cycle on one SM, for the architectures that have more than 512."""
_MAX_ROUNDING = 16 << 20
"""Allocations are rounded up so that similar sizes share a pool, by at most an eighth and at most these bytes."""
_SPIN_SECONDS = 2e-4
"""The time for which the host polls without sleeping."""
_SWITCH_NODES = 12080
"""The first driver version whose CUDA graphs have switch nodes. With an older one the host takes the branches."""


def open_device(index: int) -> "CudaDevice":
    try:
        cuda.init()
    except cuda.Error as error:
        raise DeviceError(f"cuda is absent: {error}") from error
    if index >= cuda.Device.count():
        raise DeviceError(f"cuda:{index} is absent: this machine has {cuda.Device.count()} NVIDIA GPUs")
    name, device = f"cuda:{index}" if index else "cuda", cuda.Device(index)
    major, minor = device.compute_capability()
    if reason := nvrtc.why_unsupported(10 * major + minor, cuda.get_driver_version()):
        raise UnsupportedDeviceError(f"{name} is unusable ({device.name()}): {reason}")
    try:
        return CudaDevice(name, device)
    except cuda.Error as error:  # Such as a GPU that is full, or that another process holds exclusively.
        raise UnsupportedDeviceError(f"{name} is unusable ({device.name()}): {error}") from error


class CudaDevice(Device):
    """Works in the device's primary context, which it shares with other CUDA libraries, on a stream of its own.

    The stream is non-blocking, so nothing orders it against the default stream. Every copy and launch must name it.
    """

    dialect: Cuda

    def __init__(self, name: str, device: Any) -> None:
        major, minor = device.compute_capability()
        self.name, self.bus, self._attribute = name, device.pci_bus_id(), device.get_attribute
        self.hertz = 1e3 * device.get_attribute(cuda.device_attribute.CLOCK_RATE)
        self.description = f"{device.name()} (sm_{major}{minor}, NVRTC {nvrtc.version()})"
        self.dialect = Cuda(
            10 * major + minor,
            device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT),
            device.get_attribute(cuda.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            device.get_attribute(cuda.device_attribute.L2_CACHE_SIZE),
            watchdog=bool(device.get_attribute(cuda.device_attribute.KERNEL_EXEC_TIMEOUT)),
        )
        self.has_control_flow = cuda.get_driver_version() >= _SWITCH_NODES
        self._context, self._lock = device.retain_primary_context(), RLock()
        self.open_rings: set[Rings] = set()
        with self.active():
            non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream, self._side_stream, self._capture_stream = (cuda.Stream(non_blocking) for _ in range(3))
        self._spare_pinned: dict[int, list[Array]] = defaultdict(list)
        self._modules = cache(lambda code: checked(driver.cuModuleLoadData(code)))
        self._spare: dict[int, list[Any]] = defaultdict(list)
        self._control_kernel = cache(self._load_control_kernel)
        self._unpacking: deque[Event] = deque()
        self._enable_peer_access = cache(lambda peer: driver.cuCtxEnablePeerAccess(peer, 0))
        """Enables P2P copies from a context. Where the hardware refuses, the driver copies through the host."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._lock, self.current():
            for rings in list(self.open_rings):  # Their kernel may be waiting for the very code that is here.
                rings.request_pause()
            yield

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the device's context current without locking it, for work that stays off its stream."""
        self._context.push()
        try:
            yield
        except cuda.Error as error:
            raise DeviceError(f"{self.name} failed: {error}") from error
        finally:
            cuda.Context.pop()

    def finish(self, fault: Buffer, meanwhile: Callable[[], bool] = bool) -> None:
        """Waits for the stream, and calls `meanwhile`, which returns whether it found work, over and over."""
        with self.current():
            try:
                with self._lock:
                    event = cuda.Event(cuda.event_flags.DISABLE_TIMING)
                    event.record(self.stream)
                idle_since = time.perf_counter()
                while not event.query():
                    if meanwhile():
                        idle_since = time.perf_counter()
                    elif (idle := time.perf_counter() - idle_since) > _SPIN_SECONDS:
                        time.sleep(min(idle / 200, 1e-3))
            except BaseException:
                cuda.memcpy_htod_async(int(fault), _STOP, self._side_stream)
                self._side_stream.synchronize()
                with self.active():
                    self.stream.synchronize()
                raise

    @contextmanager
    def pinned(self, size: int) -> Iterator[Array]:
        """Lends pinned host memory, which kernels can reach. It is pooled, since freeing it waits for the GPU."""
        spare = self._spare_pinned[size := 1 << (size - 1).bit_length()]
        with self.active():
            if spare:
                memory = spare.pop()
            else:
                address = int(checked(driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
                memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        try:
            yield memory
        finally:
            spare.append(memory)

    @contextmanager
    def reading(self, buffer: Buffer, data: Array) -> Iterator[None]:
        with self.pinned(data.nbytes) as memory:
            with self.active():
                cuda.memcpy_dtoh_async(memory[: data.nbytes], int(buffer), self.stream)
                event = cuda.Event(cuda.event_flags.DISABLE_TIMING)
                event.record(self.stream)
            try:
                yield
            finally:
                with self.current():
                    event.synchronize()
                    del event  # It is destroyed in its context.
            data[:] = memory[: data.nbytes].view(data.dtype)

    def pack(self, buffer: Buffer, offset: int, size: int) -> PeerBuffer:
        with self.active():
            copy = self.allocate(max(size, 1))
            checked(driver.cuMemcpyDtoDAsync(int(copy), int(buffer) + offset, size, self.stream.handle))
            return PeerBuffer(self, copy, size, self.stream.handle)

    def unpack(self, payload: AnyArray, buffer: Buffer, offset: int) -> None:
        if not isinstance(payload, PeerBuffer):
            return super().unpack(payload, buffer, offset)
        with self.active():
            stream, here = self.stream.handle, checked(driver.cuCtxGetCurrent())
            if payload.device is not self:
                self._enable_peer_access(int(payload.context))
            payload.ready.make_wait(stream)
            ends = int(buffer) + offset, here, int(payload.buffer), payload.context
            checked(driver.cuMemcpyPeerAsync(*ends, payload.shape[0], stream))
            while self._unpacking and self._unpacking[0].is_done():
                self._unpacking.popleft()
            return self._unpacking.append(Event(stream, payload))  # Its owner must not use the memory again yet.

    def nccl_identity(self) -> str:
        from tandem.backends.cuda import nccl

        return nccl.identity(self)

    def load_megakernel(self, module: Module) -> MegakernelStarter:
        (variant,), step = module.manifest.variants, module.manifest.megakernel
        assert step
        kernel = checked(driver.cuModuleGetFunction(self._modules(*module.binaries), variant.name.encode()))
        return MegakernelLauncher(self, kernel, step, int(variant.tiles), variant.threads, variant.shared_bytes)

    def build(self, manifest: Manifest) -> tuple[bytes, ...]:
        return nvrtc.compile_manifest(manifest, self.dialect.architecture)

    def load(self, module: Module) -> Launcher:
        dependent_launch = self.dialect.architecture >= 90
        modules, streams = map(self._modules, module.binaries), (self.stream, self._capture_stream)
        return GraphLauncher(module.manifest, modules, self._control_kernel, streams, dependent_launch)

    def _load_control_kernel(self, name: str) -> Any:
        code = nvrtc.compile_source(device_code("cuda/conditional_nodes.cuh"), self.dialect.architecture)
        return checked(driver.cuModuleGetFunction(self._modules(code), name.encode()))

    def seconds(self, launch: Launcher, batch: Batch, buffers: Sequence[Buffer]) -> float:
        start, end, cycles = cuda.Event(), cuda.Event(), _DELAY_CYCLES + _DELAY_CYCLES_PER_BUFFER * len(buffers)
        launch_control(self._control_kernel("hold"), self.stream.handle, cycles, 0, 0)
        start.record(self.stream)
        launch(batch, buffers)
        end.record(self.stream)
        end.synchronize()
        return float(start.time_till(end)) / 1e3

    def roof(self, dtype: DType) -> Roof:
        known, dialect = cuda.device_attribute, self.dialect
        bandwidth = 2e3 * self._attribute(known.MEMORY_CLOCK_RATE) * self._attribute(known.GLOBAL_MEMORY_BUS_WIDTH) / 8
        lanes = dialect.machine.lanes
        if instruction := dialect.instructions("mma").get(dtype):
            lanes = _TENSOR_LANES.get(dialect.architecture, 512) * instruction.k // 16
        return Roof(bandwidth, 2 * lanes * dialect.processors * self.hertz)

    def allocate(self, size: int) -> Buffer:
        """Allocates from Tandem's own pool, since PyCUDA's aborts if a buffer is dropped while no context is current.

        The lowest address goes first, so that a loop soon sees the same addresses again and can replay its CUDA graphs.
        """
        size += -size % min(max(1 << size.bit_length() >> 4, 512), _MAX_ROUNDING)
        if spare := self._spare[size]:
            return _PooledBuffer(heapq.heappop(spare), spare)
        try:
            memory = cuda.mem_alloc(size)
        except cuda.MemoryError:
            memory = self._allocate_after_emptying_pool(size)
        return _PooledBuffer((int(memory), memory), spare)

    def _allocate_after_emptying_pool(self, size: int) -> Any:
        self.stream.synchronize()  # Queued kernels may still use what the pool holds.
        for spare in self._spare.values():
            spare.clear()
        try:
            return cuda.mem_alloc(size)
        except cuda.MemoryError as error:
            raise OutOfMemoryError(self.name, f"it cannot allocate {size:,} bytes") from error

    def write(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        cuda.memcpy_htod_async(int(buffer) + offset, data, self.stream)
        # Pageable memory has been staged by now. Pinned memory, such as a PyTorch DataLoader's, is read only when the
        # stream gets there, and its owner may change it as soon as this returns.
        if driver.cuPointerGetAttribute(_MEMORY_TYPE, data.ctypes.data)[0] == 0:
            self.stream.synchronize()

    def read(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        cuda.memcpy_dtoh_async(data, int(buffer) + offset, self.stream)
        self.stream.synchronize()


class _PooledBuffer:
    """An allocation that returns to its pool, a heap of addresses with their memory, when it is dropped."""

    def __init__(self, block: tuple[int, Any], pool: list[tuple[int, Any]]) -> None:
        self._address, self._release = block[0], Finalizer(partial(heapq.heappush, pool, block))

    def __int__(self) -> int:
        return self._address
