"""Activation functions, softmax and layer normalisation."""

import math
from fractions import Fraction

import numpy as np

from tandem.compiler.composites.softmax import LogSoftmax, Softmax
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import product
from tandem.frontend.tensor import Tensor
from tandem.functions import reductions
from tandem.functions.arithmetic import (
    clip,
    erf,
    exp,
    fma,
    isfinite,
    log,
    maximum,
    relaxed,
    rsqrt,
    scaled,
    square,
    tanh,
    where,
    widened,
)
from tandem.functions.creation import TensorLike, asarray, astype, build
from tandem.functions.custom import stop_gradient, with_gradient
from tandem.functions.reductions import Axes
from tandem.functions.shapes import as_axes, permute_dims, reshape, squeeze
from tandem.functions.transcendental import erfc, expm1, real

__all__ = ["elu", "gelu", "layer_norm", "log_softmax", "logsumexp", "relu", "selu", "sigmoid", "silu", "softmax"]


def relu(x: TensorLike) -> Tensor:
    return with_gradient(maximum(x, 0), lambda cotangent, y, x: where(y > 0, cotangent, 0), asarray(x))


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    x, dtype = widened(x)
    return astype(where(x > 0, x, alpha * expm1(x)), dtype)


def selu(x: TensorLike) -> Tensor:
    x, dtype = widened(x)
    return astype(1.0507009873554805 * elu(x, 1.6732632423543772), dtype)


def silu(x: TensorLike) -> Tensor:
    x, dtype = widened(x)
    return astype(x * sigmoid(x), dtype)


@real(lambda x, y: y * (1 - y))
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


_ROOT_OF_HALF = Fraction("0.70710678118654752440084436210484903928")
_GELU_LINEAR = Fraction("1.59576912160573071175978423973752747390")  # √(8 / π)
_GELU_CUBIC = _GELU_LINEAR * Fraction("0.044715")


def _split(number: Fraction, bits: int) -> tuple[float, float]:
    """Splits a number into a high part, with `bits` bits after the binary point, and the low part that remains."""
    high = Fraction(round(number * 2**bits), 2**bits)
    return float(high), float(number - high)


def _normal_cdf(x: Tensor) -> Tensor:
    """Computes erfc(-x / √2) / 2, correcting for the argument's rounding, which the lower tail magnifies by x²."""
    high, low = _split(-_ROOT_OF_HALF, np.finfo(x.dtype).nmant + 1)
    z = x * high
    lost = fma(x, low, fma(x, high, -z))
    return scaled(erfc(z), 0.5 - scaled(maximum(z, 0), lost))


def _logistic_cdf(x: Tensor) -> Tensor:
    """The tanh approximation of `_normal_cdf`, as the sigmoid of a cubic that is computed with its rounding errors."""
    x, bits = clip(x, -32, 32), np.finfo(x.dtype).nmant
    (a, a_low), (b, b_low) = _split(_GELU_LINEAR, bits - 7), _split(_GELU_CUBIC, bits + 4)  # So `a - slope` is exact.
    squared = x * x
    slope = fma(b, squared, a)
    slope_low = fma(b, squared, a - slope) + b * fma(x, x, -squared) + b_low * squared + a_low
    cubic = x * slope
    lost = fma(x, slope, -cubic) + x * slope_low
    return 1 / (1 + exp(-cubic) * (1 - lost))


def gelu(x: TensorLike, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate is 'none' or 'tanh', not {approximate!r}")
    x, dtype = widened(x)

    def chosen(accurate: Tensor, quick: Tensor) -> Tensor:
        """Chooses a formula. The quick ones cancel in the lower tail, but by less than 16-bit activations resolve."""
        return relaxed(accurate, quick) if dtype == x.dtype else quick

    def odd(x: Tensor) -> Tensor:
        return (
            tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate == "tanh" else erf(x * math.sqrt(0.5))
        )

    def cdf(x: Tensor, rise: Tensor) -> Tensor:
        return chosen(_logistic_cdf(x) if approximate == "tanh" else _normal_cdf(x), 0.5 + 0.5 * rise)

    def gradient(cotangent: Tensor, y: Tensor, x: Tensor) -> Tensor:
        share = cdf(x, rise := odd(x))
        if approximate == "tanh":
            bell = chosen(4 * share * (1 - share), 1 - rise * rise) * (1 + 3 * 0.044715 * (x * x))
        else:
            bell = exp(-0.5 * (x * x))
        return scaled(cotangent, share + x * bell * (2 * math.pi) ** -0.5)

    return astype(with_gradient(x * cdf(x, odd(x)), gradient, x), dtype)


def _normalized(kind: type[Softmax | LogSoftmax], x: TensorLike, axis: Axes) -> Tensor:
    """Applies softmax or log-softmax. The operators work along one axis, so several are first joined into one."""
    x, dtype = widened(x)
    axes = as_axes(axis, x.ndim)
    if len(axes) == 1:
        return astype(build(kind(axes[0]), x), dtype)
    order = [i for i in range(x.ndim) if i not in axes] + sorted(axes)
    moved, kept = permute_dims(x, order), x.ndim - len(axes)
    joined = build(kind(kept), reshape(moved, (*moved.raw_shape[:kept], product(moved.raw_shape[kept:]))))
    return astype(permute_dims(reshape(joined, moved.raw_shape), [order.index(i) for i in range(x.ndim)]), dtype)


def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """Returns `exp(x) / sum(exp(x))` along axes. A row that is all -inf, as a fully masked one is, gives zeros."""
    return _normalized(Softmax, x, axis)


def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    return _normalized(LogSoftmax, x, axis)


def logsumexp(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    x, dtype = widened(x)
    peak = stop_gradient(reductions.max(x, axis, keepdims=True))
    peak = where(isfinite(peak), peak, 0)
    result = log(reductions.sum(exp(x - peak), axis, keepdims=True)) + peak
    return astype(result if keepdims else squeeze(result, as_axes(axis, x.ndim)), dtype)


def layer_norm(
    x: TensorLike, weight: TensorLike = None, bias: TensorLike = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    x, dtype = widened(x)
    x = x - reductions.mean(x, axis, keepdims=True)
    x = x * rsqrt(reductions.mean(square(x), axis, keepdims=True) + eps)
    x = x if weight is None else x * weight
    return astype(x if bias is None else x + bias, dtype)
