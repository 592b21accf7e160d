"""Shape guards: equalities of sizes that the ranges do not prove, and that are checked when the program is called.

Where a guard determines one dim from the others, `solve` eliminates that dim. A program that is traced again with the
solution has fewer dims and no such guard, since binding its inputs' shapes then makes the check.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tandem.compiler.ir.control import Check
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.symbolic import (
    Dim,
    PositivePart,
    Size,
    Symbol,
    bounds,
    coefficient,
    common_term,
    exact_quotient,
    product,
    substitute,
    symbols,
    terms,
    vmin,
)
from tandem.compiler.ir.unbacked import unbacked

Solution: TypeAlias = dict[Symbol, Size]
"""The size that replaces each dim: an expression in other dims, or the same dim with a narrower range."""


@dataclass(frozen=True)
class ShapeGuard(Check):
    """Ends the run with an error unless a difference of sizes is 0."""

    difference: Size


def shape_guards(effects: Iterable[Node]) -> dict[Node, Size]:
    """The guards that depend on the inputs' shapes alone, each with its difference."""
    return {x: x.op.difference for x in effects if isinstance(x.op, ShapeGuard) and not unbacked(x.op.difference)}


def solve(differences: Iterable[Size], dims: Sequence[Dim], declared: Container[str]) -> Solution:
    """Solves as many of the equations `difference == 0` as it can. Of two equal dims, the earlier stays.

    The solution keeps each dim whose name is in `declared` within its range. The others' ranges are only defaults.
    """
    solution: Solution = {}
    order = {dim.name: i for i, dim in enumerate(dims)}
    for difference in differences:
        if isinstance(difference := substitute(difference, solution), int):
            continue
        unknowns = [dim for dim in symbols(difference) if isinstance(dim, Dim) and dim.name in order]
        unknowns.sort(key=lambda dim: (dim.name in declared, dim.max, -order[dim.name]))
        step = next(_solutions(_reduced(difference), unknowns, declared), {})
        solution = step | {dim: substitute(size, step) for dim, size in solution.items()}
    return {dim: solution[dim] for dim in dims if dim in solution}


def guess(differences: Iterable[Size], dims: Sequence[Dim], declared: Container[str]) -> Solution:
    """Ties a dim on one side of an equation to one on the other, such as b to d in `a * b == c * d`.

    That is more than the equation asks, so it narrows the inputs that a program takes, but it changes no result.
    Dims with the same range are likeliest to be one.
    """
    for difference in differences:
        left, right = (
            {atom for monomial, factor in terms(difference) if factor * sign > 0 for atom in monomial}
            for sign in (1, -1)
        )
        pairs = [(a, b) for a in dims if a in left - right for b in dims if b in right - left]
        for a, b in sorted(pairs, key=lambda pair: pair[0].max != pair[1].max):
            if not (a.name in declared and b.name in declared):
                return solve([a - b], dims, declared)
    return {}


def caps_a_dim(difference: Size) -> bool:
    """Whether a guard fails for every size of one dim past some length, so that the dim's range is too wide."""
    return isinstance(reduced := _reduced(difference), PositivePart) and len(symbols(reduced)) == 1


def _reduced(difference: Size) -> Size:
    """Divides out the factors that are never 0."""
    ((monomial, factor),) = terms(common_term(difference))
    quotient = exact_quotient(difference, product(atom for atom in monomial if vmin(atom) > 0) * factor)
    return difference if quotient is None else quotient


def _solutions(difference: Size, unknowns: Sequence[Dim], declared: Container[str]) -> Iterator[Solution]:
    for dim in unknowns:
        # `max(dim - length, 0) == 0` comes from cutting `dim` rows out of a table of positions.
        if isinstance(difference, PositivePart) and isinstance(length := dim - difference.value, int):
            if dim.name not in declared:
                yield {dim: _narrowed(dim, dim.min, length)}
            continue
        if (sign := coefficient(difference, dim)) not in (1, -1):
            continue
        value = dim - difference * sign
        if dim in symbols(value) or any(factor < 0 for _, factor in terms(value)) or vmin(value) < 0:
            continue
        low, high = bounds(value)
        if dim.name not in declared or dim.min <= low <= high <= dim.max:
            yield {dim: value}
        for other in unknowns:
            if isinstance(offset := value - other, int) and dim.min <= high and low <= dim.max:
                narrow = _narrowed(other, dim.min - offset, dim.max - offset)
                yield {dim: narrow + offset, other: narrow}


def _narrowed(dim: Dim, low: int, high: int) -> Size:
    low, high = max(low, dim.min), min(high, dim.max)
    return low if low == high else replace(dim, min=low, max=high)
