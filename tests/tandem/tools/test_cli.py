import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

from tandem.backends.chip.codegen import instruction_selection
from tandem.compiler.ir.elementwise import Fn
from tandem.isa import arithmetic
from tandem.isa.encoding import Lane
from tandem.sim import vector_timing
from tests.support import ENCODER_INPUTS as INPUTS
from tests.support import assert_close

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_a_binary_runs_without_its_model(tandem):
    expected = onnxruntime.InferenceSession("m.onnx").run(None, INPUTS)[0]
    assert "'batch' has the default range 1:32" in tandem("compile m.onnx -o m.tdm --chip small --dim length=1:64")
    Path("m.onnx").unlink()
    assert "utilization" in tandem("run m.tdm --input in.npz --output out.npz --report r.json")
    assert_close(np.load("out.npz")["y"], expected, 1e-3)
    report = json.loads(Path("r.json").read_text())
    assert (report["launches"], report["macs"]) == (1, 6 * 24 * 37)
    assert report["utilization"] == report["macs"] / 64 / report["cycles"]


def test_inputs_as_people_save_them(tandem):
    np.save("ids.npy", np.asfortranarray(INPUTS["ids"].astype(">u2")))
    np.save("mask.npy", INPUTS["mask"].astype(np.float16))
    save_file({name: x.astype(np.int8) for name, x in INPUTS.items()}, "in.safetensors")
    Path("in.json").write_text(json.dumps({name: x.tolist() for name, x in INPUTS.items()}), encoding="utf-8-sig")
    expected = onnxruntime.InferenceSession("m.onnx").run(None, INPUTS)[0]
    for given in ("in.json", "in.safetensors", "ids=ids.npy --input mask.npy", "ids=in.npz --input mask=in.json"):
        tandem(f"run m.onnx --device numpy -o out.npz --input {given}")
        assert_close(np.load("out.npz")["y"], expected, 1e-6)
    assert "--input NAME=FILE" in tandem("run m.onnx --device numpy --input ids.npy", fails=True)


def test_only_an_ordinary_file_is_replaced(tandem):
    os.mkfifo("pipe")
    assert "not an ordinary file" in tandem("run m.onnx --device numpy --report pipe", fails=True)
    assert Path("pipe").is_fifo()
    Path("link.json").symlink_to("r.json")
    tandem("run m.onnx --device numpy --report link.json")
    assert Path("link.json").is_symlink()
    assert "launches" in json.loads(Path("r.json").read_text())


def test_a_chip_implies_its_device(tandem):
    assert "sim and numpy agree" in tandem("verify m.onnx --chip tiny --size length=5")


@pytest.mark.full
def test_sim_and_rtl_agree_on_a_binary(tandem):
    tandem("compile m.onnx -o m.tdm --chip tiny")
    assert "sim and rtl agree on every output bit" in tandem("verify m.tdm --against rtl --input in.npz")


@pytest.mark.full
def test_verify_names_the_first_instruction_whose_time_differs(tandem, monkeypatch):
    right = vector_timing.reduce_rows_cycles
    monkeypatch.setattr(vector_timing, "reduce_rows_cycles", lambda *shape: right(*shape) + 1)
    message = tandem("verify m.onnx --device sim --against rtl --chip tiny --input in.npz", fails=True)
    assert re.fullmatch(
        r"sim and rtl differ in time, first at instruction \d+ of the vector unit \(reduce_rows.*", message
    )


@pytest.mark.full
def test_verify_stops_an_rtl_that_takes_too_long(tandem, monkeypatch):
    monkeypatch.setattr("tandem.sim.timing.Scoreboard.drained", 1000)
    message = tandem("verify m.onnx --device rtl --against sim --chip tiny --input in.npz", fails=True)
    assert re.match(r"On rtl alone, no halt by cycle 2000.*\nsim and rtl differ in time", message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("store [b0], -4, 1, 1, 1", "since on sim the chip stopped with a BUS fault"),
        ("store [b0], r3, 1, 1, 1\nload [b1], r3, 1, 1, 1", "do not stop alike\nOn sim alone, .* ORDER fault"),
        (
            "store [b0], r3, 1, 1, 1\nload [b1], r3, 1, 1, 1\n.word 0x0",
            "On sim, .* ORDER fault .*\nOn rtl, .* ILLEGAL fault",
        ),
    ],
)
def test_verify_runs_both_chips_when_one_faults(text, message, tandem):
    Path("p.s").write_text(f".chip tiny\n.workspace 128\n{text}\nhalt")
    tandem("asm p.s -o p.tdm")
    assert re.search(message, tandem("verify p.tdm --against rtl", fails=True))


