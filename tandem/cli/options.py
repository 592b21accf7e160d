"""Options that several commands take, and their parsing."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from tandem.arrays import read_arrays, seeded_inputs
from tandem.cli.printing import print_arrays
from tandem.compiler.dtypes import Array
from tandem.compiler.signature import Signature
from tandem.errors import ConfigError
from tandem.isa.config import PRESETS
from tandem.model import is_binary, locate

Source = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, hf:OWNER/REPO/FILE, or a .tdm binary.")]
Device = Annotated[str | None, typer.Option(help="numpy, opencl, cuda, sim or rtl. By default the best GPU.")]
Chip = Annotated[str | None, typer.Option(help=f"{', '.join(PRESETS)}, or a TOML file. By default base.")]
Precision = Annotated[str | None, typer.Option(help="Of weights and activations: fp32 (the default), bf16 or fp16.")]
Mode = Annotated[str | None, typer.Option(help="On a GPU: a single kernel, a graph of them, or auto (the default).")]
Dims = Annotated[list[str] | None, typer.Option(metavar="NAME=MIN:MAX", help="The range of a dynamic dimension.")]
Inputs = Annotated[
    Path | None, typer.Option(help="An .npz file with an array for each input. By default, seeded ones.")
]
CycleLimit = Annotated[int | None, typer.Option(min=1, help="Stop the chip after this many cycles.")]
Sizes = Annotated[list[str] | None, typer.Option(metavar="NAME=SIZE", help="A dimension's size in seeded inputs.")]


def uncompiled(source: str, command: str) -> Path:
    if is_binary(path := locate(source)):
        raise ConfigError(f"{path} is a chip binary; {command} needs the model that it was compiled from")
    return path


def parse_ranges(options: list[str] | None) -> dict[str, tuple[int, int] | str]:
    pattern = r"(?:(\d{1,19})(?::(\d{1,19}))?|([^\W\d][^=:]*))"
    matches = _named(options, pattern, "--dim takes NAME=MIN:MAX, such as sequence_length=1:512, or NAME=OTHER")
    return {name: match[4] or (int(match[2]), int(match[3] or match[2])) for name, match in matches.items()}


def given_inputs(path: Path | None, sizes: list[str] | None) -> dict[str, Array] | None:
    if path and sizes:
        raise ConfigError("--size is for seeded inputs; with --input the sizes come from the arrays")
    return read_arrays(path) if path else None


def seeded(signature: Signature, sizes: list[str] | None, limits: Mapping[str, int] | None = None) -> dict[str, Array]:
    matches = _named(sizes, r"(\d{1,19})", "--size takes NAME=SIZE, such as sequence_length=128")
    inputs = seeded_inputs(signature, {name: int(match[2]) for name, match in matches.items()}, limits)
    print_arrays("Seeded inputs", inputs)
    return inputs


def _named(options: list[str] | None, pattern: str, usage: str) -> dict[str, re.Match[str]]:
    matches: dict[str, re.Match[str]] = {}
    for option in options or []:
        if not (match := re.fullmatch(f"(.+)={pattern}", option)):
            raise ConfigError(f"{usage}, not {option!r}")
        if matches.setdefault(match[1], match) is not match:
            raise ConfigError(f"dimension {match[1]!r} is given twice")
    return matches
