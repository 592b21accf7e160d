"""Whole programs as text: the assembler, and the disassembler whose output it reads back to the same binary."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from tandem.errors import AssemblyError, TandemError
from tandem.isa.binary import FIRST_DIM_REGISTER, Binary, Buffer, Dimension, Request, Section, load_chip
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import WORD_BYTES, decode
from tandem.isa.syntax import parse_instruction, show_instruction

_STRING = r'"(?:[^"\\]|\\.)*"'
_LINE = re.compile(rf'\s*(?:([A-Za-z_]\w*):)?\s*((?:{_STRING}|[^;"])*)(?:;.*)?')
_DIRECTIVES = {
    "chip": ("PRESET or FIELD=VALUE ...", r"(.+)"),
    "dim": ('REGISTER "NAME" LEAST GREATEST', rf"r(\d+)\s+({_STRING})\s+(\d+)\s+(\d+)"),
    "input": (
        '"NAME" DTYPE [SIZE, ...] at OFFSET, and perhaps `scale SCALE zero CODE`',
        rf"({_STRING})\s+(\w+)\s*\[(.*)\]\s*at\s+(.+?)(?:\s+scale\s+(\d[\d.e+-]*)\s+zero\s+(-?\d{{1,10}}))?",
    ),
    "workspace": ("BYTES", r"(.+)"),
    "note": ('"TEXT"', rf"({_STRING})"),
    "section": (
        "KIND [SIZE, ...], and perhaps `inert` and `of CASCADE LAYER`",
        r"(\w+)\s*\[(.*)\]\s*(inert|)\s*(?:of((?:\s+\d{1,9}){2}))?",
    ),
    "data": ("HEXADECIMAL BYTES", r"((?:[0-9a-fA-F]{2}\s*)+)"),
    "data_from": ('"FILE.tdm", and the number of a chip if it has several', rf"({_STRING})\s*(\d{{0,9}})"),
    "word": ("0xNUMBER", rf"0x([0-9a-fA-F]{{1,{2 * WORD_BYTES}}})"),
    "arena": ("BYTES", r"(.+)"),
    "peak": ("BYTES", r"(.+)"),
    "macs": ("COUNT", r"(.+)"),
    "mailbox": ("OFFSET", r"(.+)"),
    "request": ('feed "CHANNEL", receive "CHANNEL" or fail "MESSAGE"', rf"(feed|receive|fail)\s+({_STRING})"),
}
_DIRECTIVES["output"] = _DIRECTIVES["item"] = _DIRECTIVES["input"]
_INLINE_DATA = 4096
"""Weights of more bytes than this are not printed; the text refers to the binary that holds them."""


def assemble(text: str, folder: Path = Path()) -> Binary:
    """Assembles a program in two passes. `.data_from` looks for files in `folder`."""
    assembly = _Assembly(folder)
    for step in (assembly.read, assembly.encode):
        for number, line in enumerate(text.splitlines(), 1):
            try:
                step(number, line)
            except (TandemError, json.JSONDecodeError) as error:
                raise AssemblyError(f"line {number}: {error}") from error
    if not assembly.words:
        raise AssemblyError("there are no instructions")
    lists: dict[str, Any] = {name: tuple(items) for name, items in assembly.lists.items()}
    return Binary(assembly.config, tuple(assembly.words), bytes(assembly.weights), **lists, **assembly.sizes)


class _Assembly:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config, self.configured = ChipConfig(), False
        self.words: list[int] = []
        self.weights = bytearray()
        self.lists: dict[str, Any] = defaultdict(list)
        self.sizes: dict[str, Any] = {}
        self.labels: dict[str, int] = {}
        self.instructions: dict[int, tuple[int, str]] = {}

    def read(self, number: int, line: str) -> None:
        if not (match := _LINE.fullmatch(line)):
            raise AssemblyError("a string is not closed")
        label, statement = match[1], match[2].strip()
        if label in self.labels:
            raise AssemblyError(f"label {label!r} is defined twice")
        if label:
            self.labels[label] = len(self.words)
        if statement.startswith("."):
            name, *rest = statement[1:].split(maxsplit=1) or [""]
            if name not in _DIRECTIVES:
                raise AssemblyError(f"there is no directive .{name}; there is .{', .'.join(_DIRECTIVES)}")
            usage, pattern = _DIRECTIVES[name]
            if not (match := re.fullmatch(pattern, "".join(rest))):
                raise AssemblyError(f"expected .{name} {usage}")
            self._directive(name, match.groups())
        elif statement:
            self.instructions[number] = len(self.words), statement
            self.words.append(0)

    def _directive(self, name: str, parts: tuple[str, ...]) -> None:
        match name:
            case "chip" if self.configured and self.words:
                raise AssemblyError("a second .chip; give each chip a file of its own, as `disasm --number` prints it")
            case "chip":
                self.configured = True
                pairs = (item.rpartition("=") for item in parts[0].split())
                self.config = ChipConfig.from_fields({k or "preset": ChipConfig.setting(v) for k, _, v in pairs})
            case "dim":
                if int(parts[0]) != (expected := FIRST_DIM_REGISTER + len(self.lists["dims"])):
                    raise AssemblyError(f"the next dimension arrives in r{expected}")
                self.lists["dims"].append(Dimension(json.loads(parts[1]), int(parts[2]), int(parts[3])))
            case "input" | "output":
                self.lists[f"{name}s"].append(_buffer(*parts))
            case "request":
                self.lists["requests"].append(Request(parts[0], json.loads(parts[1])))
            case "item":
                if not (requests := self.lists["requests"]):
                    raise AssemblyError("an .item belongs to the .request before it, and there is none")
                requests[-1] = replace(requests[-1], buffers=(*requests[-1].buffers, _buffer(*parts)))
            case "peak":
                self.lists["peaks"].append(parts[0])
            case "note":
                self.lists["notes"].append((len(self.words), json.loads(parts[0])))
            case "section":
                shape, part_of = _split_sizes(parts[1]), tuple(map(int, (parts[3] or "").split()))
                self.lists["sections"].append(Section(len(self.words), parts[0], shape, not parts[2], part_of))
            case "data":
                self.weights += bytes.fromhex(parts[0])
            case "data_from":
                number = int(parts[1]) if parts[1] else None
                self.weights += load_chip(self.folder / json.loads(parts[0]), number).weights
            case "word":
                self.words.append(int(parts[0], 16))
            case _:
                self.sizes[name] = parts[0]

    def encode(self, number: int, line: str) -> None:
        if number in self.instructions:
            index, statement = self.instructions[number]
            self.words[index] = parse_instruction(statement, partial(self._distance, index))

    def _distance(self, index: int, label: str) -> int:
        if label not in self.labels:
            raise AssemblyError(f"there is no label {label!r}")
        return self.labels[label] - index


def _buffer(name: str, dtype: str, sizes: str, offset: str, scale: str | None, zero_point: str | None) -> Buffer:
    return Buffer(json.loads(name), dtype, _split_sizes(sizes), offset, float(scale or 0), int(zero_point or 0))


def _declared(directive: str, buffers: Iterable[Buffer]) -> Iterator[str]:
    for x in buffers:
        encoding = f" scale {x.scale!r} zero {x.zero_point}" if x.scale else ""
        yield f".{directive} {json.dumps(x.name)} {x.dtype} [{', '.join(x.shape)}] at {x.offset}{encoding}"


def _split_sizes(text: str) -> tuple[str, ...]:
    """Splits at the commas that are outside parentheses."""
    if not text.strip():
        return ()
    sizes = [""]
    for piece in text.split(","):
        sizes[-1] += piece
        if sizes[-1].count("(") > sizes[-1].count(")"):
            sizes[-1] += ","
        else:
            sizes.append("")
    return tuple(size.strip() for size in sizes if size)


def disassemble(binary: Binary, source: Path | None = None, chip: int | None = None) -> str:
    """Prints a binary as assembly. Given its file, and its chip's number there, large weights become a reference."""
    return "".join(f"{line}\n" for line in (*_header(binary, source, chip), "", *_listing(binary)))


