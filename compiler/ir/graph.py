"""The graph: immutable, typed SSA over the primitives."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.primitives import Input, Known, Primitive, Shape, TensorType
from tandem.compiler.ir.symbolic import Symbol, symbols

T = TypeVar("T")

_layer: ContextVar[str | Callable[[], str]] = ContextVar("layer", default="")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Primitive
    inputs: tuple[Node, ...]
    type: TensorType
    layer: str
    """The model's own name for the layer that this came from, which may be any text, or empty."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def dims(self) -> set[Symbol]:
        """The dynamic and unbacked sizes that the node depends on directly."""
        return symbols(*self.shape, *self.op.sizes)

    def over(self, new: Mapping[Node, Node]) -> Node:
        """The node with other inputs."""
        inputs = tuple(new[source] for source in self.inputs)
        return self if inputs == self.inputs else Node(self.op, inputs, self.type, self.layer)

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"


def apply(op: Primitive, *inputs: Node) -> Node:
    name = _layer.get()
    return Node(op, inputs, op.infer([node.type for node in inputs]), name if isinstance(name, str) else name())


@contextmanager
def layer(name: str | Callable[[], str]) -> Iterator[None]:
    """Nodes made inside belong to this layer, or to the one that a function names as each is made."""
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


def compute_node(root: Node, given: Mapping[Node, Array], known: Known) -> Array:
    """Evaluates a node on NumPy, from the values of some nodes that it is made from."""
    values = dict(given)
    for node in topological([root], given):
        values[node] = node.op.compute([values[source] for source in node.inputs], known)
    return values[root]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A closed function: every value in it comes from its inputs, and every size from its dims.

    That makes it a region too: a primitive can hold graphs among its parameters. A graph contains just what its outputs
    need, so dead code disappears whenever one is built.
    """

    dims: tuple[Symbol, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    output_names: tuple[str, ...]
    effects: tuple[Node, ...] = ()
    """The nodes with side effects, in the order they were made. An unbacked size is therefore read before any use."""
    quantized_ports: tuple[tuple[str, float, int], ...] = ()
    """The name, the scale and the zero point of each input and output that holds codes. They are only for the user."""

    @staticmethod
    def region(inputs: Iterable[Node], outputs: Iterable[Node], effects: Iterable[Node] = ()) -> Graph:
        """A graph whose dims are all the sizes that it uses and does not read from a tensor itself."""
        inputs, outputs, effects = tuple(inputs), tuple(outputs), tuple(effects)
        free = {symbol for node in topological([*inputs, *effects, *outputs]) for symbol in node.dims}
        dims = sorted(free - _sizes_read_by(effects), key=lambda symbol: symbol.name)
        return Graph(tuple(dims), inputs, outputs, tuple(map(str, range(len(outputs)))), effects)

    @cached_property
    def nodes(self) -> list[Node]:
        return topological([*self.effects, *self.outputs])

    @cached_property
    def users(self) -> Mapping[Node, Sequence[Node]]:
        """For each node and input, the distinct nodes that take it as an operand, in topological order."""
        found: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                found[source].append(node)
        return found

    @property
    def defined_sizes(self) -> set[Symbol]:
        """The unbacked sizes that the graph itself reads from tensors."""
        return _sizes_read_by(self.effects)

    def rewrite(self, rule: Callable[[Node], Node], arguments: Iterable[Node] | None = None) -> Graph:
        """Replaces each node by `rule(node)`, inputs first. The rule sees its node over the replaced inputs.

        With `arguments` in place of its inputs, the result's outputs and effects belong to the graph around them.
        """
        new = dict(zip(self.inputs, self.inputs if arguments is None else arguments, strict=True))
        for node in self.nodes:
            if node not in new:
                with layer(node.layer):
                    new[node] = rule(node.over(new))
        inputs, outputs, effects = (tuple(map(new.__getitem__, x)) for x in (self.inputs, self.outputs, self.effects))
        return replace(self, inputs=inputs, outputs=outputs, effects=effects)

    def renewed(self, new: Mapping[Node, Node]) -> Graph:
        """The graph with the same inputs, and with each output and effect replaced by its image in `new`."""
        return replace(self, outputs=tuple(new[x] for x in self.outputs), effects=tuple(new[x] for x in self.effects))

    def with_ops(self, ops: Mapping[Node, Primitive]) -> Graph:
        """The graph in which some nodes have other primitives of the same type."""
        if not ops:
            return self
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = replace(node.over(new), op=ops[node]) if node in ops else node.over(new)
        return self.renewed(new)

    def inlined(self, arguments: Iterable[Node]) -> Graph:
        return self.rewrite(lambda node: node, arguments)

    def __str__(self) -> str:
        from tandem.compiler.ir.printer import format_graph

        return format_graph(self)

    def __repr__(self) -> str:
        return f"Graph({self.fingerprint})"

    @cached_property
    def fingerprint(self) -> str:
        from tandem.compiler.ir.printer import format_graph

        text = format_graph(self, expand_regions=False) + "".join(map(repr, self.quantized_ports))
        return hashlib.sha256(text.encode()).hexdigest()


def _sizes_read_by(effects: Iterable[Node]) -> set[Symbol]:
    return {size for node in effects for size in node.op.defined_sizes}


def is_verifying() -> bool:
    """Whether TANDEM_VERIFY asks for the verifiers to run after each pass, as it does in the tests."""
    return os.environ.get("TANDEM_VERIFY", "0") not in ("", "0")


def verify(graph: Graph) -> None:
    """Checks what every pass may assume. A failure is a bug in whatever built the graph."""
    inputs, dims = set(graph.inputs), set(graph.dims) | graph.defined_sizes
    assert [node for node in graph.nodes if node.op.has_effect] == list(graph.effects), "an effect is out of its turn"
    assert len(graph.outputs) == len(graph.output_names), "each output needs one name"
    assert len({dim.name for dim in dims}) == len(dims), "two dims share a name"
    for node in graph.nodes:
        assert isinstance(node.op, Input) == (node in inputs), f"{node} is not among the graph's inputs"
        assert node.dims <= dims, f"{node} has an undeclared dim"
        inferred = node.op.infer([source.type for source in node.inputs])
        assert node.type == inferred, f"{node} should have type {inferred}"
