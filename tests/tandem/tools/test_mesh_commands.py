"""The commands on a mesh."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tandem as td
from tandem.isa.assembler import assemble
from tandem.isa.binary import load_any
from tests.support import assert_close

SENDER = """
.chip tiny links=2
.input "x" float32 [4] at 0
.workspace 128
send r3, 16, 0
halt
"""
RECEIVER = SENDER.replace('.input "x"', '.output "y"').replace("send r3, 16, 0", "recv r3, 16, 1")


def output(name="out.npz"):
    return np.load(name)["y"]


@pytest.mark.parametrize("mesh", ["3 --shard data", "2x2 --shard tensor+pipeline --micro-batches 1"])
def test_a_binary_for_several_chips(tandem, mesh):
    tandem("run m.onnx --device numpy --input in.npz -o alone.npz")
    tandem(f"compile m.onnx --mesh {mesh} -o m.tdm --dim batch=1:4 --dim length=1:8")
    assert "sent_bytes" in tandem("run m.tdm --input in.npz -o out.npz --report r.json")
    assert_close(output(), output("alone.npz"), 1e-3)
    report, chips = json.loads(Path("r.json").read_text()), load_any(Path("m.tdm")).chips
    assert report["cycles"] == max(shard["cycles"] for shard in report["shards"]) and len(report["shards"]) == len(
        chips
    )
    assert f"{report['cycles']:,}" in tandem("run m.tdm --input in.npz --timing-only")
    assert assemble(tandem("disasm m.tdm --number 1")) == chips[1]
    assert tandem("disasm m.tdm").count(".chip") == len(chips)
    assert "no chip 9" in tandem("disasm m.tdm --number 9", fails=True)
    assert "one chip" in tandem("replay m.tdm --layer 0", fails=True)
    assert "already compiled" in tandem(f"run m.tdm --mesh {mesh}", fails=True)


def test_verify_compares_a_mesh_with_one_device(tandem):
    assert "agree" in tandem("verify m.onnx --device sim --input in.npz --mesh 2 --shard tensor")


def test_sources_for_several_gpus(tandem):
    tandem("compile m.onnx --device cuda --mesh 2 --shard tensor -o out")
    assert Path("out/1/kernels.cu").exists() and json.loads(Path("out/mesh.json").read_text())["axes"] == [
        ["tensor", 2]
    ]


def test_a_ring_of_programs_written_by_hand(tandem):
    Path("a.s").write_text(SENDER), Path("b.s").write_text(RECEIVER)
    tandem("asm a.s b.s -o ring.tdm")
    assert td.load("ring.tdm")(x=np.arange(4))["y@1"].tolist() == [0, 1, 2, 3]
    tandem("asm a.s a.s -o ring.tdm")
    assert "chip 1 waits at word 0 (send r3, 16, 0)" in tandem("run ring.tdm", fails=True)
    Path("a.s").write_text(SENDER.replace(" links=2", ""))
    assert "links=2" in tandem("asm a.s a.s -o ring.tdm", fails=True)
    tandem("asm a.s -o one.tdm")
    assert "this chip has no links" in tandem("run one.tdm", fails=True)


def test_a_profile_of_several_chips(tandem):
    table = tandem("profile m.onnx --mesh 2 --shard tensor --input in.npz -o r.html")
    assert {"link", "linear", "sync"} <= set(table.split())
    events = json.loads(Path("r.trace.json").read_text())["traceEvents"]
    assert {x["pid"] for x in events if x["name"].startswith("send on link")} == {1, 2}
    assert "All about chip 1" in Path("r.html").read_text(encoding="utf-8")


def test_a_sweep_over_meshes(tandem):
    tandem("sweep m.onnx --input in.npz --chip tiny -o s.csv --vary mesh=1,2 --vary shard=data,tensor --jobs 1")
    rows = {(x["mesh"], x["shard"]): x for x in csv.DictReader(Path("s.csv").read_text().splitlines())}
    assert rows.keys() == {("1", ""), ("2", "data"), ("2", "tensor")}
    assert int(rows["2", "tensor"]["LUTs"]) > 2 * int(rows["1", ""]["LUTs"])
    timed = tandem("run m.onnx --input in.npz --chip tiny --mesh 2 --shard tensor --timing-only")
    assert f"{int(rows['2', 'tensor']['cycles']):,}" in timed


def test_a_run_under_mpiexec(tandem):
    tandem("run m.onnx --device numpy --input in.npz -o alone.npz")
    options = "run m.onnx --device numpy --input in.npz -o out.npz --mesh 2 --shard tensor --mpi"
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "tandem", *options.split()]
    assert subprocess.check_output(command, text=True, timeout=300).count("Outputs on numpy") == 1
    assert_close(output(), output("alone.npz"), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--mesh 4", "one plan for each axis"),
        ("--shard data", "need --mesh"),
        ("--mesh four --shard data", "such as 4 or 2x4"),
        ("--mesh 2x2 --shard data+data", "the plans are"),
        ("--mesh 0 --shard data", "positive"),
    ],
)
def test_refusals(tandem, options, message):
    assert message in tandem(f"run m.onnx --device numpy {options}", fails=True)
