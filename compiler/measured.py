"""Sizes that are read from a tensor while a program runs, and their bounds in terms of what the host knows."""

from collections.abc import Iterable
from dataclasses import dataclass

from tandem.compiler.symbolic import (
    Atom,
    Excess,
    Quotient,
    Size,
    Symbol,
    bounds,
    excess,
    from_terms,
    highest,
    lowest,
    substitute,
    symbols,
    terms,
    total,
)


@dataclass(frozen=True, eq=False, repr=False)
class Measured(Symbol):
    """An integer that lies in device memory. Work follows its value, and memory is planned for its `limit`."""

    limit: Size

    @staticmethod
    def up_to(name: str, limit: Size, least: int = 0) -> "Measured":
        return Measured(name, limit, min=least, max=max(highest(limit), least))

    @property
    def depth(self) -> int:
        return 1 + max((symbol.depth for symbol in measured(self.limit)), default=0)


def only_measured(found: Iterable[Symbol]) -> tuple[Measured, ...]:
    return tuple(sorted({s for s in found if isinstance(s, Measured)}, key=lambda symbol: symbol.name))


def measured(*sizes: Size) -> tuple[Measured, ...]:
    return only_measured(symbols(*sizes))


def ceiling(size: Size) -> Size:
    """A size with nothing measured in it that is never below this one."""
    while found := measured(size):
        symbol = max(found, key=lambda symbol: symbol.depth)
        if (direction := _direction(size, symbol)) is not None:
            size = substitute(size, {symbol: symbol.limit if direction > 0 else symbol.min})
        elif len(terms(size)) > 1:
            return total(ceiling(from_terms([term])) for term in terms(size))
        else:
            return highest(size)
    return size


def is_never_negative(size: Size) -> bool:
    return lowest(size) >= 0 or highest(ceiling(-size)) <= 0


def clamped(size: Size) -> Size:
    """As `excess`, but it knows that a measured size is within its limit."""
    return size if is_never_negative(size) else excess(size)


def _direction(size: Size, symbol: Symbol) -> int | None:
    """1 if a size that holds the symbol never falls as the symbol rises, and -1 if it never rises."""
    directions: set[int | None] = set()
    for monomial, factor in terms(size):
        for atom in (atom for atom in monomial if symbol in symbols(atom)):
            inner = _atom_direction(atom, symbol)
            plain = len(monomial) == 1 or all(bounds(other)[0] >= 0 for other in monomial)
            directions.add((inner if factor > 0 else -inner) if plain and inner else None)
    return directions.pop() if len(directions) == 1 else None


def _atom_direction(atom: Atom, symbol: Symbol) -> int | None:
    match atom:
        case Excess(value):
            return _direction(value, symbol)
        case Quotient(numerator, denominator):
            steady = lowest(denominator) >= 0 and symbol not in symbols(denominator)
            return _direction(numerator, symbol) if steady else None
    return 1
