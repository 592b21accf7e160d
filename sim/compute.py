"""The matrix and vector units. An instruction with a count of zero names no bank, and takes one cycle."""

from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from tandem.isa import arithmetic
from tandem.isa.arithmetic import Words
from tandem.isa.encoding import Fault, Format, Instruction, Lane, Mode, Opcode, Sticky, Unit
from tandem.isa.faults import ChipFault
from tandem.sim.scratchpad import Block
from tandem.sim.state import State
from tandem.sim.timing import VECTOR_ACCUMULATE_CYCLES, Issue, chunks, matmul_cycles, port_sharing

_INTEGERS = (Format.I8, Format.U8)


def _destination(state: State, place: SimpleNamespace, rows: int, columns: int) -> Block:
    block = state.block(place, rows, columns, Sticky.TO_PITCH)
    if rows > 1 and state.sticky[Sticky.TO_PITCH] < columns:
        raise ChipFault(Fault.OVERLAP, "the rows of its destination overlap")
    return block


@lru_cache(maxsize=32)
def _aligned(data: bytes, format: Format, shape: tuple[int, ...], transposed: bool, block: int) -> arithmetic.Aligned:
    """A tiled product meets each operand tile many times."""
    stored = np.frombuffer(data, arithmetic.STORAGE[format]).reshape(shape)
    return arithmetic.align(arithmetic.widen(stored.T.copy() if transposed else stored, format), block)


def matmul(state: State, x: Instruction) -> Issue:
    whole = x.a.format in _INTEGERS
    if whole != (x.b.format in _INTEGERS):
        raise ChipFault(Fault.ILLEGAL, "one operand is an integer and the other a float")
    rows, columns, depth = state.counts(x.rows, x.columns, x.depth)
    if not rows * columns * depth:
        return state.scoreboard.issue(Unit.MATRIX, (), 1)
    to = _destination(state, x.to, rows, columns)
    a = state.block(x.a, *((depth, rows) if x.a_transposed else (rows, depth)), Sticky.A_PITCH)
    b = state.block(x.b, *((columns, depth) if x.b_transposed else (depth, columns)), Sticky.B_PITCH)
    to.require_apart(a)
    to.require_apart(b)
    start, config = to.read() if state.number(x.accumulate) else None, state.config
    if whole:
        left, right = a.read().T if x.a_transposed else a.read(), b.read().T if x.b_transposed else b.read()
        to.write(arithmetic.integer_matmul(left, right, start))
    else:
        lhs = _aligned(a.elements.tobytes(), a.format, a.elements.shape, not x.a_transposed, config.array)
        rhs = _aligned(b.elements.tobytes(), b.format, b.elements.shape, x.b_transposed, config.array)
        to.write(arithmetic.matmul(lhs, rhs, start))
    banks = (to.bank, a.bank, b.bank)
    cycles = matmul_cycles(rows, columns, depth, x.a_transposed, config)
    return state.scoreboard.issue(Unit.MATRIX, banks, cycles * port_sharing(banks))


def vector(state: State, x: Instruction) -> Issue:
    rows, columns = state.counts(x.rows, x.columns)
    if not rows * columns:
        return state.scoreboard.issue(Unit.VECTOR, (), 1)
    to = _destination(state, x.to, rows, columns)
    operands: list[Words] = []
    banks = []
    for operand, pitch in ((x.a, Sticky.A_PITCH), (x.b, Sticky.B_PITCH), (x.c, Sticky.C_PITCH))[: x.function.arity]:
        if operand.mode is Mode.SCALAR:
            operands.append(np.array([[state.registers[operand.base]]], np.int32).view(np.uint32))
            continue
        shape = {Mode.TILE: (rows, columns), Mode.ROW: (1, columns), Mode.COLUMN: (1, rows)}[operand.mode]
        block = state.block(operand, *shape, pitch)
        to.require_apart(block, or_same=operand.mode is Mode.TILE)
        operands.append(block.read().T if operand.mode is Mode.COLUMN else block.read())
        banks.append(block.bank)
    to.write(np.arange(columns, dtype=np.uint32) if x.function is Lane.IOTA else arithmetic.lane(x.function, *operands))
    cycles = rows * chunks(columns, state.config) * port_sharing(banks)
    return state.scoreboard.issue(Unit.VECTOR, (to.bank, *banks), cycles)


def peek(state: State, x: Instruction) -> Issue:
    block = state.block(x.word, 1, 1)
    state.assign(x.to, int(block.elements[0, 0]))
    return state.scoreboard.issue(Unit.VECTOR, (block.bank,), 1)


def reduce(state: State, x: Instruction) -> Issue:
    rows, columns = state.counts(x.rows, x.columns)
    if not rows * columns:
        return state.scoreboard.issue(Unit.VECTOR, (), 1)
    along_rows, function, config = x.opcode is Opcode.REDUCE_ROWS, Lane(x.function), state.config
    to = state.block(x.to, 1, rows if along_rows else columns)
    a = state.block(x.a, rows, columns, Sticky.A_PITCH)
    to.require_apart(a)
    if along_rows:
        to.write(arithmetic.reduce_rows(function, to.read()[0], a.read(), config.array))
        cycles = chunks(columns, config) * max(rows, VECTOR_ACCUMULATE_CYCLES)
    else:
        to.write(arithmetic.reduce_columns(function, to.read()[0], a.read()))
        cycles = rows * max(chunks(columns, config), VECTOR_ACCUMULATE_CYCLES)
    banks = (to.bank, a.bank)
    return state.scoreboard.issue(Unit.VECTOR, banks, cycles * port_sharing(banks))


def transpose(state: State, x: Instruction) -> Issue:
    rows, columns = state.counts(x.rows, x.columns)
    if not rows * columns:
        return state.scoreboard.issue(Unit.VECTOR, (), 1)
    to, a = _destination(state, x.to, columns, rows), state.block(x.a, rows, columns, Sticky.A_PITCH)
    to.require_apart(a)
    to.write(a.read().T)
    config = state.config
    blocks = chunks(rows, config) * chunks(columns, config)
    return state.scoreboard.issue(Unit.VECTOR, (to.bank, a.bank), (blocks + 1) * config.array)
