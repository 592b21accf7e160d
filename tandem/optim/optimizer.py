"""Optimizer: groups of parameters, their state, and the step that applies a rule to them."""

from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.errors import InputError
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.dependencies import Watched
from tandem.frontend.state import assign_all
from tandem.frontend.tensor import Parameter, Tensor, is_tracing, unsupported_attribute
from tandem.optim.rule import Rule
from tandem.runtime.pytree import flatten
from tandem.support.transactions import STATE_LOCK


class Group(UserDict[str, Any]):
    """A parameter group and its settings. The learning rate is a tensor, so changing it needs no compilation."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        require(float(settings["lr"]) >= 0, f"lr must not be negative, and is {settings['lr']}")
        self.lr, self.step = (Tensor.holding(np.zeros((), dtype), None) for dtype in (np.float32, np.int32))
        super().__init__(settings)

    def __getitem__(self, name: str) -> Any:
        if name != "lr":
            return super().__getitem__(name)
        return self.lr.copy() if is_tracing() else float(str(self.lr.numpy()))  # 0.1, and not 0.10000000149.

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, self.lr.assign(value) if name == "lr" else value)


class Optimizer(Watched, ABC):
    slot_names: ClassVar[Mapping[str, str]] = {}
    """The state-dict key of each of the rule's slots that has another name there."""

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        require(not is_tracing(), "an optimizer is made once, so make it outside the compiled function")
        require(isinstance(params, Iterable) and not isinstance(params, Tensor), "pass a list or model.parameters()")
        self.defaults, listed = dict(defaults), list(params)
        self.param_groups: list[Group] = []
        self.state: dict[Parameter, dict[str, Tensor]] = {}
        require(bool(listed), "the optimizer was given no parameters")
        for group in listed if isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)

    @abstractmethod
    def rule(self, settings: Mapping[str, Any]) -> Rule: ...

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        parameters: list[Any] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        for x in parameters:
            require(isinstance(x, Parameter), f"an optimizer takes nn.Parameter objects, not a {type(x).__name__}")
        require(len({*parameters} - self.state.keys()) == len(parameters), "a parameter is listed twice")
        rule = self.rule(added := Group({**self.defaults, **group, "params": parameters}))
        self.param_groups.append(added)
        for x in parameters:
            self._slots(x, rule)

    def _slots(self, parameter: Parameter, rule: Rule) -> dict[str, Tensor]:
        """Returns a parameter's state tensors by the rule's names. Those that are missing start at zero."""
        state, keys = self.state.setdefault(parameter, {}), {x: self.slot_names.get(x, x) for x in rule.slots}
        for key in (key for key in keys.values() if key not in state):
            zeros = np.zeros(list(map(int, parameter.raw_shape)), dtypes.arithmetic_type(parameter.dtype))
            state[key] = Tensor.holding(zeros, None)
        return {slot: state[key] for slot, key in keys.items()}

    def _parameters(self) -> list[Parameter]:
        return [x for group in self.param_groups for x in group["params"]]

    @implicit_jit
    def step(self, gradients: Any) -> None:
        """Takes a dict from parameters, as `td.grad` of a module gives, or a gradient for each parameter in order.

        A parameter without one stays as it is. Steps are counted for each group.
        """
        of = self._matched(gradients)
        for group in self.param_groups:
            rule, step = self.rule(group), group.step.assign(group.step + 1)
            corrections = rule.corrections(step)
            for x in (x for x in group["params"] if x in of):
                require(
                    of[x].raw_shape == x.raw_shape, f"a parameter of {x.type} cannot take a gradient of {of[x].type}"
                )
                rule.apply(x, of[x], self._slots(x, rule), group.lr, step, corrections)

    def _matched(self, gradients: Any) -> dict[Parameter, Tensor]:
        leaves, _ = flatten(gradients, lambda leaf: True)
        keyed = {path[-1]: x for path, x in leaves.items() if path and isinstance(path[-1], Parameter)}
        if keyed:
            require(
                not self.state.keys().isdisjoint(keyed), "none of the gradients is for a parameter of this optimizer"
            )
        else:
            count = len(self.state)
            require(
                len(leaves) == count, f"step takes the gradients of {count} parameters, and was given {len(leaves)}"
            )
            keyed = dict(zip(self._parameters(), leaves.values(), strict=True))
        return {parameter: F.asarray(x) for parameter, x in keyed.items() if x is not None}

    zero_grad = unsupported_attribute("gradients are values here, so there are none to clear")

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in PyTorch's format, in which a parameter is named by its position."""
        numbers = {x: i for i, x in enumerate(self._parameters())}
        with STATE_LOCK:
            state = {
                numbers[x]: {name: value.copy() for name, value in {"step": group.step, **self.state[x]}.items()}
                for group in self.param_groups
                for x in group["params"]
            }
            groups = [{**g, "params": [numbers[x] for x in g["params"]]} for g in self.param_groups]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Loads a state. A parameter that has none, as in PyTorch before its first step, starts from zeros."""
        ours, theirs = self.param_groups, saved.get("param_groups", ())
        sizes = [[len(group["params"]) for group in groups] for groups in (ours, theirs)]
        if sizes[0] != sizes[1]:
            raise InputError(f"cannot load an optimizer's state: its groups have {sizes[1]} parameters, not {sizes[0]}")
        tensors: dict[str, Tensor] = {}
        values: dict[str, Any] = {}
        for i, (group, other) in enumerate(zip(ours, theirs, strict=True)):
            if missing := sorted(self.defaults.keys() - other.keys()):
                raise InputError(f"cannot load the state of another kind of optimizer: it has no {missing[0]!r}")
            rule, states = self.rule(other), [saved["state"].get(number, {}) for number in other["params"]]
            # PyTorch's SGD counts no steps. One that has momentum has taken its first, which is all that matters to it.
            steps = max((int(state.get("step", 1)) for state in states if state), default=0)
            tensors |= {f"param_groups.{i}.lr": group.lr, f"param_groups.{i}.step": group.step}
            values |= {f"param_groups.{i}.lr": other["lr"], f"param_groups.{i}.step": steps}
            for x, number, state in zip(group["params"], other["params"], states, strict=True):
                for slot, tensor in self._slots(x, rule).items():
                    tensors[name := f"state.{number}.{(key := self.slot_names.get(slot, slot))}"] = tensor
                    if key in state or not state:
                        values[name] = state[key] if state else np.zeros(list(map(int, x.shape)), np.float32)
        settings = [
            (group, "data", group.data | {name: x for name, x in other.items() if name not in ("lr", "params")})
            for group, other in zip(ours, theirs, strict=True)
        ]
        assign_all(tensors, values, "an optimizer's state", also=settings)
