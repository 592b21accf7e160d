"""Bank allocation and in-place reuse, on the chip's IR."""

from itertools import combinations

import pytest

from tandem.backends.chip.codegen.banks import allocate, in_place, peak_live_bytes
from tandem.backends.chip.codegen.ir import Op, SramTile, TooLarge, Use
from tandem.isa.config import PRESETS
from tandem.isa.encoding import Format, Lane, Opcode

TINY = PRESETS["tiny"]


def tiles(count, nbytes=TINY.bank_bytes):
    return [SramTile(Format.W32, nbytes) for _ in range(count)]


def add(to, a, b):
    return Op(Opcode.VECTOR, {"function": Lane.FADD, "to": Use(to), "a": Use(a), "b": Use(b)})


def test_the_operands_of_a_matmul_get_different_banks_although_one_would_hold_them():
    to, a, b = operands = tiles(3, 64)
    addresses = allocate([Op(Opcode.MATMUL, {"to": Use(to), "a": Use(a), "b": Use(b)})], TINY)
    assert all(addresses[x].bank != addresses[y].bank for x, y in combinations(operands, 2))


def test_dead_tiles_give_up_their_banks_and_live_ones_do_not():
    chain = tiles(3 * TINY.banks)
    ops = [add(*chain[i : i + 3][::-1]) for i in range(len(chain) - 2)]
    addresses = allocate(ops, TINY)
    assert all(len({addresses[use.tile] for use in op.uses.values()}) == 3 for op in ops)
    with pytest.raises(TooLarge):
        allocate(ops + ops, TINY)


def test_an_instruction_overwrites_the_operand_that_it_reads_last_unless_that_is_live_out():
    x, first, second = tiles(3)
    ops = [add(first, x, x), add(second, first, x)]
    assert [op.uses["to"].tile for op in in_place(ops)] == [first, first]
    assert peak_live_bytes(in_place(ops)) == peak_live_bytes(ops) - TINY.bank_bytes
    assert in_place(ops, live_out={first}) == ops
