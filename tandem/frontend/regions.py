"""Traces a Python function into a region, a graph of its own, and turns the region's outputs back into tensors."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tandem.compiler.ir.graph import Graph, Node, apply, topological
from tandem.compiler.ir.primitives import Input, TensorType, require
from tandem.frontend.scope import Recording, Scope, current_scope, within
from tandem.frontend.tensor import Parameter, Tensor, lost_write
from tandem.functions import asarray
from tandem.runtime.pytree import Path, flatten, is_tensor, unflatten


@dataclass(frozen=True)
class Traced:
    """The result of tracing one function."""

    arguments: Sequence[Node]
    captured: Mapping[Tensor, Node]
    """The input that stands for each outer tensor."""
    results: Mapping[Path, Node]
    structure: Any
    updates: Mapping[Node, Node]
    """For each input whose tensor was assigned to, its last value."""
    effects: Sequence[Node]
    recording: Recording
    written_views: Mapping[int, str]
    """For each argument with a view that the function wrote to and then made no use of, the user's line."""

    @property
    def inputs(self) -> list[Node]:
        return [*self.arguments, *self.captured.values()]

    def graph(self) -> Graph:
        """Returns the region, whose outputs are the results and then the updates."""
        return Graph.region(self.inputs, [*self.results.values(), *self.updates.values()], self.effects)

    def updated(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns the tensor or the argument that each update assigns to, in a call with these arguments."""
        for position, line in self.written_views.items():
            if isinstance(arguments[position], Tensor):
                raise lost_write(line)
        if not self.updates:
            return []
        sources = dict(zip(self.inputs, [*arguments, *self.captured], strict=True))
        targets = [sources[node] for node in self.updates]
        routes = Counter(map(id, sources.values()))
        require(
            all(routes[id(x)] == 1 for x in targets if isinstance(x, Tensor)),
            "a tensor that a function assigns to reaches it twice, as arguments or from outside; pass x.copy() for one",
        )
        return targets

    def finish(self, outputs: Sequence[Node], arguments: Sequence[Any]) -> Any:
        """Makes the assignments and returns the results, given the region's outputs as nodes of the current scope."""
        for target, node in zip(self.updated(arguments), outputs[len(self.results) :], strict=True):
            if isinstance(target, Tensor):
                target.rebind(node)
        return unflatten(self.structure, [Tensor(node) for node in outputs[: len(self.results)]])


def is_operand(value: Any) -> bool:
    """Whether an argument becomes a placeholder. A parameter does not, since it must remain the same object."""
    return is_tensor(value) and not isinstance(value, Parameter)


def placeholders(types: Sequence[TensorType]) -> list[Input]:
    return [Input("argument", kind) for kind in types]


def trace(
    function: Callable[..., Any],
    inputs: Sequence[Input] = (),
    *,
    origins: Sequence[Tensor] = (),
    runs_once: bool = True,
    eager: bool = False,
    leaves: Callable[[Any], bool] = is_tensor,
) -> Traced:
    """Calls the function with a tensor for each input. `origins` are the outer tensors that those are sure to equal."""
    scope = Scope(current_scope(), eager=eager, runs_once=runs_once)
    arguments = list(map(apply, inputs))
    scope.origins |= dict(zip(arguments, origins, strict=False))
    try:
        with within(scope):
            tensors = list(map(Tensor, arguments))
            found, structure = flatten(function(*tensors), leaves)
            results = {path: asarray(value).node for path, value in found.items()}
            pairs = zip(arguments, tensors, strict=True)
            updates = {node: x.version() for node, x in pairs if x.version() is not node}
    finally:
        scope.is_open = False
    updates |= {scope.captured[tensor]: node for tensor, node in scope.written.items()}
    views = _unused_writes(tensors, [*results.values(), *updates.values(), *scope.effects])
    return Traced(arguments, scope.captured, results, structure, updates, scope.effects, scope.recording, views)


def _unused_writes(arguments: Sequence[Tensor], roots: Sequence[Node]) -> dict[int, str]:
    """Returns the line of each write to a view of an argument that none of the roots depends on."""
    writes = [(i, view, line) for i, x in enumerate(arguments) for view, line in x.written_views]
    used = set(topological(roots)) if writes else set()
    return {i: line for i, view, line in writes if view.version() not in used}
