"""The textual form of a tile program, which parser.py reads back.

    Program(threads=32)
    n = Dim(min=1, max=300)
    lane = Dimension(extent=32, stride=1)
    p0 = Buffer(float32, GLOBAL)
    tile: int32 < 3
    row: int32 < 4 = Loop(stop=4):
      x: float32[lane] = Load(p0[lane + row*32 + tile*128], valid=[lane + row*32 + tile*128 < n])

As in a graph's text, an operation prints as the call that constructs it, so a new one needs no code here. Dimensions
are declared in the order of their numbers. An integer tile that stands in sizes has its extent after its type, and a
tile with no operation is a scalar that the program is given. A nested block has a label unless it is named `body`.
"""

import keyword
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, get_type_hints

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import Axis, Literal, last_index
from tandem.compiler.ir.symbolic import Expr, Quotient, Size, Symbol, show, symbols
from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Address, Block, Dimension, Less, MatrixInstruction, Op, Program, Tile, Variable

INDENT = "  "
_USUAL: dict[type, dict[str, object]] = {
    Program: {"index_type": dtypes.int32},
    Dimension: {"stride": 0},
    ir.Loop: {"start": 0, "step": 1, "unroll": ir.Unroll.NONE},
}
"""The values that the text leaves out, for fields that have no default."""
_SELF_EVIDENT = (Tile, Address, Less, Literal, Enum, str, np.dtype)
"""The values that need no keyword."""


def format_program(program: Program) -> str:
    return "\n".join(_Printer(program).lines())


@cache
def field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


@cache
def body_fields(kind: Any) -> list[str]:
    return [name for name, hint in field_types(kind).items() if hint == Block]


@cache
def argument_fields(kind: Any) -> list[Field[Any]]:
    """Returns the fields that stand in a record's parentheses. The text gives the others by where the record stands."""
    elsewhere = {"result", "buffers" if kind is Program else "number", *body_fields(kind)}
    return [field for field in fields(kind) if field.name not in elsewhere]


@cache
def defaults(kind: Any) -> dict[str, object]:
    """Returns the values of the arguments that a record's text may leave out, among them any empty mask."""
    masks = {name: () for name, hint in field_types(kind).items() if hint == ir.Mask}
    own = {field.name: field.default for field in argument_fields(kind) if field.default is not MISSING}
    return masks | own | _USUAL.get(kind, {})


