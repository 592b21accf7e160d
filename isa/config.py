"""The chip's configuration. One record drives the compiler, the simulator and the RTL."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tandem.errors import ConfigError
from tandem.isa.encoding import FUSED_STEPS, LINK_OPCODES, MESSAGES, Instruction, Opcode
from tandem.support.files import read_text

_POWERS_OF_TWO = {
    "array": (4, 64),
    "scratchpad_kib": (8, 16384),
    "banks": (8, 32),
    "bus_bytes": (4, 128),
    "queue_depth": (2, 64),
    "instruction_words": (256, 65536),
    "link_bytes": (4, 128),
}
MOST_LINKS = 6
_INTEGERS = {"memory_latency": (2, 1024), "links": (0, MOST_LINKS), "link_latency": (1, 1024)}
FEATURES = ("windows", "transposed_a", "fused_steps", "convolution")
"""A chip may lack these features. The compiler then uses slower instruction sequences."""


@dataclass(frozen=True)
class ChipConfig:
    """The parameters of one chip."""

    array: int = 16
    """The matrix array has this many rows and columns, and the vector unit as many lanes."""
    scratchpad_kib: int = 512
    banks: int = 16
    bus_bytes: int = 16
    """The memory bus moves this many bytes a cycle, each way."""
    memory_latency: int = 64
    """The reference memory takes this many cycles to a read's first beat, or from a write to its response."""
    queue_depth: int = 16
    """Each unit's queue holds this many instructions."""
    instruction_words: int = 4096
    """Instruction RAM holds this many instructions."""
    windows: bool = True
    """Whether a load can zero-pad: fill what lies outside a window with zeros."""
    transposed_a: bool = True
    """Whether the array can take its first operand transposed, as it can its second."""
    fused_steps: bool = True
    """Whether the lanes have fscale, copysign and fabsmin, which each replace two or three instructions."""
    links: int = 0
    """The chip has this many full-duplex ports to other chips."""
    link_bytes: int = 16
    """A link, and the links' own memory port, move this many bytes a cycle each way."""
    link_latency: int = 32
    """Data takes this many cycles to cross a link."""
    convolution: bool = True
    """Whether it has the instructions conv and lookup, with which networks run as cascades."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            self.check_setting(name, value)
        if self.bank_bytes < 4 * (block := 4 * self.array**2):
            raise ConfigError(
                f"impossible chip: a bank must hold four {self.array}×{self.array} blocks ({4 * block} bytes), but "
                f"{self.scratchpad_kib} KiB in {self.banks} banks gives {self.bank_bytes}; enlarge the scratchpad"
            )

    @staticmethod
    def check_setting(name: str, value: Any) -> None:
        if name not in (known := [field.name for field in fields(ChipConfig)]):
            raise ConfigError(f"a chip has no setting {name!r}; it has preset, {', '.join(known)}")
        low, high = (_POWERS_OF_TWO | _INTEGERS).get(name, (0, 1))
        if name in FEATURES:
            if type(value) is not bool:
                raise ConfigError(f"impossible chip: {name} must be true or false, not {value!r}")
        elif type(value) is not int or not low <= value <= high or (name in _POWERS_OF_TWO and value & (value - 1)):
            kind = "a power of two" if name in _POWERS_OF_TWO else "an integer"
            raise ConfigError(f"impossible chip: {name} must be {kind} from {low} to {high}, not {value!r}")

    @cached_property
    def scratchpad_bytes(self) -> int:
        return self.scratchpad_kib * 1024

    @cached_property
    def bank_bytes(self) -> int:
        return self.scratchpad_bytes // self.banks

    @cached_property
    def line_bytes(self) -> int:
        """Returns the width of a bank's ports: a 32-bit word for each lane."""
        return 4 * self.array

    @staticmethod
    def of(source: str | os.PathLike[str] | ChipConfig) -> ChipConfig:
        """Returns a preset by its name, or reads a TOML file."""
        if isinstance(source, ChipConfig):
            return source
        if str(source) in PRESETS:
            return PRESETS[str(source)]
        path = Path(source)
        if not path.suffix and not path.exists():
            raise ConfigError(f"there is no chip {str(source)!r}; choose {', '.join(PRESETS)} or a TOML file")
        try:
            if not (settings := tomllib.loads(read_text(path))):
                raise ConfigError("it has no settings")
            return ChipConfig.from_fields(settings)
        except (tomllib.TOMLDecodeError, ConfigError) as error:
            raise ConfigError(f"{path}: {error}") from error

    @staticmethod
    def from_fields(given: Mapping[str, Any]) -> ChipConfig:
        """Builds a configuration. Missing fields come from the preset that `preset` names, or from base."""
        values = dict(given)
        preset = values.pop("preset", "base")
        if not isinstance(preset, str) or preset not in PRESETS:
            raise ConfigError(f"there is no preset {preset!r}; choose {', '.join(PRESETS)}")
        for name, value in sorted(values.items()):
            ChipConfig.check_setting(name, value)
        return replace(PRESETS[preset], **values)

    @staticmethod
    def setting(text: str) -> int | str:
        """Parses a value as commands and assembly write it. Other text is returned as it is."""
        return {"true": True, "false": False}.get(text, int(text) if re.fullmatch("[0-9]{1,18}", text) else text)

    def require_same(self, actual: ChipConfig, what: str) -> None:
        """Raises if something that was compiled for this configuration is about to run on another."""
        theirs = asdict(actual)
        if changes := [f"{k} {v}, not {theirs[k]}" for k, v in asdict(self).items() if v != theirs[k]]:
            raise ConfigError(f"{what} was compiled for another chip ({'; '.join(changes)}); compile it again")

    @cached_property
    def _hash(self) -> int:
        return hash(astuple(self))

    def __hash__(self) -> int:
        return self._hash

    def lacks(self, x: Instruction) -> str | None:
        """Returns the feature that an instruction needs and this chip lacks, if any."""
        needs = {
            "windows": getattr(x, "window", 0),
            "transposed_a": getattr(x, "a_transposed", 0),
            "fused_steps": x.opcode is Opcode.VECTOR and x.function in FUSED_STEPS,
            "convolution": x.opcode in (Opcode.CONV, Opcode.LOOKUP),
            "links": x.opcode in LINK_OPCODES,
        }
        if self.links and x.opcode in MESSAGES and x.port >= self.links:
            return f"link {x.port}"
        return next((name for name, needed in needs.items() if needed and not getattr(self, name)), None)

    def __str__(self) -> str:
        name = next((name for name, preset in PRESETS.items() if preset == replace(self, links=0)), "custom")
        links = f", {self.links} links of {self.link_bytes} B/cycle" if self.links else ""
        return f"{name}: {self.array}×{self.array} array, {self.scratchpad_kib} KiB, {self.bus_bytes} B/cycle{links}"


PRESETS = {
    "tiny": ChipConfig(
        array=4, scratchpad_kib=32, banks=8, bus_bytes=4, memory_latency=16, queue_depth=4, instruction_words=512
    ),
    "small": ChipConfig(
        array=8, scratchpad_kib=128, bus_bytes=8, memory_latency=32, queue_depth=8, instruction_words=1024
    ),
    "base": ChipConfig(),
    "large": ChipConfig(array=32, scratchpad_kib=2048, bus_bytes=64),
}
