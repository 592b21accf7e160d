"""Turns a fused group into a kernel: SSA values, buffer slots, and as few axes as its accesses allow."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias, TypeVar

import numpy as np

from tandem.compiler.composites.grouped_matmul import GroupedMatMul
from tandem.compiler.fusion.grouping import Element, Group
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.atomic_scatter import AtomicScatter
from tandem.compiler.ir.block_scan import BlockScan
from tandem.compiler.ir.buffer_layout import Layouts, flatten, narrow_constant
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.flash_attention import Attend, Scores, SplitLogSumExp, Summary
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.im2col import Convolve, Patches
from tandem.compiler.ir.kernel import (
    Access,
    Accumulator,
    AffineIndex,
    Apply,
    AtomicScatterKernel,
    Attended,
    AttentionKernel,
    Axis,
    Convert,
    ConvolutionKernel,
    GroupedMatmulKernel,
    IndirectIndex,
    Kernel,
    Literal,
    Load,
    MatmulKernel,
    PointwiseKernel,
    Prefix,
    Reduction,
    ReductionKernel,
    ScanKernel,
    ScatterKernel,
    Score,
    Statistics,
    Value,
    new_axis,
)
from tandem.compiler.ir.primitives import (
    Cast,
    Constant,
    Contraction,
    Copy,
    Elementwise,
    Gather,
    Input,
    Iota,
    Reduce,
    Reshape,
    Scatter,
    Shape,
    View,
    replace_axis,
)
from tandem.compiler.ir.prologue import FusedMatMul
from tandem.compiler.ir.storage_types import rounds_operands
from tandem.compiler.ir.symbolic import Quotient, Size, Symbol, coefficient, product, substitute, symbols, terms, vmin
from tandem.compiler.ir.views import base_of, divided_index
from tandem.compiler.target import Target

AnyKernel = TypeVar("AnyKernel", bound=Kernel)
_Stores: TypeAlias = tuple[tuple[int, Access], ...]
RangeCheck: TypeAlias = tuple[Node, Size]
"""A tensor of indices, and the limit that they are checked against."""


@dataclass(frozen=True)
class Lowered:
    """A kernel with the tensors that it is called on."""

    kernel: Kernel
    buffers: tuple[Node, ...]
    """The tensor in each slot. The outputs come first."""
    layers: tuple[str, ...]
    checks: tuple[tuple[RangeCheck, bool], ...] = ()
    """The range checks of its indirect indices, each with whether it is sure to see all of the indices."""
    group: Group | None = None


def lower(group: Group, layouts: Layouts, target: Target) -> Lowered:
    builder = _Builder(group, layouts, target)
    kernel = builder.build()
    computed = (node for node, index in group.elements if (node, index) in group.computed)
    layers = [node.layer for node in computed if not isinstance(node.op, View | Constant)] or [group.output.layer]
    names = tuple(filter(None, dict.fromkeys(layers)))
    return Lowered(_renamed(kernel), tuple(builder.slots), names, tuple(builder.checks), group)


class _Builder:
    def __init__(self, group: Group, layouts: Layouts, target: Target) -> None:
        self.group, self.layouts, self.target = group, layouts, target
        self.slots = {node: slot for slot, node in enumerate(group.outputs)}
        self.body: list[Value] = []
        self.numbers: dict[Value, int] = {}
        self.values: dict[Element, int] = {}
        self.checks: list[tuple[RangeCheck, bool]] = []

    def build(self) -> Kernel:
        group = self.group
        indirect = self.scatter_index(group.output.op) if isinstance(group.output.op, Scatter) else None
        extras = [self.statistics(*group.log_sum_exp)] if group.log_sum_exp else []
        for node, index in group.elements:
            if (node, index) in group.computed:
                operands = tuple(self.values[element] for element in group.operands_of((node, index)))
                self.values[node, index] = self.compute(node, index, operands)
            else:
                self.values[node, index] = self.load(node, flatten(index, self.layouts[node].shape))
            if (node, index) in group.extras:
                rounded = self.convert(self.values[node, index], self.layouts[node].dtype)
                extras.append((rounded, self.access(node, flatten(index, self.layouts[node].shape))))
                self.values[node, index] = self.convert(rounded, self.target.storage_dtype(node.dtype))
        layout = self.layouts[group.output]
        result = self.convert(self.values[group.value], layout.dtype)
        body = tuple(self.body[: result + 1])  # All that can follow the result is a widening that the store undid.
        if any(value > result for value, _ in extras):
            body = (*self.body, Convert(layout.dtype, result))
        if indirect and isinstance(group.output.op, Scatter):
            return self.scatter(group.output.op, indirect, body)
        store = Access(0, flatten(group.store_index, layout.shape))
        if group.anchor.contraction and group.anchor.key is not None:
            return self.attention(body, store, tuple(extras), group.anchor.key, *group.anchor.contraction)
        kernel = PointwiseKernel(self.slot_types, tuple(group.axes), body, store, extras=tuple(extras))
        if group.anchor.contraction:
            return self.matmul(kernel, *group.anchor.contraction)
        if group.anchor.column is None:
            return _padded(_merged(kernel))
        axes = (*(axis for axis in group.axes if axis != group.anchor.column), group.anchor.column)
        family = ScanKernel if group.anchor.scans else ReductionKernel
        return _padded(_merged(family(kernel.slots, axes, body, store, extras=kernel.extras), fixed=1))

    def scatter_index(self, op: Scatter) -> IndirectIndex:
        output = self.group.output
        which = self.index(output.inputs[1], (self.group.store_index[op.axis],), output.shape[op.axis])
        return IndirectIndex(which, product(output.shape[op.axis + 1 :]), output.shape[op.axis])

    def scatter(self, op: Scatter, indirect: IndirectIndex, body: tuple[Value, ...]) -> Kernel:
        group, row, dtype = self.group, self.group.store_index[op.axis], body[-1].dtype
        store = Access(0, flatten(replace_axis(group.store_index, op.axis, 0), group.output.shape), indirect)
        family, fn = (AtomicScatterKernel, op.fn) if isinstance(op, AtomicScatter) else (ScatterKernel, Fn.ADD)
        if op.adds:
            body += (Load(dtype, store), Apply(dtype, fn, (len(body), len(body) - 1)))
        rows = _axis(row, "row")
        others = tuple(axis for axis in group.axes if axis != rows) or (new_axis("column", 1),)
        kernel = _merged(family(self.slot_types, others, body, store))
        return replace(kernel, axes=(*kernel.axes[:-1], rows, kernel.axes[-1]))

    def matmul(self, epilogue: Kernel, node: Node, index: Shape) -> Kernel:
        if isinstance(node.op, Convolve):
            return self.convolution(epilogue, node, node.op, index)
        if isinstance(node.op, GroupedMatMul):
            return self.grouped_matmul(epilogue, node, node.op, index)
        assert isinstance(node.op, Contraction)
        *batch, row, column = index
        prologues = node.op.prologues if isinstance(node.op, FusedMatMul) else (None, None)
        depth = new_axis("depth", (prologues[0].outputs if prologues[0] else node.inputs)[0].shape[-1])
        k = 0 if depth.extent == 1 else depth
        lhs, of_lhs = self.operand(node, 0, prologues[0], (*batch, row, k))
        rhs, of_rhs = self.operand(node, 1, prologues[1], (*batch, k, column))
        outer = [axis for axis in self.group.axes if axis not in (row, column)]
        rhs_forms = [*rhs.forms, *(x.access.offset for x in of_rhs if isinstance(x, Load))]
        if row == 0 and outer and outer[-1] not in symbols(*rhs_forms) and lhs.stride(depth) == 1:
            row = outer.pop()  # A batch of single rows against one matrix is one matmul.
        rows, columns, store = _axis(row, "row"), _axis(column, "column"), epilogue.store
        fields = self.slot_types, (*outer, rows, columns), epilogue.body, store, depth, lhs, rhs
        kernel = MatmulKernel(
            *fields, extras=epilogue.extras, full_precision=node.op.full_precision, prologues=(of_lhs, of_rhs)
        )
        kernel = _merged(kernel, 1)
        swappable = self.target.transposes_lhs or rhs.is_contiguous(depth)
        if store.is_contiguous(columns) or not store.is_contiguous(rows) or not swappable:
            return kernel
        swapped = (*kernel.axes[:-2], kernel.columns, kernel.rows)
        return replace(kernel, axes=swapped, lhs=kernel.rhs, rhs=kernel.lhs, prologues=kernel.prologues[::-1])

    def grouped_matmul(self, epilogue: Kernel, node: Node, op: GroupedMatMul, index: Shape) -> Kernel:
        (a, _, ends), axes = node.inputs, tuple(_axis(x, "unit") for x in index)
        depth, group = new_axis("depth", a.shape[1]), new_axis("group", ends.shape[0]) if len(axes) == 2 else None
        row, column = axes[-2:]
        places = (
            (row, depth),
            (depth, column) if group is None else (group, depth, column),
            (axes[0] if group is None else group,),
        )
        lhs, rhs, of_ends = (self.access(*self.layouts.locate(*x)) for x in zip(node.inputs, places, strict=True))
        fields = self.slot_types, axes, epilogue.body, epilogue.store, depth, lhs, rhs, of_ends, group
        return GroupedMatmulKernel(*fields, extras=epilogue.extras, full_precision=op.full_precision)

    def operand(
        self, matmul: Node, side: int, prologue: Graph | None, index: Shape
    ) -> tuple[Access, tuple[Value, ...]]:
        """Returns the access of a matmul's operand, and the values of its prologue unless that is one load."""
        if prologue is None:
            return self.access(*self.layouts.locate(matmul.inputs[side], index)), ()
        inner, given = (
            _Builder(self.group, self.layouts, self.target),
            dict(zip(prologue.inputs, matmul.inputs, strict=True)),
        )
        inner.slots = self.slots

        def value(node: Node, index: Shape) -> int:
            match node.op:
                case Input():
                    return inner.load(*self.layouts.locate(given[node], index))
                case Patches() as op:
                    return inner.padded(node.over(given), op, index)
                case View():
                    return value(node.inputs[0], divided_index(node, index))
            return inner.compute(node, index, tuple(value(source, index) for source in node.inputs))

        (operand,) = prologue.outputs
        rounds = operand.dtype == dtypes.float32 and rounds_operands(matmul)
        result = inner.convert(value(operand, index), self.target.precision if rounds else operand.dtype)
        values, slot = tuple(inner.body[: result + 1]), self.slots[base_of(matmul.inputs[side])]
        access = next(x.access for x in values if isinstance(x, Load) and x.access.slot == slot)
        return access, values if len(values) > 1 else ()

    def convolution(self, epilogue: Kernel, node: Node, op: Convolve, index: Shape) -> Kernel:
        (image, weights), (*places, column) = node.inputs, index
        window = [new_axis(f"tap{i}", size) for i, size in enumerate(op.patches.shape[-op.window :])]
        depth = new_axis("depth", weights.shape[0])
        base, offset, bounds = self.patch(image, op.patches, (*places, *(x if x.extent != 1 else 0 for x in window)))
        lhs = replace(self.access(base, offset), bounds=bounds)
        rhs = self.access(*self.layouts.locate(weights, (depth, column)))
        taps = _merged(PointwiseKernel((), tuple(axis for axis in window if axis.extent != 1), (), lhs))
        rows = [axis for axis in places if isinstance(axis, Axis)] or [new_axis("row", 1)]
        fields = (
            self.slot_types,
            (*rows, _axis(column, "column")),
            epilogue.body,
            epilogue.store,
            depth,
            taps.store,
            rhs,
        )
        kernel = ConvolutionKernel(*fields, taps.axes, extras=epilogue.extras, full_precision=op.full_precision)
        return _merged(kernel, 1)

    def patch(self, image: Node, op: Patches, index: Shape) -> tuple[Node, Size, tuple[tuple[Size, Size], ...]]:
        """The base and the offset of a patch's element, as `locate` gives them, and the bounds that it may cross."""
        place = op.source_index(index)
        edges = ((place[axis], image.shape[axis]) for axis in op.padded)
        return *self.layouts.locate(image, place), tuple(
            x for x in edges if min(map(vmin, (x[0], x[1] - 1 - x[0]))) < 0
        )

    def padded(self, node: Node, op: Patches, index: Shape) -> int:
        base, offset, bounds = self.patch(node.inputs[0], op, index)
        loaded = self.add(Load(self.layouts[base].dtype, replace(self.access(base, offset), bounds=bounds)))
        value = self.convert(loaded, dtype := self.target.storage_dtype(node.dtype))
        margins = (x for position, end in bounds for x in (position, end - 1 - position) if vmin(x) < 0)
        if not op.fill:
            return value
        for margin in margins:
            pair = self.add(AffineIndex(dtypes.int32, margin)), self.add(Literal(dtypes.int32, bytes(4)))
            fill = self.add(Literal(dtype, narrow_constant(np.array(op.fill, node.dtype), dtype).tobytes()))
            value = self.add(Apply(dtype, Fn.SELECT, (self.add(Apply(dtypes.bool_, Fn.LT, pair)), fill, value)))
        return value

    def statistics(self, node: Node, index: Shape) -> tuple[int, Access]:
        assert self.group.anchor.contraction
        terms, layout = 2 if self.group.anchor.contraction[1][-1] in index else 1, self.layouts[node]
        value = self.convert(self.add(Statistics(node.dtype, terms)), layout.dtype)
        return value, self.access(node, flatten(index, layout.shape))

    def attention(
        self, body: tuple[Value, ...], store: Access, extras: _Stores, key: Axis, node: Node, index: Shape
    ) -> Kernel:
        row, column = index[-2:] if isinstance(node.op, Attend | SplitLogSumExp) else (index[-1], new_axis("column", 1))
        assert isinstance(row, Axis) and isinstance(column, Axis)
        axes = (*(axis for axis in self.group.axes if axis not in (row, column)), row, column)
        return _merged(AttentionKernel(self.slot_types, axes, body, store, key, extras=extras), fixed=2)

    def score(self, node: Node, index: Shape, dtype: DType) -> Score:
        (a, b), depth, (*batch, down, across) = node.inputs, new_axis("depth", node.inputs[0].shape[-1]), index
        sides = [
            self.access(*self.layouts.locate(*x)) for x in ((a, (*batch, down, depth)), (b, (*batch, depth, across)))
        ]
        return Score(dtype, depth, *(sides if across == self.group.anchor.key else sides[::-1]))

    @property
    def slot_types(self) -> tuple[DType, ...]:
        return tuple(self.layouts[node].dtype for node in self.slots)

    def compute(self, node: Node, index: Shape, operands: tuple[int, ...]) -> int:
        dtype = self.target.storage_dtype(node.dtype)
        match node.op:
            case Constant(array):
                return self.add(Literal(dtype, narrow_constant(array, dtype).tobytes()))
            case Iota(start, step):
                return self.add(AffineIndex(dtype, start + step * index[0]))
            case Cast():
                return self.convert(operands[0], dtype)
            case Elementwise(fn):
                return self.add(Apply(dtype, fn, operands))
            case Attend(softmax, safe):
                assert self.group.anchor.key is not None
                values = self.layouts.locate(node.inputs[1], (*index[:-2], self.group.anchor.key, index[-1]))
                return self.add(
                    Attended(dtype, operands[0], self.access(*values), Fn.ADD, softmax, safe, *operands[1:])
                )
            case Summary(fn, _, softmax, safe):
                return self.add(Attended(dtype, operands[0], None, fn, softmax, safe))
            case Scores() if self.group.anchor.key is not None:
                return self.add(self.score(node, index, dtype))
            case Reduce(fn):
                return self.add(Reduction(dtype, fn, operands[0]))
            case BlockScan(fn, _, segment):
                scanned = self.add(Prefix(dtype, fn, operands[0], segment))
                return self.add(Apply(dtype, fn, (operands[1], scanned))) if segment else scanned
            case Contraction():
                return self.add(Accumulator(dtype))
            case Patches() as op:
                return self.padded(node, op, index)
            case Gather(axis):
                return self.gather(node, index, axis)
        return operands[0] if operands else self.load(*self.layouts.locate(node, index))

    def gather(self, node: Node, index: Shape, axis: int) -> int:
        table, indices = node.inputs
        end = axis + len(indices.shape)
        which = self.index(indices, index[axis:end], table.shape[axis], computed=node in self.group.inlined)
        row = new_axis("looked_up", table.shape[axis])
        base, offset = self.layouts.locate(table, (*index[:axis], row, *index[end:]))
        return self.load(base, substitute(offset, {row: 0}), IndirectIndex(which, coefficient(offset, row), row.extent))

    def index(self, indices: Node, at: Shape, limit: Size, *, computed: bool = False) -> int:
        group, source = self.group, indices
        while isinstance(source.op, Reshape | Copy):
            (source,) = source.inputs
        spans = all(n == 1 or (isinstance(x, Axis) and x.extent == n) for x, n in zip(at, indices.shape, strict=True))
        others = {*group.axes, group.anchor.column}.difference(at)
        runs = group.anchor.key is None and all(x is None or vmin(x.extent) for x in others)
        self.checks.append(((source, limit), spans and runs))
        return self.values[indices, at] if computed else self.load(*self.layouts.locate(indices, at))

    def load(self, node: Node, offset: Size, indirect: IndirectIndex | None = None) -> int:
        stored = self.add(Load(self.layouts[node].dtype, self.access(node, offset, indirect)))
        return self.convert(stored, self.target.storage_dtype(node.dtype))

    def access(self, node: Node, offset: Size, indirect: IndirectIndex | None = None) -> Access:
        return Access(self.slots.setdefault(node, len(self.slots)), offset, indirect)

    def convert(self, operand: int, dtype: DType) -> int:
        value = self.body[operand]
        if isinstance(value, Convert) and dtypes.holds(value.dtype, self.body[value.operand].dtype):
            operand = value.operand
        return operand if self.body[operand].dtype == dtype else self.add(Convert(dtype, operand))

    def add(self, value: Value) -> int:
        if value not in self.numbers:
            self.numbers[value] = len(self.body)
            self.body.append(value)
        return self.numbers[value]


