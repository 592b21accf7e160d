"""Vector expressions, from which instructions are emitted. They are hash-consed, and constants are folded."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Flag
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tandem.backends.chip.codegen.ir import Scalar, SramTile
from tandem.isa import arithmetic
from tandem.isa.encoding import Format, Lane

SIGN = -(2**31)


class BroadcastKind(Flag):
    """The axes of a tile that a value varies along. A value that does not vary along both is stored as a vector."""

    NONE = 0
    ROWS = 1
    COLUMNS = 2
    BOTH = 3


@dataclass(frozen=True)
class SramValue:
    """A value that is in the scratchpad."""

    tile: SramTile
    kind: BroadcastKind

    @property
    def format(self) -> Format:
        return self.tile.format


@dataclass(frozen=True, eq=False)
class VectorOp:
    """A lane function of other expressions, which has not been given a tile yet."""

    function: Lane
    operands: tuple[VectorExpr, ...]
    kind: BroadcastKind
    format: Format


VectorExpr: TypeAlias = Scalar | SramValue | VectorOp

_interned: WeakValueDictionary[tuple[object, ...], VectorOp] = WeakValueDictionary()


def vector_op(
    function: Lane, operands: tuple[VectorExpr, ...], kind: BroadcastKind, format: Format = Format.W32
) -> VectorOp:
    return _interned.setdefault((function, operands, kind, format), VectorOp(function, operands, kind, format))


def constant(number: float) -> Scalar:
    """Returns a scalar operand. A Python float becomes a float32, and an int an int32."""
    return Scalar(int(np.array(number, np.float32).view(np.int32)) if isinstance(number, float) else number)


def kind_of(term: VectorExpr) -> BroadcastKind:
    return BroadcastKind.NONE if isinstance(term, Scalar) else term.kind


def _words(term: VectorExpr) -> arithmetic.Words | None:
    known = isinstance(term, Scalar) and isinstance(term.word, int)
    return np.array([term.word]).astype(np.uint32) if known and isinstance(term, Scalar) else None


def real_value(term: VectorExpr) -> float | None:
    """Returns the float that an expression is, if it is a constant."""
    return None if (words := _words(term)) is None else float(words.view(np.float32)[0])


def _scalar(words: arithmetic.Words) -> Scalar:
    return Scalar(int(words.view(np.int32)[0]))


def op(function: Lane, *given: VectorExpr | float) -> VectorExpr:
    """Applies a lane function, folding constants and identities."""
    operands = [constant(x) if isinstance(x, int | float) else x for x in given]
    known = [words for x in operands if (words := _words(x)) is not None]
    if len(known) == len(operands):
        return _scalar(arithmetic.lane(function, *known))
    if function is Lane.SELECT and (condition := _words(operands[2])) is not None:
        return operands[0] if condition[0] else operands[1]
    if (function, operands[-1]) in ((Lane.FMUL, constant(1.0)), (Lane.IMUL, Scalar(1)), (Lane.IADD, Scalar(0))):
        return operands[0]
    if len(operands) == 3:  # The third operand has no format field.
        operands[2] = shaped(operands[2], kind_of(operands[2]), Format.W32)
    kind = BroadcastKind.NONE
    for operand in operands:
        kind |= kind_of(operand)
    return vector_op(function, tuple(operands), kind)


def shaped(term: VectorExpr, kind: BroadcastKind, format: Format) -> VectorExpr:
    """Broadcasts an expression along more axes and converts its format, within its last instruction where possible."""
    if isinstance(term, Scalar) and not kind:
        if (words := _words(term)) is not None:
            return _scalar(arithmetic.widen(arithmetic.narrow(words, format), format))
        return term if format is Format.W32 else vector_op(Lane.MOVE, (term,), kind, format)
    if not isinstance(term, Scalar) and (term.kind, term.format) == (kind, format):
        return term
    if isinstance(term, VectorOp) and term.format is Format.W32 and term.function is not Lane.IOTA:
        return vector_op(term.function, term.operands, kind, format)
    return vector_op(Lane.MOVE, (term,), kind, format)


def where(condition: VectorExpr, x: VectorExpr | float, y: VectorExpr | float) -> VectorExpr:
    return op(Lane.SELECT, x, y, condition)


def magnitude(x: VectorExpr) -> VectorExpr:
    return op(Lane.AND, x, ~SIGN)


def with_sign(size: VectorExpr, x: VectorExpr) -> VectorExpr:
    return op(Lane.COPYSIGN, size, x)
