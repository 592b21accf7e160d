"""The text of one instruction. Its form follows from its layout: a mnemonic, then the fields in order."""

import re
from collections.abc import Callable
from typing import Any

from tandem.errors import AssemblyError
from tandem.isa import encoding
from tandem.isa.encoding import LAYOUTS, Format, Instruction, Lane, Mode, Opcode, encode, signed32

_NUMBER = r"(?:0x[0-9a-f]+|\d+)"
_VALUE = re.compile(rf"(?:r(\d+))?((?(1)[+-]|-?){_NUMBER})?")
_PLACE = re.compile(r"(\w*)\[b(\d+)(?:\+(\d+))?(?:\+r(\d+))?\](?:\.(row|column))?")


def written_fields(opcode: Opcode, function: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the fields that are always written, in order, and the options, which are named only when set."""
    unused = ["opcode", "function", *("abc"[function.arity :] if isinstance(function, Lane) else "")]
    fields = {name: field.shape for name, field in LAYOUTS[opcode] if name not in unused}
    options = {name: shape for name, shape in fields.items() if shape is encoding.FLAG or shape is encoding.INDICES}
    return {name: shape for name, shape in fields.items() if name not in options}, options


def show_instruction(instruction: Instruction, target: Callable[[int], str] = "{:+}".format) -> str:
    """Prints an instruction. `target` names the destination of a jump, given its distance."""
    function = getattr(instruction, "function", None)
    mnemonic = instruction.opcode.name + (f".{function.name}" if function is not None else "")
    fields, options = written_fields(instruction.opcode, function)
    parts = [
        target(getattr(instruction, name)) if shape is encoding.TARGET else _show(shape, getattr(instruction, name))
        for name, shape in fields.items()
    ]
    for name, shape in options.items():
        value = getattr(instruction, name)
        if shape is encoding.INDICES and value.enabled:
            parts.append(f"{name}={_show(shape, value)}")
        elif shape is encoding.FLAG and value:
            parts.append(name)
    return f"{mnemonic.lower():<18} {', '.join(parts)}".rstrip()


def _show(shape: Any, value: Any) -> str:
    if shape is encoding.REGISTER:
        return f"r{value}"
    if shape is encoding.NUMBER:
        return str(value)
    if shape is encoding.COUNT:
        return f"r{value.number}" if value.in_register else str(value.number)
    if shape is encoding.VALUE:
        if not value.register:
            return f"{value.immediate % 2**32:#x}" if abs(value.immediate) >= 2**29 else str(value.immediate)
        return f"r{value.register}{value.immediate:+}" if value.immediate else f"r{value.register}"
    if shape is encoding.BANK:
        return f"b{value.bank}"
    format, mode = getattr(value, "format", Format.W32), getattr(value, "mode", Mode.TILE)
    if mode is Mode.SCALAR:
        return f"r{value.base}"
    prefix = "" if format is Format.W32 else format.name.lower()
    line, base = f"+{value.line}" if value.line else "", f"+r{value.base}" if value.base else ""
    suffix = "" if mode is Mode.TILE else f".{mode.name.lower()}"
    return f"{prefix}[b{value.bank}{line}{base}]{suffix}"


def parse_instruction(text: str, distance: Callable[[str], int]) -> int:
    """Assembles one instruction. `distance` says how far away a label is."""
    mnemonic, *rest = text.split(maxsplit=1)
    opcode, values = _parse_mnemonic(mnemonic)
    parts = ["".join(part.split()) for part in rest[0].split(",")] if rest else []
    fields, options = written_fields(opcode, values.get("function"))
    if len(parts) < len(fields):
        raise AssemblyError(f"{mnemonic} takes {', '.join(fields)}")
    for (name, shape), part in zip(fields.items(), parts, strict=False):
        if shape is encoding.TARGET:
            values[name] = int(part) if re.fullmatch(r"[+-]\d+", part) else distance(part)
        else:
            values[name] = _parse(shape, part.lower(), name)
    for part in parts[len(fields) :]:
        name, _, place = part.lower().partition("=")
        if name not in options or bool(place) != (options[name] is encoding.INDICES):
            raise AssemblyError(f"unexpected {part!r}: {mnemonic} takes {', '.join([*fields, *options]) or 'nothing'}")
        values[name] = _parse(options[name], place, name) | {"enabled": 1} if place else 1
    return encode(opcode, **values)


def _parse_mnemonic(mnemonic: str) -> tuple[Opcode, dict[str, Any]]:
    name, _, function = mnemonic.upper().partition(".")
    if name not in Opcode.__members__:
        raise AssemblyError(f"there is no instruction {name.lower()!r}")
    layout = dict(LAYOUTS[Opcode[name]])
    choices = layout["function"].shape.choices.__members__ if "function" in layout else {"": None}
    if function not in choices:
        known = ", ".join(f"{name}.{choice}".rstrip(".") for choice in choices).lower()
        raise AssemblyError(f"there is no instruction {mnemonic!r}; there is {known}")
    return Opcode[name], {"function": choices[function]} if function else {}


def _parse(shape: Any, text: str, name: str) -> Any:
    if shape is encoding.BANK:
        if match := re.fullmatch(r"b(\d+)", text):
            return {"bank": int(match[1])}
    elif text and (match := _VALUE.fullmatch(text)):
        register, number = int(match[1] or 0), int(match[2] or "0", 16 if "x" in text else 10)
        if shape is encoding.VALUE:
            return {"register": register, "immediate": signed32(number) if 0 <= number < 2**32 else number}
        if shape is encoding.COUNT and not (match[1] and match[2]) and register < encoding.REGISTERS:
            return {"in_register": bool(match[1]), "number": register or number}
        if shape is encoding.NUMBER and not match[1]:
            return number
        if shape is encoding.REGISTER and not match[2]:
            return register
        if (shape is encoding.OPERAND or shape is encoding.WORD_OPERAND) and not match[2]:
            return {"base": register, "mode": Mode.SCALAR}
    elif (match := _PLACE.fullmatch(text)) and "bank" in getattr(shape, "members", ()):
        place: dict[str, Any] = {"bank": int(match[2]), "line": int(match[3] or 0), "base": int(match[4] or 0)}
        extras = {"format": Format.__members__.get(match[1].upper())} if match[1] else {}
        extras |= {"mode": Mode[match[5].upper()]} if match[5] else {}  # type: ignore[dict-item]
        if all(key in shape.members and value is not None for key, value in extras.items()):
            return place | extras
    raise AssemblyError(f"{text!r} is not valid as {name}")
