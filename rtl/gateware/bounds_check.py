"""The bounds check: where each operand of an instruction lies in the scratchpad, and whether that is legal."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Mux

from tandem.isa.encoding import TABLE_BYTES, Fault, Format, Lane, Mode, Opcode, Sticky
from tandem.rtl.gateware.commands import Layouts
from tandem.rtl.gateware.decoder import Fields, place_port
from tandem.rtl.gateware.logic import Value, among, choose, fit, wire
from tandem.rtl.gateware.pipeline import Pipeline

TRANSFERS = (Opcode.LOAD, Opcode.STORE)
REDUCTIONS = (Opcode.REDUCE_ROWS, Opcode.REDUCE_COLUMNS)
CHECK_CYCLES = 2


class Counts(NamedTuple):
    planes: Value
    rows: Value
    columns: Value
    depth: Value


class _Shape(NamedTuple):
    used: Value = 0
    rows: Value = 1
    columns: Value = 1
    pitch: Value = 0
    """The pitch is in elements."""


class OperandExtent(NamedTuple):
    """The place and the shape of one operand."""

    used: Value
    address: Value
    format: Value
    scale: Value
    rows: Value
    columns: Value
    pitch: Value


def operand_extents(
    m: Module, fields: Fields, operands: Sequence[Value], counts: Counts, sticky: Mapping[Sticky, Value], lanes: int
) -> list[OperandExtent]:
    """Decodes the operands to, a, b and c. A transfer's tile is in the first slot, and its indices in the second.

    Of a conv's operands, only the first elements are checked.
    """
    planes, rows, columns, depth = counts
    function, per_lane = fields["function"], fields["per_lane"]

    def either(transposed: Value, down: Value, across: Value, pitch: Sticky) -> _Shape:
        return _Shape(1, Mux(transposed, across, down), Mux(transposed, down, across), sticky[pitch])

    def source(name: str, pitch: Sticky) -> _Shape:
        mode, takers = fields[name, "mode"], (lane for lane in Lane if lane.arity > "abc".index(name))
        used = among(function, *takers) & (mode != Mode.SCALAR)
        return _Shape(used, Mux(mode == Mode.TILE, rows, 1), Mux(mode == Mode.COLUMN, rows, columns), sticky[pitch])

    shapes: dict[str, dict[Any, _Shape]] = {
        "to": {
            TRANSFERS: _Shape(1, rows, columns, sticky[Sticky.TILE_ROW]),
            (Opcode.MATMUL, Opcode.VECTOR, Opcode.LOOKUP): _Shape(1, rows, columns, sticky[Sticky.TO_PITCH]),
            Opcode.CONV: _Shape(1, pitch=sticky[Sticky.TO_PITCH]),
            Opcode.TRANSPOSE: _Shape(1, columns, rows, sticky[Sticky.TO_PITCH]),
            Opcode.REDUCE_ROWS: _Shape(1, columns=rows),
            Opcode.REDUCE_COLUMNS: _Shape(1, columns=columns),
        },
        "a": {
            TRANSFERS: _Shape(fields["indices", "enabled"], planes, rows, sticky[Sticky.INDEX_PLANE]),
            Opcode.MATMUL: either(fields["a_transposed"], rows, depth, Sticky.A_PITCH),
            Opcode.VECTOR: source("a", Sticky.A_PITCH),
            (*REDUCTIONS, Opcode.TRANSPOSE, Opcode.LOOKUP): _Shape(1, rows, columns, sticky[Sticky.A_PITCH]),
            Opcode.CONV: _Shape(1, pitch=sticky[Sticky.A_PITCH]),
            Opcode.PEEK: _Shape(1),
        },
        "b": {
            Opcode.MATMUL: either(fields["b_transposed"], depth, columns, Sticky.B_PITCH),
            Opcode.VECTOR: source("b", Sticky.B_PITCH),
            Opcode.CONV: _Shape(1),
            Opcode.LOOKUP: _Shape(1, Mux(per_lane, TABLE_BYTES // 4, 1), Mux(per_lane, lanes, TABLE_BYTES // 4), lanes),
        },
        "c": {Opcode.VECTOR: source("c", Sticky.C_PITCH)},
    }
    found = []
    for name, cases in shapes.items():
        used, *size = (
            choose(m, fields.opcode, {key: shape[i] for key, shape in cases.items()}) for i in range(len(_Shape()))
        )
        format = wire(m, fit(fields[name, "format"] | (fields["tile", "format"] if name == "to" else 0), 3))
        scale = wire(m, Cat(among(format, *(x for x in Format if x.size == size)) for size in (2, 4)))
        found.append(OperandExtent(used, operands[place_port(name)].as_unsigned(), format, scale, *size))
    return found


def row_span(m: Module, layouts: Layouts, rows: Value, pitch: Value) -> Value:
    """Returns the elements from the start of the first row to the start of the last, saturating beyond a bank."""
    span = wire(m, (rows - 1)[: layouts.byte] * pitch[: layouts.byte])
    return Cat(span[: layouts.byte], span[layouts.byte :].any() | (rows > 1) & pitch[layouts.byte :].any())


def check(m: Module, layouts: Layouts, x: OperandExtent, chunked: Value, plane_span: Value = 0) -> Value:
    """Returns an operand's fault code, or 0. If `chunked`, it must be aligned to chunks."""
    p, lanes = Pipeline(m, used=x.used, scale=x.scale, offset=x.address[: layouts.byte]), 1 << layouts.lane
    unit = Mux(chunked, lanes, 1) << x.scale
    p.step(
        row_span=row_span(m, layouts, x.rows, x.pitch),
        rest=plane_span + x.columns,
        no_such_bank=x.address[layouts.byte + layouts.bank :].any(),
        misaligned=(x.address & (unit - 1)).any() | chunked & (x.rows > 1) & x.pitch[: layouts.lane].any(),
    )
    outside = p.no_such_bank | (p.offset + (p.row_span + p.rest << p.scale) > 1 << layouts.byte)
    p.step(fault=Mux(p.used, Mux(p.misaligned, Fault.ALIGNMENT, Mux(outside, Fault.BANK, 0)), 0))
    assert p.depth == CHECK_CYCLES
    return p.fault
