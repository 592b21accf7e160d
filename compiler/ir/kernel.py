"""Kernels: what fusion produces and every target consumes.

A kernel gives the value of one output element as SSA over its axes. It says nothing of tiles, threads or loops: each
target cuts the axes into tiles as suits it. Its loads, its arithmetic and its stores are the three phases of a tile,
and nothing ties them together but data. Its buffer arguments are numbered slots, so that equal layers share one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import ClassVar, Self, TypeAlias

import numpy as np

from tandem.compiler.ir.dtypes import FLOATS, Array, DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.symbolic import Dim, Size, Symbol, coefficient, product, substitute, symbols, total, vmax
from tandem.compiler.ir.unbacked import Unbacked, unbacked

SKINNY = 8
"""A matmul whose M or N is no more than this is treated as a matrix-vector product."""
LONGEST_CHAIN = 128
"""The terms that one float32 accumulator may take. Even if all round the same way, it is then within 2e-6."""


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Symbol):
    """An index that runs from 0 up to `extent`."""

    extent: Size


def last_index(extent: Size, least: int = 0) -> int:
    """The greatest value that an index below `extent` can have, and no less than `least`."""
    return max(vmax(extent) - 1, least)


@lru_cache(maxsize=1 << 12)
def new_axis(name: str, extent: Size) -> Axis:
    """Makes an axis of this extent.

    Equal axes are mostly one object, which makes comparing index expressions quick.
    """
    return Axis(name, extent, max=last_index(extent))


@dataclass(frozen=True)
class IndirectIndex:
    """An offset of `stride` times one of the kernel's values, as in a gather. That must lie in [-limit, limit)."""

    index: int
    stride: Size
    limit: Size


@dataclass(frozen=True)
class Access:
    """An element of a buffer. The offset is linear in the kernel's axes: a base and one stride for each."""

    slot: int
    offset: Size
    indirect: IndirectIndex | None = None
    bounds: tuple[tuple[Size, Size], ...] = field(default=(), repr=False)
    """The load's predicate: affine indices, each with its limit. Where one is outside [0, limit), it gives zero."""

    def stride(self, axis: Axis) -> Size:
        return coefficient(self.offset, axis)

    def is_contiguous(self, axis: Axis) -> bool:
        return axis.extent == 1 or self.stride(axis) == 1

    def map_offset(self, change: Callable[[Size], Size]) -> Access:
        return replace(self, offset=change(self.offset), bounds=tuple((change(x), end) for x, end in self.bounds))

    @property
    def forms(self) -> list[Size]:
        """The affine expressions of its offset and of its bounds."""
        return [self.offset, *(position for position, _ in self.bounds)]


@dataclass(frozen=True)
class Literal:
    dtype: DType
    bits: bytes

    @property
    def value(self) -> Array:
        return np.frombuffer(self.bits, self.dtype).reshape(())


@dataclass(frozen=True)
class AffineIndex:
    """An integer that is linear in the axes."""

    dtype: DType
    value: Size


@dataclass(frozen=True)
class Load:
    dtype: DType
    access: Access


@dataclass(frozen=True)
class Convert:
    dtype: DType
    operand: int


@dataclass(frozen=True)
class Apply:
    dtype: DType
    fn: Fn
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Reduction:
    """The reduction of a value along a reduction kernel's column axis."""

    dtype: DType
    fn: Fn
    operand: int

    def drifts(self, terms: Size, longest: int = LONGEST_CHAIN) -> bool:
        """Whether an accumulator that takes so many terms, one after another, needs compensated summation."""
        return self.fn is Fn.ADD and self.dtype in FLOATS and vmax(terms) > longest


@dataclass(frozen=True)
class Prefix:
    """The inclusive scan of a value along the columns. With a `segment`, it starts again at each multiple of that."""

    dtype: DType
    fn: Fn
    operand: int
    segment: int = 0


@dataclass(frozen=True)
class Accumulator:
    """The result of a matmul kernel's main loop, on which its epilogue works."""

    dtype: DType


