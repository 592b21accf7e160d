"""Hoists the constants that change from trace to trace into inputs, so that their next values need no compilation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Constant, Input
from tandem.frontend.regions import Traced
from tandem.frontend.tensor import Tensor


@dataclass(frozen=True)
class Constants:
    """The constants of a trace that could be inputs, and the positions of those that are."""

    nodes: Sequence[Node] = ()
    hoisted: frozenset[int] = frozenset()


def hoist_changed(traced: Traced, earlier: Constants) -> tuple[Traced, Constants]:
    """Turns into inputs the constants that differ from an earlier trace's. Those inside loops and branches stay."""
    graph = traced.graph()
    nodes = [x for x in graph.nodes if isinstance(x.op, Constant) and (x.shape or x.dtype in dtypes.FLOATS)]
    if [x.type for x in nodes] != [x.type for x in earlier.nodes]:
        return traced, Constants(nodes)
    hoisted = earlier.hoisted | {i for i, x in enumerate(nodes) if x.op != earlier.nodes[i].op}
    inputs = {nodes[i]: apply(Input("captured", nodes[i].type)) for i in sorted(hoisted)}
    tensors = {Tensor.holding(x.op.compute((), int), None): node for x, node in inputs.items()}
    graph, count = graph.rewrite(lambda node: inputs.get(node, node)), len(traced.results)
    traced = replace(
        traced,
        captured={**traced.captured, **tensors},
        results=dict(zip(traced.results, graph.outputs[:count], strict=True)),
        updates=dict(zip(traced.updates, graph.outputs[count:], strict=True)),
        effects=graph.effects,
    )
    return traced, Constants(nodes, hoisted)