@pytest.mark.full
def test_verify_names_the_first_layer_whose_bits_differ(tandem, monkeypatch):
    exp2 = arithmetic._LANES[Lane.EXP2]
    monkeypatch.setitem(arithmetic._LANES, Lane.EXP2, lambda a: exp2(a) ^ 1)
    message = tandem("verify m.onnx --against rtl --chip tiny --input in.npz", fails=True)
    assert message.startswith("sim and rtl differ in the bits of 'y', first at layer 'softmax'\n")
    assert re.search(r"'y': \d+ of \d+ elements; \[0.*\] is \S+ \(0x\w+\) on sim and \S+ \(0x\w+\) on rtl", message)


@pytest.mark.full
def test_a_waveform_holds_its_window_even_if_the_run_fails(tandem):
    command = "run m.onnx --chip tiny --input in.npz --waveform w.vcd --waveform-cycles 100:120"
    for limit in ("", " --cycle-limit 500"):
        tandem(command + limit, fails=bool(limit))
        text = Path("w.vcd").read_text()
        assert [int(time) for time in re.findall(r"(?m)^#(\d+)", text)] == list(range(200, 242))
        assert "m_axi_araddr" in text
        Path("w.vcd").unlink()


def test_seeded_inputs(tandem):
    assert "'y' float32[1, 9, 37]" in tandem("run m.onnx --device opencl --size length=9")


@pytest.mark.parametrize(
    ("family", "name", "mark"), [("cuda", "kernels.cu", "__global__"), ("opencl", "kernels.cl", "__kernel")]
)
def test_sources_need_no_gpu(tandem, family, name, mark):
    tandem(f"compile m.onnx --device {family} -o out")
    assert mark in Path("out", name).read_text()


def test_a_listing_assembles_to_the_same_file(tandem):
    tandem("compile m.onnx -o m.tdm --dtype bf16")
    Path("m.s").write_text(tandem("disasm m.tdm"))
    tandem("asm m.s -o again.tdm")
    assert Path("again.tdm").read_bytes() == Path("m.tdm").read_bytes()


def test_verify_names_the_first_layer_that_differs(tandem, monkeypatch, tmp_path):
    assert "sim and opencl agree" in tandem("verify m.onnx --device sim --against opencl")
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(instruction_selection._REAL, Fn.MUL, instruction_selection._REAL[Fn.ADD])
    assert "first at layer 'mask'" in tandem("verify m.onnx --device sim", fails=True)


def test_devices(tandem):
    assert {"numpy", "opencl", "cuda", "sim"} <= {line.partition(" ")[0] for line in tandem("devices").splitlines()}


def test_the_demo(tandem):
    printed = tandem("demo")
    assert "the same ranking" in printed
    assert printed.index("systolic") < printed.index("The cat")


