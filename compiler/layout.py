"""How a tensor lies in memory if it is stored, and the copies that a target needs where a view will not do."""

from dataclasses import dataclass, replace

import numpy as np

from tandem.compiler import dtypes
from tandem.compiler.dtypes import Array, DType
from tandem.compiler.elementwise import Fn
from tandem.compiler.graph import Graph, Node, apply
from tandem.compiler.kernel import Access, new_axis
from tandem.compiler.primitives import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Input,
    MatMul,
    Permute,
    Reduce,
    Reshape,
    Shape,
    View,
)
from tandem.compiler.symbolic import Size, highest, is_multiple, product, round_up, symbols, total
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


def flatten(index: Shape, shape: Shape) -> Size:
    return total(position * product(shape[axis + 1 :]) for axis, position in enumerate(index))


def merges_axes(node: Node) -> bool:
    """Whether a node is a reshape that only a dense source can serve without division."""
    return isinstance(node.op, Reshape) and node.op.source_index((0,) * len(node.shape), node.inputs[0].shape) is None


def base_of(node: Node) -> Node:
    """The tensor that a chain of views reads."""
    while isinstance(node.op, View):
        if merges_axes(node):
            return node.inputs[0]
        (node,) = node.inputs
    return node


class Layouts:
    """The layout of each node of a graph, were it stored."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self._external = {*graph.inputs, *graph.outputs}
        self._dense = self._external | {node.inputs[0] for node in graph.nodes if merges_axes(node)}
        self._operands = {base_of(x) for node in graph.nodes if isinstance(node.op, MatMul) for x in node.inputs}
        self._narrow = (_weights_and_activations(graph) | self._operands) - self._external

    def __getitem__(self, node: Node) -> Layout:
        dtype = self._target.held(node.dtype)
        if dtype == dtypes.float32 and node in self._narrow:
            dtype = self._target.precision
        step = max(self._target.row_alignment // dtype.itemsize, 1)
        if len(node.shape) < 2 or node in self._dense:
            return Layout(dtype, node.shape)
        must = node in self._operands and dtype in self._target.aligned_operands
        pays = highest(node.shape[-1]) >= 8 * step
        return Layout(dtype, (*node.shape[:-1], round_up(node.shape[-1], step)) if must or pays else node.shape)

    def locate(self, node: Node, index: Shape) -> tuple[Node, Size]:
        """Follows views down to their base, and gives the offset of an element in it."""
        while isinstance(node.op, View):
            (source,) = node.inputs
            inner = node.op.source_index(index, source.shape)
            if inner is None:
                return source, flatten(index, node.shape)
            node, index = source, inner
        return node, flatten(index, self[node].shape)


def _weights_and_activations(graph: Graph) -> set[Node]:
    """What a 16-bit precision applies to. Sums, vectors such as biases, and masks and positions are not among them."""
    data: set[Node] = set()
    sums: set[Node] = set()
    for node in graph.nodes:
        if node.dtype not in dtypes.FLOATS:
            continue
        is_matrix = isinstance(node.op, Constant) and sum(size != 1 for size in node.shape) >= 2
        if is_matrix or isinstance(node.op, Input) or data.intersection(node.inputs):
            data.add(node)
        if isinstance(node.op, Reduce) or (
            sums.intersection(node.inputs) and not isinstance(node.op, Broadcast | MatMul)
        ):
            sums.add(node)
    return data - sums


def insert_copies(graph: Graph, target: Target) -> Graph:
    """Gives each output a tensor of its own, and each matrix product operands that the target can read in place."""
    graph = _separate_outputs(graph.rewrite(lambda node: _expand_product(node, target)))
    layouts = Layouts(graph, target)
    unreadable = {
        (position, side)
        for position, node in enumerate(n for n in graph.nodes if isinstance(n.op, MatMul))
        for side in (0, 1)
        if not _is_readable(node.inputs[side], layouts, target)
    }
    positions = iter(range(len(graph.nodes)))
    copies: dict[Node, Node] = {}

    def copied(operand: Node) -> Node:
        if operand not in copies:
            source = operand.inputs[0] if isinstance(operand.op, Broadcast) else operand
            if source.shape[-2:] != operand.shape[-2:]:
                source = operand
            if source not in copies:
                copies[source] = _copy(source)
            if source is not operand:
                copies[operand] = apply(operand.op, copies[source])
        return copies[operand]

    def fix(node: Node) -> Node:
        if not isinstance(node.op, MatMul):
            return node
        position = next(positions)
        inputs = (copied(x) if (position, side) in unreadable else x for side, x in enumerate(node.inputs))
        return replace(node, inputs=tuple(inputs))

    return graph.rewrite(fix)


def _copy(node: Node) -> Node:
    """Constants are copied now. Anything else gets a cast to its own type, which fusion will store."""
    chain = [node]
    while isinstance(chain[-1].op, Permute | Reshape):
        chain.append(chain[-1].inputs[0])
    if not isinstance(chain[-1].op, Constant) or symbols(*node.shape):
        return apply(Cast(node.dtype), node)
    arrays: list[Array] = []
    for step in reversed(chain):
        arrays = [step.op.compute(arrays, int)]
    return apply(Constant(*arrays))


def _separate_outputs(graph: Graph) -> Graph:
    """An output's buffer is dense, so a final reshape changes only its declared shape, and is dropped."""
    outputs: dict[Node, None] = {}
    for node in graph.outputs:
        if isinstance(node.op, Reshape):
            (node,) = node.inputs
        taken = node in outputs or isinstance(node.op, Input | Constant)
        outputs[apply(Cast(node.dtype), node) if taken else node] = None
    return replace(graph, outputs=tuple(outputs))


def _is_readable(operand: Node, layouts: Layouts, target: Target) -> bool:
    axes = [new_axis(f"i{i}", size) for i, size in enumerate(operand.shape)]
    base, offset = layouts.locate(operand, tuple(0 if axis.extent == 1 else axis for axis in axes))
    held, stored = target.held(operand.dtype), layouts[base].dtype
    if stored != (target.precision if held == dtypes.float32 else held):
        return False
    access = Access(0, offset)
    step = target.row_alignment // stored.itemsize if stored in target.aligned_operands else 1
    return any(
        access.is_contiguous(axis) and is_multiple(offset - axis * access.stride(axis), step) for axis in axes[-2:]
    )


def _expand_product(node: Node, target: Target) -> Node:
    if not isinstance(node.op, MatMul) or target.held(node.inputs[0].dtype) in target.matrix_types:
        return node
    a, b = (apply(Cast(node.dtype), x) for x in node.inputs)
    *batch, m, k, n = (*a.shape, b.shape[-1])
    a = apply(Broadcast((*batch, m, k, n)), apply(Reshape((*batch, m, k, 1)), a))
    b = apply(Broadcast((*batch, m, k, n)), apply(Reshape((*batch, 1, k, n)), b))
    return apply(Reduce(Fn.ADD, len(batch) + 1), apply(Elementwise(Fn.MUL), a, b))
