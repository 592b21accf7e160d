"""The chip backend's own IR: instructions with symbolic numbers and tiles for operands, in structured loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tandem.compiler.symbolic import Expr, Size, Symbol, bounds, substitute
from tandem.isa.encoding import Format, Mode, Opcode, Sticky


class TooLarge(Exception):
    """A kernel needs more scratchpad, registers or instruction RAM than the chip has."""


@dataclass(frozen=True, repr=False)
class Variable(Symbol):
    """A scalar register, before it has a number."""


@dataclass(eq=False)
class Tile:
    """A virtual bank, or part of one."""

    format: Format
    bytes: int
    doubled: bool = False
    """Whether it has a twin in the next bank. A use then picks one of the two by its offset."""


@dataclass(frozen=True)
class Use:
    tile: Tile
    mode: Mode = Mode.TILE
    offset: Size = 0


@dataclass(frozen=True)
class Scalar:
    """A vector operand that is one 32-bit word, from a register."""

    word: Size


@dataclass(frozen=True)
class Op:
    """An instruction for a unit. A field is a `Use`, a `Scalar`, a size, a flag or a member of an enumeration."""

    opcode: Opcode
    fields: Mapping[str, Any]
    sticky: Mapping[Sticky, Size] = field(default_factory=dict)

    @property
    def uses(self) -> dict[str, Use]:
        return {name: value for name, value in self.fields.items() if isinstance(value, Use)}

    @property
    def reads(self) -> list[Tile]:
        """A tile appears once for each turn that it takes at its bank's read port."""
        written = {Opcode.LOAD: "tile", Opcode.VECTOR: "to", Opcode.TRANSPOSE: "to"}.get(self.opcode)
        return [use.tile for name, use in self.uses.items() if name != written]


@dataclass(frozen=True)
class Let:
    variable: Symbol
    value: Size


@dataclass(frozen=True)
class Range:
    """`index` runs from 0 to `total` by `step`, and `tail` is how much of a step is left."""

    index: Symbol
    tail: Variable | None
    total: Size
    step: Size


@dataclass(frozen=True)
class Loop:
    range: Range
    body: Sequence[Statement]


@dataclass(frozen=True)
class When:
    positive: Size
    body: Sequence[Statement]


@dataclass(frozen=True, eq=False)
class Routine:
    """Code that runs where it is invoked, not where it stands."""

    body: Sequence[Statement]


@dataclass(frozen=True)
class Invoke:
    routine: Routine


@dataclass(frozen=True)
class Pipeline:
    """Nested loops over tiles, whose body has two phases. `front` reads nothing that `back` writes."""

    ranges: Sequence[Range]
    front: Sequence[Statement]
    back: Sequence[Op]


Statement: TypeAlias = Op | Let | Loop | When | Routine | Invoke | Pipeline


def variable_for(name: str, value: Size) -> Variable:
    low, high = bounds(value)
    return Variable(name, min=low, max=high)


def nest(ranges: Sequence[Range], body: Sequence[Statement]) -> Sequence[Statement]:
    for loop in reversed(ranges):
        body = [Loop(loop, body)]
    return body


def walk(body: Sequence[Statement]) -> Iterator[Op]:
    """The instructions, in the order they are written."""
    for statement in body:
        if isinstance(statement, Op):
            yield statement
        elif isinstance(statement, Loop | When | Routine):
            yield from walk(statement.body)


def map_ops(body: Sequence[Statement], change: Callable[[Op], Op]) -> list[Statement]:
    def changed(statement: Statement) -> Statement:
        if isinstance(statement, Loop | When):
            return replace(statement, body=map_ops(statement.body, change))
        return change(statement) if isinstance(statement, Op) else statement

    return [changed(statement) for statement in body]


def substituted(op: Op, values: Mapping[Symbol, Size]) -> Op:
    def changed(value: Any) -> Any:
        match value:
            case Use():
                return replace(value, offset=substitute(value.offset, values))
            case Scalar(word):
                return Scalar(substitute(word, values))
        return substitute(value, values) if isinstance(value, Expr) else value

    fields = {name: changed(value) for name, value in op.fields.items()}
    return Op(op.opcode, fields, {name: changed(value) for name, value in op.sticky.items()})