def _axis(position: Size, name: str) -> Axis:
    return position if isinstance(position, Axis) else new_axis(name, 1)


def _merged(kernel: AnyKernel, fixed: int = 0) -> AnyKernel:
    """Joins neighbouring axes that every access walks as one. The last `fixed` axes stay as they are."""
    for i in reversed(range(len(kernel.axes) - fixed - 1)):
        outer, inner = kernel.axes[i : i + 2]
        if inner.extent != 1 and all(_walks_as_one(form, outer, inner) for form in kernel.linear_forms):
            both = new_axis(inner.name, outer.extent * inner.extent)
            kernel = _substituted(kernel, {outer: 0, inner: both}, (*kernel.axes[:i], both, *kernel.axes[i + 2 :]))
    return kernel


def _walks_as_one(form: Size, outer: Axis, inner: Axis) -> bool:
    divided = (atom for monomial, _ in terms(form) for atom in monomial if isinstance(atom, Quotient))
    return coefficient(form, outer) == coefficient(form, inner) * inner.extent and symbols(*divided).isdisjoint(
        (outer, inner)
    )


def _padded(kernel: AnyKernel) -> AnyKernel:
    units = [new_axis(f"unit{i}", 1) for i in range(2 - len(kernel.axes))]
    return replace(kernel, axes=(*units, *kernel.axes))


def _renamed(kernel: Kernel) -> Kernel:
    """Names the axes by their roles, so that equal kernels compare equal."""
    names = [*(f"batch{i}" for i in range(len(kernel.axes) - 2)), "row", "column"]
    axes = tuple(new_axis(name, axis.extent) for name, axis in zip(names, kernel.axes, strict=True))
    return _substituted(kernel, dict(zip(kernel.axes, axes, strict=True)), axes)


def _substituted(kernel: AnyKernel, values: dict[Symbol, Size], axes: tuple[Axis, ...]) -> AnyKernel:
    pairs = tuple(values.items())
    return replace(kernel.map_linear_forms(lambda form: _substitute(form, pairs)), axes=axes)


@lru_cache(maxsize=1 << 12)
def _substitute(form: Size, pairs: tuple[tuple[Symbol, Size], ...]) -> Size:
    """Equal layers have the same few index expressions, whose algebra is most of the time that lowering takes."""
    return substitute(form, dict(pairs))
