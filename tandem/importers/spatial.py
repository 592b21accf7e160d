"""Operators on tensors of [batch, channel, ...] that the layers lack."""

from collections.abc import Sequence

from tandem import functions as F
from tandem.compiler.ir.symbolic import Size, product
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return F.reshape(values, values.raw_shape + (1,) * (x.ndim - 2))


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with the axes kept, in the type of arithmetic."""
    x, _ = widened(x)
    return F.mean(x, axes, keepdims=True), F.var(x, axes, keepdims=True)


def grouped(x: Tensor, groups: Size) -> Tensor:
    return F.reshape(x, (x.raw_shape[0], groups, x.raw_shape[1] // groups * product(x.raw_shape[2:])))


def group_norm(x: Tensor, groups: Size, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide, dtype = widened(x)
    y = F.reshape(F.layer_norm(grouped(wide, groups), eps=eps), x.raw_shape)
    y = y if weight is None else y * per_channel(weight, x)
    return F.astype(y if bias is None else y + per_channel(bias, x), dtype)
