"""Batch, layer and root-mean-square normalisation."""

from collections.abc import Sequence

import numpy as np

from tandem import functions as F
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import maximum, product, vmin
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.creation import TensorLike, as_shape
from tandem.nn import init
from tandem.nn.layers import as_operand
from tandem.nn.module import Buffer, Module

__all__ = ["BatchNorm1d", "BatchNorm2d", "LayerNorm", "RMSNorm"]


@implicit_jit
def batch_norm(
    x: TensorLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: TensorLike = None,
    bias: TensorLike = None,
    training: bool = False,
    momentum: TensorLike = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Batch norm. Training uses the batch's statistics, and updates the running ones if it has several values."""
    x, dtype = widened(x)
    axes, column = [0, *range(2, x.ndim)], (-1,) + (1,) * (x.ndim - 2)
    if training or running_mean is None or running_var is None:
        count = product(x.raw_shape[axis] for axis in axes)
        require(count != 1, f"batch normalisation needs more than one value a channel to train, not {x.type}")
        mean = F.mean(x, axes)
        variance = F.mean(F.square(x - F.reshape(mean, column)), axes)
        for running, seen in ((running_mean, mean), (running_var, variance * count / maximum(count - 1, 1))):
            if running is not None:
                moved = running + (F.stop_gradient(seen) - running) * momentum
                running.assign(moved if vmin(count) > 1 else F.where(F.asarray(count) > 1, moved, running))
    else:
        mean, variance = running_mean, running_var
    scale = F.rsqrt(variance + eps) * (1 if weight is None else weight)
    y = (x - F.reshape(mean, column)) * F.reshape(scale, column)
    return F.astype(y if bias is None else y + F.reshape(bias, column), dtype)


class BatchNorm1d(Module):
    """Batch norm as a layer. A momentum of None gives every batch so far the same weight."""

    ranks: tuple[int, ...] = (2, 3)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight, self.bias = (init.filled(value, num_features) if affine else None for value in (1, 0))
        starts = np.zeros(num_features, np.float32), np.ones(num_features, np.float32), np.zeros((), np.int64)
        self.running_mean, self.running_var, self.num_batches_tracked = (
            Buffer(start) if track_running_stats else None for start in starts
        )

    def forward(self, x: TensorLike) -> Tensor:
        x, batches = _as_input(x, self.weight), self.num_batches_tracked
        fits = x.ndim in self.ranks and x.raw_shape[1] == self.num_features
        require(fits, f"a {type(self).__name__} of {self.num_features} channels cannot take {x.type}")
        share: TensorLike = self.momentum
        if self.training and batches is not None:
            batches.assign(batches + 1)
            share = 1 / batches if share is None else share
        statistics = self.running_mean, self.running_var
        return batch_norm(x, *statistics, self.weight, self.bias, self.training, share, self.eps)


class BatchNorm2d(BatchNorm1d):
    ranks = (4,)


def _as_input(x: TensorLike, weight: TensorLike) -> Tensor:
    return F.asarray(x) if weight is None else as_operand(x, F.asarray(weight))


def _last_axes(x: Tensor, normalized_shape: int | Sequence[int]) -> range:
    shape = as_shape(normalized_shape)
    require(x.raw_shape[-len(shape) :] == shape, f"a norm over {list(shape)} cannot take {x.type}")
    return range(-len(shape), 0)


def layer_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
) -> Tensor:
    normalized_shape = unwrap(normalized_shape)
    x = _as_input(x, weight)
    return F.layer_norm(x, weight, bias, axis=_last_axes(x, normalized_shape), eps=eps)


def rms_norm(
    x: TensorLike, normalized_shape: int | Sequence[int], weight: TensorLike = None, eps: float | None = None
) -> Tensor:
    """Root-mean-square norm. By default `eps` is the machine epsilon of the type that it computes in."""
    normalized_shape = unwrap(normalized_shape)
    x, dtype = widened(_as_input(x, weight))
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    y = x * F.rsqrt(F.mean(F.square(x), _last_axes(x, normalized_shape), keepdims=True) + eps)
    return F.astype(y if weight is None else y * weight, dtype)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = tuple(map(int, as_shape(normalized_shape))), eps
        self.weight = init.filled(1, *self.normalized_shape) if elementwise_affine else None
        self.bias = init.filled(0, *self.normalized_shape) if elementwise_affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = tuple(map(int, as_shape(normalized_shape))), eps
        self.weight = init.filled(1, *self.normalized_shape) if elementwise_affine else None

    def forward(self, x: TensorLike) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
