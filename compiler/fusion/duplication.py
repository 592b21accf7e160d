"""Producer duplication: finds the tensors that are cheaper to compute in each consumer than to store and load."""

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, post_order
from tandem.compiler.ir.im2col import Patches
from tandem.compiler.ir.primitives import (
    Cast,
    Contraction,
    Elementwise,
    Gather,
    Hint,
    Iota,
    MultiResult,
    Overwrite,
    View,
)
from tandem.compiler.ir.symbolic import product
from tandem.compiler.ir.views import base_of, merges_axes
from tandem.compiler.target import Target

_MOST_COPIES = 8
_MOST_INDEX_STEPS = 12


def duplicated_producers(graph: Graph, target: Target) -> dict[Node, int]:
    """The nodes that fusion may duplicate, each with the most copies that it may make."""
    hints = (node for node in graph.nodes if node.op == Hint(stored=False))
    hinted = post_order(hints, lambda node: [x for x in node.inputs if isinstance(x.op, Elementwise | Cast | View)])
    cheap = () if target.costs.overlaps_epilogues else (*_cheap(graph, target), *_sizes(graph))
    free = (*hinted, *(_flat_indices(graph, target) if target.computes_indices else ()))
    return dict.fromkeys(cheap, _MOST_COPIES) | dict.fromkeys(free, len(graph.nodes))


def _flat_indices(graph: Graph, target: Target) -> list[Node]:
    """The large indices that a few steps make from small tensors, as those of `take_along_axis` often are."""

    def large_operands(node: Node) -> list[Node]:
        return [x for x in node.inputs if target.is_large(x.shape)]

    found = []
    for indices in {node.inputs[1] for node in graph.nodes if isinstance(node.op, Gather)}:
        steps = post_order([indices], large_operands) if target.is_large(indices.shape) else []
        if len(steps) <= _MOST_INDEX_STEPS and all(isinstance(x.op, Elementwise | Cast | View) for x in steps):
            found += steps
    return found


def _cheap(graph: Graph, target: Target) -> set[Node]:
    """The large tensors that a few operations make from others that together are no wider, so no dearer to load."""
    stored, found = _stored_anyway(graph), set[Node]()
    sources: dict[Node, frozenset[Node]] = {}  # The large tensors that a kernel reads to have each node.
    steps: dict[Node, frozenset[Node]] = {}
    for node in graph.nodes:
        large = target.is_large(node.shape) and not isinstance(node.op, Iota) and uniform_value(node) is None
        sources[node], steps[node] = frozenset([node] if large else []), frozenset()
        if not large or node in stored or merges_axes(node) or not isinstance(node.op, Elementwise | Cast | View):
            continue
        read = frozenset[Node]().union(*(sources[x] for x in node.inputs))
        done = frozenset([node] if isinstance(node.op, Elementwise) else []).union(*(steps[x] for x in node.inputs))
        cheap = len(done) <= target.costs.operations_per_round_trip
        if cheap and sum(x.dtype.itemsize for x in read) <= node.dtype.itemsize:
            found.add(node)
        if node in found or isinstance(node.op, View) or (cheap and len(graph.users[node]) == 1):
            sources[node], steps[node] = read, done
    return found


def _sizes(graph: Graph) -> list[Node]:
    """The dynamic sizes that are cast to floats, as the count that a mean divides by is."""
    casts = (node for node in graph.nodes if isinstance(node.op, Cast) and product(node.shape) == 1)
    return [node for node in casts if isinstance(base_of(node.inputs[0]).op, Iota)]


def _stored_anyway(graph: Graph) -> set[Node]:
    """The tensors that are materialised whatever fusion decides."""
    stored = set(graph.outputs)
    for node in graph.nodes:
        if isinstance(node.op, Contraction | Gather | Patches):
            stored.update(map(base_of, node.inputs))
        elif isinstance(node.op, MultiResult) or merges_axes(node):
            stored.update(node.inputs)
        elif isinstance(node.op, Overwrite):
            stored.add(node.inputs[0])
        elif node.op == Elementwise(Fn.EQ) and all(uniform_value(x) is None for x in node.inputs):
            # It may be compared with its own maximum, and two kernels need not round it alike.
            stored.update(base_of(x) for x in node.inputs if x.dtype in dtypes.FLOATS)
    return stored
