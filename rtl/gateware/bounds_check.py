"""The bounds check: where each operand of an instruction lies in the scratchpad, and whether that is legal."""

from collections.abc import Mapping, Sequence
from enum import IntFlag
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Signal

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import TABLE_BYTES, Fault, Format, Lane, Mode, Opcode, Sticky
from tandem.rtl.gateware.commands import Layouts
from tandem.rtl.gateware.datapath import one_hot_mux
from tandem.rtl.gateware.decoder import Fields, place_operand
from tandem.rtl.gateware.logic import Value, among, choose, fit, wire
from tandem.rtl.gateware.pipeline import Pipeline, delay

TRANSFERS = (Opcode.LOAD, Opcode.STORE)
REDUCTIONS = (Opcode.REDUCE_ROWS, Opcode.REDUCE_COLUMNS)
_PRODUCT_CYCLES = 6
"""A multiplier made of adders takes this long: a cycle for its partial products, and one for each level of its tree."""


class Counts(NamedTuple):
    planes: Value
    rows: Value
    columns: Value
    depth: Value
    table: Value
    """This counts the words of a lookup's tables."""


class _Count(IntFlag):
    """Chooses one of the `Counts`. Without a flag, the count is 1."""

    PLANES, ROWS, COLUMNS, DEPTH, TABLE = (1 << i for i in range(len(Counts._fields)))


class _Shape(NamedTuple):
    used: Value = 0
    rows: Value = 0
    columns: Value = 0
    pitch: Value = 0
    """The pitch is in elements."""


class OperandExtent(NamedTuple):
    """The place and the shape of one operand. `rows` and `columns` are one-hot, and choose among the `Counts`."""

    used: Value
    address: Value
    format: Value
    scale: Value
    rows: Value
    columns: Value
    pitch: Value


