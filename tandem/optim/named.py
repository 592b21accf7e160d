"""SGD, Adam, AdamW and RMSprop, each as a setting of `Rule`."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from tandem.optim.optimizer import Optimizer
from tandem.optim.rule import Rule


def _picked(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in ("weight_decay", "maximize", *names)}


class SGD(Optimizer):
    slot_names: ClassVar = {"velocity": "momentum_buffer"}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, **own})

    def rule(self, settings: Mapping[str, Any]) -> Rule:
        return Rule(**_picked(settings, "momentum", "dampening", "nesterov"))


class Adam(Optimizer):
    slot_names: ClassVar = {"mean": "exp_avg", "square": "exp_avg_sq", "peak": "max_exp_avg_sq"}
    decoupled, default_decay = False, 0.0

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        own = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "decoupled_weight_decay": self.decoupled}
        weight_decay = self.default_decay if weight_decay is None else weight_decay
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, **own})

    def rule(self, settings: Mapping[str, Any]) -> Rule:
        (mean, square), peak, decoupled = (settings[name] for name in ("betas", "amsgrad", "decoupled_weight_decay"))
        return Rule(**_picked(settings, "eps"), mean=mean, square=square, peak=peak, debiased=True, decoupled=decoupled)


class AdamW(Adam):
    decoupled, default_decay = True, 1e-2


class RMSprop(Optimizer):
    slot_names: ClassVar = {"mean": "grad_avg", "square": "square_avg", "velocity": "momentum_buffer"}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        own = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, **own})

    def rule(self, settings: Mapping[str, Any]) -> Rule:
        alpha, shared = settings["alpha"], _picked(settings, "eps", "momentum", "centered")
        return Rule(**shared, square=alpha, mean=alpha if settings["centered"] else None)
