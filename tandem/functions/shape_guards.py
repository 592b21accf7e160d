"""Shape guards: sizes that must be equal are proved to be so, or else checked as the program runs."""

from collections.abc import Iterable

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import Shape, Slice, Update, require
from tandem.compiler.ir.shape_guards import ShapeGuard
from tandem.compiler.ir.symbolic import Expr, Size, evaluate, minimum, symbols, terms, vmax, vmin
from tandem.compiler.ir.unbacked import is_never_negative, unbacked
from tandem.errors import user_line
from tandem.frontend.scope import current_scope
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import asarray, astype, build, zeros


def may_be_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(vmin(x - y) <= 0 <= vmax(x - y) for x, y in zip(a, b, strict=True))


def guard_equal(a: Size, b: Size, message: str) -> None:
    """Raises `message` in any call where the sizes differ.

    It is raised at once if they can never be equal, or if the equality restricts a single dim that the user declared,
    which was to serve its whole range.
    """
    if (difference := a - b) == 0:
        return
    scope = current_scope()
    require(scope is not None and may_be_equal((a,), (b,)), message)
    assert scope is not None
    if (dims := symbols(difference)) <= (traced := scope.recording.sizes).keys():
        require(len(dims) > 1, f"{message}; {a} and {b} must always be equal")
        require(
            not scope.always_runs or evaluate(difference, traced) == 0, f"{message}; {a} and {b} differ in this call"
        )
    if (key := (ShapeGuard, frozenset((difference, -difference)))) not in scope.memo:
        guard = scope.memo[key] = ShapeGuard(f"{message}; {a} and {b} differ in this call{user_line()}", difference)
        scope.perform(guard, astype(asarray(difference) != 0, dtypes.int32).node)


def common_size(sizes: Iterable[Size], message: str) -> Size:
    """Guards that sizes are equal, and gives the simplest, whatever their order."""
    distinct = set(sizes)
    if len(distinct) == 1:
        return distinct.pop()
    first, *others = sorted(distinct, key=lambda x: (isinstance(x, Expr), len(unbacked(x)), len(terms(x)), str(x)))
    for other in others:
        guard_equal(first, other, message)
    return first


def common_shape(shapes: Iterable[Shape], message: str) -> Shape:
    shapes = list(shapes)
    require(len(set(map(len, shapes))) == 1, message)
    return tuple(common_size(column, message) for column in zip(*shapes, strict=True))


def with_shape(x: Tensor, shape: Shape, message: str) -> Tensor:
    """Guards that a tensor has this shape, and gives it that type.

    A kernel may be scheduled before the guard, so it cuts or pads: no access strays even where the sizes differ.
    """
    if x.raw_shape == shape:
        return x
    require(x.ndim == len(shape), message)
    for axis, (size, wanted) in enumerate(zip(x.raw_shape, shape, strict=True)):
        guard_equal(size, wanted, message)
        if not is_never_negative(wanted - size):
            x = build(Slice(axis, 0, 1, wanted if is_never_negative(size - wanted) else minimum(size, wanted)), x)
    return x if x.raw_shape == shape else build(Update.along(0, x.ndim, 0), zeros(shape, x.dtype), x)
