"""Shorthands for the decompositions and gradients that work along one axis of a node."""

from collections.abc import Container

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, zeros
from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import (
    Broadcast,
    Iota,
    Permute,
    Reduce,
    Scatter,
    Shape,
    Slice,
    Update,
    replace_axis,
)
from tandem.compiler.ir.symbolic import Size, ceil_div, maximum, product


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else apply(Broadcast(shape), x)


def repeated(x: Node, axis: int, length: Size) -> Node:
    """The node with a new axis, along which it repeats."""
    before, after = x.shape[:axis], x.shape[axis:]
    return broadcast(reshaped(x, *before, 1, *after), (*before, length, *after))


def reduced(fn: Fn, x: Node, axis: int) -> Node:
    """A reduction that keeps its axis, with a length of 1."""
    return reshaped(apply(Reduce(fn, axis), x), *replace_axis(x.shape, axis, 1))


def reduce_axes(fn: Fn, x: Node, axes: Container[int]) -> Node:
    """A reduction over any axes, which it drops. Neighbouring axes are reduced as one."""
    end = len(x.shape)
    for axis in reversed(range(end)):
        if axis not in axes:
            end = axis
        elif axis - 1 not in axes:
            x = apply(Reduce(fn, axis), reshaped(x, *x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:]))
    return x


def unreduced(x: Node, shape: Shape, axes: Container[int]) -> Node:
    """A reduction's result, repeated along the axes that it dropped from `shape`."""
    return broadcast(reshaped(x, *(1 if axis in axes else size for axis, size in enumerate(shape))), shape)


def narrow(x: Node, axis: int, start: Size, length: Size) -> Node:
    return x if start == 0 and length == x.shape[axis] else apply(Slice(axis, start, 1, length), x)


def flipped(x: Node, axis: int) -> Node:
    return apply(Slice(axis, x.shape[axis] - 1, -1, x.shape[axis]), x)


def moved(x: Node, source: int, destination: int) -> Node:
    """The node with one axis moved, as by `numpy.moveaxis`."""
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(destination, source)
    return x if source == destination else apply(Permute(tuple(order)), x)


def positions(shape: Shape, axis: int, dtype: DType = dtypes.int64) -> Node:
    """Each element's position along an axis."""
    ramp = cast(apply(Iota(0, 1, shape[axis])), dtype)
    return broadcast(reshaped(ramp, shape[axis], *(1 for _ in shape[axis + 1 :])), shape)


def size_value(size: Size, shape: Shape, dtype: DType) -> Node:
    """A tensor whose every element is a size."""
    if isinstance(size, int):
        return filled(np.array(size, dtype), shape)
    return broadcast(cast(reshaped(apply(Iota(size, 0, 1))), dtype), shape)


def is_nan(x: Node) -> Node:
    return call(Fn.XOR, call(Fn.EQ, x, x), True)


def in_blocks(x: Node, block: int, filler: float) -> Node:
    """The last axis as two, padded to a whole number of blocks, and to at least one."""
    *outer, length = x.shape
    blocks = maximum(ceil_div(length, block), 1)
    if blocks * block != length:
        room = filled(np.array(filler, x.dtype), (*outer, blocks * block))
        x = apply(Update.along(len(outer), len(x.shape), 0), room, x)
    return reshaped(x, *outer, blocks, block)


def flat_indices(indices: Node, axis: int, length: Size) -> Node:
    """Turns indices along one axis, which is `length` long, into indices of the flattened tensor."""
    shape = indices.shape
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    flat = reshaped(indices, outer, shape[axis], inner)
    for along, size in ((0, length), (2, inner)):
        if flat.shape[along] == 1:
            continue
        place, scale = positions(flat.shape, along, flat.dtype), size_value(size, flat.shape, flat.dtype)
        outside, inside = (place, flat) if along == 0 else (flat, place)
        flat = call(Fn.ADD, call(Fn.MUL, outside, scale), inside)
    return reshaped(flat, *shape)


def scatter_along_axis(values: Node, indices: Node, axis: int, length: Size) -> Node:
    """Adds values into zeros, at indices along an axis of `length`. It is the gradient of `take_along_axis`."""
    shape, count = replace_axis(values.shape, axis, length), product(values.shape)
    places = reshaped(flat_indices(indices, axis, length), count)
    table = zeros((product(shape),), values.dtype)
    return reshaped(apply(Scatter(0, adds=True), table, places, reshaped(values, count)), *shape)
