"""The operators that only move or choose elements, and so work on codes as they do on the numbers that those mean."""

from collections.abc import Sequence

from tandem.compiler.composites.broadcasts import VIEWS
from tandem.compiler.composites.reduce_window import ReduceWindow
from tandem.compiler.composites.resize import Resize
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import cast
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Concat, Elementwise, Gather, Reduce, Update


def moved_operands(node: Node) -> Sequence[Node]:
    """The operands that every element of a node is taken from. There are none if it computes new values."""
    match node.op:
        case Gather() | Resize(method=str()) | ReduceWindow(fn=Fn.MAX | Fn.MIN) | Reduce(Fn.MAX | Fn.MIN):
            return node.inputs[:1]
        case Elementwise(Fn.SELECT):
            return node.inputs[1:]
    return node.inputs if isinstance(node.op, (*VIEWS, Concat, Update)) else ()


def moved(node: Node, codes: Sequence[Node]) -> Node:
    """The node with codes in place of its `moved_operands`."""
    dtype = codes[0].dtype
    if isinstance(node.op, Elementwise | Reduce):
        codes = [cast(x, dtypes.int32) for x in codes]
    is_select = isinstance(node.op, Elementwise)
    operands = (node.inputs[0], *codes) if is_select else (*codes, *node.inputs[len(codes) :])
    return cast(apply(node.op, *operands), dtype)
