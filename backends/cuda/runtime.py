"""CUDA devices: buffers, launching, and replay as a CUDA graph."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

import pycuda.driver as cuda
from cuda.bindings import driver

from tandem.backends.cstyle.module import Manifest, Module
from tandem.backends.cstyle.runtime import Buffer, Device, Launcher, Plan
from tandem.backends.cuda import nvrtc
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.nvrtc import checked
from tandem.compiler.dtypes import Array
from tandem.errors import DeviceError

_GRAPHS_KEPT = 64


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
        return _Replayer(module.manifest, map(self._loaded, module.binaries), self.stream)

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

    def write(self, buffer: Buffer, data: Array) -> None:
        cuda.memcpy_htod_async(int(buffer), data, self.stream)  # Pageable memory is staged before this returns.

    def read(self, buffer: Buffer, data: Array) -> None:
        cuda.memcpy_dtoh_async(data, int(buffer), self.stream)
        self.stream.synchronize()


class _Lease:
    def __init__(self, memory: Any, pool: list[Any]) -> None:
        self._memory, self._pool = memory, pool

    def __int__(self) -> int:
        return int(self._memory)

    def __del__(self) -> None:
        self._pool.append(self._memory)


class _Replayer:
    """A CUDA graph fixes its grids and addresses, so there is one for each plan and set of buffers.

    The pool hands the same buffers out again and again, so a loop soon repeats itself. The first time a combination is
    seen its kernels are simply launched; the second time they are captured.
    """

    def __init__(self, manifest: Manifest, modules: Iterator[Any], stream: Any) -> None:
        self._stream = stream
        self._graphs: OrderedDict[tuple[Plan, tuple[int, ...]], _Graph | None] = OrderedDict()
        self._kernels = {}
        for function in manifest.functions:
            for variant in function.variants:
                kernel = next(modules).get_function(variant.name)
                kernel.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, variant.shared_bytes)
                kernel.prepare("P" * (function.slots + function.checks_indices) + "q" * len(function.dims))
                self._kernels[variant.name] = kernel

    def __call__(self, plan: Plan, buffers: Sequence[Buffer]) -> None:
        addresses = tuple(map(int, buffers))
        key = (plan, addresses)
        if len(plan.steps) > 1 and key in self._graphs:
            graph = self._graphs[key] = self._graphs.pop(key) or self._capture(plan, addresses)
            checked(driver.cuGraphLaunch(graph.handle, self._stream.handle))
            return
        self._launch(plan, addresses)
        self._graphs[key] = None
        if len(self._graphs) > _GRAPHS_KEPT:
            self._graphs.popitem(last=False)

    def _launch(self, plan: Plan, addresses: Sequence[int]) -> None:
        for step in plan.steps:
            variant, pointers = step.variant, (addresses[which] + offset for which, offset in step.buffers)
            self._kernels[variant.name].prepared_async_call(
                (step.tiles, 1),
                (variant.threads, 1, 1),
                self._stream,
                *pointers,
                *step.dims,
                shared_size=variant.shared_bytes,
            )

    def _capture(self, plan: Plan, addresses: Sequence[int]) -> "_Graph":
        checked(
            driver.cuStreamBeginCapture(self._stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        )
        try:
            self._launch(plan, addresses)
        finally:
            captured = checked(driver.cuStreamEndCapture(self._stream.handle))
        graph = _Graph(checked(driver.cuGraphInstantiate(captured, 0)))
        checked(driver.cuGraphDestroy(captured))
        return graph


class _Graph:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        weakref.finalize(self, driver.cuGraphExecDestroy, handle)
