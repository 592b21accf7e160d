"""Turns short concatenations and paddings into predicated loads, which fuse with the elementwise work around them.

Otherwise each part is a kernel of its own, and the whole is stored. Rotary embeddings and the gradients of slices are
mostly such copies.
"""

from tandem.compiler.composites.axes import positions, size_value
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast
from tandem.compiler.ir.constants import filled, uniform_value
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.flash_attention import Attend
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.im2col import Convolve, Patches, zero_padded
from tandem.compiler.ir.primitives import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Input,
    Overwrite,
    Update,
    View,
    replace_axis,
)
from tandem.compiler.ir.symbolic import Size, total
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.target import Target

_MOST_PARTS = 4
_MOST_STEPS = 4
"""The elementwise steps, on the way to a part, that the new kernel takes over."""


def inline_concats(graph: Graph, target: Target) -> Graph:
    """Leaves small tensors alone if the program may be a megakernel, which has no predicated loads."""
    has_own_launches = any(isinstance(node.op, Attend | Convolve | Patches) for node in graph.nodes)
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if isinstance(node.op, Concat | Update) and (has_own_launches or target.is_large(node.shape)):
            is_changed_in_place = any(isinstance(x.op, Overwrite) and x.inputs[0] is node for x in graph.users[node])
            if not is_changed_in_place and not unbacked(*node.dims):
                with layer(node.layer):
                    new[node] = _Inliner(graph, new, node).inlined() or new[node]
    return graph.renewed(new)


class _Inliner:
    def __init__(self, graph: Graph, new: dict[Node, Node], node: Node) -> None:
        self._graph, self._new, self._node = graph, new, node

    def inlined(self) -> Node | None:
        """Returns None where a part is better computed straight into its place."""
        node, users = self._node, self._graph.users[self._node]
        is_fused = node not in self._graph.outputs and all(isinstance(x.op, Elementwise | Cast) for x in users)
        match node.op:
            case Concat(axis) if len(node.inputs) <= _MOST_PARTS and all(map(self._is_at_hand, node.inputs)):
                return self._selected(axis)
            case Update(starts, steps) if {*steps} == {1} and _has_no_bits_set(node.inputs[0]):
                if is_fused or self._is_at_hand(node.inputs[1], steps=0):
                    return zero_padded(self._new[node.inputs[1]], node.shape, starts)
        return None

    def _is_step(self, x: Node) -> bool:
        return isinstance(x.op, Elementwise | Cast) and len(self._graph.users[x]) == 1 and x not in self._graph.outputs

    def _is_at_hand(self, x: Node, steps: int = _MOST_STEPS) -> bool:
        """Whether a tensor is a few steps from ones that are in memory anyway."""
        if self._is_step(x):
            return steps > 0 and all(self._is_at_hand(y, steps - 1) for y in x.inputs)
        while isinstance(x.op, View) and len(self._graph.users[x]) == 1:
            (x,) = x.inputs
        return isinstance(x.op, Input | Constant) or len(self._graph.users[x]) > 1

    def _selected(self, axis: int) -> Node:
        shape, parts, wide = self._node.shape, self._node.inputs, dtypes.arithmetic_type(self._node.dtype)
        starts = [total(x.shape[axis] for x in parts[:i]) for i in range(len(parts))]
        result, *others = (cast(self._shifted(x, axis, start), wide) for x, start in zip(parts, starts, strict=True))
        for other, start in zip(others, starts[1:], strict=True):
            is_earlier = call(Fn.LT, positions(shape, axis), size_value(start, shape, dtypes.int64))
            result = call(Fn.SELECT, is_earlier, result, other)
        return cast(result, self._node.dtype)

    def _shifted(self, x: Node, axis: int, start: Size) -> Node:
        """A part at its place in the whole, with anything around it."""
        shape = self._node.shape
        if (value := uniform_value(x)) is not None:
            return filled(value, shape)
        if self._is_step(x):
            return apply(x.op, *(self._shifted(y, axis, start) for y in x.inputs))
        return zero_padded(self._new[x], shape, replace_axis((0,) * len(shape), axis, start))


def _has_no_bits_set(x: Node) -> bool:
    return (value := uniform_value(x)) is not None and not any(value.tobytes())
