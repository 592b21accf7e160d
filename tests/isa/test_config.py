from dataclasses import replace

import pytest

from tandem.errors import ConfigError
from tandem.isa.config import PRESETS, ChipConfig


def test_a_file_changes_a_preset(tmp_path):
    (tmp_path / "chip.toml").write_bytes(b'\xef\xbb\xbf# mine\r\npreset = "small"\r\nbus_bytes = 32\r\n')
    assert ChipConfig.of(tmp_path / "chip.toml") == replace(PRESETS["small"], bus_bytes=32)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("array = 12", "array must be a power of two from 4 to 64, not 12"),
        ("memory_latency = -1", "memory_latency must be an integer"),
        ('banks = "16"', "banks must be"),
        ("array = 64\nscratchpad_kib = 64", "enlarge the scratchpad"),
        ("arrays = 8", "no setting 'arrays'"),
        ('preset = "huge"', "no preset 'huge'"),
        ("array =", "chip.toml"),
    ],
)
def test_an_impossible_chip_is_refused(tmp_path, text, message):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        ChipConfig.of(tmp_path / "chip.toml")