@dataclass(frozen=True)
class Score:
    """An element of QKᵀ in an attention kernel: the dot product of a query and a key along `depth`."""

    dtype: DType
    depth: Axis
    of_row: Access
    of_key: Access


@dataclass(frozen=True)
class Attended:
    """An element of PV: the sum over the keys of a weight times `values`, or without those a reduction by `fn`.

    With `softmax` the weights are that of the operand, and with no values the result is their log-sum-exp: whole in a
    kernel of one column, and as `SplitLogSumExp` has it in one of two.
    """

    dtype: DType
    operand: int
    values: Access | None
    fn: Fn
    softmax: bool
    safe: bool = True
    """Whether a fully masked row has weights of zero. Otherwise they are NaN, and its log-sum-exp is -inf."""
    factor: int | None = None
    """The value that multiplies each weight after the softmax."""


@dataclass(frozen=True)
class Statistics:
    """The log-sum-exp that an attention kernel's online softmax ends with. Two terms are its first two columns."""

    dtype: DType
    terms: int


Value: TypeAlias = (
    Literal | AffineIndex | Load | Convert | Apply | Reduction | Prefix | Accumulator | Score | Attended | Statistics
)


def operands(value: Value) -> tuple[int, ...]:
    match value:
        case Apply():
            return value.operands
        case Attended(factor=int(factor)):
            return value.operand, factor
        case Convert() | Reduction() | Prefix() | Attended():
            return (value.operand,)
        case Load(access=Access(indirect=IndirectIndex(index))):
            return (index,)
    return ()


def _map_forms(values: Iterable[Value], change: Callable[[Size], Size]) -> tuple[Value, ...]:
    def changed(value: Value) -> Value:
        if isinstance(value, Load):
            return replace(value, access=value.access.map_offset(change))
        return replace(value, value=change(value.value)) if isinstance(value, AffineIndex) else value

    return tuple(map(changed, values))