def last_table_word(config: ChipConfig, fields: Fields) -> Value:
    return Mux(fields["per_lane"], config.array * TABLE_BYTES // 4 - 1, TABLE_BYTES // 4 - 1)


def operand_extents(
    m: Module, fields: Fields, operands: Sequence[Value], sticky: Mapping[Sticky, Value], lanes: int
) -> list[OperandExtent]:
    """Decodes the operands to, a, b and c. A transfer's tile is in the first slot, and its indices in the second.

    Of a conv's operands, only the first elements are checked.
    """
    planes, rows, columns, depth, table = map(int, _Count)

    def either(transposed: Value, down: int, across: int, pitch: Sticky) -> _Shape:
        return _Shape(1, Mux(transposed, across, down), Mux(transposed, down, across), sticky[pitch])

    def source(name: str, pitch: Sticky) -> _Shape:
        mode, takers = fields[name, "mode"], (lane for lane in Lane if lane.arity > "abc".index(name))
        used = among(fields["function"], *takers) & (mode != Mode.SCALAR)
        return _Shape(used, Mux(mode == Mode.TILE, rows, 0), Mux(mode == Mode.COLUMN, rows, columns), sticky[pitch])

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
            Opcode.LOOKUP: _Shape(1, columns=table, pitch=lanes),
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
        found.append(OperandExtent(used, operands[place_operand(name)].as_unsigned(), format, scale, *size))
    return found


class _Check(NamedTuple):
    """What the checker takes of one operand. It `continues` the one before if that counted its planes and columns."""

    used: Value = 0
    continues: Value = 0
    no_such_bank: Value = 0
    offset: Value = 0
    scale: Value = 0
    rows: Value = 0
    columns: Value = 0
    pitch: Value = 0


def check_operands(
    m: Module,
    config: ChipConfig,
    operands: Sequence[OperandExtent],
    lasts: Counts,
    *,
    start: Value,
    is_transfer: Value,
    plane_pitch: Value,
) -> tuple[Value, int]:
    """Returns the fault of the first operand that has one, or 0, and the cycles that this takes.

    `lasts` are the counts less 1, and the top bit of a pitch says that it is a bank or more. A pipelined dispatcher has
    a checker for each operand. Any other has one that takes them in turn, so all inputs must stay from `start` on.
    """
    layouts = Layouts(config)
    checks = [_Check(rows=Mux(is_transfer, int(_Count.PLANES), 0), columns=operands[0].columns, pitch=plane_pitch)]
    for x in operands:
        place = {"no_such_bank": x.address[layouts.byte + layouts.bank :].any(), "offset": x.address[: layouts.byte]}
        shape = {"scale": x.scale, "rows": x.rows, "columns": x.columns, "pitch": x.pitch}
        checks.append(_Check(used=x.used, continues=x is operands[0], **place, **shape))
    if config.pipelined:
        reach, faults = 0, []
        for check in checks:
            p, reach = _check(m, config, Pipeline(m, x=check, lasts=lasts, chunked=~is_transfer), reach)
            faults.append(p.fault)
        return first_fault(m, faults[1:]), p.depth

    turns = [start]
    for i in range(1, len(checks)):
        turns.append(delay(m, turns[-1], name=f"turn_{i}"))
    p = Pipeline(m)
    previous = Signal(layouts.count, reset_less=True)
    first = Signal(3)
    p.step(x=_Check(*(wire(m, one_hot_mux(*zip(turns, field, strict=True))) for field in zip(*checks, strict=True))))
    p.put(x=p.x, lasts=lasts, chunked=~is_transfer)
    p, reach = _check(m, config, p, previous)
    m.d.sync += [previous.eq(reach), first.eq(Mux(start, 0, Mux(first.any(), first, p.fault)))]
    return first, p.depth + len(checks)


def first_fault(m: Module, faults: Sequence[Value]) -> Value:
    first, *rest = faults
    return wire(m, Mux(first.any(), first, first_fault(m, rest))) if rest else first


def _check(m: Module, config: ChipConfig, p: Pipeline, previous: Value) -> tuple[Pipeline, Value]:
    """Adds a checker's stages to a pipeline. Also returns the operand's reach, which the next may need as `previous`.

    The reach counts the elements from the first to the last, and its top bit says that they are a bank or more.
    """
    layouts, x, stage = Layouts(config), p.x, p.put if config.pipelined else p.step
    byte, unit = layouts.byte, Mux(p.chunked, config.array, 1) << x.scale
    last_row, last_column = (
        fit(wire(m, one_hot_mux(*zip(fit(choice, len(_Count)), p.lasts, strict=True))), byte)
        for choice in (x.rows, x.columns)
    )
    p.put(used=x.used, continues=x.continues, no_such_bank=x.no_such_bank, pitch=fit(x.pitch, byte + 1))
    # The first element's number is counted so that the sum overflows at the end of the bank.
    first = (Cat(fit(x.offset, byte), 1, 1) >> x.scale)[:byte]
    stage(first=first, last_row=last_row, last_column=last_column, skewed=(x.offset & (unit - 1)).any())
    p.put(misaligned=wire(m, p.skewed | p.chunked & p.last_row.any() & p.pitch[: layouts.lane].any()))
    if config.pipelined:
        span = wire(m, p.last_row * p.pitch[:byte])
        p.step(span=Cat(span[:byte], span[byte:].any() | p.last_row.any() & p.pitch[byte]))
    else:
        p.after(_PRODUCT_CYCLES, span=_saturating_product(m, p.last_row, p.pitch))
    rest = fit(Mux(p.continues, previous, p.last_column), byte + 1)
    total = wire(m, p.span[:byte] + rest[:byte])
    stage(reach=(reach := wire(m, Cat(total[:byte], total[byte] | p.span[byte] | rest[byte]))))
    outside = p.no_such_bank | p.reach[byte] | (p.first + p.reach[:byte])[byte]
    p.step(fault=Mux(p.used, Mux(p.misaligned, Fault.ALIGNMENT, Mux(outside, Fault.BANK, 0)), 0))
    return p, reach


def _saturating_product(m: Module, a: Value, b: Value) -> Value:
    """Multiplies with a tree of adders. b and the product have a bit more than a, which says that they overflow."""
    bits, p = len(a), Pipeline(m)
    overflows = Cat(a[i] & b[bits - i :].any() for i in range(bits)).any()
    p.step(overflows=overflows, terms=[Mux(a[i], b[: bits - i], 0) for i in range(bits)])
    for level in range(_PRODUCT_CYCLES - 1):
        terms, distance, sums = p.terms, 1 << level, []
        for i in range(0, len(terms), 2):
            low, high = terms[i], terms[i + 1] if i + 1 < len(terms) else Const(0, 0)
            sums.append(Cat(low[:distance], low[distance:] + high)[: bits + 1 - i * distance] if len(high) else low)
        p.step(terms=sums)
    product = fit(p.terms[0], bits + 1)
    return Cat(product[:bits], product[bits] | p.overflows)
