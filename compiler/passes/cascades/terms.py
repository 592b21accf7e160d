"""Terms: the values of a graph as NHWC feature maps, free of the reshapes and transposes between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import permuted, reshaped
from tandem.compiler.ir.cascade import WindowLayer
from tandem.compiler.ir.constants import constant_array, is_constant
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Elementwise,
    Permute,
    Reduce,
    Reshape,
    Shape,
    Slice,
)
from tandem.compiler.ir.symbolic import Size, evaluate, symbols

Strides: TypeAlias = tuple[int, ...]
"""For each axis of a node, its stride in a dense NHWC tensor, or 0 if it has one element."""

_ANY_SIZE = 1_000_003
"""A prime stands for a dynamic batch size, since it has no factor by accident."""


class Geometry(NamedTuple):
    batch: Size
    height: int
    width: int
    channels: int

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def strides(self) -> Strides:
        return self.pixels * self.channels, self.width * self.channels, self.channels, 1


@dataclass(frozen=True)
class Import:
    """A tensor from outside the cascade."""


@dataclass(frozen=True)
class WindowOp:
    """A convolution or a pooling, with a layer for each phase."""

    layers: tuple[WindowLayer, ...]
    has_output_stage: bool = False


@dataclass(frozen=True)
class Upsample:
    axis: int
    log2_factor: int


@dataclass(frozen=True)
class Table:
    entries: Constant


TermOp: TypeAlias = Import | WindowOp | Upsample | Table | Concat | Slice | Elementwise | Cast | Reduce | Constant
"""`Concat`, `Slice` and `Reduce` work along the channels. A `Constant` is a scalar, or has an element for each."""


@dataclass(eq=False)
class Term:
    op: TermOp
    inputs: tuple[Term, ...]
    geometry: Geometry
    origin: Node
    """The node of the graph that it is the value of."""
    strides: Strides
    """The strides of `origin`."""
    stage: int
    """Terms of one stage and one batch size form a cascade. A stage reads only what earlier ones lead to."""
    is_statistic: bool = False
    """Whether it comes of a reduction over the channels, and so exists only inside a pointwise layer."""
    leaves: frozenset[Term] = field(default=frozenset(), repr=False)
    """The feature maps and constants that a pointwise layer would read to compute it."""
    fused: frozenset[Term] = field(default=frozenset(), repr=False)
    """The terms that such a layer would compute, this one included."""

    @property
    def dtype(self) -> DType:
        return self.origin.dtype

    @property
    def is_pointwise(self) -> bool:
        return isinstance(self.op, Elementwise | Cast | Reduce)

    @property
    def is_alias(self) -> bool:
        """Whether it only names parts of other feature maps."""
        return isinstance(self.op, Concat | Slice | Upsample)

    @property
    def is_storable(self) -> bool:
        return not (self.is_alias or self.is_statistic)

    @cached_property
    def widths(self) -> list[int]:
        """The channels of each feature map that it is concatenated from."""
        match self.op:
            case Concat():
                return [width for x in self.inputs for width in x.widths]
            case Upsample():
                return self.inputs[0].widths
            case Slice(_, int(first), _, int(count)):
                ends = np.cumsum([0, *self.inputs[0].widths]).clip(first, first + count)
                return [int(width) for width in np.diff(ends) if width]
        return [self.geometry.channels]

    @cached_property
    def log2_factors(self) -> tuple[int, int]:
        """The most times that a part of it has its rows doubled, and its columns."""
        inner = [x.log2_factors for x in self.inputs] if self.is_alias else [(0, 0)]
        counts = [max(along) for along in zip(*inner, strict=True)]
        if isinstance(self.op, Upsample):
            counts[self.op.axis] += self.op.log2_factor
        return counts[0], counts[1]

    @property
    def reduced_channels(self) -> int:
        """The channels of the feature map that a statistic is of."""
        source = next(x for x in self.inputs if not isinstance(x.op, Constant))
        return source.geometry.channels if isinstance(self.op, Reduce) else source.reduced_channels


def sizes_of(shape: Shape) -> tuple[int, ...]:
    values = dict.fromkeys(symbols(*shape), _ANY_SIZE)
    return tuple(evaluate(size, values) for size in shape)


def strides_for(shape: Shape, strides: Sequence[int]) -> Strides:
    return tuple(stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True))


def reshaped_strides(old: Shape, strides: Strides, new: Shape) -> Strides | None:
    """The strides after a reshape, or None if it merges axes that are not adjacent in memory."""
    axes = [axis for axis in zip(sizes_of(old), strides, strict=True) if axis[0] != 1]
    result, room, step = [], 1, 0
    for size in reversed(sizes_of(new)):
        if room == 1 and size != 1:
            room, step = axes.pop()
        while room % size:
            if not axes or axes[-1][1] != room * step:
                return None
            room *= axes.pop()[0]
        result.append(step)
        room, step = room // size, step * size
    return strides_for(new, result[::-1])


def _memory_order(strides: Strides) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _permuted(x: Node, order: Sequence[int]) -> Node:
    """Leaves out a permutation that moves only axes of one element. The caller reshapes the result."""
    long = [axis for axis in order if x.shape[axis] != 1]
    return x if long == sorted(long) else permuted(x, *order)


def before_views(node: Node, strides: Strides) -> tuple[Node, Strides]:
    """Goes back through transposes, reshapes and casts that widen a float."""
    while isinstance(node.op, Permute | Reshape | Cast):
        (source,) = node.inputs
        if isinstance(node.op, Cast):
            if source.dtype not in dtypes.FLOATS or not dtypes.holds(node.dtype, source.dtype):
                break
        elif isinstance(node.op, Permute):
            strides = tuple(strides[node.op.axes.index(axis)] for axis in range(len(strides)))
        elif (found := reshaped_strides(node.shape, strides, source.shape)) is not None:
            strides = found
        else:
            break
        node = source
    return node, strides


def to_nhwc(node: Node, strides: Strides, geometry: Geometry) -> Node:
    """Rearranges a node with these strides as [batch, height, width, channels], perhaps in a narrower type."""
    node, strides = before_views(node, strides)
    return reshaped(_permuted(node, _memory_order(strides)), *geometry)


def as_nchw(node: Node, strides: Strides, geometry: Geometry) -> Node | None:
    """A node with these strides as [batch, channels, height, width], if that takes no transposition."""
    (node, strides), (batch, height, width, channels) = before_views(node, strides), geometry
    shape, (image, row, pixel, _) = (batch, channels, height, width), geometry.strides
    is_planar = reshaped_strides(node.shape, strides, shape) == strides_for(shape, (image, 1, row, pixel))
    return reshaped(node, *shape) if is_planar else None


def from_nhwc(x: Node, shape: Shape, strides: Strides) -> Node:
    order = _memory_order(strides)
    x = reshaped(x, *(shape[axis] for axis in order))
    return reshaped(_permuted(x, list(map(order.index, range(len(order))))), *shape)


def constant_value(node: Node) -> Array | None:
    """The value of a node, if it is known. Only its last broadcast may have a dynamic size."""
    source = node.inputs[0] if isinstance(node.op, Broadcast) else node
    return np.broadcast_to(constant_array(source), sizes_of(node.shape)) if is_constant(source) else None


def channel_vector(value: Array, strides: Strides, channels: int) -> Array | None:
    """A constant with these strides as a scalar or as one element for each channel, if it is the same at each pixel."""
    varying = [axis for axis, size in enumerate(value.shape) if size != 1 and value.strides[axis]]
    if not varying:
        return np.array(value[(0,) * value.ndim])
    inner = [axis for axis in _memory_order(strides) if 0 < strides[axis] * value.shape[axis] <= channels]
    if not set(varying) <= set(inner) or prod(value.shape[axis] for axis in inner) != channels:
        return None
    others = [axis for axis in range(value.ndim) if axis not in inner]
    return np.array(value.transpose(*others, *inner)[(0,) * len(others)]).reshape(channels)
