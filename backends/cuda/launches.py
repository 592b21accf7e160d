"""Launches one kernel: packs its arguments as the driver takes them, and encodes its TMA descriptors."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from cuda.bindings import driver

from tandem.backends.cuda.nvrtc import checked
from tandem.backends.gpu.module import Function, Variant
from tandem.backends.gpu.plan import BoundStep
from tandem.backends.gpu.tensor_maps import BOX_BYTES, BOX_ROWS, TensorMap
from tandem.compiler.ir.dtypes import Array

_MAP_BYTES = 128
_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "TFLOAT32"}
"""The TMA data type for each element size. TMA rounds float32 to tf32, which the tensor cores would truncate."""


def configured(kernel: Any, threads: int, shared_bytes: int, stream: int = 0) -> Any:
    """Returns the launch configuration of a grid of one block."""
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(kernel, limit, shared_bytes))
    config = driver.CUlaunchConfig()
    config.blockDimX, config.sharedMemBytes, config.hStream = threads, shared_bytes, driver.CUstream(stream)
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    return config


def launch_control(kernel: Any, stream: int, *arguments: int) -> None:
    """Launches one thread of a kernel whose arguments all have 64 bits."""
    typed = arguments, (ctypes.c_uint64,) * len(arguments)
    checked(driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, typed, 0))


def update_control(kernel: Any, graph: Any, node: Any, *arguments: int) -> None:
    """Gives other arguments to the node of an executable graph that `launch_control` made."""
    values, parameters = np.array(arguments, np.uint64), driver.CUDA_KERNEL_NODE_PARAMS()
    pointers = values.ctypes.data + values.itemsize * np.arange(len(values))
    parameters.func, parameters.kernelParams = kernel, pointers.ctypes.data
    parameters.gridDimX = parameters.gridDimY = parameters.gridDimZ = 1
    parameters.blockDimX = parameters.blockDimY = parameters.blockDimZ = 1
    checked(driver.cuGraphExecKernelNodeSetParams(graph, node, parameters))


class KernelLauncher:
    """Launches one kernel, or changes the addresses in a graph node that does."""

    def __init__(self, module: Any, function: Function, variant: Variant) -> None:
        self._kernel = checked(driver.cuModuleGetFunction(module, variant.name.encode()))
        self._config = configured(self._kernel, variant.threads, variant.shared_bytes)
        dependent = driver.CUlaunchAttribute()
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        self._config.gridDimY, self._config.attrs = variant.calls, [dependent]
        node = self._node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.blockDimX, node.sharedMemBytes = self._kernel, variant.threads, variant.shared_bytes
        node.gridDimY, node.gridDimZ, node.blockDimY, node.blockDimZ = variant.calls, 1, 1, 1
        buffers = [8 * function.slots] if variant.calls > 1 else [8] * function.slots
        sizes = [*[_MAP_BYTES] * len(variant.maps), *buffers, *[8] * (function.checks_indices + len(function.dims))]
        self._values = np.zeros(sum(sizes) // 8, np.int64)
        self._arguments = np.array([0, *accumulate(sizes)], np.int64) + self._values.ctypes.data
        node.kernelParams = self._first_argument = self._arguments.ctypes.data

    def __call__(self, step: BoundStep, addresses: Sequence[int], stream: int, *, dependent: bool) -> None:
        """Launches the kernel. If `dependent`, its blocks may start while the previous kernel's are ending."""
        self._pack(step, addresses)
        self._config.gridDimX, self._config.numAttrs, self._config.hStream = step.number, dependent, stream
        checked(driver.cuLaunchKernelEx(self._config, self._kernel, self._first_argument, 0))

    def update(self, graph: Any, node: Any, step: BoundStep, addresses: Sequence[int]) -> None:
        """Gives a node of an executable graph other addresses, for its later launches."""
        self._pack(step, addresses)
        self._node.gridDimX = step.number
        checked(driver.cuGraphExecKernelNodeSetParams(graph, node, self._node))

    def _pack(self, step: BoundStep, addresses: Sequence[int]) -> None:
        pointers, words = [addresses[which] + offset for which, offset in step.buffers], _MAP_BYTES // 8
        for i, source in enumerate(step.maps):
            self._values[i * words : (i + 1) * words] = _tma_descriptor(source, pointers[source.slot])
        self._values[len(step.maps) * words :] = [*pointers, *step.dims]


@lru_cache(maxsize=4096)
def _tma_descriptor(source: TensorMap, address: int) -> Array:
    """Encodes a TMA descriptor with five axes. The driver takes no empty axis, so one gets size 1 and is not read."""
    extents = [driver.cuuint64_t(max(int(size), 1)) for size in (*source.extents, 1, 1, 1)[:5]]
    strides = [driver.cuuint64_t(max(int(size), 16)) for size in (*source.strides, 0, 0, 0)[:4]]
    box = [driver.cuuint32_t(size) for size in (BOX_BYTES // source.itemsize, BOX_ROWS, 1, 1, 1)]
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENTS[source.itemsize]}"),
        len(extents),
        address + int(source.start),
        extents,
        strides,
        box,
        [driver.cuuint32_t(1)] * len(extents),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return np.frombuffer(ctypes.string_at(checked(encoded).getPtr(), _MAP_BYTES), np.int64)
