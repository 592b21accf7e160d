"""Launches a megakernel as a block, a cluster or a cooperative grid, and serves its ring buffers while it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np
from cuda.bindings import driver

from tandem.backends.cuda.launches import configured
from tandem.backends.cuda.nvrtc import checked
from tandem.backends.cuda.ring_buffers import Rings
from tandem.backends.gpu.module import Megakernel
from tandem.backends.gpu.plan import FAULT, BoundStep
from tandem.backends.gpu.runtime import Buffer
from tandem.backends.protocol import Host
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.signature import Sizes

_FUNCTION = driver.CUfunction_attribute
_LAUNCH = driver.CUlaunchAttributeID


class Gpu(Protocol):
    """What the launcher needs of a device."""

    stream: Any
    open_rings: set[Rings]

    def active(self) -> AbstractContextManager[None]: ...

    def pinned(self, size: int) -> AbstractContextManager[Array]: ...

    def finish(self, fault: Buffer, meanwhile: Callable[[], bool]) -> None: ...


class MegakernelLauncher:
    def __init__(
        self, device: Gpu, kernel: Any, step: Megakernel, blocks: int, threads: int, shared_bytes: int
    ) -> None:
        self._device, self._kernel, self._step = device, kernel, step
        config = self._config = configured(kernel, threads, shared_bytes, device.stream.handle)
        config.gridDimX = blocks
        scope = driver.CUlaunchAttribute()
        if step.scope == "cluster":
            checked(driver.cuFuncSetAttribute(kernel, _FUNCTION.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
            scope.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            scope.value.clusterDim.x, scope.value.clusterDim.y, scope.value.clusterDim.z = blocks, 1, 1
        else:
            scope.id, scope.value.cooperative = _LAUNCH.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, step.scope == "grid"
        config.attrs, config.numAttrs = [scope], 1

    def __call__(self, bound: BoundStep, buffers: Sequence[Buffer], resume_at: int, sizes: Sizes, host: Host) -> None:
        with self._rings(sizes, host) as rings:
            with self._device.active():
                self._launch([*map(int, buffers), rings.address if rings else 0, resume_at, *bound.dims])
                self._device.open_rings.update(filter(None, [rings]))
            if rings or self._step.loops:
                self._device.finish(buffers[FAULT], rings.serve if rings else bool)

    def _launch(self, arguments: Sequence[int]) -> None:
        """Launches the kernel with these arguments, each of which is 64 bits wide."""
        values = np.array(arguments, np.int64)
        pointers = np.arange(len(values)) * 8 + values.ctypes.data
        checked(driver.cuLaunchKernelEx(self._config, self._kernel, pointers.ctypes.data, 0))

    @contextmanager
    def _rings(self, sizes: Sizes, host: Host) -> Iterator[Rings | None]:
        if not self._step.rings:
            yield None
            return
        with self._device.pinned(Rings.nbytes(self._step, sizes)) as memory:
            rings = Rings(self._step, memory, sizes, host)
            try:
                yield rings
                rings.drain()
            finally:
                self._device.open_rings.discard(rings)
                rings.consume()
