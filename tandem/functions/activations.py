"""Activations and normalisations. They are ordinary library code, so they cost a backend nothing."""

import math

from tandem.compiler.primitives import require
from tandem.functions import reductions
from tandem.functions.arithmetic import erf, exp, log, maximum, rsqrt, square, tanh, where, widened
from tandem.functions.creation import TensorLike, astype
from tandem.functions.reductions import Axes
from tandem.tensor import Tensor

__all__ = ["gelu", "layer_norm", "log_softmax", "relu", "sigmoid", "softmax"]


def relu(x: TensorLike) -> Tensor:
    return maximum(x, 0)


def sigmoid(x: TensorLike) -> Tensor:
    x, dtype = widened(x)
    return astype(1 / (1 + exp(-x)), dtype)


def gelu(x: TensorLike, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate is 'none' or 'tanh', not {approximate!r}")
    x, dtype = widened(x)
    odd = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate == "tanh" else erf(x * math.sqrt(0.5))
    return astype(x * (0.5 + 0.5 * odd), dtype)


def _below_peak(x: Tensor, axis: Axes) -> Tensor:
    peak = reductions.max(x, axis, keepdims=True)
    return x - where(peak == -math.inf, 0, peak)


def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """A row that is all -inf, as a fully masked one is, gives zeros."""
    x, dtype = widened(x)
    weights = exp(_below_peak(x, axis))
    return astype(weights * (1 / maximum(reductions.sum(weights, axis, keepdims=True), 1)), dtype)


def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    x, dtype = widened(x)
    x = _below_peak(x, axis)
    return astype(x - log(maximum(reductions.sum(exp(x), axis, keepdims=True), 1)), dtype)


def layer_norm(
    x: TensorLike, weight: TensorLike = None, bias: TensorLike = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    x, dtype = widened(x)
    x = x - reductions.mean(x, axis, keepdims=True)
    x = x * rsqrt(reductions.mean(square(x), axis, keepdims=True) + eps)
    x = x if weight is None else x * weight
    return astype(x if bias is None else x + bias, dtype)
