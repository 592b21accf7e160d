"""Mixed precision: which float32 tensors a 16-bit precision stores in 16 bits."""

from collections.abc import Iterable, Set

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.block_scan import BlockScan
from tandem.compiler.ir.control import Result
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.flash_attention import Summary
from tandem.compiler.ir.graph import Graph, Node, post_order
from tandem.compiler.ir.primitives import (
    Broadcast,
    Constant,
    Contraction,
    Elementwise,
    Gather,
    Input,
    MatMul,
    Reduce,
)
from tandem.compiler.ir.symbolic import product
from tandem.compiler.ir.views import base_of
from tandem.compiler.target import Target


def narrowed(graph: Graph, target: Target) -> set[Node]:
    """The tensors that a 16-bit precision applies to."""
    if target.precision == dtypes.float32:
        return set()
    operands = {base_of(x) for node in graph.nodes if rounds_operands(node) for x in node.inputs[:2]}
    return (_weights_and_activations(graph, operands) - _extremes(graph, target) | operands) - sensitive(graph)


def rounds_operands(node: Node) -> bool:
    """Whether a node is a matmul that reads its float32 operands in the program's precision."""
    return isinstance(node.op, Contraction) and not node.op.full_precision


def takes_angle(node: Node) -> bool:
    return type(node.op) is Elementwise and node.op.fn in (Fn.SIN, Fn.COS)


def is_matrix(node: Node) -> bool:
    return sum(size != 1 for size in node.shape) >= 2


@np.errstate(invalid="ignore")
def is_whole(array: Array) -> bool:
    """Whether every element is a whole number. A few of them settle that for most arrays."""
    return all(np.array_equal(x, np.floor(x)) for x in (array.flat[:64], array))


def is_data(node: Node, data: Set[Node]) -> bool:
    """Whether a node is a weight or an activation, given which of the earlier nodes are.

    Those are the matrices of fractions, of quantised codes or of random bits, and all that follows from them.
    """
    is_real = node.dtype in dtypes.FLOATS
    match node.op:
        case Constant() | Input() | Result() if node.dtype in (dtypes.int8, dtypes.uint8):
            return is_matrix(node)
        case Constant(array):
            return is_real and is_matrix(node) and not is_whole(array)
        case Input() | Result():
            return is_real and is_matrix(node)
        case Elementwise(Fn.XOR) if node.dtype != dtypes.bool_:
            return True
        case Gather():
            return node.inputs[0] in data
    return node.dtype != dtypes.bool_ and not data.isdisjoint(node.inputs)


def since_matmul(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, and the floats that they are made from, back to the nearest matmuls."""

    def sources(node: Node) -> list[Node]:
        return [] if isinstance(node.op, Contraction | Result) else [x for x in node.inputs if x.dtype in dtypes.FLOATS]

    return post_order(nodes, sources)


def _weights_and_activations(graph: Graph, operands: set[Node]) -> set[Node]:
    """The float data, except for sums, single numbers and the results of full-precision matmuls.

    A constant counts only if a matmul reads it or it is an embedding table, so biases, masks and positions do not.
    """
    tables = {base_of(node.inputs[0]) for node in graph.nodes if isinstance(node.op, Gather)}
    data: set[Node] = set()
    sums: set[Node] = set()
    for node in graph.nodes:
        if node.dtype not in dtypes.FLOATS:
            continue
        match node.op:
            case Constant():
                narrows = (node in operands and is_matrix(node)) or (node in tables and is_data(node, data))
            case Contraction():
                narrows = rounds_operands(node)
            case _:
                narrows = is_data(node, data)
        if narrows:
            data.add(node)
        if isinstance(node.op, Reduce | Summary | BlockScan) or (
            sums.intersection(node.inputs) and not isinstance(node.op, Broadcast | Contraction)
        ):
            sums.add(node)
    sums.update(
        x for node in sums.copy() if isinstance(node.op, Reduce | Summary) for x in node.inputs if type(x.op) is MatMul
    )
    return {node for node in data - sums if product(node.shape) != 1}


def sensitive(graph: Graph) -> set[Node]:
    """Angles, the operands of full-precision matmuls, and what these are made from since the last matmul."""
    readers = (x for x in graph.nodes if takes_angle(x) or (isinstance(x.op, Contraction) and x.op.full_precision))
    return set(since_matmul(source for node in readers for source in node.inputs))


def _given_masks(graph: Graph) -> set[Node]:
    """The tensors from outside the graph, other than biases, that go into the logits of a softmax."""
    exponents = since_matmul(x.inputs[0] for x in graph.nodes if type(x.op) is Elementwise and x.op.fn is Fn.EXP)
    logits = since_matmul(node for node in exponents if isinstance(node.op, Reduce | Summary) and node.op.fn is Fn.MAX)
    return {node for node in logits if isinstance(node.op, Input | Result) and len(node.shape) >= 2}


def _exceeds(array: Array, limit: float) -> bool:
    """Whether a finite element is beyond a limit. The two extremes settle that for weights, without a copy."""
    if -limit <= array.min(initial=0) and array.max(initial=0) <= limit:
        return False
    return bool(np.isfinite(array[np.abs(array) > limit]).any())


def _extremes(graph: Graph, target: Target) -> set[Node]:
    """The tensors that may hold a number too large for the precision, as masks do. In 16 bits it would be infinite."""
    found = _given_masks(graph)
    limit = dtypes.largest(target.precision)
    for node in graph.nodes:
        match node.op:
            case Constant(array) if node.dtype == dtypes.float32 and _exceeds(array, limit):
                found.add(node)
            case Contraction() | Elementwise(Fn.EXP | Fn.TANH | Fn.ERF):
                pass
            case _ if node.dtype in dtypes.FLOATS and found.intersection(node.inputs):
                found.add(node)
    return found
