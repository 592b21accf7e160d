"""Unbacked (data-dependent) sizes, which are read from a tensor while a program runs, and their upper bounds."""

from collections.abc import Iterable
from dataclasses import dataclass

from tandem.compiler.ir.symbolic import (
    Atom,
    PositivePart,
    Quotient,
    Size,
    Symbol,
    bounds,
    from_terms,
    positive_part,
    substitute,
    symbols,
    terms,
    total,
    vmax,
    vmin,
)


@dataclass(frozen=True, eq=False, repr=False)
class Unbacked(Symbol):
    """An integer that lies in device memory. Work follows its value, and memory is planned for its `limit`."""

    limit: Size

    @staticmethod
    def up_to(name: str, limit: Size, least: int = 0) -> "Unbacked":
        return Unbacked(name, limit, min=least, max=max(vmax(limit), least))

    @property
    def depth(self) -> int:
        return 1 + max((symbol.depth for symbol in unbacked(self.limit)), default=0)


def only_unbacked(found: Iterable[Symbol]) -> tuple[Unbacked, ...]:
    return tuple(sorted({s for s in found if isinstance(s, Unbacked)}, key=lambda symbol: symbol.name))


def unbacked(*sizes: Size) -> tuple[Unbacked, ...]:
    return only_unbacked(symbols(*sizes))


def upper_bound(size: Size) -> Size:
    """A size without unbacked symbols that is never below this one."""
    while found := unbacked(size):
        symbol = max(found, key=lambda symbol: symbol.depth)
        if (direction := _direction(size, symbol)) is not None:
            size = substitute(size, {symbol: symbol.limit if direction > 0 else symbol.min})
        elif len(terms(size)) > 1:
            return total(upper_bound(from_terms([term])) for term in terms(size))
        else:
            return vmax(size)
    return size


def is_never_negative(size: Size) -> bool:
    return vmin(size) >= 0 or vmax(upper_bound(-size)) <= 0


def clamped(size: Size) -> Size:
    """`max(size, 0)`, simplified by knowing that an unbacked size is within its limit."""
    return size if is_never_negative(size) else positive_part(size)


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
        case PositivePart(value):
            return _direction(value, symbol)
        case Quotient(numerator, denominator):
            steady = vmin(denominator) >= 0 and symbol not in symbols(denominator)
            return _direction(numerator, symbol) if steady else None
    return 1
