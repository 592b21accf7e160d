"""Shorthands for building nodes, where there are no tensors to build them with."""

import numpy as np

from tandem.compiler.ir.constants import filled
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Elementwise,
    Permute,
    Reduce,
    Reshape,
    Shape,
    Slice,
    Update,
    Window,
)
from tandem.compiler.ir.symbolic import Size


def zeros(shape: Shape, dtype: DType) -> Node:
    return filled(np.zeros((), dtype), shape)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else apply(Cast(dtype), x)


def call(fn: Fn, *operands: Node | float) -> Node:
    """Applies an elementwise function.

    A number takes the type of the last node.
    """
    like = next(x for x in reversed(operands) if isinstance(x, Node))
    nodes = (x if isinstance(x, Node) else filled(np.array(x, like.dtype), like.shape) for x in operands)
    return apply(Elementwise(fn), *nodes)


def reshaped(x: Node, *shape: Size) -> Node:
    return x if x.shape == shape else apply(Reshape(shape), x)


def permuted(x: Node, *axes: int) -> Node:
    return apply(Permute(axes), x)


def transposed(x: Node) -> Node:
    rank = len(x.shape)
    return apply(Permute((*range(rank - 2), rank - 1, rank - 2)), x)


def multiply_and_sum(matmul: Node) -> Node:
    """A matmul as an elementwise product and a reduction."""
    a, b = (cast(x, matmul.dtype) for x in matmul.inputs)
    *batch, m, k, n = (*a.shape, b.shape[-1])
    a, b = (
        apply(Broadcast((*batch, m, k, n)), x) for x in (reshaped(a, *batch, m, k, 1), reshaped(b, *batch, 1, k, n))
    )
    return apply(Reduce(Fn.ADD, len(batch) + 1), call(Fn.MUL, a, b))


def overlap_add(windows: Node, op: Window, length: Size) -> Node:
    """Adds each element of the windows to the place in an axis of `length` that `op` would take it from.

    Rows of `length + dilation`, read as rows of `length`, each move on by one dilation, and then only need summing.
    """
    before, after, rank = windows.shape[: op.axis], windows.shape[op.axis + 2 :], len(windows.shape)
    rows = zeros((*before, op.size, length + op.dilation, *after), windows.dtype)
    rows = apply(Update.along(op.axis + 1, rank, 0, op.step), rows, windows)
    flat = reshaped(rows, *before, op.size * (length + op.dilation), *after)
    skewed = reshaped(apply(Slice(op.axis, 0, 1, op.size * length), flat), *before, op.size, length, *after)
    return apply(Reduce(Fn.ADD, op.axis), skewed)
