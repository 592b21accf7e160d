"""Vector work as expressions, before it is instructions. Equal terms are one object, and constants fold."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Flag
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tandem.backends.chip.codegen.ir import Scalar, Tile
from tandem.isa import arithmetic
from tandem.isa.encoding import Format, Lane

SIGN = -(2**31)


class BroadcastKind(Flag):
    """The axes of a tile that a value changes along. One that changes along fewer than both is kept as a vector."""

    NONE = 0
    ROWS = 1
    COLUMNS = 2
    BOTH = 3


@dataclass(frozen=True)
class SramValue:
    """A value that is in the scratchpad."""

    tile: Tile
    spread: BroadcastKind

    @property
    def format(self) -> Format:
        return self.tile.format


@dataclass(frozen=True, eq=False)
class Computed:
    function: Lane
    operands: tuple[Term, ...]
    spread: BroadcastKind
    format: Format


Term: TypeAlias = Scalar | SramValue | Computed

_interned: WeakValueDictionary[tuple[object, ...], Computed] = WeakValueDictionary()


def computed(
    function: Lane, operands: tuple[Term, ...], spread: BroadcastKind, format: Format = Format.W32
) -> Computed:
    return _interned.setdefault((function, operands, spread, format), Computed(function, operands, spread, format))


def constant(number: float) -> Scalar:
    """A Python float is a float32, and an int an int32."""
    return Scalar(int(np.array(number, np.float32).view(np.int32)) if isinstance(number, float) else number)


def spread_of(term: Term) -> BroadcastKind:
    return BroadcastKind.NONE if isinstance(term, Scalar) else term.spread


def _words(term: Term) -> arithmetic.Words | None:
    known = isinstance(term, Scalar) and isinstance(term.word, int)
    return np.array([term.word]).astype(np.uint32) if known and isinstance(term, Scalar) else None


def _scalar(words: arithmetic.Words) -> Scalar:
    return Scalar(int(words.view(np.int32)[0]))


def op(function: Lane, *given: Term | float) -> Term:
    operands = [constant(x) if isinstance(x, int | float) else x for x in given]
    known = [words for x in operands if (words := _words(x)) is not None]
    if len(known) == len(operands):
        return _scalar(arithmetic.lane(function, *known))
    if function is Lane.SELECT and (condition := _words(operands[2])) is not None:
        return operands[0] if condition[0] else operands[1]
    if (function, operands[-1]) in ((Lane.FMUL, constant(1.0)), (Lane.IMUL, Scalar(1)), (Lane.IADD, Scalar(0))):
        return operands[0]
    if len(operands) == 3:  # The third operand has no format field.
        operands[2] = shaped(operands[2], spread_of(operands[2]), Format.W32)
    spread = BroadcastKind.NONE
    for operand in operands:
        spread |= spread_of(operand)
    return computed(function, tuple(operands), spread)


def shaped(term: Term, spread: BroadcastKind, format: Format) -> Term:
    """The term, stretched over more axes and narrowed or widened. Its last instruction does that, where it can."""
    if isinstance(term, Scalar) and not spread:
        if (words := _words(term)) is not None:
            return _scalar(arithmetic.widen(arithmetic.narrow(words, format), format))
        return term if format is Format.W32 else computed(Lane.MOVE, (term,), spread, format)
    if not isinstance(term, Scalar) and (term.spread, term.format) == (spread, format):
        return term
    if isinstance(term, Computed) and term.format is Format.W32 and term.function is not Lane.IOTA:
        return computed(term.function, term.operands, spread, format)
    return computed(Lane.MOVE, (term,), spread, format)


def where(condition: Term, x: Term | float, y: Term | float) -> Term:
    return op(Lane.SELECT, x, y, condition)


def magnitude(x: Term) -> Term:
    return op(Lane.AND, x, ~SIGN)


def with_sign(size: Term, x: Term) -> Term:
    return op(Lane.COPYSIGN, size, x)
