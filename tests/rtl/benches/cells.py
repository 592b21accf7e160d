"""The datapath's cells, against the ISA's arithmetic."""

import cocotb
import numpy as np
from common import CONFIG, begin, cycle, get, stream

from tandem.isa import arithmetic
from tandem.isa.encoding import REQUANTIZATION, Format, Lane, Reduction, pack_words
from tandem.rtl.gateware.alu import Alu, ReductionTree
from tandem.rtl.gateware.lookup_table import LookupTable
from tandem.rtl.gateware.requantizer import Requantizer
from tandem.rtl.gateware.special_functions import FUNCTIONS, SpecialFunctionUnit
from tests.isa.fixed_point import requantized, scaled, scalings
from tests.rtl.numbers import hard_operands, hard_words

SAMPLES = 200
rng = np.random.default_rng(0)


@cocotb.test()
async def alu(dut):
    await begin(dut, "function", "a", "b", "c")
    for function in (x for x in Lane if x.arity and x not in FUNCTIONS):
        a, b, c = operands = hard_operands(rng, SAMPLES)
        (result,) = await stream(dut, Alu.latency, ["result"], function=[function] * SAMPLES, a=a, b=b, c=c)
        np.testing.assert_array_equal(result, arithmetic.lane(function, *operands[: function.arity]), function.name)


@cocotb.test()
async def special_functions(dut):
    await begin(dut, "function", "a")
    for function in FUNCTIONS:
        a = hard_words(rng, SAMPLES)
        outputs = await stream(
            dut, SpecialFunctionUnit.latency, ["result", "factor", "addend"], function=[function] * SAMPLES, a=a
        )
        result = arithmetic.lane(Lane.FMA, *outputs.copy()) if function is Lane.LOG2 else outputs[0]
        np.testing.assert_array_equal(result, arithmetic.lane(function, a), function.name)


@cocotb.test()
async def tree(dut):
    await begin(dut, "function", words=[0] * 4)
    for function in Reduction:
        words = hard_words(rng, 4 * SAMPLES).reshape(-1, 4)
        (result,) = await stream(dut, ReductionTree(4).latency, ["result"], function=[function] * SAMPLES, words=words)
        a, b, c, d = words.T.copy()
        expected = arithmetic.lane(Lane(function), *(arithmetic.lane(Lane(function), *x) for x in ((a, b), (c, d))))
        np.testing.assert_array_equal(result, expected, function.name)


@cocotb.test()
async def widener(dut):
    await begin(dut, "format", "stored", en=1)
    for format in Format:
        stored = hard_words(rng, SAMPLES) >> rng.integers(24, size=SAMPLES, dtype=np.uint32)
        (word,) = await stream(dut, 1, ["word"], format=[format] * SAMPLES, stored=stored)
        np.testing.assert_array_equal(word, arithmetic.widen(stored.astype(arithmetic.STORAGE[format]), format))


@cocotb.test()
async def narrower(dut):
    await begin(dut, "format", "word")
    for format in Format:
        word = hard_words(rng, SAMPLES)
        (stored,) = await stream(dut, 1, ["stored"], format=[format] * SAMPLES, word=word)
        np.testing.assert_array_equal(stored.astype(arithmetic.STORAGE[format]), arithmetic.narrow(word, format))


@cocotb.test()
async def transposer(dut):
    lanes = CONFIG.array
    await begin(dut, "write", "read", "transpose", "clear", words=[0] * lanes)
    for transpose in (0, 1):
        blocks, seen = hard_words(rng, 3 * lanes**2).reshape(3, lanes, lanes), []
        for step in range(4 * lanes + 1):
            flags = {"write": step < 3 * lanes, "read": lanes <= step < 4 * lanes, "clear": step == 4 * lanes}
            await cycle(dut, **flags, transpose=transpose, words=blocks[step // lanes % 3, step % lanes])
            seen += [get(dut, f"transposed_{lane}") for lane in range(lanes) if step > lanes]
        np.testing.assert_array_equal(np.reshape(seen, blocks.shape), blocks.mT if transpose else blocks)


@cocotb.test()
async def requantizer(dut):
    await begin(dut, "product", "double_rounding", "clamps", "settings")
    values, multipliers, shifts, doubles = operands = scalings(rng, count := 5 * SAMPLES)
    bounds = {name: rng.integers(least, 256, count) for name, least in (("low", -256), ("high", -256), ("zero", 0))}
    settings, clamps = pack_words(REQUANTIZATION, shift=shifts, **bounds), rng.integers(2, size=count)
    inputs = {"product": values * multipliers, "double_rounding": doubles, "clamps": clamps, "settings": settings}
    (result,) = await stream(dut, Requantizer.latency, ["result"], **inputs)
    expected = np.where(clamps, requantized(*operands, **bounds), scaled(*operands))
    np.testing.assert_array_equal(result.astype(np.int32), expected)


@cocotb.test()
async def lookup_table(dut):
    await begin(dut, "write", "address", "word", "index")
    for _ in range(2):
        table, indices = rng.permutation(256).astype(np.uint8), rng.permutation(256)
        for address, word in enumerate(table.view(np.uint32)):
            await cycle(dut, write=1, address=address, word=word)
        (entries,) = await stream(dut, LookupTable.latency, ["entry"], write=[0] * 256, index=indices)
        np.testing.assert_array_equal(entries, table[indices])
