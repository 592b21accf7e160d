"""The base classes of composite operators, which keep their meaning in the graph until a target has chosen."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Node, apply, compute_node
from tandem.compiler.ir.primitives import Input, Known, MultiResult, Primitive, Shape, TensorType
from tandem.compiler.target import Target

SharedAxis: TypeAlias = tuple[int | None, ...]
"""One logical axis: its position in the result and in each operand, or None in a tensor that lacks it."""


class Decomposable(Primitive):
    """An operator that has a decomposition, which the reference runs and which any target may fall back on."""

    @abstractmethod
    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        """The sharding rule: the axes along which the work splits. `shapes` are the result's, then the operands'.

        If the result lacks an axis, each shard computes a partial sum.
        """

    def shards_whole(self, node: Node) -> bool:
        """Whether the node stays one operator while the graph is sharded.

        If not, it is decomposed first, so that the axis that it reduces can be split too.
        """
        return True

    def is_native(self, node: Node, target: Target) -> bool:
        """Whether a later pass lowers this node for the target, so that it must not be decomposed."""
        return False


class Composite(Decomposable):
    """A composite operator with one result. Without a `@vjp` rule, it is differentiated through its decomposition."""

    @abstractmethod
    def decompose(self, *inputs: Node) -> Node:
        """Builds the same value from primitives and simpler composites."""

    def lower(self, target: Target, *inputs: Node) -> Node:
        """The decomposition that suits a target."""
        return self.decompose(*inputs)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        values = {apply(Input("operand", TensorType(x.dtype, x.shape))): x for x in inputs}
        return compute_node(self.decompose(*values), values, known)


class MultiComposite(Decomposable, MultiResult):
    """A composite operator with several results of one shape. Its node has the type of the first."""

    @abstractmethod
    def decompose(self, *inputs: Node) -> Sequence[Node]:
        """Builds the same values from primitives and simpler composites."""

    def lower(self, target: Target, *inputs: Node) -> Sequence[Node]:
        """The decomposition that suits a target."""
        return self.decompose(*inputs)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.results(inputs)[0]


def other_axes(shapes: Sequence[Shape], axis: int) -> Iterator[SharedAxis]:
    """The sharding rule of an operator that works along one axis of tensors of one rank."""
    return ((other,) * len(shapes) for other in range(len(shapes[0])) if other != axis)
