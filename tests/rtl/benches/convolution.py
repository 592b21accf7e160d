"""The blocks that only a convolution uses."""

from itertools import product

import cocotb
import numpy as np
from common import CONFIG, LAYOUTS, begin, cycle, get, stream

from tandem.isa import arithmetic
from tandem.isa.encoding import HEADER_LINES, Filter, Format, Lane
from tandem.rtl.gateware.output_stage import OutputStage
from tests.rtl.convolutions import float_headers, integer_headers
from tests.rtl.numbers import hard_words

rng = np.random.default_rng(0)


@cocotb.test()
async def sliding_window(dut):
    """Each run is the latest four words, newest first, aligned to the largest of those in the mask."""
    await begin(dut, "integers", "mask", "word", en=1)
    words, masks = rng.standard_normal(200, np.float32).view(np.uint32), rng.integers(1, 16, 200)
    outputs = ["run_exponent", *(f"run_values_{lane}" for lane in range(4))]
    exponents, *values = (await stream(dut, 4, outputs, word=words, mask=masks))[:, 3:].astype(np.int64)
    windows = np.array([np.roll(words, lane) * (masks >> lane & 1) for lane in range(4)], np.uint32)[:, 3:]
    found = np.ldexp((np.array(values) + 2**17) % 2**18 - 2**17, exponents - 127 - 16)
    np.testing.assert_array_equal(found, arithmetic.align(windows, 4).values[0])


@cocotb.test()
async def output_stage(dut):
    """Three headers are loaded before the first is used."""
    await begin(dut, "integers", "requantizes", "load", "chunk_ends", header=[0, 0], totals=[0, 0])
    for integers, requantizes in [(1, 1), (1, 0), (0, 0)] * 3:
        headers = (integer_headers if integers else float_headers)(rng, 18, 2).reshape(3, HEADER_LINES, 2)
        for header, line in product(headers, range(HEADER_LINES)):
            await cycle(dut, load=1 << line, header=header[line], integers=integers, requantizes=requantizes)
        for bias, b, c in headers:
            totals = np.uint32(rng.integers(-999, 999, 40) if integers else hard_words(rng, 40)).reshape(20, 2)
            seen = []
            for i in range(20 + OutputStage.latency):
                await cycle(dut, load=0, totals=totals[i % 20], chunk_ends=i == 19)
                seen.append([get(dut, f"results_{lane}") for lane in range(2)])
            expected = arithmetic.lane(Lane.IADD if integers else Lane.FADD, totals, bias)
            if requantizes:
                expected = arithmetic.lane(Lane.REQUANTIZE, expected, b, c)
            elif not integers:
                expected = arithmetic.lane(Lane.FMIN, arithmetic.lane(Lane.FMAX, expected, b), c)
            np.testing.assert_array_equal(seen[OutputStage.latency :], expected)


async def generate(dut, command):
    """Returns a command's steps, those that take weights, and the places that it reads of a and finishes in `to`."""
    steps, loads, flush, places = 0, 0, 0, {"read_a": [], "finishes": []}
    while flush <= 2 * CONFIG.array:
        await cycle(dut, command=LAYOUTS.matrix.const(command).as_bits(), active=not flush)
        steps += not flush
        loads += get(dut, "step_b_in")
        flush += bool(flush or get(dut, "last"))
        for flag, port in (("read_a", "step_a_at"), ("finishes", "step_to_at")):
            if get(dut, f"step_{flag}"):
                at = LAYOUTS.location.from_bits(get(dut, port))
                places[flag].append((at.bank, at.address))
    return steps, loads, *places.values()


@cocotb.test(timeout_time=1, timeout_unit="ms")
async def window_generator(dut):
    """A 3×3 window of stride 2 gives 2×3 pixels of 6 channels from a padded 4×5 image, whose last row is in `rest`."""
    await begin(dut, "command", "active")
    window, first = {"last_tap": 2, "skip": 1}, {"format": Format.I8, "scale": 0}
    axes = {name: {"start": -1, "size": size, "window": window} for name, size in (("down", 4), ("across", 5))}
    conv = axes | {"last_pixel": 2, "a_row": 16, "to_row": 8, "split_row": 3, "rest": 5}
    command = {name: {"first": first | {"bank": bank}, "pitch": 2} for name, bank in (("to", 0), ("a", 1))}
    command |= {"last_row": 1, "last_column": 5}
    outputs = [(0, 8 * y + 2 * x + chunk) for chunk, y, x in product(range(2), range(2), range(3))]

    def stored(pixels):
        inside = ((y, x, chunk) for y, x, chunk in pixels if 0 <= y < 4 and 0 <= x < 5)
        return [(1 if y < 3 else 5, 16 * (y % 3) + 2 * x + chunk) for y, x, chunk in inside]

    nest = product(range(2), range(3), range(3), range(2), range(2), range(3))
    pixels = ((2 * y + i - 1, 2 * x + j - 1, k) for _, i, j, k, y, x in nest)
    dense = command | {"last_depth": 6, "convolution": conv}
    assert await generate(dut, dense) == (2 * (5 + 18 * 6), 2 * 18 * 4, stored(pixels), outputs)

    pixels = ((2 * y + i - 1, x - 1, chunk) for chunk, i, y, x in product(range(2), range(3), range(2), range(7)))
    sliding = command | {"convolution": conv | {"function": Filter.DEPTHWISE, "last_lane": 2}}
    assert await generate(dut, sliding) == (2 * (5 + 3 * 14), 2 * 3 * 4, stored(pixels), outputs)
