"""The layout of a materialised tensor in its buffer: its storage type, and the pitch of its rows."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import Result
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import (
    Contraction,
    MultiResult,
    Overwrite,
    Shape,
    View,
)
from tandem.compiler.ir.storage_types import narrowed
from tandem.compiler.ir.symbolic import Size, product, round_up, total, vmax
from tandem.compiler.ir.views import base_of, merges_axes
from tandem.compiler.target import Target
from tandem.errors import CompileError


@dataclass(frozen=True)
class Layout:
    """Row-major order, in an array whose last axis may be longer than the tensor's."""

    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize

    def pack(self, array: Array) -> bytes:
        stored = np.zeros([int(size) for size in self.shape], self.dtype)
        stored[tuple(map(slice, array.shape))] = narrow_constant(array, self.dtype)
        return stored.tobytes()


def narrow_constant(array: Array, dtype: DType) -> Array:
    if (misfit := dtypes.first_misfit(array, dtype)) is not None:
        raise CompileError(f"the constant {misfit} does not fit {dtype}, which this device holds {array.dtype} in")
    return dtypes.convert(array, dtype)


@lru_cache(maxsize=1 << 12)
def flatten(index: Shape, shape: Shape) -> Size:
    return total(position * product(shape[axis + 1 :]) for axis, position in enumerate(index))


def _keeps_rows(node: Node) -> bool:
    return node.shape[-1:] == node.inputs[0].shape[-1:]


class Layouts:
    """The layout of each node of a graph, were it stored."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self._external = {*graph.inputs, *graph.outputs}
        for node in graph.nodes:
            if isinstance(node.op, MultiResult):
                self._external.update(node.inputs)
            elif isinstance(node.op, Overwrite | Result):
                self._external.update((node, node.inputs[0]))
        merging = (node for node in graph.nodes if merges_axes(node))
        self._dense = self._external | {
            x.inputs[0] for x in merging if not (_keeps_rows(x) and target.is_large(x.shape))
        }
        self._operands = {base_of(x) for node in graph.nodes if isinstance(node.op, Contraction) for x in node.inputs}
        self._narrow = narrowed(graph, target) - self._external

    def __getitem__(self, node: Node) -> Layout:
        dtype = self._target.storage_dtype(node.dtype)
        if dtype == dtypes.float32 and node in self._narrow:
            dtype = self._target.precision
        step = max(self._target.row_alignment // dtype.itemsize, 1)
        if len(node.shape) < 2 or node in self._dense or isinstance(node.op, Result):  # Also one that is not used.
            return Layout(dtype, node.shape)
        must = node in self._operands and dtype in self._target.aligned_operands
        pays = vmax(node.shape[-1]) >= 8 * step
        return Layout(dtype, (*node.shape[:-1], round_up(node.shape[-1], step)) if must or pays else node.shape)

    def locate(self, node: Node, index: Shape) -> tuple[Node, Size]:
        """Follows views down to their base, and gives the offset of an element in it."""
        while isinstance(node.op, View):
            (source,) = node.inputs
            inner = node.op.source_index(index, source.shape)
            if inner is None:
                pitch = self[source].shape[-1:] if _keeps_rows(node) else node.shape[-1:]
                return source, flatten(index, (*node.shape[:-1], *pitch))
            node, index = source, inner
        return node, flatten(index, self[node].shape)