class _Printer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._symbols: dict[Symbol, str] = {}
        self._instructions: dict[MatrixInstruction, str] = {}
        self._typed: set[str] = set()
        ops = list(ir.walk(program.body))
        self._results = {op.result.name for op in ops if isinstance(op, ir.Definition)}
        self._tiles = {x.name: x for op in ops for x in op.parts if isinstance(x, Tile)}
        self._taken = {*program.buffers, "max"}
        self._bounded: dict[str, Variable] = {}
        """The variables that a tile's own line declares."""
        variables = {x for op in ops for x in op.parts if isinstance(x, Variable)}
        for op in ops:
            dimensions = ir.dimensions_of(tuple(op.parts), getattr(op, "result", ()))
            variables.update(x.extent for x in dimensions if isinstance(x.extent, Variable))
        for variable in sorted(variables, key=_order):
            self._name(variable)

    def lines(self) -> list[str]:
        body = list(self._block(self._program.body, ""))
        given = [self._target(x) for name, x in sorted(self._tiles.items()) if name not in self._results]
        dimensions = sorted((x for x in self._symbols if isinstance(x, Dimension)), key=lambda x: (x.number, x.name))
        sizes = sorted((x for x in self._symbols if not isinstance(x, Axis)), key=_order)
        variables = [x for x in self._symbols if isinstance(x, Variable) and self._bounded.get(x.name) != x]
        return [
            self._record(self._program),
            *map(self._declaration, (*sizes, *dimensions, *sorted(variables, key=_order))),
            *(f"{name} = {self._record(x)}" for x, name in self._instructions.items()),
            *(f"{name} = {self._record(x)}" for name, x in self._program.buffers.items()),
            *given,
            *body,
        ]

    def _fresh(self, name: str) -> str:
        """A name that is taken, or that cannot stand in an expression, is given an alias."""
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            name = "size"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _name(self, symbol: Symbol) -> str:
        if symbol not in self._symbols:
            is_size = not isinstance(symbol, Axis)
            name = self._fresh(f"{symbol.name}_" if is_size and symbol.name in self._results else symbol.name)
            self._symbols[symbol] = name
            if isinstance(symbol, Variable):
                self._tiles[symbol.tile.name] = symbol.tile
                if (name, symbol.min, symbol.max) == (symbol.tile.name, 0, last_index(symbol.extent)):
                    self._bounded[name] = symbol
            for field in fields(symbol):
                if isinstance(size := getattr(symbol, field.name), Expr):
                    self._size(size)
        return self._symbols[symbol]

    def _size(self, size: Size) -> str:
        for symbol in sorted(symbols(size).difference(self._symbols), key=_order):
            self._name(symbol)
        text = show(size, self._symbols)
        return text[1:-1] if type(size) is Quotient else text

    def _declaration(self, symbol: Symbol) -> str:
        name = self._symbols[symbol]
        implied: dict[str, object] = {"name": name}
        if isinstance(symbol, Axis):
            implied["max"] = last_index(symbol.extent, symbol.min)
        if isinstance(symbol, Variable) and symbol.name == symbol.tile.name:
            implied["tile"] = symbol.tile
        return f"{name} = {self._record(symbol, implied)}"

    def _block(self, block: Block, indent: str) -> Iterator[str]:
        for op in block:
            line = f"{self._target(op.result)} = " if isinstance(op, ir.Definition) else ""
            yield f"{indent}{line}{self._record(op)}{':' if op.bodies else ''}"
            yield from self._bodies(op, indent)

    def _bodies(self, op: Op, indent: str) -> Iterator[str]:
        kind: Any = type(op)
        for name in body_fields(kind):
            if (body := getattr(op, name)) and name != "body":
                yield f"{indent}{name}:"
            yield from self._block(body, indent + INDENT)

    def _target(self, tile: Tile) -> str:
        """A tile has its type only where it first appears."""
        if tile.name in self._typed:
            return tile.name
        self._typed.add(tile.name)
        text = f"{tile.name}: {tile.dtype}{self._value(tile.dimensions) if tile.dimensions else ''}"
        return f"{text} < {self._size(self._bounded[tile.name].extent)}" if tile.name in self._bounded else text

    def _record(self, record: Any, implied: dict[str, object] | None = None) -> str:
        kind: Any = type(record)
        arguments, positional = [], True
        omitted = defaults(kind) | (implied or {})
        for position, field in enumerate(argument_fields(kind)):
            value = getattr(record, field.name)
            if field.name in omitted and value == omitted[field.name]:
                positional = False
                continue
            sample = value[0] if isinstance(value, tuple) and value else value
            evident = isinstance(sample, _SELF_EVIDENT) or (position == 0 and field.name == "value")
            positional = positional and evident and field.default is MISSING
            arguments.append(self._value(value) if positional else f"{field.name}={self._value(value)}")
        return f"{kind.__name__}({', '.join(arguments)})"

    def _value(self, value: Any) -> str:
        match value:
            case Expr():
                return self._size(value)
            case tuple():
                return f"[{', '.join(map(self._value, value))}]"
            case Tile() | Enum():
                return value.name
            case Address(buffer, index):
                return f"{buffer}{self._value(index)}"
            case Less(position, limit):
                return f"{self._size(position)} < {self._size(limit)}"
            case Literal():
                return _literal(value)
            case MatrixInstruction():
                if value not in self._instructions:
                    self._instructions[value] = self._fresh(value.kind)
                return self._instructions[value]
            case np.dtype() | np.integer():
                return str(value)
        return self._record(value) if is_dataclass(value) else repr(value)


def _order(symbol: Symbol) -> tuple[str, int, int]:
    return symbol.name, symbol.max, symbol.min


def _literal(literal: Literal) -> str:
    """Returns a number as its shortest digits, or as its bytes if digits would lose a bit, as of a NaN's payload."""
    text = str(literal.value[()])
    if literal.dtype in dtypes.FLOATS and np.array(float(text), literal.dtype).tobytes() != literal.bits:
        return repr(literal.bits)
    return text
