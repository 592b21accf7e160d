"""Compiled programs on the device `rtl`, and its synthesis."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tandem as td
from tandem.backends.chip.runtime import ChipProgram
from tandem.backends.chip.runtime.verilated import Waveform, open_chip
from tandem.errors import IndexRangeError
from tandem.isa.assembler import assemble
from tandem.isa.config import PRESETS
from tandem.rtl.core import Core
from tandem.rtl.tools import ecp5, parts
from tandem.rtl.tools.export import core_verilog
from tests.presets import TIMED_SETTINGS, changed
from tests.rtl.harness import PLAIN, TINY, assembled, execute
from tests.support import MINILM

full = pytest.mark.full
ARRAYS = ["tiny", *(pytest.param(name, marks=full) for name in ("small", "base", "large"))]
ROWS, COLUMNS = td.Dim("rows", min=1, max=100), td.Dim("columns", min=1, max=100)


def on_both(function, **options):
    """Compiles for sim and for rtl. The result takes arguments, and checks that bits and statistics agree."""
    sim, rtl = (td.jit(function, device=device, **options) for device in ("sim", "rtl"))

    def check(*arguments):
        results = [x.numpy() for x in rtl(*arguments)]
        assert [x.tobytes() for x in results] == [x.numpy().tobytes() for x in sim(*arguments)]
        assert rtl.stats == sim.stats
        return results

    return check


@pytest.mark.parametrize("chip", ARRAYS)
def test_every_row_count_to_past_the_pipeline_depth(chip, rng):
    f, lanes = on_both(lambda a, b: (a @ b, a.sum(0), a.sum(1)), chip=chip, dims={"a": {0: ROWS}}), PRESETS[chip].array
    b = rng.integers(-9, 9, (2 * lanes + 1, lanes + 1)).astype(np.float32)
    for rows in range(1, 41):
        a = rng.integers(-9, 9, (rows, len(b))).astype(np.float32)
        for actual, expected in zip(f(a, b), (a @ b, a.sum(0), a.sum(1)), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("chip", ARRAYS[:3])
def test_tails(chip, rng):
    def function(x):
        picked = x[td.arange(x.shape[0]) // 2]
        return (
            x @ x.T,
            x.T @ x,
            x.T * 2,
            td.max(x, 0),
            td.argmax(x, 1),
            picked,
            td.softmax(x),
            td.layer_norm(td.gelu(x)),
        )

    f, lanes = on_both(function, chip=chip, dims={"x": {0: ROWS, 1: COLUMNS}}), PRESETS[chip].array
    sizes = (1, 2, lanes - 1, lanes, lanes + 1)
    for x in (rng.standard_normal((rows, columns), np.float32) for rows in sizes for columns in sizes):
        np.testing.assert_allclose(f(x)[0], x @ x.T, atol=1e-2)


def test_stale_state_changes_neither_bits_nor_cycles(encoder, rng):
    model = td.load(encoder, device="rtl", chip="tiny", dtype="bf16")
    inputs = {"ids": rng.integers(50, size=(2, 7)), "mask": rng.integers(2, size=(2, 7))}
    clean, stats, program = model(**inputs)["y"].numpy(), model.stats, model.executable
    kept = program.chip.read(0, program.workspace)
    soiling = "\n".join(f"load [b{bank}], r3, 1, 1, r4" for bank in range(TINY.banks))
    execute(program.chip, *assembled(f"{soiling}\nhalt", b"\xff" * TINY.bank_bytes, r4=TINY.bank_bytes // 4))
    program.chip.write(0, kept.ljust(1 << 17, b"\xff"))
    for _ in range(2):
        np.testing.assert_array_equal(model(**inputs)["y"], clean)
        assert model.stats == stats


@full
def test_each_run_writes_its_waveform(tmp_path):
    program = ChipProgram(assemble(".chip tiny\nhalt"), Waveform(tmp_path / "w.vcd", 5, 9).open_chip)
    for _ in range(2):
        program.run([], {})
        assert re.findall(r"(?m)^#(\d+)", (tmp_path / "w.vcd").read_text()) == list(map(str, range(10, 20)))


def test_an_index_out_of_range_is_named():
    with pytest.raises(IndexRangeError, match="index 40000 is out of range for an axis of size 5"):
        td.jit(lambda x, i: x[i], device="rtl", chip="tiny")(np.ones((5, 3), np.float32), np.array([1, 40000]))


@full
@pytest.mark.parametrize("field", TIMED_SETTINGS)
def test_every_setting_changes_the_verilog_and_the_cycles(field, rng):
    taps = np.float16(np.arange(72).reshape(8, 1, 3, 3) / 64)

    def function(x):
        y = td.layer_norm(td.gelu(td.softmax(x @ x.T) @ x), x[0], x[1])
        windows = td.nn.functional.conv1d((x.T @ y)[None], x[:24].reshape(8, 50, 3), padding=1)
        depthwise = td.nn.functional.conv2d(td.astype(x, td.float16).reshape(1, 8, 10, 25), taps, groups=8)
        return y, x.sum(0), td.tanh(x.T) / x[0, :40], windows, depthwise

    at_their_least = ("array", "scratchpad_kib", "banks", "bus_bytes")
    other = getattr(TINY, field) * 2 if field in at_their_least else changed(TINY, field)
    chips, x = (TINY, replace(TINY, **{field: other})), rng.standard_normal((40, 50), np.float32)
    assert len({re.sub(r"(?m)^//.*", "", core_verilog(chip)) for chip in chips}) == 2
    assert open_chip(chips[1]).config == chips[1]
    f, g = (td.jit(function, device="rtl", chip=chip) for chip in chips)
    np.testing.assert_allclose(f(x)[0], g(x)[0], atol=1e-2)
    assert f.stats.cycles != g.stats.cycles


@full
def test_minilm_from_one_binary_at_two_lengths(tmp_path, rng):
    td.load(MINILM, device="sim", dtype="bf16", dims={"batch_size": (1, 8)}).save(tmp_path / "m.tdm")
    sim, rtl = (td.load(tmp_path / "m.tdm", device=device) for device in ("sim", "rtl"))
    for length in (7, 33):
        ids = rng.integers(1000, 30000, (1, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
        assert len({model(**inputs)["last_hidden_state"].numpy().tobytes() for model in (sim, rtl)}) == 1
        assert rtl.stats == sim.stats


@full
def test_tiny_fits_an_ecp5_with_its_memories_and_multipliers_in_blocks():
    report = ecp5.synthesize(Core(TINY))
    assert not parts.LARGEST.shortfalls(report.used)
    assert report.used["block RAMs"] >= TINY.banks * TINY.line_bytes // 4
    assert report.used["DSPs"] >= TINY.array**2


@pytest.mark.parametrize("chip", [TINY, pytest.param(PLAIN, marks=pytest.mark.full)], ids=["tiny", "plain"])
def test_convolution_and_attention(chip, rng):
    chip = replace(chip, counters=True)

    def function(x, w):
        y = td.gelu(td.nn.functional.max_pool2d(td.nn.functional.conv2d(x, w, padding=1), 3, 1, 1))
        places = td.reshape(y, (1, 8, 72)).mT
        return td.nn.functional.scaled_dot_product_attention(places, places, places, is_causal=True)

    given = rng.standard_normal((1, 8, 8, 9), np.float32), rng.standard_normal((8, 8, 3, 3), np.float32)
    sim, rtl = (td.jit(function, device=device, chip=chip, dtype="bf16") for device in ("sim", "rtl"))
    np.testing.assert_array_equal(rtl(*given), sim(*given))
    assert rtl.stats == sim.stats
    assert sum(rtl.stats.cause_cycles.values()) == rtl.stats.cycles
