"""The instruction decoder, which is generated from the layouts of the ISA."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Mux, Shape
from amaranth.lib import data

from tandem.isa import encoding
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import LAYOUTS, Choice, Mode, Opcode
from tandem.rtl.gateware.datapath import one_hot_mux
from tandem.rtl.gateware.logic import Value, among, choose, fit, log2, wire
from tandem.rtl.gateware.pipeline import delay

_NUMBERS = {
    **dict.fromkeys(("a", "total", "address", "depth"), 0),
    **dict.fromkeys(("b", "step", "length", "rows"), 1),
    **dict.fromkeys(("c", "index", "columns"), 2),
    "planes": 5,
    "accumulate": 6,
}
_PLACES = {"to": 3, "tile": 3, "a": 4, "word": 4, "indices": 4, "b": 5, "c": 6}
"""These tables give the operand that each field becomes. No instruction has two fields for one operand."""
SCALAR_OPCODES = tuple(x for x in Opcode if Opcode.ALU <= x <= Opcode.SET)
"""These instructions never reach the dispatcher's output."""


def number_operand(name: str) -> int:
    return _NUMBERS[name]


def place_operand(name: str) -> int:
    return _PLACES[name]


class Fields:
    """`fields["a", "format"]` is that field of whatever instruction the word holds, or 0 if it has none.

    The `opcode` comes `latency` cycles after the word, and fields and the answers of `is_` as many after that.
    """

    def __init__(self, m: Module, word: Value, latency: int = 0) -> None:
        self._m, self._word, self._latency = m, word, latency
        self.opcode = delay(m, word[: encoding.OPCODE_BITS], latency, name="opcode")
        self._decoded: dict[tuple[str, ...], Value] = {}

    def __getitem__(self, key: str | tuple[str, ...]) -> Value:
        if (path := (key,) if isinstance(key, str) else key) not in self._decoded:
            holders = defaultdict(list)
            for opcode, layout in LAYOUTS.items():
                if field := _find(layout, path):
                    holders[field].append(opcode)
            cases = {tuple(opcodes): _bits(self._word, field) for field, opcodes in holders.items()}
            field = choose(self._m, self.opcode, cases)
            self._decoded[path] = delay(self._m, field, self._latency, name="_".join(("field", *path)))
        return self._decoded[path]

    def is_(self, *opcodes: Opcode) -> Value:
        name = f"is_{opcodes[0].name.lower()}"
        return delay(self._m, wire(self._m, among(self.opcode, *opcodes)), self._latency, name=name)

    def legal(self) -> Value:
        views = {opcode: data.View(layout, self._word[: layout.size]) for opcode, layout in LAYOUTS.items()}
        return choose(self._m, self.opcode, {opcode: Cat(_checks(view)).all() for opcode, view in views.items()})


class Source(NamedTuple):
    """A field that names an operand: a register, and an immediate to add to it."""

    offset: int
    kind: str
    """This is a key of `_KINDS`."""


_KINDS = {
    "value": encoding.VALUE,
    "count": encoding.COUNT,
    "register": encoding.REGISTER,
    "place": encoding.WORDS,
}


def sources(opcode: Opcode) -> Iterator[tuple[int, Source]]:
    """Yields the number and the field of each operand of an instruction."""
    for name, field in LAYOUTS[opcode]:
        if field.shape is encoding.VALUE:
            yield _NUMBERS[name], Source(field.offset, "value")
        elif field.shape is encoding.COUNT:
            yield _NUMBERS[name], Source(field.offset, "count")
        elif name == "index":
            yield _NUMBERS[name], Source(field.offset, "register")
        elif "base" in _members(field.shape):
            yield _PLACES[name], Source(field.offset, "place")


def decode_operand(
    m: Module, config: ChipConfig, word: Value, wanted: Mapping[int, Value], stage: Callable[[Value], Value]
) -> tuple[Value, Value]:
    """Returns the register and the immediate of whichever operand is `wanted`: r0 and 0 if the word has no such field.

    `wanted` has a bit for each of some operands' numbers. `stage` may delay the selection, if the word stays.
    """
    opcode, users = word[: encoding.OPCODE_BITS], defaultdict[Source, dict[int, list[Opcode]]](dict)
    for x in Opcode:
        for number, source in sources(x):
            if number in wanted:
                users[source].setdefault(number, []).append(x)
    chosen = {
        source: stage(wire(m, Cat(wanted[number] & among(opcode, *group) for number, group in groups.items()).any()))
        for source, groups in users.items()
    }

    def field(kind: str) -> Value:
        width = Shape.cast(_KINDS[kind]).width
        cases = [(bit, word[x.offset :][:width]) for x, bit in chosen.items() if x.kind == kind]
        return fit(wire(m, one_hot_mux(*cases)), width)

    value, count, place = (data.View(_KINDS[kind], field(kind)) for kind in ("value", "count", "place"))
    counted = Mux(count.in_register, count.number[: encoding.REGISTER.width], 0)
    start, byte = place.line.shift_left(log2(config.line_bytes)), log2(config.bank_bytes)
    start = Cat(fit(start, byte), place.bank + start[byte:])
    vector, fields = LAYOUTS[Opcode.VECTOR], data.View(LAYOUTS[Opcode.VECTOR], word[: LAYOUTS[Opcode.VECTOR].size])
    scalars = [
        wanted[_PLACES[name]] & (opcode == Opcode.VECTOR) & (fields[name].mode.code == Mode.SCALAR)
        for name, _ in vector
        if "mode" in _members(vector[name].shape) and _PLACES[name] in wanted
    ]
    is_scalar = stage(wire(m, Cat(scalars).any()))
    immediate = value.immediate | Mux(count.in_register, 0, count.number) | Mux(is_scalar, 0, start)
    return wire(m, value.register | counted | field("register") | place.base), wire(m, immediate[:32])


def _members(shape: Any) -> Any:
    return {} if isinstance(shape, Shape) else shape.members


def _find(shape: Any, path: tuple[str, ...], offset: int = 0) -> tuple[int, int, bool] | None:
    """Returns the offset, the width and the signedness of a field of a layout, if it has one."""
    if not path:
        return offset, Shape.cast(shape).width, Shape.cast(shape).signed
    if path[0] not in _members(shape):
        return None
    return _find(shape[path[0]].shape, path[1:], offset + shape[path[0]].offset)


def _bits(word: Value, field: tuple[int, int, bool]) -> Value:
    offset, width, is_signed = field
    return word[offset:][:width].as_signed() if is_signed else word[offset:][:width]


def _checks(view: Value) -> Iterator[Value]:
    for name, shape in _members(view.shape()).items():
        if not isinstance(shape, Choice):
            yield from _checks(view[name])
        elif shape.choices is not Opcode:
            yield among(view[name].code, *shape.choices)