def test_the_examples(tandem, capsys):
    tandem(f"asm {EXAMPLES / 'scale.s'} -o scale.tdm")
    np.savez("x.npz", x=np.arange(2345))
    tandem("run scale.tdm --input x.npz -o y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["y"], 2.5 * np.arange(2345))
    assert runpy.run_path(str(EXAMPLES / "attention.py"))["error"] < 2e-2
    assert "1 compilation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile short.onnx -o out.tdm", "short.onnx is truncated, corrupt or not an ONNX model"),
        ("compile none.onnx -o out.tdm", "cannot read none.onnx"),
        ("compile m.onnx -o out.tdm --chip bad.toml", "impossible chip: array must be"),
        ("compile m.onnx -o out.tdm --chip huge", "there is no chip 'huge'"),
        ("compile m.onnx -o out.tdm --dim length=9:3", "needs integers 0 <= min <= max"),
        ("compile m.onnx -o out.tdm --dim length", "--dim takes NAME=MIN:MAX"),
        ("compile m.onnx -o out.tdm --dtype fp7", "not a precision"),
        ("compile m.onnx -o none/out.tdm", "there is no folder none"),
        ("compile hf:owner -o out.tdm", "hf:OWNER/REPO/FILE"),
        ("run short.tdm -o out.npz", "short.tdm is truncated or corrupt"),
        ("run flipped.tdm -o out.npz", "checksum does not match"),
        ("run m.tdm -o out.npz --input half.npz", "input 'mask' is missing"),
        ("run m.tdm -o out.npz --input flat.npz", "input 'ids' has shape [6]"),
        ("run m.tdm -o out.npz --input stray.npz", "index 50 is out of range"),
        ("run m.tdm -o out.npz --input objects.npz", "not an .npz file of numeric arrays"),
        ("run m.tdm -o out.npz --input m.onnx", "not an .npz file"),
        ("run m.tdm -o out.npz --size length=513", "outside the compiled range 1:512"),
        ("run m.tdm -o in.npz --input in.npz", "named twice"),
        ("run m.tdm -o out.npz --cycle-limit 900", "no halt by cycle 900"),
        ("verify m.onnx --chip tiny --against rtl --cycle-limit 900", "since on sim no halt by cycle 900"),
        ("run m.tdm --waveform w.fst", "must end in .vcd"),
        ("run m.tdm -o out.npz --chip tiny", "compiled for another chip"),
        ("run m.onnx -o out.npz --device cuda:63", "is absent"),
        ("run m.onnx --dim batch=size", "no dynamic dimension 'size'"),
        ("run m.tdm --device sim --waveform w.vcd", "only rtl can write a waveform"),
        ("run m.tdm --waveform w.vcd --waveform-cycles 9:3", "first <= last"),
        ("verilog --chip bad.toml -o out", "impossible chip"),
        ("verify m.onnx --device numpy", "both numpy"),
        ("disasm m.onnx", "takes a chip binary"),
        ("asm bad.toml -o out.tdm", "bad.toml: line 1"),
    ],
)
def test_a_failure_is_one_message_and_changes_no_file(tandem, command, message):
    tandem("compile m.onnx -o m.tdm")
    binary = Path("m.tdm").read_bytes()
    Path("short.onnx").write_bytes(Path("m.onnx").read_bytes()[:3000])
    Path("short.tdm").write_bytes(binary[:-1])
    Path("flipped.tdm").write_bytes(binary[:-9] + bytes([binary[-9] ^ 1]) + binary[-8:])
    Path("bad.toml").write_text("array = 7")
    Path("out.tdm").write_text("an earlier result")
    np.savez("half.npz", ids=INPUTS["ids"])
    np.savez("flat.npz", **INPUTS | {"ids": INPUTS["ids"].ravel()})
    np.savez("stray.npz", **INPUTS | {"ids": INPUTS["ids"] + 1})
    np.savez("objects.npz", ids=np.array([None]))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in tandem(command, fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_error_has_no_traceback():
    result = subprocess.run([sys.executable, "-m", "tandem", "run", "none.tdm"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "tandem: cannot read none.tdm: there is no such file\n")


def test_a_driver_that_compiles_nothing_is_not_offered(monkeypatch):
    command = [sys.executable, "-m", "tandem", "devices"]
    assert "Portable Computing Language" in subprocess.check_output(command, text=True)
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-no-such-option")
    assert "Portable Computing Language" not in subprocess.check_output(command, text=True)


def test_profile(tandem):
    printed = tandem("profile m.onnx --device opencl --input in.npz -o report.html")
    assert re.search(r"linear +contraction +6×37×24 +1 ", printed)
    assert Path("report.html").read_bytes().startswith(b"<!doctype html>")
    assert json.loads(Path("report.trace.json").read_bytes())["traceEvents"]
    assert "named twice" in tandem("profile m.onnx -o m.onnx", fails=True)


def test_sources_of_a_single_kernel(tandem):
    tandem("compile m.onnx --device cuda --mode single -o out")
    assert "MEGAKERNEL megakernel" in Path("out/kernels.cu").read_text(encoding="utf-8")


def test_inspect_and_tune(tandem):
    assert "k1_linear_contraction_nx37x24: contraction" in tandem("inspect m.onnx --device cuda")
    assert "MatMul" in tandem("inspect m.onnx --device cuda --after simplified")
    assert ".entry k2_softmax" in tandem("inspect m.onnx --device cuda --kernel 2 --ptx")
    assert "Reduce(MAX" in tandem("inspect m.onnx --device cuda --kernel 2 --tiles")
    assert "choose from traced, raised" in tandem("inspect m.onnx --device cuda --after all", fails=True)
    assert "there is no kernel 9" in tandem("inspect m.onnx --device opencl --kernel 9", fails=True)
    assert "now take" in tandem("tune m.onnx --device opencl --input in.npz --seconds 2")
