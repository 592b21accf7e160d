"""The OpenCL driver behind the GPU runtime: finds devices, builds programs and enqueues kernels."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import cache, cached_property
from itertools import islice
from threading import RLock
from typing import Any

import numpy as np
import pyopencl as cl

from tandem.backends.gpu.dialect import Dialect
from tandem.backends.gpu.limits import BlockLimits
from tandem.backends.gpu.module import Manifest, Module, Variant
from tandem.backends.gpu.plan import Batch, BoundStep
from tandem.backends.gpu.runtime import Buffer, Compiled, Device, Launcher, MegakernelStarter
from tandem.backends.opencl.dialect import ANY_GPU, OpenCL
from tandem.backends.opencl.memory import Memory
from tandem.backends.opencl.roofline import measure_roof, seconds_of
from tandem.backends.protocol import Host, Options
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.signature import Sizes
from tandem.errors import DeviceError, OutOfMemoryError
from tandem.profiles.parts import Roof


@cache
def _devices() -> list[Any]:
    """Returns every OpenCL device, with the GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    devices = [device for platform in platforms for device in platform.get_devices()]
    return sorted(devices, key=lambda device: (not device.type & cl.device_type.GPU, -device.max_compute_units))


@cache
def _compiles(device: Any) -> bool:
    """Whether a device builds a program. PoCL offers one even on a processor that is too new for its compiler."""
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            cl.Program(cl.Context([device]), "kernel void nothing() {}").build(["-w"])
    except cl.Error:
        return False
    return True


def open_device(index: int) -> "OpenCLDevice":
    devices = list(islice(filter(_compiles, _devices()), index + 1))
    if not devices:
        raise DeviceError(
            "opencl is absent: no driver compiles for this machine; "
            "install your GPU's, or for the CPU your system's PoCL (on Debian, pocl-opencl-icd)"
        )
    if index >= len(devices):
        raise DeviceError(f"opencl:{index} is absent: the last OpenCL device is opencl:{len(devices) - 1}")
    return OpenCLDevice(f"opencl:{index}" if index else "opencl", devices[index])


class _BlockTooLargeError(DeviceError):
    """A kernel has more threads or local memory than the device allows it."""

    def __init__(self, variant: Variant, local_bytes: int, allowed: BlockLimits) -> None:
        super().__init__(
            f"kernel {variant.name} has {variant.threads} threads and {local_bytes:,} bytes of local memory, but the "
            f"device allows it {allowed}; give it a smaller schedule"
        )
        self.threads, self.excess_bytes = allowed.threads, max(local_bytes - allowed.shared_bytes, 0)


def _check_block(variant: Variant, local_bytes: int, allowed: BlockLimits) -> None:
    if variant.threads > allowed.threads or local_bytes > allowed.shared_bytes:
        raise _BlockTooLargeError(variant, local_bytes, allowed)


class OpenCLDevice(Device):
    dialect: OpenCL

    def __init__(self, name: str, device: Any) -> None:
        self.name, self._device, self._lock = name, device, RLock()
        is_cpu = bool(device.type & cl.device_type.CPU)
        kind = "CPU" if is_cpu else "GPU"
        self.description = f"{device.name.strip()} ({kind}, {device.platform.name}, driver {device.driver_version})"
        self._limits = BlockLimits(
            min(device.max_work_group_size, device.max_work_item_sizes[0]), device.local_mem_size
        )
        self.dialect = OpenCL(
            is_cpu=is_cpu,
            has_double="cl_khr_fp64" in device.extensions,
            processors=device.max_compute_units,
            argument_bytes=device.max_parameter_size,
            limits=self._limits,
            largest_buffer=device.max_mem_alloc_size,
        )
        self._options = ["-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with self.active():
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            self._memory = Memory(name, self._queue)

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except cl.MemoryError as error:
            raise OutOfMemoryError(self.name, error) from error
        except cl.Error as error:
            raise DeviceError(f"{self.name} failed: {error}") from error

    def compile_within_limits(self, options: Options, compile_with: Callable[[Dialect], Compiled]) -> Compiled:
        """Compiles, and again with lower limits if a kernel is too large.

        A driver allows fewer threads to a kernel that needs many registers, and says so only once it is built.
        """
        dialect = self.dialect
        while True:
            try:
                return compile_with(dialect)
            except _BlockTooLargeError as error:
                threads, local_bytes = astuple(dialect.default_limits)
                limits = BlockLimits(min(threads, error.threads), local_bytes - error.excess_bytes)
                if options.schedules or dialect.is_serial or limits == dialect.limits:
                    raise
                dialect = replace(dialect, limits=limits)

    def build(self, manifest: Manifest) -> tuple[bytes, ...]:
        for variant in manifest.variants:
            _check_block(variant, variant.shared_bytes, self._limits)
        return ()  # Drivers keep their own cache of built programs, and PyOpenCL does for those that do not.

    def _program(self, module: Module) -> Any:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(self._context, module.manifest.source).build(self._options)

    def _kernel(self, program: Any, variant: Variant) -> Any:
        kernel, info = cl.Kernel(program, variant.name), cl.kernel_work_group_info
        threads, used = (
            kernel.get_work_group_info(x, self._device) for x in (info.WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE)
        )
        # Only a user's schedule is wider, and its launch decides: NVIDIA reports 256 for kernels that can have more.
        if variant.threads <= ANY_GPU.threads:
            _check_block(variant, used, replace(self._limits, threads=threads))
        return kernel

    def load_megakernel(self, module: Module) -> MegakernelStarter:
        (function,), (variant,) = module.manifest.functions, module.manifest.variants
        kernel, threads = self._kernel(self._program(module), variant), (variant.threads,)
        kernel.set_scalar_arg_dtypes([None] * (function.slots + 1) + [np.int64] * (1 + len(function.dims)))

        def start(bound: BoundStep, buffers: Sequence[Buffer], resume_at: int, sizes: Sizes, host: Host) -> None:
            with self.active():
                kernel(self._queue, threads, threads, *buffers, resume_at, *bound.dims)
                self._queue.flush()

        return start

    def load(self, module: Module) -> Launcher:
        program, kernels = self._program(module), {}
        for function in module.manifest.functions:
            types = [None, np.int64] * (function.slots + function.checks_indices) + [np.int64] * len(function.dims)
            for variant in function.variants:
                kernels[variant.name] = self._kernel(program, variant)
                kernels[variant.name].set_scalar_arg_dtypes(types)

        def launch(batch: Batch, buffers: Sequence[Buffer]) -> None:
            for step in batch.steps:
                assert step.variant
                kernel, threads = kernels[step.variant.name], step.variant.threads
                arguments = [part for which, offset in step.buffers for part in (buffers[which], offset)]
                self._latest = kernel(self._queue, (step.number * threads,), (threads,), *arguments, *step.dims)
            self._queue.flush()

        return launch

    def seconds(self, launch: Launcher, batch: Batch, buffers: Sequence[Buffer]) -> float:
        launch(batch, buffers)
        return seconds_of(self._latest)

    def roof(self, dtype: DType) -> Roof:
        return self._roof

    @cached_property
    def _roof(self) -> Roof:
        return measure_roof(self._queue)

    def allocate(self, size: int) -> Buffer:
        return self._memory.allocate(size)

    def write(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        cl.enqueue_copy(self._queue, buffer, data, dst_offset=offset)

    def read(self, buffer: Buffer, data: Array, offset: int = 0) -> None:
        cl.enqueue_copy(self._queue, data, buffer, src_offset=offset)
