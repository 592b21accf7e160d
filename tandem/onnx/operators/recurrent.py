"""RNN, GRU and LSTM, each a step that one scan carries along the sequence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tandem import functions as td
from tandem.frontend import control_flow
from tandem.frontend.tensor import Tensor
from tandem.onnx.node import OPERATORS, OnnxNode, Operator

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (td.elu, (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: td.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: td.where(x < 0, alpha * x, x), (0.01,)),
    "relu": (td.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * td.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (td.sigmoid, ()),
    "softplus": (lambda x: td.logaddexp(x, 0), ()),
    "softsign": (lambda x: x / (1 + td.abs(x)), ()),
    "tanh": (td.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: td.where(x > alpha, x, 0), (1.0,)),
}
"""These are the activation functions, each with the defaults of its alpha and its beta."""


def _activations(node: OnnxNode, defaults: list[bytes]) -> Iterator[Activation]:
    given = [iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def bound(function: Callable[..., Tensor], settings: list[float]) -> Activation:
        return lambda x: function(x, *settings)

    for name in node.get("activations", defaults):
        function, usual = _ACTIVATIONS[name.decode().lower()]
        yield bound(function, [next(*pair) for pair in zip(given, usual, strict=False)])


@dataclass(frozen=True)
class _Cell:
    """The cell of one direction. A step takes the projected input and the state, whose first part is the output."""

    node: OnnxNode
    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def apply(self, which: int, x: Tensor) -> Tensor:
        limit = self.node.get("clip")
        return self.activations[which](x if limit is None else td.clip(x, -limit, limit))

    def rnn(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        return (self.apply(0, x + h @ self.weight.T + self.bias),)

    def gru(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        inputs, hidden = (td.split(y, 3, -1) for y in (x, h @ self.weight.T + self.bias))
        update, reset = (self.apply(0, inputs[i] + hidden[i]) for i in (0, 1))
        if self.node.get("linear_before_reset"):
            kept = reset * hidden[2]
        else:
            kept = (reset * h) @ td.split(self.weight, 3)[2].T + td.split(self.bias, 3)[2]
        return ((1 - update) * self.apply(1, inputs[2] + kept) + update * h,)

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        gates = td.split(x + h @ self.weight.T + self.bias, 4, -1)

        def gate(i: int, c: Tensor) -> Tensor:
            return self.apply(0, gates[i] if self.peepholes is None else gates[i] + td.split(self.peepholes, 3)[i] * c)

        admit = gate(0, c)
        c = (1 - admit if self.node.get("input_forget") else gate(2, c)) * c + admit * self.apply(1, gates[3])
        return gate(1, c) * self.activations[2](c), c


def _run(step: Callable[..., Any], inputs: Tensor, first: Any, alive: Tensor | None, *, reverse: bool) -> list[Tensor]:
    """The outputs, and then the last state."""

    def advance(state: tuple[Tensor, ...], given: tuple[Tensor, Tensor | None]) -> tuple[Any, Tensor]:
        new = step(given[0], *state)
        return new if given[1] is None else tuple(td.where(given[1], *x) for x in zip(new, state, strict=True)), new[0]

    last, outputs = control_flow.scan(advance, first, (inputs, alive), reverse=reverse)
    return (
        [outputs, *last] if alive is None else [td.where(alive, outputs, 0), *(td.where(alive[0], x, 0) for x in last)]
    )


def _recurrence(step: Callable[..., Any], parts: int, *defaults: bytes) -> Operator:
    def run(node: OnnxNode, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> list[Tensor]:
        biases, lengths, *firsts, peepholes = (*optional, *[None] * 5)[: 3 + parts]
        directions, swapped = int(w.raw_shape[0]), node.get("layout", 0)
        x, functions = td.swapaxes(x, 0, swapped), list(_activations(node, list(defaults) * directions))
        alive = None if lengths is None else (td.arange(x.raw_shape[0])[:, None] < lengths)[..., None]
        blank, results = td.zeros((x.raw_shape[1], r.raw_shape[2]), x.dtype), []
        for i in range(directions):
            input_bias, bias = td.split(td.zeros(2 * w.raw_shape[1], x.dtype) if biases is None else biases[i], 2)
            cell = _Cell(node, r[i], bias, None if peepholes is None else peepholes[i], functions[i * len(defaults) :])
            first = tuple(blank if given is None else td.swapaxes(given, 0, swapped)[i] for given in firsts)
            reverse = bool(i) or node.get("direction") == "reverse"
            results.append(_run(partial(step, cell), x @ w[i].T + input_bias, first, alive, reverse=reverse))
        outputs, *lasts = zip(*results, strict=True)
        return [td.moveaxis(td.stack(outputs, 1), 2, 0 if swapped else 2), *(td.stack(x, swapped) for x in lasts)]

    return run


_TABLE: dict[str, Operator] = {
    "GRU": _recurrence(_Cell.gru, 1, b"sigmoid", b"tanh"),
    "LSTM": _recurrence(_Cell.lstm, 2, b"sigmoid", b"tanh", b"tanh"),
    "RNN": _recurrence(_Cell.rnn, 1, b"tanh"),
}
OPERATORS.update(_TABLE)
