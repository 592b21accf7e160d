"""Prologue fusion: a matmul computes an operand that is larger than what it is made from, instead of loading it.

So int8 weights are dequantised inside the matmul, and an im2col matrix, as of a weight gradient, is never stored.
"""

import math

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.graph import Graph, Node, apply, post_order
from tandem.compiler.ir.im2col import Patches
from tandem.compiler.ir.primitives import Cast, Copy, Elementwise, Input, Known, MatMul, Shape, View
from tandem.compiler.ir.prologue import FusedMatMul
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import product, vmax
from tandem.compiler.ir.views import before_batching
from tandem.compiler.target import Target, pays

_MOST_OPERATIONS = 12
"""The longest prologue that is considered."""


def fuse_prologues(graph: Graph, target: Target) -> Graph:
    def fused(node: Node) -> Node:
        if not isinstance(node.op, MatMul):
            return node
        chains = [_prologue(node, side, target) for side in (0, 1)]
        if not any(chains):
            return node
        firsts = [
            max(_leaves(chain), key=_elements) if chain else x for chain, x in zip(chains, node.inputs, strict=True)
        ]
        inputs = [*firsts, *dict.fromkeys(x for chain in chains for x in _leaves(chain) if x not in firsts)]
        lhs, rhs = (_as_graph(chain, inputs) if chain else None for chain in chains)
        return apply(FusedMatMul((lhs, rhs), full_precision=node.op.full_precision), *inputs)

    return graph.rewrite(fused)


def _elements(node: Node) -> int:
    return vmax(product(node.shape))


def _widens(node: Node) -> bool:
    """Whether a node is a lossless cast, which is not worth a kernel of its own however small its tensor is."""
    return type(node.op) is Cast and dtypes.holds(node.dtype, node.inputs[0].dtype)


def _leaves(chain: list[Node]) -> list[Node]:
    return list(dict.fromkeys(x for node in chain for x in node.inputs if x not in chain))


def _prologue(matmul: Node, side: int, target: Target) -> list[Node]:
    """Returns the nodes that the matmul should compute to have an operand, inputs first. They may be none."""
    operand = matmul.inputs[side]
    views = post_order([operand], lambda node: node.inputs if isinstance(node.op, View) else ())
    if isinstance((top := views[0]).op, Patches):
        return views if target.pads else []
    itemsize = operand.dtype.itemsize
    if operand.dtype == dtypes.float32 and rounds_operands(matmul):
        if target.precision in target.aligned_operands and target.precision == dtypes.float32:
            return []  # Only a copy by TMA rounds to tf32.
        itemsize = target.precision.itemsize

    def is_inside(node: Node) -> bool:
        computes = isinstance(node.op, Elementwise | Cast) and not isinstance(node.op, Copy)
        return (
            isinstance(node.op, View)
            or uniform_value(node) is not None
            or _widens(node)
            or (computes and _elements(node) == _elements(top))
        )

    operations = 0

    def sources(node: Node) -> list[Node]:
        """The walk ends once the chain is too long, or each matmul would walk a whole residual stream."""
        nonlocal operations
        is_free = _widens(node) and _elements(node) < _elements(top)
        operations += isinstance(node.op, Elementwise | Cast) and not is_free
        return [x for x in node.inputs if is_inside(x)] if operations <= _MOST_OPERATIONS else []

    chain = post_order([operand], sources) if is_inside(top) else []
    leaves = _leaves(chain)
    read, written = sum(_elements(x) * x.dtype.itemsize for x in leaves), _elements(top) * itemsize
    is_whole = any(_elements(x) >= _elements(top) for x in leaves)
    if not is_whole or read >= written or not 0 < operations <= _MOST_OPERATIONS:
        return []
    costs, others = target.costs, product(_others(matmul, side))

    def fused(known: Known) -> float:
        """Each tile along the result's other axis repeats the prologue."""
        repeats = math.ceil(max(known(others), 1) / max(costs.matmul_tile))
        return repeats * operations * _elements(top) / costs.operations_per_cycle

    return chain if pays(lambda _: costs.streaming_cycles(2 * written), fused, [others]) else []


def _others(matmul: Node, side: int) -> Shape:
    """Returns the sizes of the result that an operand does not vary along."""
    operand = before_batching(matmul.inputs[side])
    return matmul.shape[-2 if side else -1], *matmul.shape[: len(matmul.shape) - len(operand.shape)]


def _as_graph(chain: list[Node], inputs: list[Node]) -> Graph:
    placeholders = [apply(Input(f"operand{i}", x.type)) for i, x in enumerate(inputs)]
    new = dict(zip(inputs, placeholders, strict=True))
    for node in chain:
        new[node] = Node(node.op, tuple(new[x] for x in node.inputs), node.type, layer="")
    return Graph.region(placeholders, [new[chain[-1]]])
