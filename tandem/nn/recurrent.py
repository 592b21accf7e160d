"""Recurrent cells, and the networks that scan them along a sequence."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tandem import functions as F
from tandem.compiler.ir.primitives import Shape, require
from tandem.frontend.control_flow import scan
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.nn import init
from tandem.nn.layers import as_operand, dropout, linear
from tandem.nn.module import Module

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

State: TypeAlias = tuple[Tensor, ...]
"""A cell's state is a tuple of tensors, the first of which is its output."""


class _Recurrence(Module):
    gates = parts = 1
    nonlinearity = "tanh"
    input_size: int
    hidden_size: int

    def step(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        require(self.nonlinearity in ("tanh", "relu"), f"nonlinearity is 'tanh' or 'relu', not {self.nonlinearity!r}")
        return ((F.tanh if self.nonlinearity == "tanh" else F.relu)(from_input + from_hidden),)

    def _make_weights(self, suffix: str, inputs: int, bias: bool) -> None:
        size = self.hidden_size
        for name, columns in {"weight_ih": [inputs], "weight_hh": [size], "bias_ih": [], "bias_hh": []}.items():
            setattr(
                self, name + suffix, init.fan_in_uniform(size, self.gates * size, *columns) if columns or bias else None
            )

    def _project(self, x: TensorLike, name: str) -> Tensor:
        return linear(x, getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}"))

    def _first_state(self, given: Any, shape: Shape, like: Tensor) -> State:
        if given is None:
            return (F.zeros(shape, like.dtype),) * self.parts
        state = tuple(as_operand(x, like) for x in (given if self.parts > 1 else [given]))
        fits = [x.raw_shape for x in state] == [shape] * self.parts
        require(fits, f"the state must be {self.parts} of shape {list(shape)}, not {[x.type for x in state]}")
        return state

    def _returned(self, state: State) -> Any:
        return state if self.parts > 1 else state[0]


class _Gated(_Recurrence):
    gates = 3

    def step(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        reset, update, candidate = zip(F.split(from_input, 3, -1), F.split(from_hidden, 3, -1), strict=True)
        new = F.tanh(candidate[0] + F.sigmoid(F.add(*reset)) * candidate[1])
        return (new + F.sigmoid(F.add(*update)) * (state[0] - new),)


class _LongShortTerm(_Recurrence):
    gates, parts = 4, 2

    def step(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        admit, forget, candidate, show = F.split(from_input + from_hidden, 4, -1)
        cell = F.sigmoid(forget) * state[1] + F.sigmoid(admit) * F.tanh(candidate)
        return F.sigmoid(show) * F.tanh(cell), cell


class _Cell(_Recurrence):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        self._make_weights("", input_size, bias)

    def forward(self, x: TensorLike, hx: Any = None) -> Any:
        from_input = self._project(x, "ih")
        state = self._first_state(hx, (*from_input.raw_shape[:-1], self.hidden_size), from_input)
        return self._returned(self.step(from_input, self._project(state[0], "hh"), state))


class _Network(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        require(num_layers > 0, f"num_layers must be at least 1, not {num_layers}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        for i in range(num_layers):
            for suffix in self._suffixes(i):
                self._make_weights(suffix, hidden_size * (1 + bidirectional) if i else input_size, bias)

    def _suffixes(self, layer: int) -> Sequence[str]:
        return (f"_l{layer}", f"_l{layer}_reverse")[: 1 + self.bidirectional]

    def forward(self, x: TensorLike, hx: Any = None, *, lengths: TensorLike = None) -> tuple[Tensor, Any]:
        """`lengths` are those of a padded batch's sequences.

        Past its length, a sequence gives zeros and keeps its state.
        """
        x = as_operand(x, vars(self)["weight_ih_l0"])
        require(
            x.ndim in (2, 3), f"a {type(self).__name__} takes a sequence of vectors or a batch of them, not {x.type}"
        )
        swap = self.batch_first and x.ndim == 3
        x, alive = F.swapaxes(x, 0, 1) if swap else x, None
        if lengths is not None:
            lengths = F.asarray(lengths)
            require(
                lengths.raw_shape == x.raw_shape[1:-1],
                f"lengths must have shape {list(x.shape[1:-1])}, not {lengths.type}",
            )
            alive = F.reshape(F.arange(x.raw_shape[0]), (x.raw_shape[0],) + (1,) * (x.ndim - 1)) < lengths[..., None]
            x = F.where(alive, x, 0)
        runs = self.num_layers * (1 + self.bidirectional)
        firsts = self._first_state(hx, (runs, *x.raw_shape[1:-1], self.hidden_size), self._project(x, "ih_l0"))
        lasts: list[State] = []
        for i in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training and i > 0), []
            for suffix in self._suffixes(i):
                last, output = self._run(x, alive, tuple(part[len(lasts)] for part in firsts), suffix)
                lasts.append(last)
                outputs.append(output)
            x = F.concat(outputs, -1)
        return F.swapaxes(x, 0, 1) if swap else x, self._returned(tuple(map(F.stack, zip(*lasts, strict=True))))

    def _run(self, x: Tensor, alive: Tensor | None, first: State, suffix: str) -> tuple[State, Tensor]:
        def advance(state: State, given: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
            new = self.step(given[0], self._project(state[0], f"hh{suffix}"), state)
            if given[1] is not None:
                new = tuple(F.where(given[1], *pair) for pair in zip(new, state, strict=True))
            return new, new[0]

        last, outputs = scan(advance, first, (self._project(x, f"ih{suffix}"), alive), reverse="reverse" in suffix)
        return last, outputs if alive is None else F.where(alive, outputs, 0)


class RNNCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh") -> None:
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity = nonlinearity


class RNN(_Network):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **more: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *args, **more)
        self.nonlinearity = nonlinearity


class GRUCell(_Gated, _Cell): ...


class GRU(_Gated, _Network): ...


class LSTMCell(_LongShortTerm, _Cell): ...


class LSTM(_LongShortTerm, _Network): ...
