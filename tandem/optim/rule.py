"""The one update rule that every optimizer is a setting of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tandem import functions as F
from tandem.compiler.ir.primitives import require
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened


@dataclass(frozen=True)
class Rule:
    """An update, in which the gradient passes through weight decay, two moving averages and momentum, each optional."""

    weight_decay: float = 0.0
    decoupled: bool = False
    """Whether weight decay is decoupled, as in AdamW: it shrinks the weight, and stays out of the gradient."""
    mean: float | None = None
    """The decay of the gradient's moving average (Adam's beta1), which then replaces the gradient."""
    square: float | None = None
    """The decay of the squared gradient's moving average (Adam's beta2), whose root divides the gradient."""
    eps: float = 0.0
    centered: bool = False
    """Whether the mean serves only to turn the average square into a variance, as in centered RMSprop."""
    peak: bool = False
    """Whether the largest average square so far is used, as in AMSGrad."""
    debiased: bool = False
    """Whether the averages get Adam's bias correction."""
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    maximize: bool = False

    def __post_init__(self) -> None:
        for name in ("weight_decay", "eps", "momentum"):
            require(getattr(self, name) >= 0, f"{name} must not be negative, and is {getattr(self, name)}")
        for share in (self.mean, self.square):
            require(share is None or 0 <= share < 1, f"a beta or an alpha must be in [0, 1), not {share}")
        require(not self.nesterov or (self.momentum > 0 == self.dampening), "nesterov needs momentum, and no dampening")

    @property
    def slots(self) -> list[str]:
        """The names of the state tensors that the rule keeps for each parameter."""
        wanted = self.mean is not None, self.square is not None, self.peak, self.momentum > 0
        return [name for name, used in zip(("mean", "square", "peak", "velocity"), wanted, strict=True) if used]

    def corrections(self, step: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """Returns the bias corrections of the mean and of the square's root, in a step that is counted from 1."""
        mean, square = (-F.expm1(step * math.log(x)) if self.debiased and x else 1.0 for x in (self.mean, self.square))
        return 1 / mean, square**-0.5

    def apply(
        self,
        weight: Tensor,
        gradient: Tensor,
        slots: Mapping[str, Tensor],
        lr: Tensor,
        step: Tensor,
        corrections: tuple[Tensor | float, Tensor | float],
    ) -> None:
        value, _ = widened(weight)
        direction = F.astype(-gradient if self.maximize else gradient, value.dtype)
        if self.weight_decay and self.decoupled:
            value = value - value * (lr * self.weight_decay)
        elif self.weight_decay:
            direction = direction + self.weight_decay * value
        given = direction
        if self.mean is not None:
            mean = slots["mean"].assign(slots["mean"] + (given - slots["mean"]) * (1 - self.mean))
            direction = given if self.centered else mean * corrections[0]
        if self.square is not None:
            square = slots["square"].assign(slots["square"] * self.square + given * given * (1 - self.square))
            square = slots["peak"].assign(F.maximum(slots["peak"], square)) if self.peak else square
            square = square - F.square(slots["mean"]) if self.centered else square
            direction = direction / (F.sqrt(square) * corrections[1] + self.eps)
        if self.momentum:
            push = direction * F.where(step == 1, 1, 1 - self.dampening) if self.dampening else direction
            velocity = slots["velocity"].assign(slots["velocity"] * self.momentum + push)
            direction = direction + self.momentum * velocity if self.nesterov else velocity
        weight.assign(value - lr * direction)
