"""Operators on tensors of [batch, channel, ...] that the layers lack."""

from collections.abc import Sequence

from tandem import functions as F
from tandem.compiler.ir.symbolic import Size, ceil_div, positive_part
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.reductions import var_mean
from tandem.nn.windows import Windows


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return F.reshape(values, values.raw_shape + (1,) * (x.ndim - 2))


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with the axes kept, in the type of arithmetic."""
    x, _ = widened(x)
    return F.mean(x, axes, keepdims=True), F.var(x, axes, keepdims=True)


def group_moments(x: Tensor, groups: Size) -> tuple[Tensor, Tensor]:
    """Merges each channel's moments, which are as quick to find with the channels last as first, into its group's."""
    (batch, channels), pixels = x.raw_shape[:2], x if x.ndim > 2 else x[..., None]
    of_channels = var_mean(widened(pixels)[0], range(2, pixels.ndim))
    variances, means = (F.reshape(y, (batch, groups, channels // groups)) for y in of_channels)
    mean = F.mean(means, 2)
    return mean, F.mean(variances + F.square(means - mean[..., None]), 2)


def group_norm(x: Tensor, groups: Size, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    (wide, dtype), (batch, channels), (mean, variance) = widened(x), x.raw_shape[:2], group_moments(x, groups)
    centre, scale = (
        F.reshape(F.broadcast_to(y[..., None], (batch, groups, channels // groups)), (batch, channels))
        for y in (mean, F.rsqrt(variance + eps))
    )
    y = (wide - per_channel(centre, x)) * per_channel(scale if weight is None else scale * weight, x)
    return F.astype(y if bias is None else y + per_channel(bias, x), dtype)


def same_padding(size: Size, reach: Size, step: int) -> Size:
    """The padding at both ends together that gives one window of `reach` elements for each `step` of an axis."""
    return positive_part((ceil_div(size, step) - 1) * step + reach - size)


def local_response_norm(x: Tensor, axis: int, reach: tuple[int, int], bias: float, alpha: float, beta: float) -> Tensor:
    """Divides by `(bias + alpha * s) ** beta`, where s sums the squares within `reach` before and after an element."""
    x, dtype = widened(x)
    near = Windows.strided(x.raw_shape[axis], sum(reach) + 1, 1, reach).take(F.square(x), axis, 0)
    return F.astype(x / (bias + alpha * F.sum(near, axis)) ** beta, dtype)