@dataclass(frozen=True)
class Kernel:
    """The base of the kernel families: the value of one output element, and where it is stored."""

    slots: tuple[DType, ...]
    """The element type of each buffer. The outputs come first, and slot 0 is that of `store`."""
    axes: tuple[Axis, ...]
    """The axes of the output, of which the last two are the rows and the columns."""
    body: tuple[Value, ...]
    """The values, which refer to earlier ones by position. `store` takes the last."""
    store: Access
    extras: tuple[tuple[int, Access], ...] = field(default=(), kw_only=True, repr=False)
    """The further values that a multi-output kernel stores, each with where."""

    @property
    def stores(self) -> list[tuple[int, Access]]:
        return [*self.extras, (self.result, self.store)]

    family: ClassVar[str]
    """The name by which profiles and `schedules=` know this kind of kernel."""

    def __str__(self) -> str:
        from tandem.compiler.ir.kernel_printer import format_kernel

        return format_kernel(self)

    @property
    def rows(self) -> Axis:
        return self.axes[-2]

    @property
    def columns(self) -> Axis:
        return self.axes[-1]

    @property
    def result(self) -> int:
        return len(self.body) - 1

    @property
    def loads(self) -> list[Access]:
        return [value.access for value in self.body if isinstance(value, Load)]

    @property
    def matrices(self) -> list[Access]:
        """The operands of its matmuls."""
        return []

    @property
    def macs(self) -> Size:
        """The multiply-accumulates of its matmuls."""
        return 0

    @property
    def accesses(self) -> list[Access]:
        """All that it stores and loads, the stores first."""
        return [self.store, *(access for _, access in self.extras), *self.loads, *self.matrices]

    @property
    def bytes_and_operations(self) -> tuple[Size, Size]:
        """The bytes that it must move, and its operations. A multiply-accumulate is two."""

        def spanned(axes: Iterable[Axis]) -> Size:
            return product(axis.extent for axis in axes)

        def walked(access: Access) -> Set[Axis]:
            along = {axis for axis in self.all_axes if access.stride(axis) != 0}
            return along | self.varies[access.indirect.index] if access.indirect else along

        moved = total(spanned(walked(access)) * self.slots[access.slot].itemsize for access in self.accesses)
        computed = [
            x.operand if isinstance(x, Reduction) else i
            for i, x in enumerate(self.body)
            if isinstance(x, Apply | Reduction)
        ]
        matmuls = sum(isinstance(value, Accumulator) for value in self.body) * spanned(self.all_axes)
        return moved, 2 * matmuls + total(spanned(self.varies[i]) for i in computed)

    @property
    def indirect_indices(self) -> list[IndirectIndex]:
        return [access.indirect for access in (self.store, *self.loads) if access.indirect]

    @property
    def changes_nothing(self) -> bool:
        return self.body == (Load(self.slots[0], self.store),) and not self.extras

    @cached_property
    def read_slots(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(access.slot for access in self.accesses[len(self.stores) :]))

    def may_overwrite(self, output: int, slots: Set[int]) -> bool:
        """Whether the output in one slot may share a buffer with the inputs in these.

        Each element that the kernel reads there must be the one that it is about to store. With several outputs, every
        such load must also come before that store, which a reduction's second sweep along a row does not.
        """
        value, store = next(x for x in self.stores if x[1].slot == output)
        loads = {i: x.access for i, x in enumerate(self.body) if isinstance(x, Load) and x.access.slot in slots}
        if (
            store.indirect
            or any(slot >= len(self.slots) for slot in slots)
            or any(x.slot in slots for x in self.matrices)
        ):
            return False
        if self.extras and loads.keys() - set(self.needed([value])):
            return False
        if self.extras and isinstance(self, ReductionKernel):
            along_rows = any(access.stride(self.columns) != 0 for _, access in self.stores)
            if along_rows or len(self.passes) > 1:
                return False
        return all(x.offset == store.offset and not x.indirect and not x.bounds for x in loads.values())

    def reading_in_place(self, slots: Set[int]) -> Self:
        """The kernel, given that these slots are all the output's buffer."""
        body = (
            replace(x, access=replace(x.access, slot=0)) if isinstance(x, Load) and x.access.slot in slots else x
            for x in self.body
        )
        return replace(self, body=tuple(body)) if len(slots) > 1 else self

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes

    @property
    def linear_forms(self) -> list[Size]:
        """Every index expression that it has over its axes."""
        positions = [value.value for value in self.body if isinstance(value, AffineIndex)]
        return [*(form for access in self.accesses for form in access.forms), *positions]

    def map_linear_forms(self, change: Callable[[Size], Size]) -> Self:
        extras = tuple((value, access.map_offset(change)) for value, access in self.extras)
        return replace(self, body=_map_forms(self.body, change), store=self.store.map_offset(change), extras=extras)

    @property
    def sizes(self) -> list[Size]:
        """Every integer that running the kernel involves."""
        return [
            *self.linear_forms,
            *(axis.extent for axis in self.all_axes),
            *(limit for access in self.accesses for _, limit in access.bounds),
            *(
                size
                for indirect in self.indirect_indices
                for size in (indirect.limit, indirect.stride, indirect.limit * indirect.stride)
            ),
        ]

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(sorted((s for s in symbols(*self.sizes) if isinstance(s, Dim)), key=lambda dim: dim.name))

    @cached_property
    def unbacked(self) -> tuple[Unbacked, ...]:
        return unbacked(*self.sizes)

    @cached_property
    def varies(self) -> tuple[frozenset[Axis], ...]:
        """For each value, the axes it changes along."""
        result: list[frozenset[Axis]] = []
        for value in self.body:
            axes = frozenset[Axis]().union(*(result[i] for i in operands(value)))
            match value:
                case AffineIndex() | Load():
                    forms = value.access.forms if isinstance(value, Load) else [value.value]
                    axes |= frozenset(self.axes).intersection(symbols(*forms))
                case Reduction():
                    axes -= {self.columns}
                case Prefix():
                    axes |= {self.columns}
                case Accumulator() | Score() | Attended():
                    axes = frozenset(self.axes)
            result.append(axes)
        return tuple(result)

    def needed(self, targets: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The values to compute, in order, to get the targets from those already known."""
        wanted = {target for target in targets if target not in known}
        for i in reversed(range(len(self.body))):
            if i in wanted:
                wanted.update(operand for operand in operands(self.body[i]) if operand not in known)
        return sorted(wanted)


@dataclass(frozen=True)
class PointwiseKernel(Kernel):
    """A kernel that computes each output element independently of the others."""

    family = "map"


def copy_kernel(dtype: DType, elements: Size) -> PointwiseKernel:
    column = new_axis("column", elements)
    return PointwiseKernel(
        (dtype, dtype), (new_axis("row", 1), column), (Load(dtype, Access(1, column)),), Access(0, column)
    )


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    """A kernel whose store has an indirect index for each row. Rows with equal indices take effect in order."""

    family = "scatter"

    @property
    def accumulates(self) -> bool:
        return any(access.slot == 0 for access in self.loads)


@dataclass(frozen=True)
class AtomicScatterKernel(ScatterKernel):
    """A scatter kernel that ends with an integer sum or maximum, so its rows may take effect in any order."""


@dataclass(frozen=True)
class ReductionKernel(Kernel):
    """A kernel of reductions along the columns, with elementwise work before, between and after them."""

    family = "row"

    @property
    def passes(self) -> list[list[int]]:
        """The reductions, grouped so that each group takes one pass along the row."""
        depth: list[int] = []
        for value in self.body:
            depth.append(max((depth[i] for i in operands(value)), default=0) + isinstance(value, Reduction))
        reductions = [i for i, value in enumerate(self.body) if isinstance(value, Reduction)]
        return [[i for i in reductions if depth[i] == level + 1] for level in range(max(depth))]


@dataclass(frozen=True)
class ScanKernel(Kernel):
    """A kernel of one scan along the columns, with elementwise work before and after it."""

    family = "scan"

    @property
    def prefix(self) -> tuple[int, Prefix]:
        return next((i, value) for i, value in enumerate(self.body) if isinstance(value, Prefix))


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    """A GEMM whose M, N and K are its rows, its columns and `depth`. The body is the epilogue of its `Accumulator`.

    The lhs does not vary along the columns, nor the rhs along the rows, and each is contiguous along one of its two
    axes.
    """

    family = "contraction"

    depth: Axis
    lhs: Access
    rhs: Access
    full_precision: bool = field(default=False, kw_only=True, repr=False)
    """Whether its operands must not be rounded, as tf32 and the chip's array would."""
    rhs_in_panels: bool = field(default=False, kw_only=True, repr=False)
    """Whether the chip's linker has packed the rhs in panels. `rhs` still describes it as it was."""
    prologues: tuple[tuple[Value, ...], tuple[Value, ...]] = field(default=((), ()), kw_only=True)
    """For a computed operand, the values that end with it. `lhs` or `rhs` is then the largest of their loads."""

    @property
    def matrices(self) -> list[Access]:
        loads = (x.access for values in self.prologues for x in values if isinstance(x, Load))
        return [self.lhs, self.rhs, *(x for x in loads if x not in (self.lhs, self.rhs))]

    @property
    def macs(self) -> Size:
        return product(axis.extent for axis in self.all_axes)

    @property
    def operand_type(self) -> DType:
        return self.prologues[0][-1].dtype if self.prologues[0] else self.slots[self.lhs.slot]

    @property
    def is_skinny(self) -> bool:
        """Whether it has so few rows or columns that most of a square tile would be empty."""
        return min(vmax(self.rows.extent), vmax(self.columns.extent)) <= SKINNY

    @property
    def accumulator(self) -> int:
        """The position of its `Accumulator` in the body."""
        return next(i for i, value in enumerate(self.body) if isinstance(value, Accumulator))

    @property
    def accumulator_type(self) -> DType:
        return self.body[self.accumulator].dtype

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return (*self.axes, self.depth)

    def map_linear_forms(self, change: Callable[[Size], Size]) -> Self:
        lhs, rhs = self.lhs.map_offset(change), self.rhs.map_offset(change)
        prologues = _map_forms(self.prologues[0], change), _map_forms(self.prologues[1], change)
        return replace(super().map_linear_forms(change), lhs=lhs, rhs=rhs, prologues=prologues)


@dataclass(frozen=True)
class ConvolutionKernel(MatmulKernel):
    """An implicit GEMM. For its lhs, K is the axes of `window`, and it is contiguous along the last of them."""

    family = "convolution"

    window: tuple[Axis, ...]


@dataclass(frozen=True)
class GroupedMatmulKernel(MatmulKernel):
    """A grouped GEMM. With a `group` axis the rows are grouped, and otherwise K is, and the batch axis is the group."""

    ends: Access
    group: Axis | None

    @property
    def matrices(self) -> list[Access]:
        return [*super().matrices, self.ends]

    @property
    def macs(self) -> Size:
        return self.rows.extent * self.columns.extent * self.depth.extent

    @property
    def is_skinny(self) -> bool:
        return False

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return super().all_axes if self.group is None else (self.group, *super().all_axes)

    @property
    def bytes_and_operations(self) -> tuple[Size, Size]:
        moved, operations = super().bytes_and_operations
        return moved, operations - 2 * (product(axis.extent for axis in self.all_axes) - self.macs)

    def map_linear_forms(self, change: Callable[[Size], Size]) -> Self:
        return replace(super().map_linear_forms(change), ends=self.ends.map_offset(change))


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Flash attention. What leads to its one `Attended` varies along the keys, and the rest along the columns."""

    family = "attention"

    key: Axis

    @property
    def attended(self) -> tuple[int, Attended]:
        return next((i, value) for i, value in enumerate(self.body) if isinstance(value, Attended))

    @property
    def scores(self) -> dict[int, Score]:
        return {i: value for i, value in enumerate(self.body) if isinstance(value, Score)}

    @property
    def matrices(self) -> list[Access]:
        pairs = (access for score in self.scores.values() for access in (score.of_row, score.of_key))
        return [*pairs, *filter(None, [self.attended[1].values])]

    @property
    def score_mod(self) -> PointwiseKernel:
        """All that leads from the scores to the weights, as a kernel whose columns are the keys."""
        column = new_axis("column", self.key.extent)
        kernel = self.map_linear_forms(lambda form: substitute(form, {self.columns: 0, self.key: column}))
        return PointwiseKernel(
            self.slots, (*self.axes[:-1], column), kernel.body[: self.attended[1].operand + 1], kernel.store
        )

    @property
    def macs(self) -> Size:
        """The multiply-accumulates of QKᵀ and PV, masked blocks included."""
        depth = total(x.depth.extent for x in self.scores.values()) + self.columns.extent
        return depth * product(axis.extent for axis in (*self.axes[:-1], self.key))

    @property
    def bytes_and_operations(self) -> tuple[Size, Size]:
        return super().bytes_and_operations[0], 2 * self.macs

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return (*self.axes, self.key, *dict.fromkeys(score.depth for score in self.scores.values()))

    def map_linear_forms(self, change: Callable[[Size], Size]) -> Self:
        def changed(value: Value) -> Value:
            if isinstance(value, Score):
                return replace(value, of_row=value.of_row.map_offset(change), of_key=value.of_key.map_offset(change))
            if isinstance(value, Attended) and value.values:
                return replace(value, values=value.values.map_offset(change))
            return value

        kernel = super().map_linear_forms(change)
        return replace(kernel, body=tuple(map(changed, kernel.body)))
