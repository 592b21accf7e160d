"""Which tensors are cheaper to compute again in each kernel that needs them than to store and read back."""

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
from tandem.compiler.ir.views import base_of, merges_axes
from tandem.compiler.target import Target

_MOST_COPIES = 8
_MOST_OPERATIONS = 16
"""On an element, that take about as long as its trip through memory."""


def duplicated_producers(graph: Graph, target: Target) -> dict[Node, int]:
    """Each with the most times that it may be computed."""
    hints = (node for node in graph.nodes if node.op == Hint(stored=False))
    wished = post_order(hints, lambda node: [x for x in node.inputs if isinstance(x.op, Elementwise | Cast | View)])
    cheap = () if target.hides_epilogues else _cheap(graph, target)
    return dict.fromkeys(cheap, _MOST_COPIES) | dict.fromkeys(wished, len(graph.nodes))


def _cheap(graph: Graph, target: Target) -> set[Node]:
    """Large tensors that a few steps make from at most one other, which is no wider. To read that costs no more."""
    stored, found = _stored_anyway(graph), set[Node]()
    sources: dict[Node, frozenset[Node]] = {}  # The large tensors that a kernel reads to have each node.
    steps: dict[Node, frozenset[Node]] = {}
    for node in graph.nodes:
        large = target.is_large(node.shape) and not isinstance(node.op, Iota) and uniform_value(node) is None
        sources[node], steps[node] = frozenset([node] * large), frozenset()
        if not large or node in stored or merges_axes(node) or not isinstance(node.op, Elementwise | Cast | View):
            continue
        read = frozenset[Node]().union(*(sources[x] for x in node.inputs))
        done = frozenset([node] * isinstance(node.op, Elementwise)).union(*(steps[x] for x in node.inputs))
        cheap = len(done) <= _MOST_OPERATIONS
        if cheap and sum(x.dtype.itemsize for x in read) <= node.dtype.itemsize:
            found.add(node)
        if node in found or isinstance(node.op, View) or (cheap and len(graph.users[node]) == 1):
            sources[node], steps[node] = read, done
    return found


def _stored_anyway(graph: Graph) -> set[Node]:
    """And what is compared with its own maximum, since two kernels need not round it alike."""
    stored = set(graph.outputs)
    for node in graph.nodes:
        if isinstance(node.op, Contraction | Gather | Patches):
            stored.update(map(base_of, node.inputs))
        elif isinstance(node.op, MultiResult) or merges_axes(node):
            stored.update(node.inputs)
        elif isinstance(node.op, Overwrite):
            stored.add(node.inputs[0])
        elif node.op == Elementwise(Fn.EQ) and all(uniform_value(x) is None for x in node.inputs):
            stored.update(base_of(x) for x in node.inputs if x.dtype in dtypes.FLOATS)
    return stored
