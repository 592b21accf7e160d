"""Launches batches of kernels, and replays them as CUDA graphs, whose conditional nodes run branches and loops."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import compress, count
from operator import ne
from threading import Lock
from typing import Any, Self, cast

from cuda.bindings import driver

from tandem.backends.cuda.launches import KernelLauncher, launch_control, update_control
from tandem.backends.cuda.nvrtc import checked
from tandem.backends.gpu.module import Manifest
from tandem.backends.gpu.plan import FAULT, Batch, BoundStep
from tandem.backends.gpu.runtime import Buffer
from tandem.compiler.ir.steps import Fail, While

_BATCHES_KEPT = 256
_GRAPHS_OF_A_BATCH = 4
"""An allocator soon repeats itself, with so many sets of addresses or fewer."""
_CAPTURE_LOCK = Lock()
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_KINDS = driver.CUgraphConditionalNodeType
_NO_EDGE_DATA = (None,) if driver.CUDA_VERSION >= 13000 else ()
"""The argument that CUDA 13 added to the functions that take a node's dependencies."""


class GraphLauncher:
    """Launches the batches of one module, kernel by kernel or as CUDA graphs."""

    def __init__(
        self,
        manifest: Manifest,
        modules: Iterator[Any],
        control_kernel: Callable[[str], Any],
        streams: tuple[Any, Any],
        dependent_launch: bool = False,
    ) -> None:
        """`streams` are the device's own and one to capture on.

        `dependent_launch` turns on programmatic dependent launch: a kernel starts before the previous one ends.
        """
        self._stream, self._capturing = (stream.handle for stream in streams)
        self._control_kernel, self._dependent_launch = control_kernel, dependent_launch
        self._replays = lru_cache(_BATCHES_KEPT)(partial(Replay, cast(Self, weakref.proxy(self))))
        self._kernels = {
            variant.name: KernelLauncher(next(modules), function, variant)
            for function in manifest.functions
            for variant in function.variants
        }

    def __call__(self, batch: Batch, buffers: Sequence[Buffer]) -> None:
        self._replays(batch)(tuple(map(int, buffers)), self._stream)

    def launch_each(self, batch: Batch, addresses: Sequence[int], stream: int) -> None:
        for before, step in zip([None, *batch.steps], batch.steps, strict=False):
            self._launch(step, addresses, before, stream)

    def update(self, graph: "_Graph", step: BoundStep, node: Any, addresses: Sequence[int]) -> None:
        if step.variant:
            self._kernels[step.variant.name].update(graph.handle, node, step, addresses)
        else:
            update_control(self._control_kernel("check"), graph.handle, node, step.number, *_flags(step, addresses))

    def _launch(self, step: BoundStep, addresses: Sequence[int], before: BoundStep | None, stream: int) -> None:
        if step.variant:
            dependent = self._dependent_launch and step.variant.starts_early and bool(before and before.variant)
            self._kernels[step.variant.name](step, addresses, stream, dependent=dependent)
        else:
            assert isinstance(step.step, Fail)
            self._launch_control("check", step.number, step, addresses, stream)

    def _launch_control(self, name: str, number: int, step: BoundStep, addresses: Sequence[int], stream: int) -> None:
        """Launches one of the one-thread kernels that read a condition and set a conditional node or a fault."""
        launch_control(self._control_kernel(name), stream, number, *_flags(step, addresses))

    def instantiate(self, batch: Batch, addresses: tuple[int, ...]) -> "_Graph":
        """Captures a batch as a CUDA graph.

        A stream captures one graph at a time, so the bodies of conditional nodes are captured afterwards.
        """
        result, stream = _Graph(addresses), self._capturing
        pending: list[tuple[Any, Sequence[Batch], Callable[[], None]]] = [(result.source, [batch], lambda: None)]
        while pending:
            graph, batches, finish = pending.pop()
            with _CAPTURE_LOCK:
                checked(driver.cuStreamBeginCaptureToGraph(stream, graph, None, None, 0, _RELAXED))
                try:
                    steps = [step for batch in batches for step in batch.steps]
                    for before, step in zip([None, *steps], steps, strict=False):
                        if step.bodies:
                            pending += self._conditional(graph, step, addresses)
                        else:
                            self._launch(step, addresses, before, stream)
                            result.nodes.append(driver.CUgraphNode(int(driver.cuStreamGetCaptureInfo(stream)[4][0])))
                    finish()
                finally:
                    checked(driver.cuStreamEndCapture(stream))
        result.instantiate()
        return result

    def _conditional(
        self, graph: Any, step: BoundStep, addresses: Sequence[int]
    ) -> list[tuple[Any, Sequence[Batch], Callable[[], None]]]:
        """Adds a conditional node to the capture.

        It returns each empty body graph, with its batches and the function that ends it.
        """
        loops, stream, context = isinstance(step.step, While), self._capturing, checked(driver.cuCtxGetCurrent())
        handle = checked(driver.cuGraphConditionalHandleCreate(graph, context, 0, 0))
        decide = partial(self._launch_control, "go_on" if loops else "choose", int(handle), step, addresses, stream)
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


