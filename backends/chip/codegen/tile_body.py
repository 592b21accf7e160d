"""The instructions for one tile of a kernel: its loads, its vector work and its store."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from tandem.backends.chip.codegen import instruction_selection
from tandem.backends.chip.codegen.banks import in_place
from tandem.backends.chip.codegen.instruction_selection import FORMATS
from tandem.backends.chip.codegen.ir import Op, Scalar, Tile, Use
from tandem.backends.chip.codegen.transfers import Side, address_of, block_transfer, windowed
from tandem.backends.chip.codegen.vector_expressions import (
    BroadcastKind,
    Computed,
    SramValue,
    Term,
    computed,
    constant,
    op,
    shaped,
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
from tandem.isa.encoding import FUSED_STEPS, Format, Lane, Mode, Opcode, Sticky
from tandem.isa.encoding import Reduction as ReduceFunction

_PITCHES = {"to": Sticky.TO_PITCH, "a": Sticky.A_PITCH, "b": Sticky.B_PITCH, "c": Sticky.C_PITCH}


@dataclass(frozen=True)
class Geometry:
    rows: Side
    columns: Side
    capacity: int
    """Elements in the largest tile."""
    config: ChipConfig
    transposable: bool
    """Whether the rows too come in whole chunks, so that a tile can lie on its side."""

    def along(self, spread: BroadcastKind) -> Side:
        return self.rows if spread is BroadcastKind.ROWS else self.columns

    def extent(self, spread: BroadcastKind) -> dict[str, Size]:
        if spread is BroadcastKind.BOTH:
            return {"rows": self.rows.count, "columns": self.columns.count}
        return {"rows": 1, "columns": self.along(spread).count}

    def tile(self, spread: BroadcastKind, format: Format) -> Tile:
        elements = self.rows.step * self.columns.step if spread is BroadcastKind.BOTH else self.along(spread).step
        return Tile(format, min(vmax(round_up(elements, self.config.array)), self.capacity) * format.size)


def is_whole(kernel: Kernel, store: Access) -> bool:
    return not isinstance(kernel, ReductionKernel) or store.stride(kernel.columns) != 0


def _scalar(value: Array) -> Scalar:
    return constant(float(value) if value.dtype in dtypes.FLOATS else int(value))


class TileBody:
    """Translates a kernel's values on demand. Loads gather in `front`, and all else in `back`."""

    def __init__(self, kernel: Kernel, geometry: Geometry, precision: DType) -> None:
        self.kernel, self.geometry, self.precision = kernel, geometry, precision
        self.front: list[Op] = []
        self.back: list[Op] = []
        self.terms: dict[int, Term] = {}
        self._held: dict[Term, SramValue | Scalar] = {}

    def nested(self) -> TileBody:
        """A body for an inner loop. It sees what this one has computed, and keeps its own work to itself."""
        inner = copy(self)
        inner.front, inner.back, inner.terms, inner._held = [], [], dict(self.terms), dict(self._held)
        return inner

    @property
    def work(self) -> list[Op]:
        """`back`, for a body whose values nothing else reads."""
        return in_place(self.back)

    def term(self, target: int) -> Term:
        for i in self.kernel.needed([target], self.terms):
            self.terms[i] = self._translate(i)
        return self.terms[target]

    def _translate(self, i: int) -> Term:
        body = self.kernel.body
        match value := body[i]:
            case Literal():
                return _scalar(value.value)
            case AffineIndex(_, form):
                return self._position(form)
            case Convert(dtype, operand):
                return instruction_selection.convert(self.terms[operand], body[operand].dtype, dtype)
            case Apply(_, fn, operands):
                return instruction_selection.recipe(fn, body[operands[-1]].dtype, self.precision)(
                    *(self.terms[x] for x in operands)
                )
            case Load(dtype, access):
                return self._load(
                    access,
                    BroadcastKind.BOTH if access == self.kernel.store and access.lookup else self._spread(i),
                    FORMATS[dtype],
                )
            case Reduction():
                total = self.start_fold(i)
                self.fold(i, total)
                return total
        raise AssertionError(f"tiling must provide {value}")

    def _spread(self, i: int) -> BroadcastKind:
        varies, geometry = self.kernel.varies[i], self.geometry
        return BroadcastKind((geometry.rows.axis in varies) + 2 * (geometry.columns.axis in varies)) or self._across

    @property
    def _across(self) -> BroadcastKind:
        """The tile axis that is not the kernel's columns, and so the one that a row kernel's totals lie along."""
        return BroadcastKind.ROWS if self.geometry.columns.axis == self.kernel.columns else BroadcastKind.COLUMNS

    def _position(self, form: Size) -> Term:
        result: Term = Scalar(form)
        for spread in (BroadcastKind.ROWS, BroadcastKind.COLUMNS):
            if (axis := self.geometry.along(spread).axis) in symbols(form):
                result = op(
                    Lane.IADD, op(Lane.IMUL, computed(Lane.IOTA, (), spread), Scalar(coefficient(form, axis))), result
                )
        return result

    def hold(self, root: Term) -> SramValue | Scalar:
        """Emits whatever of a term is not yet in the scratchpad."""
        for term in post_order([root], lambda term: term.operands if isinstance(term, Computed) else (), self._held):
            if isinstance(term, Computed) and term.function in FUSED_STEPS and not self.geometry.config.fused_steps:
                plain = shaped(
                    instruction_selection.in_plain_steps(term.function, term.operands), term.spread, term.format
                )
                self._held[term] = self.hold(plain)
            elif isinstance(term, Computed):
                spread = term.spread or self._across
                result = self._held[term] = SramValue(self.geometry.tile(spread, term.format), spread)
                self.back.append(self.vector(term.function, result, *term.operands))
        return self._held[root] if isinstance(root, Computed) else root

    def _operand(self, held: SramValue | Scalar, spread: BroadcastKind) -> Use | Scalar:
        if isinstance(held, Scalar):
            return held
        if held.spread is spread:
            return Use(held.tile)
        # A vector is one row, so COLUMN also serves one from a vector along the other axis whose elements are equal.
        return Use(
            held.tile, Mode.ROW if (held.spread, spread) == (BroadcastKind.COLUMNS, BroadcastKind.BOTH) else Mode.COLUMN
        )

    def tile_of(self, term: Term, spread: BroadcastKind, format: Format) -> Tile:
        held = self.hold(shaped(term, spread, format))
        assert isinstance(held, SramValue)
        return held.tile

    def vector(self, function: Lane, to: SramValue, *operands: Term) -> Op:
        """For a value that changes in place. Its operands are computed first."""
        held = {name: self._operand(self.hold(x), to.spread) for name, x in zip("abc", operands, strict=False)}
        fields = {"function": function, "to": Use(to.tile), **held, **self.geometry.extent(to.spread)}
        return self.tile_op(Opcode.VECTOR, fields)

    def tile_op(self, opcode: Opcode, fields: Mapping[str, Any], **pitches: Size) -> Op:
        """An instruction whose whole-tile operands have the geometry's pitch, unless given another."""
        tiles = [name for name, value in fields.items() if isinstance(value, Use) and value.mode is Mode.TILE]
        needed = tiles if fields["rows"] != 1 or pitches else []
        return Op(opcode, fields, {_PITCHES[name]: pitches.get(name, self.geometry.columns.step) for name in needed})

    def start_fold(self, i: int) -> SramValue:
        fold = self.kernel.body[i]
        assert isinstance(fold, Reduction)
        return self.totals(_scalar(identity(fold.fn, fold.dtype)))

    def totals(self, first: Term) -> SramValue:
        """A vector of its own, with an element for each row."""
        total = SramValue(self.geometry.tile(self._across, Format.W32), self._across)
        self.back.append(self.vector(Lane.MOVE, total, first))
        return total

    def fold(self, i: int, total: SramValue) -> None:
        fold = self.kernel.body[i]
        assert isinstance(fold, Reduction)
        function = ReduceFunction[("F" if fold.dtype in dtypes.FLOATS else "I") + fold.fn.name]
        self.reduce(function, self.term(fold.operand), total)

    def flush_sum(self, total: SramValue, partial: SramValue) -> None:
        """A step of compensated summation. What the total cannot take of the partial sum stays in that."""
        both = self.hold(op(Lane.FADD, total, partial))
        left = op(Lane.FADD, op(Lane.FSUB, total, both), partial)
        self.back.append(self.vector(Lane.SELECT, partial, constant(0), left, op(Lane.FSUB, both, both)))
        self.back.append(self.vector(Lane.MOVE, total, both))

    def reduce(self, function: ReduceFunction, term: Term, total: SramValue) -> None:
        tile = self.tile_of(term, BroadcastKind.BOTH, Format.W32 if isinstance(term, Scalar) else term.format)
        fields = {
            "function": function,
            "to": Use(total.tile),
            "a": Use(tile),
            **self.geometry.extent(BroadcastKind.BOTH),
        }
        opcode = Opcode.REDUCE_ROWS if total.spread is BroadcastKind.ROWS else Opcode.REDUCE_COLUMNS
        self.back.append(Op(opcode, fields, {Sticky.A_PITCH: self.geometry.columns.step}))

    def store_all(self) -> None:
        """The stores come last, since each holds a bank that later steps may read."""
        for value, access in self.kernel.stores:
            self.store(value, access)
        if len(self.kernel.stores) > 1:
            self.back.sort(key=lambda x: x.opcode is Opcode.STORE)

    def store(self, value: int, access: Access) -> None:
        """The whole tile, or one element for each of a row kernel's rows."""
        format, whole = FORMATS[self.kernel.slots[access.slot]], is_whole(self.kernel, access)
        spread = BroadcastKind.BOTH if whole else self._across
        tile = self.tile_of(self.term(value), spread, format)
        if access.lookup:
            self.back += self._indexed(Opcode.STORE, tile, access, access.lookup, spread)
            return
        if sideways := self._lies_sideways(access, spread):
            tile = self._transposed(tile, self.geometry.rows, self.geometry.columns)
        self.back.append(self._transfer(Opcode.STORE, tile, access, spread, sideways=sideways))

    def _load(self, access: Access, spread: BroadcastKind, format: Format) -> SramValue:
        tile = self.geometry.tile(spread, format)
        if access.lookup:
            self.front += self._indexed(Opcode.LOAD, tile, access, access.lookup, spread)
            return SramValue(tile, spread)
        sideways = self._lies_sideways(access, spread)
        self.front.append(self._transfer(Opcode.LOAD, tile, access, spread, sideways=sideways))
        return SramValue(
            self._transposed(tile, self.geometry.columns, self.geometry.rows) if sideways else tile, spread
        )

    def _lies_sideways(self, access: Access, spread: BroadcastKind) -> bool:
        rows, columns = self.geometry.rows.axis, self.geometry.columns.axis
        sideways = access.stride(rows) == 1 and not access.is_contiguous(columns)
        return sideways and spread is BroadcastKind.BOTH and self.geometry.transposable

    def _transposed(self, tile: Tile, rows: Side, columns: Side) -> Tile:
        result = self.geometry.tile(BroadcastKind.BOTH, tile.format)
        fields = {"to": Use(result), "a": Use(tile), "rows": rows.count, "columns": columns.count}
        self.back.append(self.tile_op(Opcode.TRANSPOSE, fields, to=rows.step, a=columns.step))
        return result

    def _transfer(
        self,
        opcode: Opcode,
        tile: Tile,
        access: Access,
        spread: BroadcastKind,
        *,
        sideways: bool = False,
        by_element: bool = False,
    ) -> Op:
        """Whole rows where the access is contiguous; else an element at a time, with the tile's rows as planes."""
        address = address_of(self.kernel, access)
        rows, columns = self.geometry.rows, self.geometry.along(spread)
        if sideways:
            rows, columns = columns, rows
        count, down = (rows.count, rows.axis) if spread is BroadcastKind.BOTH else (1, None)
        if access.is_contiguous(columns.axis) and not by_element:
            block = block_transfer(opcode, tile, address, count, columns.count, access.stride(rows.axis), columns.step)
            return windowed(block, access, (None, down, columns.axis))
        plane = block_transfer(opcode, tile, address, columns.count, 1, access.stride(columns.axis), 1)
        strides = {Sticky.DRAM_PLANE: access.stride(rows.axis) * tile.format.size, Sticky.TILE_PLANE: columns.step}
        block = Op(opcode, {**plane.fields, "planes": count}, {**plane.sticky, **(strides if count != 1 else {})})
        return windowed(block, access, (down, columns.axis, None))

    def _indexed(
        self, opcode: Opcode, tile: Tile, access: Access, lookup: IndirectIndex, spread: BroadcastKind
    ) -> list[Op]:
        """A load of the indices, then the transfer.

        An index serves a row of the transfer, so where a row is one element the indices fill a whole tile.
        """
        source = self.kernel.body[lookup.index]
        assert isinstance(source, Load)
        columns = self.geometry.along(spread)
        by_row = access.is_contiguous(columns.axis) and columns.axis not in self.kernel.varies[lookup.index]
        index_spread = BroadcastKind.ROWS if by_row else spread
        indices = self.geometry.tile(index_spread, Format.W32)
        if by_row and spread is not BroadcastKind.BOTH:
            fetch = block_transfer(Opcode.LOAD, indices, address_of(self.kernel, source.access), 1, 1, 0, 0)
        else:
            fetch = self._transfer(Opcode.LOAD, indices, source.access, index_spread)
        move = self._transfer(opcode, tile, access, spread, by_element=not by_row)
        sticky = {Sticky.INDEX_STRIDE: lookup.stride * tile.format.size, Sticky.INDEX_LIMIT: lookup.limit}
        sticky |= {} if by_row else {Sticky.INDEX_PLANE: columns.step}
        fields = {**move.fields, "indices": Use(indices), "wait": opcode is Opcode.LOAD and access.slot == 0}
        return [fetch, Op(opcode, fields, {**move.sticky, **sticky})]
