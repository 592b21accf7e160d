"""Lowers scans to scan kernels. A few long rows take three: reduce each segment, scan the totals, scan the segments."""

import math

from tandem.compiler.composites.scan import Scan
from tandem.compiler.ir.block_scan import BlockScan
from tandem.compiler.ir.builders import reshaped
from tandem.compiler.ir.elementwise import identity
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.im2col import Patches
from tandem.compiler.ir.primitives import Reduce, Slice, replace_axis
from tandem.compiler.ir.symbolic import positive_part, product, vmax
from tandem.compiler.target import Target

_LARGE_SEGMENTS = 64
"""A large tensor has so many segments, which on a GPU makes each 8,192 elements."""
_LEAST_SEGMENTS = 4
_SIDE_BY_SIDE = 32
"""The neighbouring rows that a block scans together when the scan's axis is not the last."""


def lower_scans(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(
        lambda node: _lowered(node.op, *node.inputs, target=target) if isinstance(node.op, Scan) else node
    )


def _lowered(op: Scan, x: Node, *, target: Target) -> Node:
    length, axis, inner = x.shape[op.axis], op.axis, vmax(product(x.shape[op.axis + 1 :]))
    together = min(max(inner, 1), _SIDE_BY_SIDE)
    blocks, elements = (
        vmax(product(x.shape[:axis])) * -(-inner // together),
        target.costs.large_elements / _LARGE_SEGMENTS,
    )
    if not target.pads or blocks >= target.costs.processors or vmax(length) * together < _LEAST_SEGMENTS * elements:
        return apply(BlockScan(op.fn, axis), x)
    segment = 1 << math.ceil(math.log2(max(elements / together, 2)))
    whole = positive_part(length - 1) // segment  # The last segment's total is not needed.
    segments = reshaped(apply(Slice(axis, 0, 1, whole * segment), x), *replace_axis(x.shape, axis, whole, segment))
    totals = apply(BlockScan(op.fn, axis), apply(Reduce(op.fn, axis + 1), segments))
    walks, starts = tuple((i, 1) for i in range(len(x.shape))), replace_axis((0,) * len(x.shape), axis, -1)
    shifted = Patches(replace_axis(x.shape, axis, whole + 1), walks, starts, (axis,), identity(op.fn, x.dtype).item())
    before = apply(shifted, totals)
    return apply(BlockScan(op.fn, axis, segment), x, before)
