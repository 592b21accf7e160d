"""The chip backend's IR: instructions with symbolic sizes and scratchpad tiles for operands, in structured loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tandem.compiler.ir.symbolic import Dim, Expr, Size, Symbol, bounds, substitute
from tandem.compiler.ir.unbacked import Unbacked
from tandem.isa.encoding import Format, Mode, Opcode, Sticky

PITCHES = {"to": Sticky.TO_PITCH, "a": Sticky.A_PITCH, "b": Sticky.B_PITCH, "c": Sticky.C_PITCH}
"""Each tile operand takes its row pitch from one of these sticky registers."""


class TooLarge(Exception):
    """A kernel needs more scratchpad, registers or instruction RAM than the chip has."""


@dataclass(frozen=True, repr=False)
class Variable(Symbol):
    """A virtual scalar register."""


@dataclass(eq=False)
class SramTile:
    """A buffer in the scratchpad, before `banks.allocate` gives it an address. It fills at most one bank."""

    format: Format
    bytes: int
    copies: int = 1
    """A multi-buffered tile has this many copies, in consecutive banks. A use picks one by its offset."""
    reusable: bool = False
    """Whether the epilogue may reuse its bank: it is dead whenever a tile that the array never touches is live."""


@dataclass(frozen=True)
class Use:
    """A reference to a tile as an operand, with a broadcast mode and an offset in bytes."""

    tile: SramTile
    mode: Mode = Mode.TILE
    offset: Size = 0
    format: Format | None = None
    """The format of the elements there, if it is not the tile's."""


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
    def reads(self) -> list[SramTile]:
        """Lists a tile once for each read that it takes at its bank's port."""
        overwrites = self.opcode in (Opcode.VECTOR, Opcode.TRANSPOSE, Opcode.LOOKUP)
        written = "tile" if self.opcode is Opcode.LOAD else "to" if overwrites else None
        return [use.tile for name, use in self.uses.items() if name != written]


@dataclass(frozen=True)
class Let:
    """An assignment to a scalar register."""

    variable: Symbol
    value: Size


@dataclass(frozen=True)
class LoopRange:
    """A loop's bounds: `index` runs from 0 to `total` by `step`, and `tail` is the length of the current step."""

    index: Symbol
    tail: Variable | None
    total: Size
    step: Size


@dataclass(frozen=True)
class ForLoop:
    range: LoopRange
    body: Sequence[Statement]


@dataclass(frozen=True)
class When:
    """A conditional, whose body runs if the size is positive."""

    positive: Size
    body: Sequence[Statement]
    repeats: bool = False
    """If set, this is a while loop."""


@dataclass(frozen=True, eq=False)
class Coroutine:
    """Code that runs where it is invoked, not where it stands, and that may yield to its caller."""

    body: Sequence[Statement]


@dataclass(frozen=True)
class Invoke:
    """A call of a coroutine."""

    routine: Coroutine
    resumes: bool = False
    """Whether the coroutine resumes after its last `Yield`, instead of starting afresh."""


@dataclass(frozen=True)
class Yield:
    """Suspends a coroutine and returns to its caller."""


@dataclass(frozen=True)
class PipelinedLoop:
    """A loop nest to be software-pipelined. Its body has two phases, and `front` reads nothing that `back` writes."""

    ranges: Sequence[LoopRange]
    front: Sequence[Statement]
    back: Sequence[Statement]
    single_buffered: Set[SramTile] = frozenset()
    """These tiles need no double buffering."""
    preheader: Sequence[Statement] = ()
    """These scalar statements run before the innermost loop. Both phases may read the variables that they set."""
    guard: Size = 1
    """An iteration is skipped unless this is positive."""


Statement: TypeAlias = Op | Let | ForLoop | When | Coroutine | Invoke | Yield | PipelinedLoop


def variable_for(name: str, value: Size) -> Variable:
    low, high = bounds(value)
    return Variable(name, min=low, max=high)


def nest(ranges: Sequence[LoopRange], body: Sequence[Statement]) -> Sequence[Statement]:
    for loop in reversed(ranges):
        body = [ForLoop(loop, body)]
    return body


def walk(body: Sequence[Statement]) -> Iterator[Op]:
    """Yields the instructions in the order in which they are written."""
    for statement in body:
        if isinstance(statement, Op):
            yield statement
        elif isinstance(statement, ForLoop | When | Coroutine):
            yield from walk(statement.body)


def map_ops(body: Sequence[Statement], change: Callable[[Op], Op]) -> list[Statement]:
    def changed(statement: Statement) -> Statement:
        if isinstance(statement, ForLoop | When):
            return replace(statement, body=map_ops(statement.body, change))
        return change(statement) if isinstance(statement, Op) else statement

    return [changed(statement) for statement in body]


def shifted(body: Sequence[Statement], offsets: Mapping[SramTile, Size]) -> list[Statement]:
    """Adds an offset to every use of some tiles."""

    def changed(op: Op) -> Op:
        moved = {
            name: replace(x, offset=x.offset + offsets[x.tile]) for name, x in op.uses.items() if x.tile in offsets
        }
        return replace(op, fields={**op.fields, **moved})

    return map_ops(body, changed)


def substituted(body: Sequence[Statement], values: Mapping[Symbol, Size]) -> list[Statement]:
    """Substitutes values for variables wherever they are read. The targets of assignments stay."""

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
            case ForLoop(loop, inner):
                return ForLoop(
                    replace(loop, total=changed(loop.total), step=changed(loop.step)), substituted(inner, values)
                )
        return substitute(x, values) if isinstance(x, Expr) else x

    return list(map(changed, body))


def latched(variables: Iterable[Size | None], name: str = "previous") -> tuple[dict[Symbol, Size], list[Let]]:
    """Makes a copy of each variable, and returns the copies with the assignments that fill them."""
    chosen = (x for x in variables if isinstance(x, Symbol) and not isinstance(x, Dim | Unbacked))
    copies = {x: Variable(f"{name}_{x.name}", min=x.min, max=x.max) for x in chosen}
    return {**copies}, [Let(copy, x) for x, copy in copies.items()]
