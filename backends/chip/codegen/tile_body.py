"""Generates the instructions for one tile of a kernel: its loads, its vector work and its stores."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from tandem.backends.chip.codegen import instruction_selection
from tandem.backends.chip.codegen.banks import in_place
from tandem.backends.chip.codegen.instruction_selection import FORMATS
from tandem.backends.chip.codegen.ir import PITCHES, Op, Scalar, SramTile, Use
from tandem.backends.chip.codegen.transfers import TileAxis, address_of, block_transfer, with_padding_window
from tandem.backends.chip.codegen.vector_expressions import (
    BroadcastKind,
    SramValue,
    VectorExpr,
    VectorOp,
    constant,
    kind_of,
    op,
    shaped,
    vector_op,
)
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.elementwise import identity
from tandem.compiler.ir.graph import post_order
from tandem.compiler.ir.kernel import (
    Access,
    AffineIndex,
    Apply,
    Convert,
    IndirectIndex,
    Kernel,
    Literal,
    Load,
    Reduction,
    ReductionKernel,
)
from tandem.compiler.ir.symbolic import Size, coefficient, round_up, symbols, vmax
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import FUSED_STEPS, TABLE_BYTES, Format, Lane, Mode, Opcode, Sticky
from tandem.isa.encoding import Reduction as ReduceFunction


@dataclass(frozen=True)
class TileGeometry:
    """The two axes that a kernel is tiled along."""

    rows: TileAxis
    columns: TileAxis
    capacity: int
    """The largest tile has this many elements."""
    config: ChipConfig
    transposable: bool
    """Whether the rows too come in multiples of the lane count, so that a tile can be transposed."""

    def along(self, kind: BroadcastKind) -> TileAxis:
        return self.rows if kind is BroadcastKind.ROWS else self.columns

    def extent(self, kind: BroadcastKind) -> dict[str, Size]:
        if kind is BroadcastKind.BOTH:
            return {"rows": self.rows.count, "columns": self.columns.count}
        return {"rows": 1, "columns": self.along(kind).count}

    def tile(self, kind: BroadcastKind, format: Format) -> SramTile:
        elements = self.rows.step * self.columns.step if kind is BroadcastKind.BOTH else self.along(kind).step
        return SramTile(format, min(vmax(round_up(elements, self.config.array)), self.capacity) * format.size)


def stores_whole_tile(kernel: Kernel, store: Access) -> bool:
    """Tells whether a store writes every element of a tile, rather than one result for each reduced row."""
    return not isinstance(kernel, ReductionKernel) or store.stride(kernel.columns) != 0


def _scalar(value: Array) -> Scalar:
    return constant(float(value) if value.dtype in dtypes.FLOATS else int(value))


class TileBody:
    """Translates a kernel's values to instructions on demand. Loads collect in `front`, and all else in `back`."""

    def __init__(self, kernel: Kernel, geometry: TileGeometry, precision: DType) -> None:
        self.kernel, self.geometry, self.precision = kernel, geometry, precision
        self.front: list[Op] = []
        self.back: list[Op] = []
        self.terms: dict[int, VectorExpr] = {}
        self._materialized: dict[VectorExpr, SramValue | Scalar] = {}

    def nested(self) -> TileBody:
        """Returns a body for an inner loop, which sees what this one has computed and keeps its own instructions."""
        inner = copy(self)
        inner.front, inner.back, inner.terms, inner._materialized = [], [], dict(self.terms), dict(self._materialized)
        return inner

    @property
    def work(self) -> list[Op]:
        """Returns `back` with its tiles reused in place. That is valid if nothing else reads this body's values."""
        return in_place(self.back)

    def term(self, target: int) -> VectorExpr:
        for i in self.kernel.needed([target], self.terms):
            self.terms[i] = self._translate(i)
        return self.terms[target]

    def _translate(self, i: int) -> VectorExpr:
        body = self.kernel.body
        match value := body[i]:
            case Literal():
                return _scalar(value.value)
            case AffineIndex(_, form):
                return self._affine_index(form)
            case Convert(dtype, operand):
                return instruction_selection.convert(self.terms[operand], body[operand].dtype, dtype)
            case Apply(_, fn, operands):
                return instruction_selection.select(fn, body[operands[-1]].dtype, self.precision)(
                    *(self.terms[x] for x in operands)
                )
            case Load(dtype, Access(indirect=IndirectIndex(index)) as access) if not isinstance(body[index], Load):
                return self._lookup(access, self.terms[index], FORMATS[dtype])
            case Load(dtype, access):
                return self._load(
                    access,
                    BroadcastKind.BOTH if access == self.kernel.store and access.indirect else self._kind(i),
                    FORMATS[dtype],
                )
            case Reduction():
                total = self.start_reduction(i)
                self.accumulate(i, total)
                return total
        raise AssertionError(f"tiling must provide {value}")

    def _kind(self, i: int) -> BroadcastKind:
        varies, geometry = self.kernel.varies[i], self.geometry
        return (
            BroadcastKind((geometry.rows.axis in varies) + 2 * (geometry.columns.axis in varies)) or self._reduced_kind
        )

    @property
    def _reduced_kind(self) -> BroadcastKind:
        """Returns the tile axis that is not the kernel's columns, along which a reduction's results lie."""
        return BroadcastKind.ROWS if self.geometry.columns.axis == self.kernel.columns else BroadcastKind.COLUMNS

    def _affine_index(self, form: Size) -> VectorExpr:
        result: VectorExpr = Scalar(form)
        for kind in (BroadcastKind.ROWS, BroadcastKind.COLUMNS):
            if (axis := self.geometry.along(kind).axis) in symbols(form):
                result = op(
                    Lane.IADD, op(Lane.IMUL, vector_op(Lane.IOTA, (), kind), Scalar(coefficient(form, axis))), result
                )
        return result

    def materialize(self, root: VectorExpr) -> SramValue | Scalar:
        """Emits the instructions for whatever part of an expression is not yet in the scratchpad."""
        for term in post_order(
            [root], lambda term: term.operands if isinstance(term, VectorOp) else (), self._materialized
        ):
            if isinstance(term, VectorOp) and term.function in FUSED_STEPS and not self.geometry.config.fused_steps:
                plain = shaped(
                    instruction_selection.expand_fused_step(term.function, term.operands), term.kind, term.format
                )
                self._materialized[term] = self.materialize(plain)
            elif isinstance(term, VectorOp) and term.function is Lane.MOVE and self._is_only_converted(term):
                result = self._materialized[term] = SramValue(self.geometry.tile(term.kind, term.format), term.kind)
                self.back[-1] = replace(self.back[-1], fields={**self.back[-1].fields, "to": Use(result.tile)})
            elif isinstance(term, VectorOp):
                kind = term.kind or self._reduced_kind
                result = self._materialized[term] = SramValue(self.geometry.tile(kind, term.format), kind)
                self.back.append(self.vector(term.function, result, *term.operands))
        return self._materialized[root] if isinstance(root, VectorOp) else root

    def _is_only_converted(self, move: VectorOp) -> bool:
        """Whether a kernel only converts what it has just transposed, which the transpose can do as it writes."""
        is_copy = all(isinstance(x, Load | Convert) for x in self.kernel.body) and len(self.kernel.stores) == 1
        if not (is_copy and self.back and isinstance(source := move.operands[0], SramValue)):
            return False
        return self.back[-1].opcode is Opcode.TRANSPOSE and self.back[-1].uses["to"].tile is source.tile

    def _operand(self, value: SramValue | Scalar, kind: BroadcastKind) -> Use | Scalar:
        if isinstance(value, Scalar):
            return value
        if value.kind is kind:
            return Use(value.tile)
        # A vector is one row, so COLUMN also serves one from a vector along the other axis whose elements are equal.
        return Use(
            value.tile, Mode.ROW if (value.kind, kind) == (BroadcastKind.COLUMNS, BroadcastKind.BOTH) else Mode.COLUMN
        )

    def tile_of(self, term: VectorExpr, kind: BroadcastKind, format: Format) -> SramTile:
        value = self.materialize(shaped(term, kind, format))
        assert isinstance(value, SramValue)
        return value.tile

    def vector(self, function: Lane, to: SramValue, *operands: VectorExpr) -> Op:
        """Returns an instruction that writes an existing value, after emitting the code for its operands."""
        value = {name: self._operand(self.materialize(x), to.kind) for name, x in zip("abc", operands, strict=False)}
        fields = {"function": function, "to": Use(to.tile), **value, **self.geometry.extent(to.kind)}
        return self.tile_op(Opcode.VECTOR, fields)

    def tile_op(self, opcode: Opcode, fields: Mapping[str, Any], **pitches: Size) -> Op:
        """Returns an instruction whose whole-tile operands have the geometry's pitch, or the one in `pitches`."""
        tiles = [name for name, value in fields.items() if isinstance(value, Use) and value.mode is Mode.TILE]
        needed = tiles if fields["rows"] != 1 or pitches else []
        return Op(opcode, fields, {PITCHES[name]: pitches.get(name, self.geometry.columns.step) for name in needed})

    def start_reduction(self, i: int) -> SramValue:
        reduction = self.kernel.body[i]
        assert isinstance(reduction, Reduction)
        return self.accumulator(_scalar(identity(reduction.fn, reduction.dtype)))

    def accumulator(self, first: VectorExpr) -> SramValue:
        """Returns a new vector with an element for each reduced row, set to `first`."""
        total = SramValue(self.geometry.tile(self._reduced_kind, Format.W32), self._reduced_kind)
        self.back.append(self.vector(Lane.MOVE, total, first))
        return total

    def accumulate(self, i: int, total: SramValue) -> None:
        reduction = self.kernel.body[i]
        assert isinstance(reduction, Reduction)
        function = ReduceFunction[("F" if reduction.dtype in dtypes.FLOATS else "I") + reduction.fn.name]
        self.reduce(function, self.term(reduction.operand), total)

    def compensated_add(self, total: SramValue, partial: SramValue) -> None:
        """Takes one step of Kahan summation: what the total cannot absorb of the partial sum stays in the latter."""
        both = self.materialize(op(Lane.FADD, total, partial))
        left = op(Lane.FADD, op(Lane.FSUB, total, both), partial)
        self.back.append(self.vector(Lane.SELECT, partial, constant(0), left, op(Lane.FSUB, both, both)))
        self.back.append(self.vector(Lane.MOVE, total, both))

    def reduce(self, function: ReduceFunction, term: VectorExpr, total: SramValue) -> None:
        tile = self.tile_of(term, BroadcastKind.BOTH, Format.W32 if isinstance(term, Scalar) else term.format)
        fields = {
            "function": function,
            "to": Use(total.tile),
            "a": Use(tile),
            **self.geometry.extent(BroadcastKind.BOTH),
        }
        opcode = Opcode.REDUCE_ROWS if total.kind is BroadcastKind.ROWS else Opcode.REDUCE_COLUMNS
        self.back.append(Op(opcode, fields, {Sticky.A_PITCH: self.geometry.columns.step}))

    def store_all(self) -> None:
        """Emits the kernel's stores. They come last, since each holds a bank that later instructions may read."""
        for value, access in self.kernel.stores:
            self.store(value, access)
        if len(self.kernel.stores) > 1:
            self.back.sort(key=lambda x: x.opcode is Opcode.STORE)

    def store(self, value: int, access: Access) -> None:
        """Stores the whole tile, or one element for each row of a reduction kernel."""
        format, whole = FORMATS[self.kernel.slots[access.slot]], stores_whole_tile(self.kernel, access)
        kind = BroadcastKind.BOTH if whole else self._reduced_kind
        tile = self.tile_of(self.term(value), kind, format)
        if access.indirect:
            self.back += self._indexed(Opcode.STORE, tile, access, access.indirect, kind)
            return
        if transposed := self._is_transposed(access, kind):
            tile = self._transposed(tile, self.geometry.rows, self.geometry.columns)
        self.back.append(self._transfer(Opcode.STORE, tile, access, kind, transposed=transposed))

    def _load(self, access: Access, kind: BroadcastKind, format: Format) -> SramValue:
        tile = self.geometry.tile(kind, format)
        if access.indirect:
            self.front += self._indexed(Opcode.LOAD, tile, access, access.indirect, kind)
            return SramValue(tile, kind)
        transposed = self._is_transposed(access, kind)
        self.front.append(self._transfer(Opcode.LOAD, tile, access, kind, transposed=transposed))
        return SramValue(
            self._transposed(tile, self.geometry.columns, self.geometry.rows) if transposed else tile, kind
        )

    def _lookup(self, access: Access, codes: VectorExpr, format: Format) -> SramValue:
        """A gather whose indices the kernel computes is a lookup of bytes."""
        kind = kind_of(codes) or self._reduced_kind
        table, result = SramTile(Format.W32, TABLE_BYTES), self.geometry.tile(kind, format)
        self.front.append(
            block_transfer(Opcode.LOAD, table, address_of(self.kernel, access), 1, TABLE_BYTES // 4, 0, 0)
        )
        source = self.tile_of(codes, kind, Format.U8 if isinstance(codes, Scalar) else codes.format)
        fields = {"to": Use(result), "a": Use(source), **self.geometry.extent(kind)}
        lookup = self.tile_op(Opcode.LOOKUP, fields)
        self.back.append(replace(lookup, fields={**fields, "b": Use(table)}))
        return SramValue(result, kind)

    def _is_transposed(self, access: Access, kind: BroadcastKind) -> bool:
        rows, columns = self.geometry.rows.axis, self.geometry.columns.axis
        transposed = access.stride(rows) == 1 and not access.is_contiguous(columns)
        return transposed and kind is BroadcastKind.BOTH and self.geometry.transposable

    def _transposed(self, tile: SramTile, rows: TileAxis, columns: TileAxis) -> SramTile:
        result = self.geometry.tile(BroadcastKind.BOTH, tile.format)
        fields = {"to": Use(result), "a": Use(tile), "rows": rows.count, "columns": columns.count}
        self.back.append(self.tile_op(Opcode.TRANSPOSE, fields, to=rows.step, a=columns.step))
        return result

    def _transfer(
        self,
        opcode: Opcode,
        tile: SramTile,
        access: Access,
        kind: BroadcastKind,
        *,
        transposed: bool = False,
        by_element: bool = False,
    ) -> Op:
        """Moves whole rows if the access is contiguous, and otherwise single elements, with rows as planes."""
        address = address_of(self.kernel, access)
        rows, columns = self.geometry.rows, self.geometry.along(kind)
        if transposed:
            rows, columns = columns, rows
        count, down = (rows.count, rows.axis) if kind is BroadcastKind.BOTH else (1, None)
        if access.is_contiguous(columns.axis) and not by_element:
            block = block_transfer(opcode, tile, address, count, columns.count, access.stride(rows.axis), columns.step)
            return with_padding_window(block, access, (None, down, columns.axis))
        plane = block_transfer(opcode, tile, address, columns.count, 1, access.stride(columns.axis), 1)
        strides = {Sticky.DRAM_PLANE: access.stride(rows.axis) * tile.format.size, Sticky.TILE_PLANE: columns.step}
        block = Op(opcode, {**plane.fields, "planes": count}, {**plane.sticky, **(strides if count != 1 else {})})
        return with_padding_window(block, access, (down, columns.axis, None))

    def _indexed(
        self, opcode: Opcode, tile: SramTile, access: Access, indirect: IndirectIndex, kind: BroadcastKind
    ) -> list[Op]:
        """Returns a gather or a scatter: a load of the indices, and then the indexed transfer.

        An index serves one row of the transfer, so where a row is one element the indices fill a whole tile.
        """
        source = self.kernel.body[indirect.index]
        assert isinstance(source, Load)
        columns = self.geometry.along(kind)
        by_row = access.is_contiguous(columns.axis) and columns.axis not in self.kernel.varies[indirect.index]
        index_kind = BroadcastKind.ROWS if by_row else kind
        indices = self.geometry.tile(index_kind, Format.W32)
        if by_row and kind is not BroadcastKind.BOTH:
            fetch = block_transfer(Opcode.LOAD, indices, address_of(self.kernel, source.access), 1, 1, 0, 0)
        else:
            fetch = self._transfer(Opcode.LOAD, indices, source.access, index_kind)
        move = self._transfer(opcode, tile, access, kind, by_element=not by_row)
        sticky = {Sticky.INDEX_STRIDE: indirect.stride * tile.format.size, Sticky.INDEX_LIMIT: indirect.limit}
        if not by_row:
            sticky[Sticky.INDEX_PLANE] = columns.step
        fields = {**move.fields, "indices": Use(indices), "wait": opcode is Opcode.LOAD and access.slot == 0}
        return [fetch, Op(opcode, fields, {**move.sticky, **sticky})]
