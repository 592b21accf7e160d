"""The instruction decoder, which is generated from the layouts of the ISA."""

from collections.abc import Iterator
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Shape
from amaranth.lib import data

from tandem.isa import encoding
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import LAYOUTS, Choice, Mode, Opcode
from tandem.rtl.gateware.logic import Value, among, choose, log2, wire

PORTS = 7
"""The register file has this many read ports."""
_NUMBERS = {
    **dict.fromkeys(("a", "total", "address", "depth"), 0),
    **dict.fromkeys(("b", "step", "length", "rows"), 1),
    **dict.fromkeys(("c", "index", "columns"), 2),
    "planes": 5,
    "accumulate": 6,
}
_PLACES = {"to": 3, "tile": 3, "a": 4, "word": 4, "indices": 4, "b": 5, "c": 6}
"""These tables give the read port of each field. No instruction has two fields on one port."""


def number_port(name: str) -> int:
    return _NUMBERS[name]


def place_port(name: str) -> int:
    return _PLACES[name]


class Fields:
    """`fields["a", "format"]` is that field of whatever instruction the word holds, or 0 if it has none."""

    def __init__(self, m: Module, word: Value) -> None:
        self._m, self.opcode = m, word[: encoding.OPCODE_BITS]
        self._views = {opcode: data.View(layout, word[: layout.size]) for opcode, layout in LAYOUTS.items()}

    def __getitem__(self, path: str | tuple[str, ...]) -> Value:
        found = self._views
        for name in (path,) if isinstance(path, str) else path:
            found = {opcode: view[name] for opcode, view in found.items() if name in _members(view.shape())}
        return choose(
            self._m, self.opcode, {opcode: Cat(x) if _members(x.shape()) else x for opcode, x in found.items()}
        )

    def is_(self, *opcodes: Opcode) -> Value:
        return wire(self._m, among(self.opcode, *opcodes))

    def legal(self) -> Value:
        return choose(self._m, self.opcode, {opcode: Cat(_checks(view)).all() for opcode, view in self._views.items()})

    def registers(self, config: ChipConfig) -> list[Value]:
        """Returns the register that each port reads."""
        return [choose(self._m, self.opcode, {key: x[0] for key, x in port.items()}) for port in self._ports(config)]

    def addends(self, config: ChipConfig) -> list[Value]:
        """Returns the immediate that each port adds to its register."""
        return [choose(self._m, self.opcode, {key: x[1] for key, x in port.items()}) for port in self._ports(config)]

    def _ports(self, config: ChipConfig) -> list[dict[Opcode, tuple[Value, Value]]]:
        ports: list[dict[Opcode, tuple[Value, Value]]] = [{} for _ in range(PORTS)]
        for opcode, view in self._views.items():
            for port, register, addend in _operands(view, config):
                assert opcode not in ports[port]
                ports[port][opcode] = register, addend
        return ports


def _members(shape: Any) -> Any:
    return {} if isinstance(shape, Shape) else shape.members


def _checks(view: Value) -> Iterator[Value]:
    for name, shape in _members(view.shape()).items():
        if not isinstance(shape, Choice):
            yield from _checks(view[name])
        elif shape.choices is not Opcode:
            yield among(view[name].code, *shape.choices)


def _operands(view: Value, config: ChipConfig) -> Iterator[tuple[int, Value, Value]]:
    for name, shape in view.shape().members.items():
        field = view[name]
        if shape is encoding.VALUE:
            yield _NUMBERS[name], field.register, field.immediate
        elif shape is encoding.COUNT:
            number = field.number
            register = number[: encoding.REGISTER.width]
            yield _NUMBERS[name], Mux(field.in_register, register, 0), Mux(field.in_register, 0, number)
        elif name == "index":
            yield _NUMBERS[name], field, 0
        elif "base" in _members(shape):
            start = field.bank.shift_left(log2(config.bank_bytes)) + field.line.shift_left(log2(config.line_bytes))
            scalar = field.mode.code == Mode.SCALAR if "mode" in shape.members else 0
            yield _PLACES[name], field.base, Mux(scalar, 0, start)