def _header(binary: Binary, source: Path | None, chip: int | None) -> Iterator[str]:
    yield ".chip " + " ".join(f"{name}={json.dumps(value)}" for name, value in asdict(binary.config).items())
    for register, dim in enumerate(binary.dims, FIRST_DIM_REGISTER):
        yield f".dim r{register} {json.dumps(dim.name)} {dim.least} {dim.greatest}"
    yield from (*_declared("input", binary.inputs), *_declared("output", binary.outputs))
    if binary.requests or binary.mailbox != "0":
        yield f".mailbox {binary.mailbox}"
    for request in binary.requests:
        yield from (f".request {request.kind} {json.dumps(request.subject)}", *_declared("item", request.buffers))
    yield from (f".workspace {binary.workspace}", f".arena {binary.arena}", *(f".peak {peak}" for peak in binary.peaks))
    yield f".macs {binary.macs}"
    if source is not None and len(binary.weights) > _INLINE_DATA:
        number = "" if chip is None else f" {chip}"
        yield f".data_from {json.dumps(str(source.resolve()))}{number}  ; {len(binary.weights)} bytes"
    else:
        yield from (f".data {binary.weights[i : i + 32].hex(' ', -4)}" for i in range(0, len(binary.weights), 32))


def _listing(binary: Binary) -> Iterator[str]:
    instructions = [decode(word) for word in binary.words]
    targets = {i + x.target for i, x in enumerate(instructions) if x and hasattr(x, "target")}
    targets &= set(range(len(instructions)))
    notes, sections = dict(binary.notes), {section.word: section for section in binary.sections}

    def name(index: int, distance: int) -> str:
        return f"L{index + distance}" if index + distance in targets else f"{distance:+}"

    for index, (word, instruction) in enumerate(zip(binary.words, instructions, strict=True)):
        if index in notes:
            yield f".note {json.dumps(notes[index])}"
        if section := sections.get(index):
            part_of = " of {} {}".format(*section.part_of) if section.part_of else ""
            yield f".section {section.kind} [{', '.join(section.shape)}]{'' if section.steers else ' inert'}{part_of}"
        exact = instruction is not None and _round_trips(show_instruction(instruction), word)
        text = show_instruction(instruction, partial(name, index)) if instruction and exact else f".word {word:#x}"
        label = f"L{index}:" if index in targets else ""
        yield f"{label:<8}{text}"


def _round_trips(text: str, word: int) -> bool:
    """Tells whether the text assembles to the word, which it does not if ignored fields have bits set."""
    try:
        return parse_instruction(text, int) == word
    except AssemblyError:
        return False
