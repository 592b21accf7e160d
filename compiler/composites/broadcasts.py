"""Finds the axes along which a broadcast operand really varies, such as a scale for each channel, through any views."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product as pairs

import numpy as np

from tandem.compiler.composites.axes import broadcast
from tandem.compiler.composites.quantization import Dequantize, Quantize
from tandem.compiler.ir.builders import reshaped
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Node, apply, compute_node, topological
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Input,
    MultiResult,
    Permute,
    Primitive,
    Reshape,
    Shape,
    Slice,
)
from tandem.compiler.ir.symbolic import product
from tandem.errors import IndexRangeError

POINTWISE = (Elementwise, Cast, Quantize, Dequantize)
VIEWS = (Reshape, Permute, Broadcast, Slice)


def spread(array: Array, shape: Shape) -> Node:
    """A constant that is broadcast to a shape."""
    array = squeezed(array)
    return broadcast(apply(Constant(array.reshape(()) if array.size == 1 else array)), shape)


def squeezed(array: Array) -> Array:
    """The array with a length of 1 along each axis that it does not vary along."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        first = array[(*[slice(None)] * axis, slice(1))]
        if array.shape[axis] > 1 and np.array_equal(first.flat[:1], array.take([-1], axis).flat[:1]):
            array = first if (array == first).all() else array
    return array


def unbroadcast(node: Node) -> Node:
    """A node of the same rank that broadcasts to this one, and has a length of 1 where views only repeat it."""
    if not isinstance(node.op, VIEWS):
        return node
    return _viewed(node.op, unbroadcast(node.inputs[0]), node.inputs[0].shape) or node


def viewed_array(view: Primitive, array: Array, shape: Shape) -> Array | None:
    """What an array that broadcasts to `shape` becomes under a view. None if that depends on a dynamic size."""
    node = _viewed(view, apply(Constant(array.reshape((1,) * (len(shape) - array.ndim) + array.shape))), shape)
    return None if node is None else _evaluated(node)


def unviewed_array(view: Node, array: Array) -> Array | None:
    """The array that `viewed_array` takes to this one, if the view only rearranges or crops."""
    source = view.inputs[0].shape
    match view.op:
        case Reshape():
            return viewed_array(Reshape(source), array, view.shape)
        case Permute(axes):
            return viewed_array(Permute(tuple(map(axes.index, range(len(axes))))), array, view.shape)
        case Slice(axis) if (1, *array.shape)[max(axis - len(source), -array.ndim - 1)] == 1:
            return array
    return None


def _viewed(view: Primitive, small: Node, shape: Shape) -> Node | None:
    """Applies a view of a tensor of some shape to a node that broadcasts to that shape."""
    match view:
        case Broadcast(wide):
            return reshaped(small, *[1] * (len(wide) - len(shape)), *small.shape)
        case Slice(axis) if small.shape[axis] == 1:
            return small
        case Permute() | Slice():
            return apply(view, small)
        case Reshape(new):
            return _reshaped(small, shape, new)
    return None


def _reshaped(small: Node, old: Shape, new: Shape) -> Node | None:
    """Only the shortest run of axes that holds the varying ones, and that both shapes have, is written out."""
    if not (varying := [axis for axis, size in enumerate(small.shape) if size != 1]):
        return reshaped(small, *[1] * len(new))
    edges = {product(new[:axis]): axis for axis in range(len(new) + 1)}
    for first, end in pairs(range(varying[0], -1, -1), range(varying[-1] + 1, len(old) + 1)):
        start, stop = edges.get(product(old[:first])), edges.get(product(old[:end]))
        if start is not None and stop is not None and product(old[first:end]) == product(new[start:stop]):
            run = broadcast(small, (*[1] * first, *old[first:end], *[1] * (len(old) - end)))
            return reshaped(run, *[1] * start, *new[start:stop], *[1] * (len(new) - stop))
    return None


def _evaluated(node: Node) -> Array | None:
    if not any(x.dims for x in topological([node])):
        with np.errstate(all="ignore"), suppress(IndexRangeError):
            return squeezed(compute_node(node, {}, int))
    return None


class Constants:
    """Evaluates the nodes that follow from constants alone, without writing out their broadcasts."""

    def __init__(self) -> None:
        self._fixed: dict[Node, bool] = {}
        self._small: dict[Node, Node] = {}

    def __contains__(self, node: Node) -> bool:
        """Whether a node depends on no input. It may still depend on a dynamic size."""
        for x in topological([node], self._fixed):
            is_source = isinstance(x.op, Input | MultiResult) or x.op.has_effect
            self._fixed[x] = not is_source and all(self._fixed[source] for source in x.inputs)
        return self._fixed[node]

    def array(self, node: Node) -> Array | None:
        """An array of the same rank that broadcasts to the node's value, if that is known at compile time."""
        if node not in self:
            return None
        for x in topological([node], self._small):
            self._small[x] = self._shrunk(x, [self._small[source] for source in x.inputs])
        return _evaluated(self._small[node])

    def scalar(self, node: Node) -> Array | None:
        """The one value that all of a node's elements have, if that is known at compile time."""
        array = self.array(node)
        return array.reshape(()) if array is not None and array.size == 1 else None

    def _shrunk(self, node: Node, inputs: Sequence[Node]) -> Node:
        if isinstance(node.op, VIEWS):
            return _viewed(node.op, inputs[0], node.inputs[0].shape) or node
        if isinstance(node.op, POINTWISE):
            columns = zip(*(x.shape for x in inputs), strict=True)
            shape = tuple(next((size for size in column if size != 1), 1) for column in columns)
            return apply(node.op, *(broadcast(x, shape) for x in inputs))
        return node
