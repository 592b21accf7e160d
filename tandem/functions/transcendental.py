"""The exponential, logarithmic, trigonometric and hyperbolic families, built from a few primitives."""

import functools
import math
from collections.abc import Callable

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import (
    abs,
    copysign,
    elementwise,
    exp,
    fma,
    isinf,
    log,
    maximum,
    minimum,
    promoted,
    relaxed,
    scaled,
    signbit,
    sqrt,
    tanh,
    where,
    widened,
)
from tandem.functions.creation import TensorLike, astype, ones_like
from tandem.functions.custom import with_gradient
from tandem.functions.shapes import broadcast_arrays

__all__ = [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "cos", "cosh", "exp2", "expm1", "log1p", "log2", "log10", "logaddexp", "sin", "sinh", "tan",
]  # fmt: skip

Unary = Callable[[TensorLike], Tensor]


def real(slope: Callable[[Tensor, Tensor], Tensor] | None = None) -> Callable[[Callable[[Tensor], Tensor]], Unary]:
    """Makes a function of float32 or float64 take any tensor. `slope(x, y)` is its derivative, if that is simpler."""

    def decorate(function: Callable[[Tensor], Tensor]) -> Unary:
        @functools.wraps(function)
        def call(x: TensorLike) -> Tensor:
            x, dtype = widened(x)
            y = function(x)
            return astype(with_gradient(y, lambda g, y, x: scaled(g, slope(x, y)), x) if slope else y, dtype)

        return call

    return decorate


def exp2(x: TensorLike) -> Tensor:
    return elementwise(Fn.EXP2, x)


@real(lambda x, y: exp(x))
def expm1(x: Tensor) -> Tensor:
    half = tanh(x * 0.5)
    result = where(abs(x) < 0.5, 2 * half / (1 - half), exp(x) - 1)
    return relaxed(where(abs(x) < 2.0**-60, x, result), result)  # Half of the very least numbers underflows.


def log2(x: TensorLike) -> Tensor:
    return elementwise(Fn.LOG2, x)


def log10(x: TensorLike) -> Tensor:
    return elementwise(Fn.LOG10, x)


def erfc(x: TensorLike) -> Tensor:
    """Computes 1 - erf(x), without the cancellation."""
    return elementwise(Fn.ERFC, x)


@real(lambda x, y: 1 / (1 + x))
def log1p(x: Tensor) -> Tensor:
    """Computes log(1 + x). The quotient puts back what rounding 1 + x lost."""
    rounded = 1 + x
    return where(rounded == 1, x, log(rounded) * where(x < 1, x / (rounded - 1), 1))


def logaddexp(x: TensorLike, y: TensorLike) -> Tensor:
    a, b = broadcast_arrays(*promoted(x, y, real=True))
    (a, dtype), (b, _) = widened(a), widened(b)
    result = where(a == b, a + math.log(2), where(a > b, a, b) + log1p(exp(-abs(a - b))))
    return astype(with_gradient(result, lambda g, y, a, b: (scaled(g, exp(a - y)), scaled(g, exp(b - y))), a, b), dtype)


def hypot(x: TensorLike, y: TensorLike) -> Tensor:
    """Computes √(x² + y²), scaled so that no square overflows or underflows. A whole result is exact."""
    (a, dtype), (b, _) = map(widened, broadcast_arrays(*promoted(x, y, real=True)))
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    step = 2.0 ** (10 if a.dtype == dtypes.float32 else 80)
    scale = where(large > step**5, step**-8, where(large < step**-4, step**10, ones_like(large)))
    large, small = large * scale, small * scale
    root = sqrt(fma(large, large, small * small))
    squared = root * root
    rest = fma(small, small, fma(large, large, -squared)) - fma(root, root, -squared)
    result = where(isinf(a) | isinf(b), math.inf, where(root == 0, root, root + 0.5 * rest / root) / scale)
    return astype(with_gradient(result, lambda g, y, a, b: (scaled(g, a / y), scaled(g, b / y)), a, b), dtype)


def sin(x: TensorLike) -> Tensor:
    return elementwise(Fn.SIN, x)


def cos(x: TensorLike) -> Tensor:
    return elementwise(Fn.COS, x)


@real(lambda x, y: 1 + y * y)
def tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


def atan(x: TensorLike) -> Tensor:
    return elementwise(Fn.ATAN, x)


@real(lambda x, y: 1 / sqrt((1 - x) * (1 + x)))
def asin(x: Tensor) -> Tensor:
    return atan(x / sqrt((1 - x) * (1 + x)))


@real(lambda x, y: -1 / sqrt((1 - x) * (1 + x)))
def acos(x: Tensor) -> Tensor:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def atan2(y: TensorLike, x: TensorLike) -> Tensor:
    a, b = broadcast_arrays(*promoted(y, x, real=True))
    (a, dtype), (b, _) = widened(a), widened(b)
    angle = where(a == 0, where(b == b, 0, b), where(abs(a) == abs(b), math.pi / 4, atan(abs(a / b))))
    angle = copysign(where(signbit(b), math.pi - angle, angle), a)

    def gradients(g: Tensor, _: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return scaled(g, b / (a * a + b * b)), scaled(g, -a / (a * a + b * b))

    return astype(with_gradient(angle, gradients, a, b), dtype)


@real(lambda x, y: cosh(x))
def sinh(x: Tensor) -> Tensor:
    grown, root = expm1(abs(x)), exp(abs(x) * 0.5)
    return copysign(where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), 0.5 * root * root), x)


@real(lambda x, y: sinh(x))
def cosh(x: Tensor) -> Tensor:
    root = exp(abs(x) * 0.5)
    return 0.5 * root * root + 0.5 / (root * root)


_HUGE = 2.0**28
"""From this magnitude on, x² ± 1 rounds to x²."""


@real(lambda x, y: 1 / sqrt(x * x + 1))
def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(where(size < _HUGE, near, log(size) + math.log(2)), x)


@real(lambda x, y: 1 / sqrt((x - 1) * (x + 1)))
def acosh(x: Tensor) -> Tensor:
    return where(x < _HUGE, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)), log(x) + math.log(2))


@real(lambda x, y: 1 / ((1 - x) * (1 + x)))
def atanh(x: Tensor) -> Tensor:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, atan2, asinh, acosh, atanh
