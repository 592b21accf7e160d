"""Released files still open, with the same bits.

Commit 212f492 wrote tests/stored/version4*, version1_adam* and chip.toml. They must never be written again.
"""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tandem as td
from tandem.backends.chip.runtime import build_binary
from tandem.backends.protocol import Options
from tandem.isa.assembler import assemble, disassemble
from tandem.isa.binary import Binary
from tandem.isa.config import ChipConfig
from tandem.support.files import read_container, write_container

STORED = Path(__file__).parent / "stored"


def assert_same_bits(actual, expected):
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def under(prefix, arrays):
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@pytest.mark.parametrize("device", ["sim", pytest.param("rtl", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["version4", "version4_mesh"])
def test_a_released_binary_gives_the_same_bits(name, device):
    """`version4` has a matmul, a gather, elementary functions and 64-bit ports. Both have a dynamic size."""
    model = td.load(STORED / f"{name}.tdm", device=device, chip=STORED / "chip.toml")
    arrays = load_file(STORED / f"{name}.expected.safetensors")
    for call in range(2):
        outputs, expected = model(**under(f"{call}.in.", arrays)), under(f"{call}.out.", arrays)
        assert outputs.keys() == expected.keys()
        for port, array in expected.items():
            assert_same_bits(outputs[port], array)


def test_a_released_chip_configuration_keeps_its_meaning():
    config, settings = ChipConfig.of(STORED / "chip.toml"), tomllib.loads((STORED / "chip.toml").read_text())
    assert config == Binary.load(STORED / "version4.tdm").config
    assert {name: getattr(config, name) for name in settings} == settings


@pytest.mark.parametrize(("version", "cure"), [(1, "again"), (2, "again"), (3, "again"), (99, "a newer Tandem")])
def test_a_binary_of_another_version_is_refused(version, cure, tmp_path):
    header, sections = read_container(STORED / "version4.tdm")
    write_container(tmp_path / "m.tdm", header | {"version": version}, sections)
    with pytest.raises(td.TandemError, match=f"format version {version}, .*{cure}"):
        td.load(tmp_path / "m.tdm")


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


def test_a_released_checkpoint_restores_the_same_bits():
    model = td.nn.Sequential(td.nn.Linear(3, 4), td.nn.BatchNorm1d(4), td.nn.Linear(4, 2))
    optimizer = td.optim.Adam(model.parameters())
    rest = td.load_checkpoint(STORED / "version1_adam.safetensors", model=model, optimizer=optimizer)
    expected = load_file(STORED / "version1_adam.expected.safetensors")
    np.testing.assert_equal(rest, {"step": 3, "notes": {"rate": 0.1, "seen": [np.arange(3), ("a", None)]}})
    for name, array in under("model.", expected).items():
        assert_same_bits(model.state_dict()[name], array)
    for name, array in under("optimizer.state.", expected).items():
        parameter, field = name.split(".")
        assert_same_bits(optimizer.state_dict()["state"][int(parameter)][field], array)
    assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.1
    assert_same_bits(td.jit(lambda: td.random.uniform((5,)), device="numpy")(), expected["draw"])
