"""Variadic reduction: several operands that one combiner reduces together, as in XLA's `Reduce`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tandem.compiler.composites.axes import broadcast, is_nan, reduce_axes, size_value, unreduced
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, reshaped
from tandem.compiler.ir.composite import MultiComposite, SharedAxis
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.control import results_of
from tandem.compiler.ir.elementwise import NUMBERS, Fn
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Shape, TensorType
from tandem.compiler.ir.symbolic import Size, product
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.errors import ProgramError


class Combiner(ABC):
    """A way to merge any number of tuples of numbers, in any order, into one."""

    @property
    def sizes(self) -> Shape:
        return ()

    @abstractmethod
    def accepts(self, operands: Sequence[TensorType]) -> bool: ...

    @abstractmethod
    def reduce(self, axes: tuple[int, ...], *operands: Node) -> Sequence[Node]:
        """Merges all the tuples along some axes, with reductions of one operand each."""

    @abstractmethod
    def gradients(self, node: Node, axes: tuple[int, ...], cotangents: Gradients) -> Gradients: ...


@dataclass(frozen=True)
class ArgExtreme(Combiner):
    """Of two pairs (value, index), it takes the larger or the smaller value, or NaN, and in a tie the lower index."""

    fn: Fn
    limit: Size
    """No index is above this, which is also the index of an empty reduction."""

    @property
    def sizes(self) -> Shape:
        return (self.limit,)

    def accepts(self, operands: Sequence[TensorType]) -> bool:
        values, indices = operands
        return self.fn in (Fn.MAX, Fn.MIN) and values.dtype in NUMBERS and indices.dtype in (dtypes.int32, dtypes.int64)

    def reduce(self, axes: tuple[int, ...], *operands: Node) -> Sequence[Node]:
        values, indices = operands
        extreme = reduce_axes(self.fn, values, axes)
        found = call(Fn.EQ, values, unreduced(extreme, values.shape, axes))
        if values.dtype in dtypes.FLOATS:
            found = call(Fn.OR, found, is_nan(values))
        candidates = call(Fn.SELECT, found, indices, size_value(self.limit, indices.shape, indices.dtype))
        return extreme, reduce_axes(Fn.MIN, candidates, axes)

    def gradients(self, node: Node, axes: tuple[int, ...], cotangents: Gradients) -> Gradients:
        """The chosen element takes the whole gradient, even in a tie."""
        (cotangent, _), indices = cotangents, node.inputs[1]
        chosen = call(Fn.EQ, indices, unreduced(results_of(node)[1], indices.shape, axes))
        return cotangent and call(Fn.SELECT, chosen, unreduced(cotangent, indices.shape, axes), 0), None


@dataclass(frozen=True)
class Moments(Combiner):
    """Merges pairs (sample, sum of squares) into the mean, and the total of those sums and the squared deviations."""

    def accepts(self, operands: Sequence[TensorType]) -> bool:
        means, squares = operands
        return means.dtype == squares.dtype and means.dtype in (dtypes.float32, dtypes.float64)

    def reduce(self, axes: tuple[int, ...], *operands: Node) -> Sequence[Node]:
        means, squares = operands
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(means.shape))
        total = reduce_axes(Fn.ADD, means, axes)
        mean = call(Fn.DIV, reshaped(total, *kept), _count(means, axes, kept))
        deviations = call(Fn.SUB, means, broadcast(mean, means.shape))
        terms = call(Fn.MUL, deviations, deviations)
        if uniform_value(squares) != 0:
            terms = call(Fn.ADD, terms, squares)
        return reshaped(mean, *total.shape), reduce_axes(Fn.ADD, terms, axes)

    def gradients(self, node: Node, axes: tuple[int, ...], cotangents: Gradients) -> Gradients:
        means, (of_mean, of_squares) = node.inputs[0], cotangents
        total = of_mean and unreduced(call(Fn.DIV, of_mean, _count(means, axes, node.shape)), means.shape, axes)
        if not of_squares:
            return total, None
        deviations = call(Fn.SUB, means, unreduced(results_of(node)[0], means.shape, axes))
        part = call(Fn.SCALE, unreduced(call(Fn.MUL, of_squares, 2), means.shape, axes), deviations)
        return call(Fn.ADD, total, part) if total else part, unreduced(of_squares, means.shape, axes)


def _count(x: Node, axes: tuple[int, ...], shape: Shape) -> Node:
    """The number of elements that are reduced into each result, as a tensor of some shape."""
    return size_value(product(x.shape[axis] for axis in axes), shape, x.dtype)


@dataclass(frozen=True)
class VariadicReduce(MultiComposite):
    """Reduces operands of one shape along some axes, which it drops. It has a result for each operand."""

    combiner: Combiner
    axes: tuple[int, ...]
    """In increasing order."""

    @property
    def sizes(self) -> Shape:
        return self.combiner.sizes

    def results(self, inputs: Sequence[TensorType]) -> Sequence[TensorType]:
        shape = inputs[0].shape
        fits = all(x.shape == shape for x in inputs) and self.axes == tuple(
            i for i in range(len(shape)) if i in self.axes
        )
        if not fits or not self.combiner.accepts(inputs):
            raise ProgramError(f"{self} cannot take {list(inputs)}")
        kept = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)
        return [TensorType(x.dtype, kept) for x in inputs]

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        kept = (axis for axis in range(len(shapes[1])) if axis not in self.axes)
        return ((i, *(axis for _ in shapes[1:])) for i, axis in enumerate(kept))

    def shards_whole(self, node: Node) -> bool:
        """A batch norm reduces over the batch, and an argmax over a vocabulary, and either of those may be split."""
        return False

    def decompose(self, *inputs: Node) -> Sequence[Node]:
        return self.combiner.reduce(self.axes, *inputs)


@vjp(VariadicReduce)
def variadic_reduce_vjp(op: VariadicReduce, node: Node, cotangents: Gradients) -> Gradients:
    """Each combiner has a rule of its own."""
    return op.combiner.gradients(node, op.axes, cotangents)
