"""Weight-only quantised GEMV, for a matrix unit that cannot multiply floats by bytes.

One row times dequantised weights becomes a reduction that reads the bytes themselves. As a matmul it would first store
the whole matrix as floats, and then read that for a single use of each element.
"""

from tandem.compiler.composites.axes import broadcast
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, transposed
from tandem.compiler.ir.constants import constant_array, is_constant
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Broadcast, Cast, Constant, Elementwise, Hint, MatMul, Reduce
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.views import before_batching
from tandem.compiler.passes.simplify import is_dequantized
from tandem.compiler.target import Target


def with_weight_only_gemv(graph: Graph, target: Target) -> Graph:
    if not any(_is_weight_only_gemv(node) for node in graph.nodes):
        return graph
    return graph.rewrite(lambda node: _as_reduction(node, target) if _is_weight_only_gemv(node) else node)


def _stored_weights(matmul: Node) -> tuple[Node, bool]:
    """A matmul's rhs before it was broadcast and transposed, and whether it lies as [N, K]."""
    weights = before_batching(matmul.inputs[1])
    is_transposed = weights.op == transposed(weights).op
    return weights.inputs[0] if is_transposed else weights, is_transposed


def _is_weight_only_gemv(node: Node) -> bool:
    if not isinstance(node.op, MatMul) or any(size != 1 for size in node.shape[:-1]):
        return False
    weights = _stored_weights(node)[0]
    return len(weights.shape) == 2 and is_dequantized(weights)


def _as_reduction(node: Node, target: Target) -> Node:
    """A scale that is the same along K is applied once, to the sum."""
    weights, is_k_major = _stored_weights(node)
    weights, scale = weights if is_k_major else _transposed_now(weights), None
    factor = weights.inputs[-1]
    is_scaled = weights.op == Elementwise(Fn.MUL) and isinstance(factor.op, Broadcast)
    if is_scaled and factor.inputs[0].shape[-1:] in ((), (1,)):
        weights, scale = weights.inputs[0], broadcast(factor.inputs[0], (weights.shape[0], 1))
    row = reshaped(node.inputs[0], weights.shape[1])
    if row.dtype == dtypes.float32 != target.precision and rounds_operands(node):
        row = apply(Hint(stored=True), cast(row, target.precision))  # Every tile of the weights loads it again.
    row = broadcast(cast(row, node.dtype), weights.shape)
    sums = apply(Reduce(Fn.ADD, 1), call(Fn.MUL, cast(weights, node.dtype), row))
    return reshaped(sums if scale is None else call(Fn.MUL, sums, reshaped(scale, *sums.shape)), *node.shape)


def _transposed_now(x: Node) -> Node:
    """The transpose of an elementwise expression, whose constants are rearranged at compile time."""
    if isinstance(x.op, Elementwise | Cast):
        return apply(x.op, *map(_transposed_now, x.inputs))
    if isinstance(x.op, Broadcast):
        source = reshaped(x.inputs[0], *(1, 1, *x.inputs[0].shape)[-2:])
        return broadcast(_transposed_now(source), x.shape[::-1])
    return apply(Constant(constant_array(transposed(x)))) if is_constant(x) else transposed(x)
