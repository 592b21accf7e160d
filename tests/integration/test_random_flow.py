"""Random programs of nested control flow, against PyTorch's values and gradients under Python's own control flow.

Every value is a square matrix of one size, so that any view of any value can stand for any other.
"""

from types import SimpleNamespace

import pytest
import torch

import tandem as td
from tests.pytorch import N, agree, integers
from tests.support import Chooser, seeds

MOST_STEPS = 3


def python_while(cond, body, state, max_steps):
    while cond(state):
        state = body(state)
    return state


def python_for(count, body, state, max_steps=None):
    for i in range(int(count)):
        state = body(torch.tensor(i), state)
    return state


def python_scan(body, state, xs, reverse):
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        state, ys[i] = body(state, xs[i])
    return state, torch.stack(ys)


PYTHON = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("tanh", "flip", "broadcast_to", "concat", "softmax", "arange", "tril")},
    cond=lambda pred, then, otherwise, *args: (then if pred else otherwise)(*args),
    match=lambda index, arms, *args: arms[index](*args),
    while_loop=python_while,
    for_loop=python_for,
    scan=python_scan,
    function=lambda function: function,
)


def put(x, key, value):
    x = x.clone() if isinstance(x, torch.Tensor) else x.copy()
    x[key] = value
    return x


VIEWS = [
    *[lambda xp, x: x] * 4,
    lambda xp, x: x.mT,
    lambda xp, x: xp.flip(x, (0,)),
    lambda xp, x: xp.broadcast_to(x[-1], x.shape),
    lambda xp, x: x.mT.reshape(-1).reshape(x.shape),
]
STEPS = [
    lambda xp, x, y, k: xp.tanh(x) + y / 2,
    lambda xp, x, y, k: x * xp.tanh(y + k),
    lambda xp, x, y, k: xp.tanh(x) @ y / x.shape[0],
    lambda xp, x, y, k: xp.softmax(x, 1) - xp.tril(y),
    lambda xp, x, y, k: xp.concat([x[1:], y[:1]]),
    lambda xp, x, y, k: x[(xp.arange(x.shape[0]) * k) % x.shape[0]],
    lambda xp, x, y, k: put(x, k % x.shape[0], y[0]),
    lambda xp, x, y, k: put(x, slice(1, None), x[:-1]),
    lambda xp, x, y, k: put(x, (slice(None), slice(k, None)), y[:, k:] / 2),
    lambda xp, x, y, k: y + x[:k].sum(0) / 4,
]


class Block:
    """Some steps from the values in reach to two results. Integers from 0 to 3 steer them."""

    def __init__(self, choose, depth, length):
        self.steps = [self._step(choose, depth) for _ in range(length)]
        self.results = [self._operand(choose) for _ in range(2)]
        if choose.random() < 0.2:
            self.results[1] = self.results[0]

    def __call__(self, xp, values, counts):
        for step in self.steps:
            values = [*values, *step(xp, values, counts)]
        return tuple(result(xp, values) for result in self.results)

    @staticmethod
    def _operand(choose):
        view, back = choose(VIEWS), choose([1, 1, 1, 2, 2, 3, 4, 6])
        return lambda xp, values: view(xp, values[-back % len(values)])

    def _step(self, choose, depth):
        first, second, which = self._operand(choose), self._operand(choose), choose([-1, -1, 0, 1, 2])
        if depth and choose.random() < 0.7:
            kind, blocks = choose(FLOWS), [Block(choose, depth - 1, choose([0, 1, 1, 2])) for _ in range(3)]
        else:
            kind, step = None, choose(STEPS)

        def run(xp, values, counts):
            x, y, k = first(xp, values), second(xp, values), counts[which]
            if kind is None:
                return [step(xp, x, y, k)]
            arms = [lambda x, y, *i, block=block: block(xp, [*values, x, y], [*counts, *i]) for block in blocks]
            return kind(xp, arms, x, y, k)

        return run


def _while(xp, arms, x, y, k):
    return xp.while_loop(lambda s: s[0] < k, lambda s: (s[0] + 1, arms[0](*s[1], s[0])), (k * 0, (x, y)), MOST_STEPS)[1]


def _scan(xp, arms, x, y, k):
    def body(state, row):
        state, other = arms[0](state, state + row)
        return xp.tanh(state), other[0]

    state, rows = xp.scan(body, x, y[:MOST_STEPS], reverse=True)
    return state, y + rows.sum(0) / 4


def _twice(xp, arms, x, y, k):
    once = xp.function(arms[0])
    return once(*once(x, y))


FLOWS = [
    lambda xp, arms, x, y, k: xp.cond(k > 1, arms[0], arms[1], x, y),
    lambda xp, arms, x, y, k: xp.cond(k % 2 == 0, lambda: arms[0](x, y), lambda: (y, x)),
    lambda xp, arms, x, y, k: xp.match(k % 3, arms, x, y),
    lambda xp, arms, x, y, k: xp.for_loop(2, lambda i, state: arms[0](*state, i), (x, y)),
    lambda xp, arms, x, y, k: xp.for_loop(k, lambda i, state: arms[0](*state, i), (x, y), MOST_STEPS),
    lambda xp, arms, x, y, k: xp.for_loop(x.shape[0] % 4, lambda i, state: arms[0](*state, i)[::-1], (x, y)),
    _while,
    _scan,
    _twice,
]


@pytest.mark.modes(quick={"opencl_graph": 2, "opencl_single": 4, "emulated_grid": 2})
@pytest.mark.parametrize("seed", seeds(8, 60))
def test_values_and_gradients(device, seed):
    choose = Chooser(seed)
    size, program = choose([1, 3, 17, N, N]), Block(choose, choose([1, 2, 2, 3]), 2)

    def on(xp):
        return lambda x, y, counts: program(xp, [x, y], [counts[i] for i in range(3)])

    agree(device, on(td), on(PYTHON), (size, size), (size, size), integers(0, 4, 3), sizes=(1, 2, 7, 19))
