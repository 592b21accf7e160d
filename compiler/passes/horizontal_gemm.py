"""Linear layers with one input and constant weights, such as attention's three, as slices of one wider layer."""

from collections import Counter, defaultdict

from tandem.compiler.ir.builders import call
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.primitives import Broadcast, Concat, Constant, Contraction, Elementwise, MatMul, Slice
from tandem.compiler.ir.symbolic import total
from tandem.compiler.ir.views import base_of
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.target import Target


def fuse_horizontal_gemms(graph: Graph, target: Target) -> Graph:
    """Only for tensor cores, and layers that products read, since no other work can follow a slice in its kernel."""
    uses = Counter(source for node in graph.nodes for source in node.inputs)
    operands = {base_of(x) for node in graph.nodes if isinstance(node.op, Contraction) for x in node.inputs}
    families: dict[Node, dict[Node, tuple[Node, Node]]] = defaultdict(dict)
    for node in graph.nodes if target.precision in target.aligned_operands else ():
        if node in operands and node.op == Elementwise(Fn.ADD) and target.is_large(node.shape):
            product, bias = sorted(node.inputs, key=lambda x: not isinstance(x.op, MatMul))
            if product.op == MatMul() and uses[product] == 1:
                matrix, vector = _constant(product.inputs[1], 2), _constant(bias, 1)
                if matrix and vector:
                    families[product.inputs[0]][node] = matrix, vector
    if not (joined := {next(iter(family)): x for x, family in families.items() if len(family) > 1}):
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in joined:
            with layer(node.layer):
                new |= _slices(new[joined[node]], families[joined[node]])
        new.setdefault(node, node.over(new))
    return simplify(graph.renewed(new), target.precision)


def _constant(node: Node, rank: int) -> Node | None:
    source = node.inputs[0] if isinstance(node.op, Broadcast) else node
    return source if isinstance(base_of(source).op, Constant) and source.shape == node.shape[-rank:] else None


def _slices(x: Node, family: dict[Node, tuple[Node, Node]]) -> dict[Node, Node]:
    matrix, vector = (
        apply(Concat(axis), *parts) for axis, parts in zip((1, 0), zip(*family.values(), strict=True), strict=True)
    )
    product = apply(MatMul(), x, apply(Broadcast((*x.shape[:-2], *matrix.shape)), matrix))
    whole, widths = call(Fn.ADD, product, apply(Broadcast(product.shape), vector)), [node.shape[-1] for node in family]
    return {
        node: apply(Slice(len(x.shape) - 1, total(widths[:i]), 1, widths[i]), whole) for i, node in enumerate(family)
    }
