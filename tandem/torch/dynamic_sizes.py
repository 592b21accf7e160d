"""Chooses the sizes that a graph of `torch.compile` is compiled for, from those of the calls so far."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import fx

from tandem.compiler.ir.shape_guards import Solution
from tandem.compiler.ir.symbolic import Dim, Size, Symbol, evaluate, substitute
from tandem.torch.values import Symbols, expression

Values: TypeAlias = Mapping[Any, int]
"""The value that each of SymPy's symbols has in one call."""

_LEAST_BASE = 8
"""A size below this gets the range that this one would."""
_LEAST_TIED = 3
"""So many sizes that have always been equal share one dim, as a key-value cache's lengths do. Two may be chance."""


@dataclass(frozen=True)
class Domain:
    """The calls that one compilation serves."""

    sizes: Symbols
    dims: Mapping[Any, Dim]
    """The symbols that vary freely. The others' sizes follow from these."""
    guards: Sequence[Size] = ()
    """Each of these sizes must be 0."""

    def solved(self, solution: Solution, left: Iterable[Dim], guards: Iterable[Size]) -> "Domain":
        sizes = {symbol: substitute(size, solution) for symbol, size in self.sizes.items()}
        symbols = {dim.name: symbol for symbol, dim in self.dims.items()}
        return replace(self, sizes=sizes, dims={symbols[dim.name]: dim for dim in left}, guards=tuple(guards))

    def violation(self, values: Values) -> str | None:
        """Says what keeps a call from being served, or gives None."""
        point: dict[Symbol, int] = {dim: values[symbol] for symbol, dim in self.dims.items()}
        for dim, value in point.items():
            if not dim.min <= value <= dim.max:
                return f"the size {dim} is {value}, outside its range {dim.min}:{dim.max}"
        for symbol, size in self.sizes.items():
            if evaluate(size, point) != values[symbol]:
                return f"the size {symbol} is {values[symbol]}, and no longer {size}"
        return next((f"{guard} is no longer 0" for guard in self.guards if evaluate(guard, point)), None)


class DynamicSizes:
    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._places: dict[Any, tuple[int, int | None]] = {}
        self._limits: dict[Any, Any] = {}
        for position, node in enumerate(inputs):
            like = node.meta.get("val")
            for axis, size in enumerate(like.shape) if isinstance(like, torch.Tensor) else [(None, like)]:
                if isinstance(size, torch.SymInt) and (symbol := expression(size)).is_Symbol:
                    self._places[symbol] = position, axis
                    self._limits[symbol] = size.node.shape_env.bound_sympy(symbol)
        self._leaders = dict.fromkeys(self._places)
        """For each symbol, the first of those that it has equalled in every call that was compiled for."""

    @property
    def symbols(self) -> Collection[Any]:
        return self._places

    def values(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Returns the value of each symbol in a call."""
        places = self._places.values()
        return tuple([int(arguments[i] if axis is None else arguments[i].shape[axis]) for i, axis in places])

    def around(self, values: Values, room: int) -> Domain:
        """The domain around one call's sizes, in which each may grow to `room` times its value."""
        firsts: dict[Hashable, Any] = {}
        self._leaders = {x: firsts.setdefault((leader, values[x]), x) for x, leader in self._leaders.items()}
        counts = Counter(self._leaders.values())
        owners = {x: leader if counts[leader] >= _LEAST_TIED else x for x, leader in self._leaders.items()}
        sizes = {x: self._ranged(owner, values[x], room) for x, owner in owners.items()}
        return Domain(sizes, {x: size for x, size in sizes.items() if owners[x] == x and isinstance(size, Dim)})

    def _ranged(self, symbol: Any, value: int, room: int) -> Size:
        known = self._limits[symbol]
        low, high = int(max(known.lower, 0)), int(min(known.upper, room * max(value, _LEAST_BASE)))
        return Dim(str(symbol), min=low, max=high) if low <= value <= high and low < high else value
