"""Files of every format version that has been written still open."""

from pathlib import Path

import numpy as np

import tandem as td
from tandem.backends.chip.runtime import build_binary
from tandem.backends.protocol import Options
from tandem.isa.assembler import assemble, disassemble
from tandem.isa.binary import Binary

STORED = Path(__file__).parent / "stored"


def test_a_binary_of_version_1():
    assert td.load(STORED / "version1.tdm")(x=np.float32([[1, 1], [0, 2]]))["y"].tolist() == [[4, 6], [6, 8]]


def test_a_binary_of_version_2():
    (y,) = (model := td.load(STORED / "version2.tdm", profile=True))(x=np.float32([[1, -1]])).values()
    assert (y.tolist(), model.stats.profile.total.cycles) == ([[0.5, 0.5]], model.stats.cycles)


def test_a_binary_of_version_3():
    (y,) = td.load(STORED / "version3.tdm", chip="tiny")(x=np.float32([0, 1, 2])).values()
    assert y.tolist() == [1, 3, 5]


def test_a_binary_with_requests_survives_a_file_and_its_text(tmp_path):
    feeder, report = td.Feeder([np.ones(3)]), td.Receiver(print)
    binary = build_binary(td.jit(lambda: report(feeder())).graph(), Options())
    binary.save(tmp_path / "m.tdm")
    assert [request.kind for request in binary.requests] == ["feed", "fail", "receive"]
    assert Binary.load(tmp_path / "m.tdm") == binary == assemble(disassemble(binary))


def test_a_checkpoint_of_version_1():
    optimizer = td.optim.SGD((model := td.nn.Linear(2, 1)).parameters())
    assert td.load_checkpoint(STORED / "version1.safetensors", model=model, optimizer=optimizer) == {"step": 1}
    td.jit(lambda: optimizer.step([np.zeros((1, 2)), np.zeros(1)]), device="numpy")()
    assert (model.weight.tolist(), model.bias.tolist()) == ([[-0.5, 0.5]], [0])
