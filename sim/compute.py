"""The matrix and vector units. An instruction with a count of zero names no bank, and takes one cycle."""

from functools import lru_cache, partial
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
_PITCHES = (Sticky.A_PITCH, Sticky.B_PITCH, Sticky.C_PITCH)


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
    if state.computes:
        _multiply(x, to, a, b, to.read() if state.number(x.accumulate) else None, state.config.array)
    state.macs += rows * columns * depth
    banks = (to.bank, a.bank, b.bank)
    cycles = matmul_cycles(rows, columns, depth, x.a_transposed, state.config)
    return state.scoreboard.issue(Unit.MATRIX, banks, cycles * port_sharing(banks))


def _multiply(x: Instruction, to: Block, a: Block, b: Block, start: Words | None, array: int) -> None:
    if a.format in _INTEGERS:
        left, right = a.read().T if x.a_transposed else a.read(), b.read().T if x.b_transposed else b.read()
        to.write(arithmetic.integer_matmul(left, right, start))
    else:
        lhs = _aligned(a.elements.tobytes(), a.format, a.elements.shape, not x.a_transposed, array)
        rhs = _aligned(b.elements.tobytes(), b.format, b.elements.shape, x.b_transposed, array)
        to.write(arithmetic.matmul(lhs, rhs, start))


def vector(state: State, x: Instruction) -> Issue:
    rows, columns = state.counts(x.rows, x.columns)
    if not rows * columns:
        return state.scoreboard.issue(Unit.VECTOR, (), 1)
    to = _destination(state, x.to, rows, columns)
    operands: list[Words] = []
    banks, shapes = [], ((rows, columns), (1, columns), (1, rows))
    for operand, pitch in zip((x.a, x.b, x.c)[: x.function.arity], _PITCHES, strict=False):
        if operand.mode is Mode.SCALAR:
            if state.computes:
                operands.append(np.array([[state.registers[operand.base]]], np.int32).view(np.uint32))
            continue
        block = state.block(operand, *shapes[operand.mode], pitch)
        to.require_apart(block, or_same=operand.mode is Mode.TILE)
        banks.append(block.bank)
        if state.computes:
            operands.append(block.read().T if operand.mode is Mode.COLUMN else block.read())
    if state.computes:
        counts = x.function is Lane.IOTA
        to.write(np.arange(columns, dtype=np.uint32) if counts else arithmetic.lane(x.function, *operands))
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
        fold = partial(arithmetic.reduce_rows, lanes=config.array)
        cycles = chunks(columns, config) * max(rows, VECTOR_ACCUMULATE_CYCLES)
    else:
        fold = partial(arithmetic.reduce_columns)
        cycles = rows * max(chunks(columns, config), VECTOR_ACCUMULATE_CYCLES)
    if state.computes:
        to.write(fold(function, to.read()[0], a.read()))
    banks = (to.bank, a.bank)
    return state.scoreboard.issue(Unit.VECTOR, banks, cycles * port_sharing(banks))


def transpose(state: State, x: Instruction) -> Issue:
    rows, columns = state.counts(x.rows, x.columns)
    if not rows * columns:
        return state.scoreboard.issue(Unit.VECTOR, (), 1)
    to, a = _destination(state, x.to, columns, rows), state.block(x.a, rows, columns, Sticky.A_PITCH)
    to.require_apart(a)
    if state.computes:
        to.write(a.read().T)
    config = state.config
    blocks = chunks(rows, config) * chunks(columns, config)
    return state.scoreboard.issue(Unit.VECTOR, (to.bank, a.bank), (blocks + 1) * config.array)
