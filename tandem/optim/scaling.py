"""Loss scaling, which keeps small gradients from underflowing in fp16."""

from collections.abc import Mapping
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from tandem import functions as F
from tandem.compiler.ir.primitives import require
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.control_flow import cond
from tandem.frontend.dependencies import Watched
from tandem.frontend.state import assign_all, copies
from tandem.frontend.tensor import Tensor, is_tracing
from tandem.functions.arithmetic import widened
from tandem.functions.creation import TensorLike
from tandem.optim.optimizer import Optimizer
from tandem.runtime.pytree import flatten, unflatten


class GradScaler(Watched):
    """Dynamic loss scaling. Its state is in tensors, so all of it runs inside a compiled step."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        require(not is_tracing(), "a scaler is made once, so make it outside the compiled function")
        numbers = all(isinstance(x, Real) for x in (init_scale, growth_factor, backoff_factor, growth_interval))
        valid = numbers and init_scale > 0 and growth_factor > 1 > backoff_factor > 0 and growth_interval >= 1
        require(valid, "a scaler needs init_scale > 0, growth_factor > 1 > backoff_factor > 0 and growth_interval >= 1")
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval
        self._scale = Tensor.holding(np.array(init_scale, np.float32), None)
        self._good_steps = Tensor.holding(np.zeros((), np.int32), None)

    def get_scale(self) -> Tensor:
        return self._scale.copy()

    def scale(self, loss: TensorLike) -> Tensor:
        return widened(loss)[0] * self._scale

    @implicit_jit
    def step(self, optimizer: Optimizer, gradients: Any) -> Tensor:
        """Unscales the gradients, steps the optimizer if all are finite, and updates the scale.

        It returns whether they were.
        """
        leaves, structure = flatten(gradients, lambda leaf: leaf is not None)
        unscaled = [widened(x)[0] * (1 / self._scale) for x in leaves.values()]
        finite = reduce(F.logical_and, (F.all(F.isfinite(x)) for x in unscaled), F.asarray(True))
        cond(finite, lambda: optimizer.step(unflatten(structure, unscaled)), lambda: None)
        grows, larger = self._good_steps + 1 >= self._interval, self._scale * self._growth
        kept = F.where(grows & F.isfinite(larger), larger, self._scale)
        self._scale.assign(F.where(finite, kept, self._scale * self._backoff))
        self._good_steps.assign(F.where(finite & ~grows, self._good_steps + 1, 0))
        return finite

    def state_dict(self) -> dict[str, Any]:
        return copies({"scale": self._scale, "_growth_tracker": self._good_steps})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Loads the scale and its count.

        The three settings in PyTorch's state are ignored, and stay the constructor's.
        """
        tensors = {"scale": self._scale, "_growth_tracker": self._good_steps}
        assign_all(tensors, {name: value for name, value in saved.items() if name in tensors}, "a scaler's state")
