"""The graph: immutable, typed SSA over the primitives."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from tandem.compiler.dtypes import DType
from tandem.compiler.primitives import Input, Iota, Primitive, Shape, Slice, TensorType
from tandem.compiler.symbolic import Dim, Symbol, symbols

T = TypeVar("T")

_layer = ContextVar("layer", default="")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Primitive
    inputs: tuple[Node, ...]
    type: TensorType
    layer: str
    """The model's own name for the layer this came from. Any text; empty if there is none."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def dims(self) -> set[Symbol]:
        """The dynamic dimensions that the node depends on directly."""
        return symbols(*self.shape, self.op.start if isinstance(self.op, Iota | Slice) else 0)

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"


def apply(op: Primitive, *inputs: Node) -> Node:
    return Node(op, inputs, op.infer([node.type for node in inputs]), _layer.get())


@contextmanager
def layer(name: str) -> Iterator[None]:
    """Nodes made inside belong to this layer."""
    token = _layer.set(name)
    try:
        yield
    finally:
        _layer.reset(token)


def post_order(roots: Iterable[T], needs: Callable[[T], Sequence[T]], done: Container[T] = ()) -> list[T]:
    """The roots and all that they need, each after its needs, leaving out those in `done`. It does not recurse."""
    order: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif item not in seen and item not in done:
            seen.add(item)
            stack.append((item, True))
            stack.extend((need, False) for need in reversed(needs(item)))
    return order


def topological(roots: Iterable[Node], done: Container[Node] = ()) -> list[Node]:
    return post_order(roots, lambda node: node.inputs, done)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A closed function: every value in it comes from its inputs, and every size from its dims.

    That makes it a region too: a primitive can hold graphs among its parameters. A graph contains just what its outputs
    need, so dead code disappears whenever one is built.
    """

    dims: tuple[Dim, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    output_names: tuple[str, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return topological(self.outputs)

    def rewrite(self, rule: Callable[[Node], Node]) -> Graph:
        """Replaces each node by `rule(node)`, inputs first. The rule sees its node over the replaced inputs."""
        new = {node: node for node in self.inputs}
        for node in self.nodes:
            if node not in new:
                inputs = tuple(new[source] for source in node.inputs)
                with layer(node.layer):
                    new[node] = rule(node if inputs == node.inputs else replace(node, inputs=inputs))
        return replace(self, outputs=tuple(new[node] for node in self.outputs))

    def __str__(self) -> str:
        names = {node: f"%{i}" for i, node in enumerate(dict.fromkeys([*self.inputs, *self.nodes]))}
        lines = [f"dim {dim.name!r} {dim.min}:{dim.max}" for dim in self.dims]
        for node, name in names.items():
            operands = "".join(f" {names[source]}" for source in node.inputs)
            lines.append(f"{name}: {node.type} = {node.op}{operands}" + f"  # {node.layer!r}" * bool(node.layer))
        lines += [f"output {name!r} {names[node]}" for name, node in zip(self.output_names, self.outputs, strict=True)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Graph({self.fingerprint})"

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(str(self).encode()).hexdigest()


def verify(graph: Graph) -> None:
    """Checks what every pass may assume. A failure is a bug in whatever built the graph."""
    inputs, dims = set(graph.inputs), set(graph.dims)
    assert len(graph.outputs) == len(graph.output_names), "each output needs one name"
    assert len({dim.name for dim in dims}) == len(graph.dims), "two dims share a name"
    for node in graph.nodes:
        assert isinstance(node.op, Input) == (node in inputs), f"{node} is not among the graph's inputs"
        assert node.dims <= dims, f"{node} has an undeclared dim"
        inferred = node.op.infer([source.type for source in node.inputs])
        assert node.type == inferred, f"{node} should have type {inferred}"
