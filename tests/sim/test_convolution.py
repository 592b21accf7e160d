"""The simulator's conv and lookup, against PyTorch in float64 and Python's integers."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tandem.isa.assembler import assemble
from tandem.isa.config import PRESETS
from tandem.isa.encoding import REQUANTIZATION, WINDOW, Fault, Filter, pack_words
from tandem.isa.faults import ChipFault
from tandem.isa.host import Launch
from tandem.sim.machine import Machine
from tests.isa.fixed_point import requantized

CHIP = replace(PRESETS["small"], scratchpad_kib=1024)
D = CHIP.array
TYPES = {"i8": np.int8, "u8": np.uint8, "bf16": ml_dtypes.bfloat16, "f16": np.float16, "": np.float32}


def run(text, banks):
    """Runs a program on banks that start with these arrays. Returns every bank's bytes, and the counters."""
    binary, machine = assemble(f"{text}\nhalt"), Machine(CHIP)
    machine.resize(4096)
    machine.write(0, binary.program)
    contents = machine.scratchpad.bytes.reshape(CHIP.banks, -1)
    for bank, arrays in banks.items():
        data = np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8)
        contents[bank, : data.size] = data
    return contents, machine.run(Launch(0, len(binary.words), {}))


def in_chunks(array):
    """Pads the last axis to whole chunks, with a value that would show if it were used."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % D)], constant_values=77)


def by_chunk(rows):
    """Turns [rows, columns] into [chunks, rows, lanes]."""
    return in_chunks(rows).reshape(len(rows), -1, D).transpose(1, 0, 2)


@dataclass
class Layer:
    taps: tuple = (3, 3)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    padding: tuple = (1, 1)
    upsampling: tuple = (0, 0)
    split_row: int = 100

    def expected(self, function, image, weights):
        """Takes [rows, columns, channels] and [tap rows, tap columns, K, N], and returns [rows, columns, N]."""
        for axis, log in enumerate(self.upsampling):
            image = image.repeat(2**log, axis)
        x, w = torch.tensor(image).permute(2, 0, 1)[None], torch.tensor(weights).permute(3, 2, 0, 1)
        if function is Filter.MAX:
            x = functional.pad(x, [self.padding[1]] * 2 + [self.padding[0]] * 2, value=-np.inf)
            y = functional.max_pool2d(x, self.taps, self.stride, 0, self.dilation)
        else:
            w, groups = w**0 if function is Filter.SUM else w, 1 if function is Filter.DENSE else len(w)
            y = functional.conv2d(x, w, None, self.stride, self.padding, self.dilation, groups)
        return y[0].permute(1, 2, 0).numpy()

    def settings(self, image, shape, **others):
        stored, to_pitch = in_chunks(image).shape, -(-shape[2] // D) * D
        numbers = {"a_pitch": stored[2], "a_row": stored[1] * stored[2], "split_row": self.split_row}
        numbers |= {"to_pitch": to_pitch, "to_row": shape[1] * to_pitch, "width": shape[1]}
        for i, (start, size, window) in enumerate([("top", "rows", "y"), ("left", "columns", "x")]):
            less_one = {"last_tap": self.taps[i] - 1, "skip": self.stride[i] - 1, "gap": self.dilation[i] - 1}
            numbers[f"window_{window}"] = pack_words(WINDOW, **less_one, upsampling=self.upsampling[i])
            numbers |= {start: -self.padding[i], f"image_{size}": stored[i] << self.upsampling[i]}
        return "".join(f"set.{name} {number}\n" for name, number in (numbers | others).items())

    def simulate(self, function, formats, image, weights, header, shape, *, twice=False, **zero_points):
        """With `twice`, a partial conv comes first, and the second continues it."""
        (source, target), stream = formats, by_chunk(weights.reshape(-1, shape[2]))
        banks = {1: [in_chunks(image[: self.split_row])], 4: [in_chunks(image[self.split_row :])]}
        banks |= {2: [by_chunk(header), stream], 5: [stream]}
        conv = f"conv.{function.name.lower()} {target}[b0], {source}[b1], [b{{}}], b3, b4, {shape[0]}, {shape[2]}, "
        conv += str(image.shape[2])
        first = 5 if source in ("i8", "u8") else 2  # Floats start from the header.
        text = f"{conv.format(first)}, partial\n{conv.format(2)}, continues" if twice else conv.format(2)
        contents, _ = run(self.settings(image, shape, **zero_points) + text, banks)
        padded = in_chunks(np.empty(shape))
        return contents[0].view(TYPES[target])[: padded.size].reshape(padded.shape)[..., : shape[2]]


LAYERS = {
    "pointwise": Layer(taps=(1, 1), padding=(0, 0)),
    "padded": Layer(),
    "strided": Layer(taps=(2, 5), stride=(2, 3), padding=(0, 2)),
    "dilated": Layer(dilation=(3, 2), stride=(1, 2), padding=(3, 2)),
    "wide": Layer(taps=(1, 11), stride=(1, 2), padding=(0, 4)),
    "upsampled": Layer(upsampling=(1, 2), stride=(1, 3)),
    "split": Layer(split_row=3),
    "split and upsampled": Layer(upsampling=(1, 0), split_row=2),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
every_function = pytest.mark.parametrize("function", Filter, ids=lambda x: x.name.lower())


def shapes(function, layer):
    """Returns those of the image and of the weights, for 13 output channels."""
    return ((7, 9, 19), (*layer.taps, 19, 13)) if function is Filter.DENSE else ((7, 9, 13), (*layer.taps, 1, 13))


@every_layer
@every_function
@pytest.mark.parametrize(("format", "a_zero", "b_zero"), [("i8", -128, 0), ("i8", 5, -3), ("u8", 200, 131)])
def test_integers_are_exact(layer, function, format, a_zero, b_zero, rng):
    image, weights = (rng.integers(256, size=x).astype(TYPES[format]) for x in shapes(function, layer))
    sums = layer.expected(function, np.float64(image) - a_zero, np.float64(weights) - b_zero).astype(np.int64)
    bias, multiplier, double = rng.integers(-99, 99, 13), rng.integers(2**30, 2**31, 13), rng.integers(2, size=13)
    shift = int(abs(sums).max()).bit_length() + rng.integers(23, 25, 13)
    bounds = {"low": -120, "high": 110, "zero": 125}
    header = np.uint32([bias % 2**32, multiplier | double << 31, pack_words(REQUANTIZATION, shift=shift, **bounds)])
    given = image, weights, header, sums.shape

    codes = layer.simulate(function, (format, "u8"), *given, a_zero=a_zero, b_zero=b_zero)
    np.testing.assert_array_equal(codes, requantized(sums + bias, multiplier, shift, double, **bounds))
    assert len(np.unique(codes)) > 10
    words = layer.simulate(function, (format, ""), *given, twice=True, a_zero=a_zero, b_zero=b_zero)
    np.testing.assert_array_equal(words.view(np.int32), (sums if function is Filter.MAX else 2 * sums) + bias)


@every_layer
@every_function
@pytest.mark.parametrize("format", ["bf16", "f16", ""])
def test_floats_are_as_close_as_the_array_allows(layer, function, format, rng):
    image, weights = (rng.standard_normal(x).astype(TYPES[format]) for x in shapes(function, layer))
    sums = layer.expected(function, np.float64(image), np.float64(weights))
    bias, low, high = header = np.float32([rng.standard_normal(13), [-np.inf, -1] * 6 + [0], [6] * 6 + [np.inf] * 7])
    # An aligned operand is within 2⁻¹⁷ of the largest in its run, or in a window mostly 2⁻¹⁴. None here reaches 8.
    tolerance = 2 ** (-17 if function is Filter.DENSE else -14) * 8 * 4 * weights[..., 0].size ** 0.5
    for twice in (False, True):
        found = layer.simulate(function, (format, ""), image, weights, header, sums.shape, twice=twice, a_zero=9)
        total = np.maximum(sums, bias) if function is Filter.MAX else (1 + twice) * sums + bias
        np.testing.assert_allclose(found, np.clip(total, low, high), rtol=0, atol=tolerance)


@every_function
def test_an_infinity_or_a_nan_reaches_only_the_windows_that_hold_it(function, rng):
    layer, header = Layer(), np.float32([[0] * 13, [-np.inf] * 13, [np.inf] * 13])
    image, weights = (np.float32(rng.integers(1, 9, x)) for x in shapes(function, layer))
    image[1, 1, 2], image[5, 6, 9] = np.inf, np.nan
    sums = layer.expected(function, np.float64(image), np.float64(weights))
    np.testing.assert_array_equal(layer.simulate(function, ("", ""), image, weights, header, sums.shape), sums)


def test_a_window_keeps_the_largest_floats_finite():
    layer, header = Layer(taps=(1, 1), padding=(0, 0)), np.float32([[-np.inf] * 2, [-np.inf] * 2, [np.inf] * 2])
    image = np.float32([[[np.finfo(np.float32).min, np.finfo(np.float32).max]]])
    found = layer.simulate(Filter.MAX, ("", ""), image, np.zeros((1, 1, 1, 2), np.float32), header, image.shape)
    np.testing.assert_allclose(found, image, rtol=2**-13)


def test_sums_beyond_a_float32s_integers_are_exact():
    layer, header = Layer(padding=(0, 0)), np.zeros((3, 1), np.uint32)
    image, weights = np.full((3, 3, 201), 255, np.uint8), np.full((3, 3, 201, 1), 255, np.uint8)
    found = layer.simulate(Filter.DENSE, ("u8", ""), image, weights, header, (1, 1, 1))
    assert found.view(np.int32).item() == 9 * 201 * 255**2


@pytest.mark.parametrize(
    ("text", "cycles"),
    [
        ("conv.dense i8[b0], i8[b1], [b2], b3, b1, 7, 13, 19", 2 * (12 + (9 * 3 + 3) * 63) + 15),
        ("conv.dense i8[b0], i8[b1], [b2], b3, b1, 1, 8, 8, partial", (9 + 1) * 9),
        ("conv.depthwise i8[b0], i8[b1], [b2], b3, b1, 7, 13, 1", 2 * (12 + 3 * 7 * (9 + 2) + 3 * 63) + 15),
        ("conv.max i8[b0], i8[b1], [b2], b3, b1, 7, 13, 1", 2 * (12 + (9 + 3) * 63) + 15),
    ],
)
def test_cycles_counted_on_paper(text, cycles):
    """On this chip a header takes 12 steps, an output waits 3 cycles and a line of sums 1, and the drain takes 15."""
    _, counters = run(Layer().settings(np.empty((7, 9, 19)), (7, 9, 13)) + text, {})
    assert counters["matrix_busy"] == 2 + (2 * D + 2) + cycles


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"a_row": 8000}, Fault.BANK),
        ({"to_row": 16000}, Fault.BANK),
        ({"width": 400}, Fault.BANK),
        ({"top": 2**15}, Fault.BANK),
        ({"split_row": -1}, Fault.BANK),
        ({"a_pitch": 20}, Fault.ALIGNMENT),
        ({"a_row": 4, "top": 2, "window_y": 0, "image_rows": 3}, Fault.ALIGNMENT),
        ({"to_row": 16}, Fault.OVERLAP),
    ],
)
def test_faults_that_only_the_simulator_finds(change, fault):
    text = Layer().settings(np.empty((7, 9, 19)), (7, 9, 13), **change)
    with pytest.raises(ChipFault, match="only the simulator") as caught:
        run(text + "conv.dense bf16[b0], bf16[b1], [b2], b3, b1, 7, 13, 19", {})
    assert caught.value.fault is fault


@pytest.mark.parametrize("banks", ["01031", "01201", "01221", "01230", "01232", "01233", "11234"])
def test_only_a_and_rest_may_share_a_bank(banks):
    with pytest.raises(ChipFault, match="share a bank"):
        run("set.width 1\nconv.sum [b{}], [b{}], [b{}], b{}, b{}, 1, 1, 1".format(*banks), {})


@pytest.mark.parametrize("format", ["i8", "u8"])
def test_a_lookup_indexes_by_the_bits_of_a_code(format, rng):
    codes, table = rng.integers(256, size=(30, 16), dtype=np.uint8), rng.permutation(256).astype(np.uint8)
    text = f"set.to_pitch 16\nset.a_pitch 16\nlookup {format}[b1], {format}[b1], [b2], 30, 13"
    contents, counters = run(text, {1: [codes], 2: [table]})
    expected = np.hstack([table[codes[:, :13]], codes[:, 13:]])
    np.testing.assert_array_equal(contents[1, : codes.size].reshape(codes.shape), expected)
    assert counters["vector_busy"] == 5 + 64 + 30 * 4
