"""The blocks that only a convolution uses."""

from itertools import product

import cocotb
import numpy as np
from common import CONFIG, LAYOUTS, begin, cycle, get, stream

from tandem.isa import arithmetic
from tandem.isa.encoding import HEADER_LINES, Filter, Format, Lane
from tandem.rtl.gateware.aligner import CLASSES, UNPACKED
from tandem.rtl.gateware.header import header_steps
from tandem.rtl.gateware.operands import place_layout
from tandem.rtl.gateware.output_stage import output_cycles
from tests.rtl.convolutions import float_headers, integer_headers
from tests.rtl.numbers import hard_words

rng = np.random.default_rng(0)


@cocotb.test()
async def sliding_window(dut):
    """Each run is the latest four floats, oldest first, aligned to the largest of those in the mask."""
    await begin(dut, "mask", "element", "row_exponent", *(f"row_{x}" for x in CLASSES), en=1, row_values=[0] * 4)
    reals = np.ldexp(rng.standard_normal(400, np.float32), rng.integers(-12, 12, 400))
    words, masks = reals.view(np.uint32), rng.integers(1, 16, 400)
    fields = (
        {"significand": x >> 6 & 2**17 - 2 | 2**17, "exponent": x >> 23 & 255, "negative": x >> 31}
        for x in words.tolist()
    )
    outputs, elements = (
        ["run_exponent", *(f"run_values_{lane}" for lane in range(4))],
        [UNPACKED.const(x).as_bits() for x in fields],
    )
    exponents, *values = (await stream(dut, 4, outputs, element=elements, mask=masks))[:, 3:].astype(np.int64)
    present = np.array([masks >> lane & 1 for lane in range(4)], np.uint32)[:, 3:]
    windows = np.array([np.roll(words, 3 - lane) for lane in range(4)])[:, 3:] * present
    found = np.ldexp((np.array(values) + 2**17) % 2**18 - 2**17, exponents - 127 - 16)
    np.testing.assert_array_equal(found, arithmetic.align_window(windows).values)


@cocotb.test()
async def header_loader(dut):
    """A port brings two words, of which a step takes one. The slot moves on after three lines."""
    await begin(dut, "load", "data")
    for slot, line, column in product(range(3), range(HEADER_LINES), range(4)):
        words = rng.integers(2**32, size=2, dtype=np.uint32)
        await cycle(dut, load=0)
        assert get(dut, "header_line") == 0
        await cycle(dut, load=1, data=words.view(np.uint64).item())
        found = [get(dut, f"header_{name}") for name in ("slot", "line", "column", "words_0")]
        assert found == [slot, 1 << line, column, words[column % 2]]


async def load_headers(dut, headers, first_slot, **others):
    for (slot, line, column), word in np.ndenumerate(headers):
        place = {"header_slot": (first_slot + slot) % 4, "header_line": 1 << line, "header_column": column}
        await cycle(dut, **place, header_words=[int(word)], **others)
    await cycle(dut, header_line=0)


@cocotb.test()
async def bias_fifo(dut):
    await begin(dut, "header_line", "pop")
    for first_slot in range(0, 9, 3):
        await load_headers(dut, headers := rng.integers(2**32, size=(3, HEADER_LINES, 4)), first_slot, pop=0)
        for bias, *_ in headers:
            await cycle(dut, pop=1)
            assert [get(dut, f"biases_{column}") for column in range(4)] == bias.tolist()


@cocotb.test()
async def output_stage(dut):
    """One lane serves four columns, and three headers are loaded before the first is used."""
    await begin(dut, "integers", "requantizes", "header_line", "lane", "pop", totals=[0] * 4)
    for turn, (integers, requantizes) in enumerate([(1, 1), (1, 0), (0, 0)] * 3):
        headers = (integer_headers if integers else float_headers)(rng, 36, 4).reshape(3, HEADER_LINES, 4)
        await load_headers(dut, headers, 3 * turn, integers=integers, requantizes=requantizes)
        for bias, b, c in headers:
            totals = np.uint32(rng.integers(-999, 999, 40) if integers else hard_words(rng, 40)).reshape(10, 4)
            totals = totals if integers else arithmetic.lane(Lane.FMAX, totals, totals)  # As the array leaves them.
            seen = []
            for i in range(40 + output_cycles(CONFIG)):
                await cycle(dut, totals=totals[i // 4 % 10], lane=i % 4, pop=i == 39)
                seen += [get(dut, "results_0")] if i >= output_cycles(CONFIG) else []
            expected = totals + bias if integers else totals
            if requantizes:
                expected = arithmetic.lane(Lane.REQUANTIZE, expected, b, c)
            elif not integers:
                expected = arithmetic.lane(Lane.FMIN, arithmetic.lane(Lane.FMAX, expected, b), c)
            np.testing.assert_array_equal(seen, expected.ravel())


async def generate(dut, command):
    """Counts the steps that read headers and that load columns, and lists the places read in a and written."""
    await cycle(dut, command=LAYOUTS.matrix.const(command).as_bits(), start=1)
    headers, loads, places = 0, 0, {"read_a": [], "stores": []}
    while not get(dut, "step_last"):
        await cycle(dut, start=0)
        headers, loads = headers + get(dut, "step_header"), loads + get(dut, "step_load_column")
        for flag, port in (("read_a", "step_a_at"), ("stores", "step_to_at")):
            if get(dut, f"step_{flag}"):
                at = place_layout(CONFIG).from_bits(get(dut, port))
                places[flag].append((at.bank, at.address // CONFIG.array))
    return headers, loads, *places.values()


@cocotb.test(timeout_time=1, timeout_unit="ms")
async def window_generator(dut):
    """A 3×3 window of stride 2 gives 2×3 pixels of 6 channels from a padded 4×5 image, whose last row is in `rest`."""
    await begin(dut, "command", "start")
    window, first = {"last_tap": 2, "skip": 1}, {"format": Format.I8, "scale": 0}
    axes = {name: {"start": -1, "size": size, "window": window} for name, size in (("down", 4), ("across", 5))}
    conv = axes | {"enabled": 1, "last_pixel": 2, "a_row": 16, "to_row": 8, "split_row": 3, "rest": 5}
    command = {name: {"first": first | {"bank": bank}, "pitch": 2} for name, bank in (("to", 0), ("a", 1))}
    command |= {"last_row": 1, "last_column": 5}
    outputs = [(0, 8 * y + 2 * x + chunk) for chunk, y, x in product(range(2), range(2), range(3))]

    def stored(pixels):
        inside = ((y, x, chunk) for y, x, chunk in pixels if 0 <= y < 4 and 0 <= x < 5)
        return [(1 if y < 3 else 5, 16 * (y % 3) + 2 * x + chunk) for y, x, chunk in inside]

    nest = product(range(2), range(3), range(3), range(2), range(2), range(3))
    pixels = ((2 * y + i - 1, 2 * x + j - 1, k) for _, i, j, k, y, x in nest)
    dense = command | {"last_depth": 6, "convolution": conv}
    assert await generate(dut, dense) == (2 * header_steps(CONFIG), 2 * 18 * 4, stored(pixels), outputs)

    pixels = ((2 * y + i - 1, x - 1, chunk) for chunk, i, y, x in product(range(2), range(3), range(2), range(7)))
    sliding = command | {"convolution": conv | {"function": Filter.DEPTHWISE, "last_sliding_tap": 2}}
    assert await generate(dut, sliding) == (2 * header_steps(CONFIG), 2 * 3 * 4, stored(pixels), outputs)
