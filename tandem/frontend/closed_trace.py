"""Closed traces, which run as whole programs and write back the tensors that they assign to, and the implicit jit."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from typing import Any, ParamSpec, TypeVar

from tandem.backends import get_backend
from tandem.backends.protocol import AnyArray, Backend, Donation, Executable, Stats, to_host
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Input
from tandem.compiler.ir.symbolic import Dim, vmax
from tandem.compiler.ir.unbacked import Unbacked
from tandem.errors import ProgramError
from tandem.frontend.channels import Channels
from tandem.frontend.padding import Padding
from tandem.frontend.regions import Traced, trace
from tandem.frontend.tensor import Tensor, is_tracing
from tandem.runtime import runner
from tandem.runtime.pytree import name_of, unflatten
from tandem.support.transactions import STATE_LOCK, Transaction, check_readable, commit, uninterrupted

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ClosedTrace:
    """A trace with no scope around it, whose graph takes the arguments and then the captured tensors."""

    def __init__(self, traced: Traced, dims: Iterable[Dim] = ()) -> None:
        self.traced, self._padding = traced, Padding(list(traced.results.values()))
        outputs = [*self._padding.nodes, *traced.updates.values()]
        names: dict[str, None] = {}
        for name in [name_of(("output", *path)) for path in traced.results] + ["state"] * len(outputs):
            names[f"{name}#{len(names)}" if name in names else name] = None
        self.graph = Graph(
            tuple(dims), tuple(traced.inputs), tuple(outputs), tuple(names)[: len(outputs)], tuple(traced.effects)
        )
        _check_closed(self.graph)

    @functools.cached_property
    def state(self) -> dict[int, int]:
        """For each of the last outputs, which are new state, the position of the input that it replaces."""
        inputs = {node: i for i, node in enumerate(self.graph.inputs)}
        return {i: inputs[node] for i, node in enumerate(self.traced.updates, len(self._padding.nodes))}

    def computes_as(self, other: "ClosedTrace") -> bool:
        """Whether one executable serves both traces."""
        return self.graph.fingerprint == other.graph.fingerprint and self.state == other.state

    def run(
        self,
        executable: Executable,
        device: str,
        arguments: Sequence[Any],
        arrays: Sequence[AnyArray],
        compiles: int,
        *,
        on_mesh: bool = False,
    ) -> tuple[Any, Stats]:
        """Runs the program as one transaction: it makes all of its assignments or none."""
        traced, count = self.traced, len(self._padding.nodes)
        targets = traced.updated(arguments)
        reads = [*(x for x in arguments if isinstance(x, Tensor)), *traced.captured]
        host, backend = Channels(traced.recording.channels), get_backend(device)
        donations = [(output, i) for output, i in executable.donations if self.state.get(output) == i >= len(arrays)]

        def call() -> tuple[list[AnyArray], Stats]:
            inputs, donate = self._inputs(backend, arguments, arrays, donations, on_mesh)
            with runner.locating_index_errors(self.graph), host:
                outputs, stats = runner.call(executable, inputs, compiles, host, donate)
            if targets or host.ends:
                pairs = zip(targets, outputs[count:], strict=True)
                changes = [x.change_to(array, device) for x, array in pairs if isinstance(x, Tensor)]
                commit([*changes, (host, "settled", True)])
            return outputs, stats

        check_readable(reads)
        if targets or host.ends:
            writes = [*(x for x in targets if isinstance(x, Tensor)), *host.tokens]
            # A donated buffer cannot be rolled back, so a call that writes over one must reach its commit.
            work = functools.partial(uninterrupted if donations else host.rewinding, call)
            outputs, stats = Transaction(writes, reads, reentrant=False).run(work)
        else:
            outputs, stats = call()
        results = self._padding.trimmed(list(map(to_host, outputs[:count]))) if self._padding.sizes else outputs[:count]
        return unflatten(traced.structure, [Tensor.holding(array, device) for array in results]), stats

    def _inputs(
        self,
        backend: Backend,
        arguments: Sequence[Any],
        arrays: Sequence[AnyArray],
        donations: Iterable[Donation],
        on_mesh: bool,
    ) -> tuple[list[AnyArray], list[Donation]]:
        """Returns the arrays of the arguments and the captured tensors, all as they are at one moment.

        It also returns those of the donations whose buffers have no other owner.
        """
        captured, given = list(self.traced.captured), zip(arguments, arrays, strict=True)
        with STATE_LOCK:
            inputs = [x.realize(backend.name) if isinstance(x, Tensor) else array for x, array in given]
            donate = [(output, i) for output, i in donations if captured[i - len(arrays)].can_donate()]
            # A mesh takes its weights as shards, so none moves whole to one device.
            inputs += [x.realize(backend.name) if on_mesh else x.resident(backend) for x in captured]
        return inputs, donate


def _check_closed(graph: Graph) -> None:
    inputs: set[Node] = set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.op, Input) and node not in inputs:
            raise ProgramError(
                f"tensor {node.op.name!r} was kept from another function's trace; pass it as an argument"
            )
    for size in Graph.region(graph.inputs, graph.outputs, graph.effects).dims:
        if isinstance(size, Unbacked):
            raise ProgramError(f"size {size} is known only inside its loop or branch; pad to a size from outside")
        if size not in graph.dims:
            raise ProgramError(f"dimension {size.name!r} is not an axis of any argument; name it in jit's dims")


def implicit_jit(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorates a function with an implicit jit.

    Outside a trace, each call is traced and run at once as one program, on the device of its largest tensor.
    """

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_tracing():
            return function(*args, **kwargs)
        # With a context of its own, no interrupt can leave the caller inside the trace.
        closed = ClosedTrace(copy_context().run(trace, lambda: function(*args, **kwargs), eager=True))
        tensors = sorted(closed.traced.captured, key=lambda tensor: -vmax(tensor.raw_size))
        backend = get_backend(next(filter(None, (tensor.named_device for tensor in tensors)), None))
        if closed.traced.recording.channels:  # A callback might call the cached executable while this run locks it.
            executable = backend.compile(closed.graph, runner.make_options(None, None))
        else:
            executable = runner.cached_executable(backend, closed.graph)
        result: Result = closed.run(executable, backend.name, (), (), compiles=1)[0]
        return result

    return call
