"""The chip backend's own IR: instructions with symbolic numbers and tiles for operands, in structured loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tandem.compiler.ir.symbolic import Dim, Expr, Size, Symbol, bounds, substitute
from tandem.compiler.ir.unbacked import Unbacked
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
    copies: int = 1
    """In banks that follow each other. A use picks one by its offset."""
    lent: bool = False
    """Whether it holds nothing of value while any tile does that the array never touches."""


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
    repeats: bool = False
    """Whether it runs for as long as that holds."""


@dataclass(frozen=True, eq=False)
class Routine:
    """Code that runs where it is invoked, not where it stands."""

    body: Sequence[Statement]


@dataclass(frozen=True)
class Invoke:
    routine: Routine
    resumes: bool = False
    """Whether it goes on from its last `Pause`."""


@dataclass(frozen=True)
class Pause:
    """Leaves a routine for now."""


@dataclass(frozen=True)
class Pipeline:
    """Nested loops over tiles, whose body has two phases. `front` reads nothing that `back` writes."""

    ranges: Sequence[Range]
    front: Sequence[Statement]
    back: Sequence[Statement]
    singles: Set[Tile] = frozenset()
    """Tiles that need no twin."""


Statement: TypeAlias = Op | Let | Loop | When | Routine | Invoke | Pause | Pipeline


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


def shifted(body: Sequence[Statement], offsets: Mapping[Tile, Size]) -> list[Statement]:
    """With the uses of some tiles further on."""

    def changed(op: Op) -> Op:
        moved = {
            name: replace(x, offset=x.offset + offsets[x.tile]) for name, x in op.uses.items() if x.tile in offsets
        }
        return replace(op, fields={**op.fields, **moved})

    return map_ops(body, changed)


def substituted(body: Sequence[Statement], values: Mapping[Symbol, Size]) -> list[Statement]:
    """In all that is read. What a statement sets stays."""

    def changed(x: Any) -> Any:
        match x:
            case Op(opcode, fields, sticky):
                return Op(opcode, changed(fields), changed(sticky))
            case Mapping():
                return {name: changed(value) for name, value in x.items()}
            case Use():
                return replace(x, offset=changed(x.offset))
            case Scalar(word):
                return Scalar(changed(word))
            case Let(variable, value):
                return Let(variable, changed(value))
            case When(positive, inner):
                return When(changed(positive), substituted(inner, values), x.repeats)
            case Loop(loop, inner):
                return Loop(
                    replace(loop, total=changed(loop.total), step=changed(loop.step)), substituted(inner, values)
                )
        return substitute(x, values) if isinstance(x, Expr) else x

    return list(map(changed, body))


def latched(variables: Iterable[Size | None], name: str = "previous") -> tuple[dict[Symbol, Size], list[Let]]:
    """A copy of each that is a variable, and the statements that take them."""
    chosen = (x for x in variables if isinstance(x, Symbol) and not isinstance(x, Dim | Unbacked))
    copies = {x: Variable(f"{name}_{x.name}", min=x.min, max=x.max) for x in chosen}
    return {**copies}, [Let(copy, x) for x, copy in copies.items()]
