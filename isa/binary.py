"""The .tdm file: a program, its weights, its signature and the chip it was compiled for.

The host puts the program, the weights and a workspace anywhere in memory, and passes their addresses in r1, r2 and r3.
The sizes of the dynamic dimensions follow from r4. Shapes, offsets and sizes are integer expressions over those
registers.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from tandem.errors import ConfigError, FileError
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES
from tandem.support.files import read_container, write_container
from tandem.support.records import from_json

FORMAT_VERSION = 4
PROGRAM_REGISTER, WEIGHTS_REGISTER, WORKSPACE_REGISTER, FIRST_DIM_REGISTER = 1, 2, 3, 4
ADDRESS_SPACE = 1 << 31
ALIGNMENT = 128
"""This is the width of the widest bus in bytes, so regions and buffers that are aligned to it waste no beat."""
CONTROL = "control"
"""A section of this kind is control flow, and belongs to no layer."""
CASCADE = "cascade"
"""A section of this kind calls a cascade, whose layers have sections of their own."""
KERNEL_NOTE = "kernel of "
"""The note at a subroutine begins with this."""
_ARRAYS = ("program", "weights")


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
    scale: float = 0.0
    """If this is not 0, an element is a code that stands for `scale * (code - zero_point)`."""
    zero_point: int = 0


@dataclass(frozen=True)
class Request:
    """What a program asks of its host by writing this request's number, counted from 1, in the mailbox."""

    kind: str
    """The kind is `feed` to fill the buffers, `receive` to read them, or `fail` to end the run."""
    subject: str
    """This is the channel's number, or the error's message."""
    buffers: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Section:
    """A span of the run: from when the sequencer reaches this word until it reaches another section's."""

    word: int
    kind: str
    shape: tuple[str, ...] = ()
    steers: bool = True
    """Whether an address or a branch may depend on a value that it computes, so that a timing run must compute it."""
    part_of: tuple[int, ...] = ()
    """Inside a cascade, the number of that among the cascades' sections, and the number of the layer in it.

    The layers of a cascade take turns, so each may have many sections.
    """


@dataclass(frozen=True)
class Binary:
    """The program of one chip."""

    config: ChipConfig
    words: tuple[int, ...]
    weights: bytes = field(default=b"", repr=False)
    dims: tuple[Dimension, ...] = ()
    inputs: tuple[Buffer, ...] = ()
    outputs: tuple[Buffer, ...] = ()
    workspace: str = "0"
    """This is the size of the workspace in bytes."""
    arena: str = "0"
    peaks: tuple[str, ...] = ()
    macs: str = "0"
    """`arena`, `peaks` and `macs` serve only the statistics."""
    notes: tuple[tuple[int, str], ...] = ()
    """Each note is a word's index, and the name of the layer that starts there."""
    mailbox: str = "0"
    """This is the mailbox's offset in the workspace."""
    requests: tuple[Request, ...] = ()
    sections: tuple[Section, ...] = ()

    @property
    def program(self) -> bytes:
        return b"".join(word.to_bytes(WORD_BYTES, "little") for word in self.words)

    def save(self, path: Path) -> None:
        _write(path, self._header(), {"program": self.program, "weights": self.weights})

    def _header(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("words", "weights")}

    @classmethod
    def load(cls, path: Path) -> Binary:
        return load_chip(path, None)


@dataclass(frozen=True)
class TiledBuffer:
    """An input or an output of linked chips."""

    name: str
    dtype: str
    shape: tuple[str, ...]
    tiling: Any
    """This is a chip's number, or `parts` with their `split`: axis, outer, count and unit, or None for replicas."""


@dataclass(frozen=True)
class LinkedBinary:
    """The programs of linked chips, which all have the same dimensions.

    The pieces of the inputs and outputs are the inputs and outputs of each chip's own binary, in order.
    """

    axes: tuple[tuple[str, int], ...]
    chips: tuple[Binary, ...]
    inputs: tuple[TiledBuffer, ...]
    outputs: tuple[TiledBuffer, ...]

    def save(self, path: Path) -> None:
        distinct = {id(binary): binary for binary in self.chips}
        mesh: dict[str, Any] = {name: list(map(asdict, getattr(self, name))) for name in ("inputs", "outputs")}
        mesh |= {"axes": list(self.axes), "chips": [list(distinct).index(id(binary)) for binary in self.chips]}
        sections = {f"{name}{i}": getattr(x, name) for i, x in enumerate(distinct.values()) for name in _ARRAYS}
        _write(path, {"mesh": mesh, "binaries": [x._header() for x in distinct.values()]}, sections)


def _write(path: Path, header: dict[str, Any], sections: dict[str, bytes]) -> None:
    write_container(path, {"format": "tdm", "version": FORMAT_VERSION, **header}, sections)


def load_any(path: Path) -> Binary | LinkedBinary:
    header, sections = read_container(path)
    if header.get("format") != "tdm":
        raise FileError(f"{path} is not a chip binary")
    if (version := header.get("version")) in range(1, 4):
        raise FileError(f"{path} has format version {version}, from before the first release; compile its model again")
    if version != FORMAT_VERSION:
        raise FileError(f"{path} has format version {version}, which needs a newer Tandem")
    try:
        if not (mesh := header.get("mesh")):
            return _binary(header, *map(sections.__getitem__, _ARRAYS))
        binaries = [_binary(x, *(sections[f"{name}{i}"] for name in _ARRAYS)) for i, x in enumerate(header["binaries"])]
        linked: LinkedBinary = from_json(LinkedBinary, mesh, {Binary: binaries.__getitem__})
        return linked
    except (LookupError, TypeError, ValueError, ConfigError) as error:
        raise FileError(f"{path} is not a well-formed chip binary ({error})") from error


def load_chip(path: Path, number: int | None) -> Binary:
    """Loads one chip's binary. Its number is needed only if the file has several."""
    chips = found.chips if isinstance(found := load_any(path), LinkedBinary) else (found,)
    if number is None and len(chips) > 1:
        raise FileError(f"{path} has the programs of {len(chips)} linked chips, and this takes that of one")
    if (number or 0) >= len(chips):
        raise FileError(f"{path} has no chip {number}; its last is {len(chips) - 1}")
    return chips[number or 0]


def _binary(header: dict[str, Any], program: bytes, weights: bytes) -> Binary:
    words = [int.from_bytes(program[i : i + WORD_BYTES], "little") for i in range(0, len(program), WORD_BYTES)]
    code = {"words": words, "weights": weights}
    values = code | {x.name: header[x.name] for x in fields(Binary) if x.name not in code}
    binary: Binary = from_json(Binary, values, {ChipConfig: ChipConfig.from_fields})
    return binary
