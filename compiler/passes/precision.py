"""Mixed precision: which matmuls keep float32 operands when a program is compiled for fewer bits.

Weights and activations bear rounding. Positions, counts and angles do not: bf16 moves position 2,001 by 1, and with it
the angle of a rotary embedding by a radian.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from tandem.compiler.composites.softmax import Softmax
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import RegionOp, Result
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, post_order
from tandem.compiler.ir.primitives import Cast, Constant, Contraction, Elementwise, Primitive
from tandem.compiler.ir.storage_types import is_data, is_whole, takes_angle
from tandem.compiler.ir.value_ranges import ValueRanges, within
from tandem.compiler.passes.fp8_scaling import with_fp8_scaling

_EXACT = (-256, 256)
"""bf16 holds every integer in this interval."""
_AFFINE = (Fn.ADD, Fn.SUB, Fn.MUL, Fn.DIV, Fn.NEG)
_BOUNDED = (Fn.SIN, Fn.COS, Fn.TANH, Fn.ERF, Fn.ATAN, Fn.EXP, Fn.EXP2, Fn.RSQRT)
"""What comes out of these is a weight or a feature, and no longer a position."""


def in_precision(graph: Graph, precision: DType) -> tuple[Graph, DType]:
    """The graph with its matmuls prepared for a precision, and the type that weights and activations are stored in."""
    graph = with_full_precision(graph)
    if precision in dtypes.FLOAT8:
        return with_fp8_scaling(graph, precision), dtypes.bfloat16
    return graph, precision


def with_full_precision(graph: Graph) -> Graph:
    """Marks the matmuls that read positions, that read no weights or activations, or that make angles from the inputs.

    A convolution counts as a matmul.
    """
    return _Marker().marked(graph, frozenset())


class _Marker:
    """Marks a graph and its regions, each of which is analysed once however deeply it is nested."""

    def __init__(self) -> None:
        self._origins = cache(_Origins)
        self._angular = cache(self._find_angular)

    def marked(self, graph: Graph, angles: frozenset[int]) -> Graph:
        """Marks one graph. `angles` are the outputs that the graph around it takes the sine or cosine of."""
        if not any(isinstance(node.op, Contraction | RegionOp) for node in graph.nodes):
            return graph
        origins, angular = self._origins(graph), self._angular(graph, angles)
        marked: dict[Node, Primitive] = {}
        for node in graph.nodes:
            if isinstance(op := node.op, RegionOp):
                results = (x.op for x in graph.users[node] if x in angular)
                taken = frozenset(result.index for result in results if isinstance(result, Result))
                marked[node] = replace(op, regions=tuple(self.marked(region, taken) for region in op.regions))
            elif isinstance(op, Contraction) and node.inputs[0].dtype in (dtypes.float32, dtypes.float64):
                makes_angles = node in angular and node not in origins.hidden
                if makes_angles or origins.needs_precision(node):
                    marked[node] = replace(op, full_precision=True)
        return graph.with_ops(marked)

    def _find_angular(self, graph: Graph, outputs: frozenset[int]) -> set[Node]:
        """The floats that angles are made from, back to the matmuls that read a hidden layer."""
        angles = [graph.outputs[i] for i in outputs]
        for node in graph.nodes:
            if takes_angle(node):
                angles += node.inputs
            elif isinstance(node.op, RegionOp):
                for region in node.op.regions:
                    inside, operands = self._angular(region, frozenset()), node.inputs[node.op.selectors :]
                    angles += (x for x, parameter in zip(operands, region.inputs, strict=True) if parameter in inside)

        def sources(node: Node) -> list[Node]:
            is_hidden = isinstance(node.op, Contraction) and node in self._origins(graph).hidden
            return (
                [] if is_hidden or isinstance(node.op, Result) else [x for x in node.inputs if x.dtype in dtypes.FLOATS]
            )

        return set(post_order(angles, sources))


def _is_nonlinear(node: Node) -> bool:
    return isinstance(node.op, Softmax) or (isinstance(node.op, Elementwise) and node.op.fn not in _AFFINE)


class _Origins:
    """Classifies the nodes of a graph by what they derive from."""

    def __init__(self, graph: Graph) -> None:
        self.data: set[Node] = set()
        """The weights and the activations."""
        self.hidden: set[Node] = set()
        """The data that have been through a matmul and then a nonlinearity."""
        self.positions: set[Node] = set()
        """Floats that come from large integers, and from no data."""
        self._ranges = ValueRanges(graph.nodes)
        projected: set[Node] = set()
        for node in graph.nodes:
            if is_data(node, self.data):
                self.data.add(node)
                if isinstance(node.op, Contraction) or not projected.isdisjoint(node.inputs):
                    projected.add(node)
                if (node in projected and _is_nonlinear(node)) or not self.hidden.isdisjoint(node.inputs):
                    self.hidden.add(node)
            elif node.dtype in dtypes.FLOATS and self._is_position(node):
                self.positions.add(node)

    def needs_precision(self, matmul: Node) -> bool:
        return matmul not in self.data or not self.positions.isdisjoint(matmul.inputs)

    @np.errstate(invalid="ignore")
    def _is_position(self, node: Node) -> bool:
        match node.op:
            case Cast() if node.inputs[0].dtype not in dtypes.FLOATS:
                return not within(self._ranges[node.inputs[0]], _EXACT)
            case Constant(array):
                return array.size > 1 and is_whole(array) and np.abs(array[np.isfinite(array)]).max(initial=0) > 256
            case Contraction():
                return True
            case Elementwise(fn) if fn in _BOUNDED:
                return False
            case Softmax():
                return False
        return not self.positions.isdisjoint(node.inputs)
