"""Rough costs at the top of the ranges. They balance stages and order messages, and no result depends on them."""

import math

from tandem.compiler.ir.control import Loop, RegionOp
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Constant, Input, MatMul, Overwrite, View
from tandem.compiler.ir.symbolic import vmax

_PRODUCTS_PER_BYTE = 16
"""Multiply-accumulates in the time that a byte takes over a link, in which one element of other work is done too."""
MESSAGE_BYTES = 4096
"""What starting a message costs."""


def elements(node: Node) -> int:
    return math.prod(map(vmax, node.shape))


def products(node: Node) -> int:
    return elements(node) * vmax(node.inputs[0].shape[-1]) if isinstance(node.op, MatMul) else 0


def time_of(node: Node) -> int:
    """In bytes over a link."""
    match node.op:
        case Input() | Constant() | View():
            return 0
        case MatMul():
            return products(node) // _PRODUCTS_PER_BYTE
        case Overwrite():
            return elements(node.inputs[-1])
        case RegionOp(regions):
            turns = vmax(node.op.most) if isinstance(node.op, Loop) and node.op.most is not None else 1
            return turns * max(sum(map(time_of, region.nodes)) for region in regions)
    return elements(node)


def flight_time(node: Node) -> int:
    return MESSAGE_BYTES + elements(node) * node.dtype.itemsize
