"""Evaluates the small tensors of integers that depend on no input, and simplifies what uses them.

Models compute positions, and from those masks and indices. Where the result is one value throughout, or a gather's
indices count in equal steps, no kernel is needed, nor a bounds check, and a causal mask is left plain to see.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tandem.compiler.composites.axes import broadcast
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import reshaped
from tandem.compiler.ir.constants import filled, uniform_value
from tandem.compiler.ir.control import Check, Result
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph, Node, apply, layer
from tandem.compiler.ir.primitives import Broadcast, Constant, Gather, Input, MultiResult, Slice
from tandem.compiler.ir.symbolic import vmin
from tandem.compiler.ir.views import base_of
from tandem.errors import IndexRangeError

_MOST_ELEMENTS = 1 << 16
"""A larger tensor is left to the device, so that compiling stays quick. A broadcast may be of any size."""


def fold_known_indices(graph: Graph) -> Graph:
    """Returns the graph itself if there is nothing to fold."""
    values, new = _known_values(graph), dict[Node, Node]()
    for node in graph.nodes:
        new[node] = node.over(new)
        with layer(node.layer):
            if node in values:
                new[node] = _as_constant(node, values[node]) or new[node]
            elif isinstance(node.op, Gather) and node.inputs[1] in values:
                new[node] = _as_slice(new[node], values[node.inputs[1]]) or new[node]
    effects = [x for x in graph.effects if not (isinstance(x.op, Check) and values.get(x.inputs[0]) == 0)]
    if len(effects) == len(graph.effects) and all(old is x for old, x in new.items()):
        return graph
    return replace(graph, effects=tuple(effects)).renewed(new)


def _known_values(graph: Graph) -> dict[Node, Array]:
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if node.dtype in dtypes.FLOATS or isinstance(node.op, Input | MultiResult | Result) or node.dims:
            continue
        is_small = isinstance(node.op, Broadcast) or math.prod(map(int, node.shape)) <= _MOST_ELEMENTS
        if is_small and all(x in values for x in node.inputs):
            with np.errstate(all="ignore"), suppress(IndexRangeError):  # That is an error only if the node runs.
                values[node] = _evaluated(node, [values[x] for x in node.inputs])
    return values


def _evaluated(node: Node, operands: list[Array]) -> Array:
    if isinstance(node.op, Broadcast):
        return np.broadcast_to(operands[0], tuple(map(int, node.shape)))
    return np.asarray(node.op.compute(operands, int))


def _distinct(array: Array) -> Array:
    """Gives a length of 1 to each axis along which an array repeats."""
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _as_constant(node: Node, value: Array) -> Node | None:
    """Returns a constant for a gather, and for whatever has one value throughout without showing it."""
    if not 0 < value.size <= _MOST_ELEMENTS or uniform_value(base_of(node)) is not None:
        return None
    if (value == value.flat[0]).all():
        return filled(np.array(value.flat[0], node.dtype), node.shape)
    return broadcast(apply(Constant(_distinct(value))), node.shape) if isinstance(node.op, Gather) else None


def _as_slice(gather: Node, indices: Array) -> Node | None:
    """Returns a view, if the indices count in equal steps, but for axes along which they repeat."""
    assert isinstance(gather.op, Gather)
    table, axis = gather.inputs[0], gather.op.axis
    if not 0 < indices.size <= _MOST_ELEMENTS:
        return None
    flat = (indices := _distinct(indices)).ravel().astype(np.int64)
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if step <= 0 or (np.diff(flat) != step).any() or flat[0] < 0 or flat[-1] >= vmin(table.shape[axis]):
        return None
    picked = apply(Slice(axis, int(flat[0]), step, len(flat)), table)
    return broadcast(reshaped(picked, *table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]), gather.shape)