def _flags(step: BoundStep, addresses: Sequence[int]) -> tuple[int, int]:
    """Returns the addresses of a step's condition and of the fault record."""
    return addresses[step.buffers[0][0]] + step.buffers[0][1], addresses[FAULT]


class _Graph:
    """An executable graph, the addresses that it has now, and the node of each step in the graph that it came from."""

    def __init__(self, addresses: tuple[int, ...]) -> None:
        self.addresses, self.nodes, self.source = addresses, list[Any](), checked(driver.cuGraphCreate(0))
        weakref.finalize(self, driver.cuGraphDestroy, self.source)

    def instantiate(self) -> None:
        self.handle = checked(driver.cuGraphInstantiate(self.source, 0))
        weakref.finalize(self, driver.cuGraphExecDestroy, self.handle)


class Replay:
    """Launches one batch: kernel by kernel the first time, unless it has control flow, and then as a CUDA graph.

    A graph fixes its addresses. For new ones the oldest graph is updated, which takes time only for the kernels whose
    addresses differ. Addresses that come back, as those of two alternating buffers do, get a graph of their own.
    """

    def __init__(self, launcher: GraphLauncher, batch: Batch) -> None:
        self._launcher, self._batch, self._graphs = launcher, batch, list[_Graph]()
        self._is_updatable = all(step.variant or isinstance(step.step, Fail) for step in batch.steps)
        self._displaced = deque[tuple[int, ...]](maxlen=_GRAPHS_OF_A_BATCH)
        """The latest addresses that were used, and that no graph has now."""

    def __call__(self, addresses: tuple[int, ...], stream: int) -> None:
        for graph in self._graphs:
            if graph.addresses == addresses:
                break
        else:
            if self._is_updatable and not (self._batch.steps and (self._graphs or self._displaced)):
                self._displaced.append(addresses)
                return self._launcher.launch_each(self._batch, addresses, stream)
            graph = self._graph_for(addresses)
        checked(driver.cuGraphLaunch(graph.handle, stream))
        return None

    @cached_property
    def _users(self) -> dict[int, list[int]]:
        """The numbers of the steps that use each buffer."""
        users = defaultdict[int, list[int]](list)
        for number, step in enumerate(self._batch.steps):
            for which in (*(which for which, _ in step.buffers), *([] if step.variant else [FAULT])):
                users[which].append(number)
        return users

    def _graph_for(self, addresses: tuple[int, ...]) -> _Graph:
        graphs, steps = self._graphs, self._batch.steps
        deserves_one = addresses in self._displaced and len(graphs) < _GRAPHS_OF_A_BATCH
        if not graphs or not self._is_updatable or deserves_one:
            graphs[:] = self._launcher.instantiate(self._batch, addresses), *graphs[: _GRAPHS_OF_A_BATCH - 1]
            return graphs[0]
        graph = graphs.pop()
        changed = compress(count(), map(ne, graph.addresses, addresses))
        for number in {number for which in changed for number in self._users[which]}:
            self._launcher.update(graph, steps[number], graph.nodes[number], addresses)
        self._displaced.append(graph.addresses)
        graph.addresses = addresses
        graphs.insert(0, graph)
        return graph
