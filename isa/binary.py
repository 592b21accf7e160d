"""The .tdm file: a program, its weights, its signature and the chip it was compiled for.

The host puts the program, the weights and a workspace anywhere in memory, and passes their addresses in r1, r2 and r3.
The sizes of the dynamic dimensions follow from r4. Shapes, offsets and sizes are integer expressions over those
registers.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tandem.errors import ConfigError, FileError
from tandem.files import read_container, write_container
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES

FORMAT_VERSION = 3
"""Version 2 has no sections, and version 1 no mailbox and no requests either."""
PROGRAM_REGISTER, WEIGHTS_REGISTER, WORKSPACE_REGISTER, FIRST_DIM_REGISTER = 1, 2, 3, 4
ADDRESS_SPACE = 1 << 31
ALIGNMENT = 128
"""Bytes: the widest bus. Regions and buffers that start on it waste no beat."""
CONTROL = "control"
"""The kind of a section that is no layer."""
KERNEL_NOTE = "kernel of "
"""Begins the note at a subroutine."""


@dataclass(frozen=True)
class Dimension:
    name: str
    least: int
    greatest: int


@dataclass(frozen=True)
class Buffer:
    """An input or an output: a dense array in the workspace."""

    name: str
    dtype: str
    shape: tuple[str, ...]
    offset: str


@dataclass(frozen=True)
class Request:
    """What a program asks of its host by writing this request's number, counted from 1, in the mailbox."""

    kind: str
    """`feed` to fill the buffers, `receive` to read them, or `fail` to end the run."""
    subject: str
    """The channel's number, or the error's message."""
    buffers: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Section:
    """All that runs from when the sequencer reaches this word until it reaches another section's."""

    word: int
    kind: str
    shape: tuple[str, ...] = ()
    steers: bool = True
    """Whether an address or a branch may depend on a value that it computes, not merely loads."""


@dataclass(frozen=True)
class Binary:
    config: ChipConfig
    words: tuple[int, ...]
    weights: bytes = field(default=b"", repr=False)
    dims: tuple[Dimension, ...] = ()
    inputs: tuple[Buffer, ...] = ()
    outputs: tuple[Buffer, ...] = ()
    workspace: str = "0"
    """Bytes."""
    arena: str = "0"
    peaks: tuple[str, ...] = ()
    macs: str = "0"
    """These three feed the statistics alone."""
    notes: tuple[tuple[int, str], ...] = ()
    """The layers that start at some of the words."""
    mailbox: str = "0"
    """Its offset in the workspace."""
    requests: tuple[Request, ...] = ()
    sections: tuple[Section, ...] = ()

    @property
    def program(self) -> bytes:
        return b"".join(word.to_bytes(WORD_BYTES, "little") for word in self.words)

    def save(self, path: Path) -> None:
        header = {name: value for name, value in asdict(self).items() if name not in ("words", "weights")}
        sections = {"program": self.program, "weights": self.weights}
        write_container(path, {"format": "tdm", "version": FORMAT_VERSION, **header}, sections)

    @classmethod
    def load(cls, path: Path) -> Binary:
        header, sections = read_container(path)
        if header.get("format") != "tdm":
            raise FileError(f"{path} is not a chip binary")
        if header.get("version") not in range(1, FORMAT_VERSION + 1):
            raise FileError(f"{path} has format version {header.get('version')}, which needs a newer Tandem")
        try:
            program = sections["program"]
            if header["version"] == 1:
                header |= {"mailbox": "0", "requests": []}
            return Binary(
                ChipConfig.from_fields(header["config"]),
                tuple(
                    int.from_bytes(program[i : i + WORD_BYTES], "little") for i in range(0, len(program), WORD_BYTES)
                ),
                sections["weights"],
                tuple(Dimension(**entry) for entry in header["dims"]),
                _buffers(header["inputs"]),
                _buffers(header["outputs"]),
                header["workspace"],
                header["arena"],
                tuple(header["peaks"]),
                header["macs"],
                tuple((index, text) for index, text in header["notes"]),
                header["mailbox"],
                tuple(Request(**{**entry, "buffers": _buffers(entry["buffers"])}) for entry in header["requests"]),
                tuple(Section(**{**entry, "shape": tuple(entry["shape"])}) for entry in header.get("sections", ())),
            )
        except (KeyError, TypeError, ValueError, ConfigError) as error:
            raise FileError(f"{path} is not a well-formed chip binary ({error})") from error


def _buffers(entries: list[dict[str, Any]]) -> tuple[Buffer, ...]:
    return tuple(Buffer(**{**entry, "shape": tuple(entry["shape"])}) for entry in entries)
