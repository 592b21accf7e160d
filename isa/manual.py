"""The tables of docs/encoding.md, from the layouts. Run `python -m tandem.isa.manual > docs/encoding.md`."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from tandem.isa import encoding
from tandem.isa.encoding import LAYOUTS, Choice

_KINDS = ("VALUE", "COUNT", "WORDS", "ELEMENTS", "OPERAND", "WORD_OPERAND", "INDICES")
_INTRODUCTION = """\
# Encodings

An instruction is a little-endian word of 128 bits. Fields are listed from bit 0 up, each with its width or its kind,
and the bits above them are ignored. [isa.md](isa.md) says what they mean.
`python -m tandem.isa.manual` writes this page from `isa/encoding.py`.
"""


def _kind(shape: Any) -> str:
    if isinstance(shape, Choice):
        return f"{shape.size} ({shape.choices.__name__})"
    if hasattr(shape, "members"):
        return next(name.lower() for name in _KINDS if getattr(encoding, name) is shape)
    return f"{shape.width}{' signed' * shape.signed}"


def _fields(layout: Any) -> str:
    return ", ".join(f"`{name}` {_kind(field.shape)}" for name, field in layout)


def _lines() -> Iterator[str]:
    yield _INTRODUCTION
    yield "| instruction | opcode | bits | fields |\n|---|---|---|---|"
    yield from (f"| {op.name.lower()} | {op.value} | {x.size} | {_fields(x)} |" for op, x in LAYOUTS.items())
    yield "\n| kind | bits | fields |\n|---|---|---|"
    for name in _KINDS:
        yield f"| {name.lower()} | {getattr(encoding, name).size} | {_fields(getattr(encoding, name))} |"
    yield "\n| enumeration | members |\n|---|---|"
    for name, kind in vars(encoding).items():
        if isinstance(kind, type) and issubclass(kind, IntEnum) and kind not in (IntEnum, encoding.Opcode):
            yield f"| {name} | {', '.join(f'{member.name.lower()} {member.value}' for member in kind)} |"


def manual() -> str:
    return "".join(f"{line}\n" for line in _lines())


if __name__ == "__main__":
    print(manual(), end="")
