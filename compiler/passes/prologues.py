"""Prologue fusion: a matmul computes an operand that is larger than what it is made from, instead of loading it.

So int8 weights are dequantised inside the matmul, and an im2col matrix, as of a weight gradient, is never stored.
"""

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.graph import Graph, Node, apply, post_order
from tandem.compiler.ir.im2col import Patches
from tandem.compiler.ir.primitives import Cast, Copy, Elementwise, Input, MatMul, View
from tandem.compiler.ir.prologue import FusedMatMul
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import product, vmax
from tandem.compiler.target import Target

_MOST_OPERATIONS = 12
"""Every tile of the result repeats a prologue, so a longer one is better stored."""


def fuse_prologues(graph: Graph, target: Target) -> Graph:
    def fused(node: Node) -> Node:
        if not isinstance(node.op, MatMul):
            return node
        chains = [_prologue(operand, node, target) for operand in node.inputs]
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


def _leaves(chain: list[Node]) -> list[Node]:
    return list(dict.fromkeys(x for node in chain for x in node.inputs if x not in chain))


def _prologue(operand: Node, matmul: Node, target: Target) -> list[Node]:
    """Returns the nodes that the matmul should compute to have an operand, inputs first. They may be none."""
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
            or (computes and _elements(node) == _elements(top))
        )

    operations = 0

    def sources(node: Node) -> list[Node]:
        """The walk ends once the chain is too long, or each matmul would walk a whole residual stream."""
        nonlocal operations
        operations += isinstance(node.op, Elementwise | Cast)
        return [x for x in node.inputs if is_inside(x)] if operations <= _MOST_OPERATIONS else []

    chain = post_order([operand], sources) if is_inside(top) else []
    leaves = _leaves(chain)
    is_narrower = sum(_elements(x) * x.dtype.itemsize for x in leaves) < _elements(top) * itemsize
    is_whole = any(_elements(x) >= _elements(top) for x in leaves)
    return chain if is_whole and is_narrower and 0 < operations <= _MOST_OPERATIONS else []


def _as_graph(chain: list[Node], inputs: list[Node]) -> Graph:
    placeholders = [apply(Input(f"operand{i}", x.type)) for i, x in enumerate(inputs)]
    new = dict(zip(inputs, placeholders, strict=True))
    for node in chain:
        new[node] = Node(node.op, tuple(new[x] for x in node.inputs), node.type, layer="")
    return Graph.region(placeholders, [new[chain[-1]]])
