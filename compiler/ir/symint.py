"""`SymInt`: a dynamic size as a user's code sees it.

The compiler needs `==` on an `Expr` to be structural, since it keeps sizes in sets and compares shapes by proof. A
user who writes `x.shape[0] == 1` means the values. So a size is wrapped on its way out to the user, and unwrapped where
it enters a public function. Tandem's own code reads `Tensor.raw_shape`, and never holds a `SymInt`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any, NoReturn, TypeVar, cast

from tandem.compiler.ir import symbolic
from tandem.compiler.ir.symbolic import Expr, Size
from tandem.support.context import active_scope

T = TypeVar("T")


def _delegated(name: str) -> Callable[..., Any]:
    """Makes an operator that applies the expression's own."""
    return lambda self, *others: wrap(getattr(self.expr, name)(*map(unwrap, others)))


def _equality(
    by_value: Callable[[Size, Size], bool], by_form: Callable[[Size, Size], bool]
) -> Callable[[SymInt, object], bool]:
    def method(self: SymInt, other: Any) -> Any:
        compare = by_value if active_scope.get() else by_form
        if isinstance(other, Integral):
            return compare(self.expr, int(other))
        other = unwrap(other)
        return compare(self.expr, other) if isinstance(other, Expr) else NotImplemented

    return method


class SymInt:
    """An integer that is not known until the program runs.

    A comparison gives a bool if the ranges settle it. Otherwise it gives a `Question`, which `td.cond` and `td.where`
    take, and which is an error in a Python `if`. Outside a trace no program could answer one, so there `==` says
    whether two sizes are the same expression, as in `dim in (batch, length)`.
    """

    __array_priority__ = 1  # NumPy scalars defer to the reflected operators below.

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__, __radd__ = _delegated("__add__"), _delegated("__radd__")
    __sub__, __rsub__ = _delegated("__sub__"), _delegated("__rsub__")
    __mul__, __rmul__ = _delegated("__mul__"), _delegated("__rmul__")
    __floordiv__, __rfloordiv__ = _delegated("__floordiv__"), _delegated("__rfloordiv__")
    __mod__, __rmod__ = _delegated("__mod__"), _delegated("__rmod__")
    __truediv__, __rtruediv__ = _delegated("__truediv__"), _delegated("__rtruediv__")
    __pow__, __rpow__ = _delegated("__pow__"), _delegated("__rpow__")
    __neg__ = _delegated("__neg__")
    __lt__, __le__ = _delegated("__lt__"), _delegated("__le__")
    __gt__, __ge__ = _delegated("__gt__"), _delegated("__ge__")
    __eq__ = _equality(symbolic.values_equal, operator.eq)
    __ne__ = _equality(symbolic.values_differ, operator.ne)

    def __hash__(self) -> int:
        return hash(self.expr)

    def __bool__(self) -> bool:
        return bool(self.expr)

    def __int__(self) -> NoReturn:
        self.expr.__int__()

    __float__ = __index__ = __int__

    def __repr__(self) -> str:
        return repr(self.expr)


class Dim(SymInt):
    """A dynamic dimension. One compilation serves every size from `min` to `max`, both included."""

    expr: symbolic.Dim

    def __init__(self, name: str, *, min: int = 0, max: int) -> None:
        super().__init__(symbolic.Dim(name, min=min, max=max))

    @property
    def name(self) -> str:
        return self.expr.name

    @property
    def min(self) -> int:
        return self.expr.min

    @property
    def max(self) -> int:
        return self.expr.max


@functools.lru_cache(maxsize=4096)
def _wrapped(expr: Expr) -> SymInt:
    """Equal sizes share one wrapper, so a guard, which compares by identity, holds for either."""
    return Dim(expr.name, min=expr.min, max=expr.max) if type(expr) is symbolic.Dim else SymInt(expr)


def wrap(value: Any) -> Any:
    """Returns a value for the user, with a `SymInt` for each expression, also inside tuples and lists."""
    if isinstance(value, Expr):
        return _wrapped(value)
    if type(value) is tuple or type(value) is list:
        return type(value)(x if type(x) is int else wrap(x) for x in value)
    return value


def unwrap(value: T) -> T:
    """Returns a user's value with an expression for each `SymInt`, also inside tuples, lists and slices."""
    x: Any = value
    if isinstance(x, SymInt):
        x = x.expr
    elif type(x) in (tuple, list):
        x = type(x)(map(unwrap, x))
    elif isinstance(x, slice):
        x = slice(unwrap(x.start), unwrap(x.stop), unwrap(x.step))
    return cast(T, x)


def with_symints(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a user's function, so that Tandem can pass it expressions and get expressions back."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return unwrap(function(*wrap(args), **{name: wrap(value) for name, value in kwargs.items()}))

    return call
