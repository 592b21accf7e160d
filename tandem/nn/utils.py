"""Gradient clipping."""

import math
from typing import Any

from tandem import functions as F
from tandem.compiler.ir.primitives import require
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.tensor import Parameter, Tensor
from tandem.functions.arithmetic import widened
from tandem.runtime.pytree import flatten


def _tensors(gradients: Any) -> list[Tensor]:
    leaves = list(flatten(gradients, lambda leaf: leaf is not None)[0].values())
    valid = all(isinstance(x, Tensor) and not isinstance(x, Parameter) for x in leaves)
    require(valid, "clipping takes the gradients that td.grad gave, and not the parameters")
    return list(dict.fromkeys(leaves))


@implicit_jit
def clip_grad_norm_(gradients: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients in place so that their joint norm is at most `max_norm`, and returns the old norm."""
    tensors = _tensors(gradients)
    sizes = [F.abs(widened(x)[0]) for x in tensors] or [F.zeros(())]
    if float(norm_type) == math.inf:
        norm = F.max(F.stack(map(F.max, sizes)))
    else:
        norm = F.sum(F.stack(F.sum(x**norm_type) for x in sizes)) ** (1 / norm_type)
    scale = F.minimum(max_norm / (norm + 1e-6), 1)
    for x in tensors:
        x.assign(x * scale)
    return norm


@implicit_jit
def clip_grad_value_(gradients: Any, clip_value: float) -> None:
    for x in _tensors(gradients):
        x.assign(F.clip(x, -clip_value, clip_value))
