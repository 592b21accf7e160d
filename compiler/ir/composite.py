"""The base class of composite operators, which keep their meaning in the graph until a target has chosen."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Node, apply, topological
from tandem.compiler.ir.primitives import Input, Known, Primitive, Shape, TensorType
from tandem.compiler.target import Target

SharedAxis: TypeAlias = tuple[int | None, ...]
"""One logical axis: its position in the result and in each operand, or None in a tensor that lacks it."""


class Composite(Primitive):
    """An operator that has a decomposition, which the reference runs and which any target may fall back on."""

    @abstractmethod
    def decompose(self, *inputs: Node) -> Node:
        """Builds the same value from primitives and simpler composites."""

    @abstractmethod
    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        """The sharding rule: the axes along which the work splits. `shapes` are the result's, then the operands'.

        If the result lacks an axis, each shard computes a partial sum.
        """

    def is_native(self, node: Node, target: Target) -> bool:
        """Whether a later pass lowers this node for the target, so that it must not be decomposed."""
        return False

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        values = {apply(Input("operand", TensorType(x.dtype, x.shape))): x for x in inputs}
        result = self.decompose(*values)
        for node in topological([result], values):
            values[node] = node.op.compute([values[source] for source in node.inputs], known)
        return values[result]
