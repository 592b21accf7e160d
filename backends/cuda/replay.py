"""Launches batches of kernels, and replays them as CUDA graphs, whose conditional nodes run branches and loops."""

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import pycuda.driver as cuda
from cuda.bindings import driver

from tandem.backends.cstyle.module import Manifest
from tandem.backends.cstyle.plan import FAULT, Batch, Bound
from tandem.backends.cstyle.runtime import Buffer
from tandem.backends.cstyle.tile import TensorMap
from tandem.backends.cuda.nvrtc import checked
from tandem.backends.cuda.warpgroups import BOX_BYTES, BOX_ROWS, FIRST_MAP
from tandem.compiler.steps import Fail, Repeat

_GRAPHS_KEPT = 256
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_KINDS = driver.CUgraphConditionalNodeType


class Replayer:
    """A CUDA graph fixes its grids and addresses, so there is one for each batch and set of buffers.

    The pool hands the same buffers out again and again, so a loop soon repeats itself. The first time a combination is
    seen its kernels are simply launched, if nothing steers them; the second time they are captured.
    """

    def __init__(self, manifest: Manifest, modules: Iterator[Any], steering: Callable[[str], Any], stream: Any) -> None:
        self._stream, self._steering = stream, steering
        self._graphs: OrderedDict[tuple[Batch, tuple[int, ...]], _Graph | None] = OrderedDict()
        self._kernels = {}
        for function in manifest.functions:
            for variant in function.variants:
                kernel = next(modules).get_function(variant.name)
                kernel.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, variant.shared_bytes)
                buffers = function.slots + function.checks_indices
                maps = f"{FIRST_MAP}x" * bool(variant.maps) + "128s" * len(variant.maps)
                kernel.prepare(maps + "P" * buffers + "q" * len(function.dims))
                self._kernels[variant.name] = kernel

    def __call__(self, batch: Batch, buffers: Sequence[Buffer]) -> None:
        addresses = tuple(map(int, buffers))
        key = (batch, addresses)
        if (batch.launches > 1 and key in self._graphs) or any(step.bodies for step in batch.steps):
            graph = self._graphs[key] = self._graphs.pop(key, None) or self._instantiate(batch, addresses)
            checked(driver.cuGraphLaunch(graph.handle, self._stream.handle))
        else:
            for step in batch.steps:
                self._launch(step, addresses)
            self._graphs[key] = None
        if len(self._graphs) > _GRAPHS_KEPT:
            self._graphs.popitem(last=False)

    def _launch(self, step: Bound, addresses: Sequence[int]) -> None:
        if (variant := step.variant) is None:
            assert isinstance(step.step, Fail)
            self._steer("check", step.number, step, addresses)
            return
        pointers = [addresses[which] + offset for which, offset in step.buffers]
        self._kernels[variant.name].prepared_async_call(
            (step.number, variant.calls),
            (variant.threads, 1, 1),
            self._stream,
            *(_encoded(x, pointers[x.slot]) for x in step.maps),
            *pointers,
            *step.dims,
            shared_size=variant.shared_bytes,
        )

    def _steer(self, name: str, number: int, step: Bound, addresses: Sequence[int]) -> None:
        word = addresses[step.buffers[0][0]] + step.buffers[0][1]
        self._steering(name).prepared_async_call((1, 1), (1, 1, 1), self._stream, number, word, addresses[FAULT])

    def _instantiate(self, batch: Batch, addresses: Sequence[int]) -> "_Graph":
        """One stream captures one graph at a time, so the bodies of conditional nodes wait their turn."""
        root = checked(driver.cuGraphCreate(0))
        try:
            pending: list[tuple[Any, Sequence[Batch], Callable[[], None]]] = [(root, [batch], lambda: None)]
            while pending:
                graph, batches, finish = pending.pop()
                checked(driver.cuStreamBeginCaptureToGraph(self._stream.handle, graph, None, None, 0, _RELAXED))
                try:
                    for step in (step for batch in batches for step in batch.steps):
                        if step.bodies:
                            pending += self._conditional(graph, step, addresses)
                        else:
                            self._launch(step, addresses)
                    finish()
                finally:
                    checked(driver.cuStreamEndCapture(self._stream.handle))
            return _Graph(checked(driver.cuGraphInstantiate(root, 0)))
        finally:
            checked(driver.cuGraphDestroy(root))

    def _conditional(
        self, graph: Any, step: Bound, addresses: Sequence[int]
    ) -> list[tuple[Any, Sequence[Batch], Callable[[], None]]]:
        """Adds the node to the capture. Gives each of its empty graphs, with what goes in it and what ends it."""
        loops, stream, context = isinstance(step.step, Repeat), self._stream.handle, checked(driver.cuCtxGetCurrent())
        handle = checked(driver.cuGraphConditionalHandleCreate(graph, context, 0, 0))
        decide = partial(self._steer, "go_on" if loops else "choose", int(handle), step, addresses)
        decide()
        parameters = driver.CUgraphNodeParams()
        parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        condition = parameters.conditional
        condition.type = _KINDS.CU_GRAPH_COND_TYPE_WHILE if loops else _KINDS.CU_GRAPH_COND_TYPE_SWITCH
        condition.handle, condition.size, condition.ctx = handle, len(step.bodies), context
        *_, before, _, count = driver.cuStreamGetCaptureInfo(stream)
        node = checked(driver.cuGraphAddNode(graph, before, None, count, parameters))
        replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        checked(driver.cuStreamUpdateCaptureDependencies(stream, [node], None, 1, replace))
        bodies = zip(parameters.conditional.phGraph_out, step.bodies, strict=True)
        return [(graph, body, decide if loops else lambda: None) for graph, body in bodies]


@lru_cache(maxsize=4096)
def _encoded(source: TensorMap, address: int) -> bytes:
    """With five axes. The driver takes no empty one, and nothing is then read."""
    extents = [driver.cuuint64_t(max(int(size), 1)) for size in (*source.extents, 1, 1, 1)[:5]]
    strides = [driver.cuuint64_t(max(int(size), 16)) for size in (*source.strides, 0, 0, 0)[:4]]
    box = [driver.cuuint32_t(size) for size in (BOX_BYTES // source.itemsize, BOX_ROWS, 1, 1, 1)]
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * source.itemsize}"),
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
    return ctypes.string_at(checked(encoded).getPtr(), 128)


class _Graph:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        weakref.finalize(self, driver.cuGraphExecDestroy, handle)
