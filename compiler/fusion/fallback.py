"""Fallbacks for a kernel that does not fit its device. Each changes that kernel, and leaves the others as they are."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tandem.compiler.composites.rewriting import replace_nodes
from tandem.compiler.composites.softmax import Softmax
from tandem.compiler.fusion.grouping import FusionLimits, Group
from tandem.compiler.ir.builders import call, cast
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.flash_attention import Attend, Scores
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import MatMul
from tandem.compiler.passes.legalize import with_readable_operands
from tandem.compiler.target import Target

_LEAST_OPERANDS = 4
"""A select has three operands, and an output."""


def materialize_attention(graph: Graph, misfits: Iterable[Group], target: Target) -> Graph:
    """Turns flash attention in these groups back into two matmuls around a softmax."""
    fused = {node for group in misfits for node, _ in group.computed if isinstance(node.op, Attend | Scores)}
    if not any(isinstance(node.op, Attend) for node in fused):
        return graph
    return with_readable_operands(replace_nodes(graph, fused, _as_matmul), target)


def _as_matmul(node: Node) -> Node:
    lhs, rhs, *factors = node.inputs
    if isinstance(node.op, Attend) and node.op.softmax:
        lhs = Softmax(len(lhs.shape) - 1, node.op.safe).decompose(lhs)
    weights = call(Fn.MUL, lhs, *factors) if factors else lhs
    return apply(MatMul(), cast(weights, rhs.dtype), rhs)


def tighter_limits(misfits: Iterable[Group]) -> Mapping[Node, FusionLimits]:
    """New limits for the nodes of these groups: first one output, then half the operations. One operation stays."""
    found: dict[Node, FusionLimits] = {}
    for group in misfits:
        limits = replace(group.limits, outputs=1)
        if not group.extras:
            if limits.operations == 1:
                continue
            operations = max(min(limits.operations, group.operations) // 2, 1)
            limits = replace(limits, operations=operations, operands=max(limits.operands - 2, _LEAST_OPERANDS))
        found |= dict.fromkeys([*group.outputs, *(node for node, _ in group.computed)], limits)
    return found
