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


def configured(kernel: Any, threads: int, shared_bytes: int, stream: Any) -> Any:
    """Returns the launch configuration of a grid of one block."""
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(kernel, limit, shared_bytes))
    config = driver.CUlaunchConfig()
    config.blockDimX, config.sharedMemBytes, config.hStream = threads, shared_bytes, driver.CUstream(stream.handle)
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    return config


class KernelLauncher:
    def __init__(self, module: Any, function: Function, variant: Variant, stream: Any) -> None:
        self._kernel = checked(driver.cuModuleGetFunction(module, variant.name.encode()))
        self._config = configured(self._kernel, variant.threads, variant.shared_bytes, stream)
        dependent = driver.CUlaunchAttribute()
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        self._config.gridDimY, self._config.attrs = variant.calls, [dependent]
        buffers = [8 * function.slots] if variant.calls > 1 else [8] * function.slots
        sizes = [*[_MAP_BYTES] * len(variant.maps), *buffers, *[8] * (function.checks_indices + len(function.dims))]
        self._offsets = np.array([0, *accumulate(sizes)], np.int64)

    def __call__(self, step: BoundStep, addresses: Sequence[int], *, dependent: bool) -> None:
        """Launches the kernel. If `dependent`, its blocks may start while the previous kernel's are ending."""
        pointers = [addresses[which] + offset for which, offset in step.buffers]
        words = np.array([*pointers, *step.dims], np.int64)
        values = (
            np.concatenate([*(_tma_descriptor(x, pointers[x.slot]) for x in step.maps), words]) if step.maps else words
        )
        arguments = self._offsets + values.ctypes.data
        self._config.gridDimX, self._config.numAttrs = step.number, dependent
        checked(driver.cuLaunchKernelEx(self._config, self._kernel, arguments.ctypes.data, 0))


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
