"""Decompositions for `torch.compile` that store and save fewer and narrower tensors than PyTorch's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decompositions as standard

from tandem.torch.dropout import native_dropout

_NONE, _MEAN, _SUM = range(3)
aten = torch.ops.aten


def _chosen(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Compares each label with each class. To gather and scatter instead would store a float32 matrix each way."""
    return torch.arange(logits.shape[1], device=logits.device) == labels[:, None]


def _nll_loss(x: torch.Tensor, labels: torch.Tensor, weights: Any, reduction: int, ignored: int) -> Any:
    if x.ndim != 2 or weights is not None:
        return standard.nll_loss_forward(x, labels, weights, reduction, ignored)
    counted = labels != ignored
    aten._assert_async.msg((~counted | (labels >= 0) & (labels < x.shape[1])).all(), "a label is out of range")
    losses = torch.where(counted, -torch.where(_chosen(x, labels), x, 0).sum(1), 0)
    if reduction == _NONE:
        return losses, x.new_zeros(())
    count = counted.sum().to(x.dtype)
    return losses.sum() / count if reduction == _MEAN else losses.sum(), count


def _nll_loss_backward(cotangent: torch.Tensor, x: torch.Tensor, labels: torch.Tensor, *options: Any) -> Any:
    weights, reduction, ignored, count = options
    if x.ndim != 2 or weights is not None:
        return standard.nll_loss_backward(cotangent, x, labels, *options)
    scales = torch.where(labels != ignored, -(cotangent / count if reduction == _MEAN else cotangent), 0)
    return torch.where(_chosen(x, labels), scales[:, None], 0)


def _per_channel(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values[(..., *[None] * (x.ndim - 2))]


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _frozen_batch_norm(x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: float) -> Any:
    """For 16-bit activations this is one multiply-add, with a scale and a shift for each channel."""
    found, *statistics = standard.native_batch_norm(x, weight, bias, mean, variance, False, *options)
    if x.dtype.itemsize == 2:
        scale = torch.rsqrt(_wide(variance) + options[1]) * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        found = (x * _per_channel(scale, x) + _per_channel(shift, x)).to(x.dtype)
    return found, *statistics


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: standard.nop_decomposition,  # The partitioner would save whatever autograd detaches.
    aten.native_dropout.default: native_dropout,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten._log_softmax.default: standard._log_softmax,  # The partitioner then saves its statistics, not its result.
    aten._native_batch_norm_legit_no_training.default: _frozen_batch_norm,
}
