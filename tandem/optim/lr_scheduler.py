"""Learning-rate schedules. Each is a function of a count that lies on the device, so it steps in a compiled loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tandem import functions as F
from tandem.compiler.ir.primitives import require
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.dependencies import Watched
from tandem.frontend.state import assign_all
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.optim.optimizer import Optimizer


class LRScheduler(Watched, ABC):
    """The base of the schedules. A subclass sets its attributes before calling this constructor, which uses `rate`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.last_epoch = optimizer, Tensor.holding(np.zeros((), np.int32), None)
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._set_rates()

    @abstractmethod
    def rate(self, base: float, step: Tensor) -> TensorLike: ...

    @implicit_jit
    def _set_rates(self) -> None:
        for group, base in zip(self.optimizer.param_groups, self.base_lrs, strict=False):
            group["lr"] = self.rate(base, self.last_epoch)

    @implicit_jit
    def step(self) -> None:
        self.last_epoch.assign(self.last_epoch + 1)
        self._set_rates()

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": int(self.last_epoch), "base_lrs": list(self.base_lrs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the count and the base rates. The current rates come with the optimizer's state."""
        counts = {name: value for name, value in state.items() if name == "last_epoch"}
        rates = list(state.get("base_lrs", self.base_lrs))
        also = [] if rates == self.base_lrs else [(self, "base_lrs", rates)]  # A new list would fail a guard.
        assign_all({"last_epoch": self.last_epoch}, counts, "a schedule's state", also=also)


def _positive(name: str, value: int) -> int:
    require(value > 0, f"{name} must be positive, not {value}")
    return value


class LambdaLR(LRScheduler):
    """Multiplies the base rate by a function of the step count, which it takes as a tensor."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Tensor], TensorLike]) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def rate(self, base: float, step: Tensor) -> TensorLike:
        return base * self.lr_lambda(step)


class StepLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        _positive("step_size", step_size)
        super().__init__(optimizer, lambda step: float(gamma) ** (step // step_size))


class MultiStepLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1) -> None:
        super().__init__(optimizer, lambda step: float(gamma) ** F.sum(step >= np.array(milestones, np.int32)))


class ExponentialLR(StepLR):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class LinearLR(LambdaLR):
    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        slope = (end_factor - start_factor) / _positive("total_iters", total_iters)
        super().__init__(optimizer, lambda step: start_factor + slope * F.minimum(step, total_iters))


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min
        super().__init__(optimizer)

    def rate(self, base: float, step: Tensor) -> TensorLike:
        return self.eta_min + (base - self.eta_min) * F.square(F.cos(step * (math.pi / 2 / self.T_max)))


class SequentialLR(LRScheduler):
    """Switches to the next schedule at each milestone, and starts that from its own step 0."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        require(len(schedulers) == len(milestones) + 1, "there must be one milestone between each two schedules")
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        super().__init__(optimizer)

    def rate(self, base: float, step: Tensor) -> TensorLike:
        rate = self.schedulers[0].rate(base, step)
        for scheduler, start in zip(self.schedulers[1:], self.milestones, strict=True):
            rate = F.where(step >= start, scheduler.rate(base, step - start), rate)
        return rate
