"""Launches batches of kernels, and replays them as CUDA graphs, whose conditional nodes run branches and loops."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from cuda.bindings import driver

from tandem.backends.cuda.launches import KernelLauncher
from tandem.backends.cuda.nvrtc import checked
from tandem.backends.gpu.module import Manifest
from tandem.backends.gpu.plan import FAULT, Batch, BoundStep
from tandem.backends.gpu.runtime import Buffer
from tandem.compiler.ir.steps import Fail, While

_GRAPHS_KEPT = 256
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_KINDS = driver.CUgraphConditionalNodeType
_NO_EDGE_DATA = (None,) if driver.CUDA_VERSION >= 13000 else ()
"""The argument that CUDA 13 added to the functions that take a node's dependencies."""


class GraphLauncher:
    """Launches batches, and keeps a CUDA graph for each batch and set of addresses, since a graph fixes both.

    The pool hands out the same buffers again and again, so a loop soon repeats itself. A batch without control flow is
    launched kernel by kernel the first time, and captured the second.
    """

    def __init__(
        self,
        manifest: Manifest,
        modules: Iterator[Any],
        control_kernel: Callable[[str], Any],
        stream: Any,
        dependent_launch: bool = False,
    ) -> None:
        """`dependent_launch` turns on programmatic dependent launch: a kernel starts before the previous one ends."""
        self._stream, self._control_kernel, self._dependent_launch = stream, control_kernel, dependent_launch
        self._graphs: OrderedDict[tuple[Batch, tuple[int, ...]], _Graph | None] = OrderedDict()
        self._kernels = {
            variant.name: KernelLauncher(next(modules), function, variant, stream)
            for function in manifest.functions
            for variant in function.variants
        }

    def __call__(self, batch: Batch, buffers: Sequence[Buffer]) -> None:
        addresses = tuple(map(int, buffers))
        key = (batch, addresses)
        if (batch.launches > 1 and key in self._graphs) or any(step.bodies for step in batch.steps):
            graph = self._graphs[key] = self._graphs.pop(key, None) or self._instantiate(batch, addresses)
            checked(driver.cuGraphLaunch(graph.handle, self._stream.handle))
        else:
            for before, step in zip([None, *batch.steps], batch.steps, strict=False):
                self._launch(step, addresses, before)
            self._graphs[key] = None
        if len(self._graphs) > _GRAPHS_KEPT:
            self._graphs.popitem(last=False)

    def _launch(self, step: BoundStep, addresses: Sequence[int], before: BoundStep | None) -> None:
        if step.variant:
            dependent = self._dependent_launch and step.variant.starts_early and bool(before and before.variant)
            self._kernels[step.variant.name](step, addresses, dependent=dependent)
        else:
            assert isinstance(step.step, Fail)
            self._launch_control("check", step.number, step, addresses)

    def _launch_control(self, name: str, number: int, step: BoundStep, addresses: Sequence[int]) -> None:
        """Launches one of the one-thread kernels that read a condition and set a conditional node or a fault."""
        condition = addresses[step.buffers[0][0]] + step.buffers[0][1]
        self._control_kernel(name).prepared_async_call(
            (1, 1), (1, 1, 1), self._stream, number, condition, addresses[FAULT]
        )

    def _instantiate(self, batch: Batch, addresses: Sequence[int]) -> "_Graph":
        """Captures a batch as a CUDA graph.

        A stream captures one graph at a time, so the bodies of conditional nodes are captured afterwards.
        """
        root = checked(driver.cuGraphCreate(0))
        try:
            pending: list[tuple[Any, Sequence[Batch], Callable[[], None]]] = [(root, [batch], lambda: None)]
            while pending:
                graph, batches, finish = pending.pop()
                checked(driver.cuStreamBeginCaptureToGraph(self._stream.handle, graph, None, None, 0, _RELAXED))
                try:
                    steps = [step for batch in batches for step in batch.steps]
                    for before, step in zip([None, *steps], steps, strict=False):
                        if step.bodies:
                            pending += self._conditional(graph, step, addresses)
                        else:
                            self._launch(step, addresses, before)
                    finish()
                finally:
                    checked(driver.cuStreamEndCapture(self._stream.handle))
            return _Graph(checked(driver.cuGraphInstantiate(root, 0)))
        finally:
            checked(driver.cuGraphDestroy(root))

    def _conditional(
        self, graph: Any, step: BoundStep, addresses: Sequence[int]
    ) -> list[tuple[Any, Sequence[Batch], Callable[[], None]]]:
        """Adds a conditional node to the capture.

        It returns each empty body graph, with its batches and the function that ends it.
        """
        loops, stream, context = isinstance(step.step, While), self._stream.handle, checked(driver.cuCtxGetCurrent())
        handle = checked(driver.cuGraphConditionalHandleCreate(graph, context, 0, 0))
        decide = partial(self._launch_control, "go_on" if loops else "choose", int(handle), step, addresses)
        decide()
        parameters = driver.CUgraphNodeParams()
        parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        condition = parameters.conditional
        condition.type = _KINDS.CU_GRAPH_COND_TYPE_WHILE if loops else _KINDS.CU_GRAPH_COND_TYPE_SWITCH
        condition.handle, condition.size, condition.ctx = handle, len(step.bodies), context
        before = driver.cuStreamGetCaptureInfo(stream)[4]
        node = checked(driver.cuGraphAddNode(graph, before, *_NO_EDGE_DATA, len(before), parameters))
        replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        checked(driver.cuStreamUpdateCaptureDependencies(stream, [node], *_NO_EDGE_DATA, 1, replace))
        bodies = zip(parameters.conditional.phGraph_out, step.bodies, strict=True)
        return [(graph, body, decide if loops else lambda: None) for graph, body in bodies]


class _Graph:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        weakref.finalize(self, driver.cuGraphExecDestroy, handle)
