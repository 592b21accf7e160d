"""Text generation: drawing a token from logits, and the loop that does so again and again inside a compiled program."""

import math
from collections.abc import Callable
from typing import Any

from tandem import functions as F
from tandem import random
from tandem.compiler import dtypes
from tandem.compiler.primitives import require
from tandem.compiler.symbolic import Size, lowest
from tandem.flow import for_loop, while_loop
from tandem.functions.arithmetic import widened
from tandem.functions.creation import TensorLike, as_size
from tandem.functions.indexing import slice_axis
from tandem.functions.sizes import measure
from tandem.running import staged
from tandem.tensor import Tensor

__all__ = ["generate", "sample"]

_HALVINGS = 32
_SPAN = 128.0
"""A logit this far below the largest has a probability that float32 cannot tell from zero."""


@staged
def sample(
    logits: TensorLike, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None
) -> Tensor:
    """A position along the last axis. At a temperature of 0 it is that of the largest logit.

    `top_k` keeps the k likeliest, and `top_p` then the fewest whose probabilities add up to p. Ties are kept together.
    """
    require(temperature >= 0, f"temperature must not be negative, and is {temperature}")
    require(top_k is None or top_k >= 1, f"top_k must be at least 1, not {top_k}")
    require(top_p is None or 0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}")
    scores, _ = widened(logits)
    if temperature == 0:
        return F.argmax(scores, -1)
    scores = (scores - F.max(scores, -1, keepdims=True)) / temperature
    if top_k is not None:
        scores = _likeliest(scores, F.ones_like(scores), top_k)
    if top_p is not None:
        scores = _likeliest(scores, F.softmax(scores), top_p)
    return random.categorical(scores)


def _likeliest(scores: Tensor, weights: Tensor, needed: float) -> Tensor:
    """Masks the scores below the highest bar that leaves the needed weight. Halving finds it, so nothing is sorted."""

    def halve(i: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        bar, step = state
        enough = F.sum(F.where(scores >= bar + step, weights, 0), -1, keepdims=True) >= needed
        return F.where(enough, bar + step, bar), step / 2

    lowest_bar = F.full((*scores.shape[:-1], 1), -_SPAN, scores.dtype)
    bar, _ = for_loop(_HALVINGS, halve, (lowest_bar, F.asarray(_SPAN / 2, scores.dtype)))
    return F.where(scores >= bar, scores, -math.inf)


@staged
def generate(
    model: Callable[[Tensor, Size], Tensor],
    prompt: TensorLike,
    count: Size,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | None = None,
    report: Callable[[Tensor], Any] | None = None,
) -> Tensor:
    """The prompt, which is [batch, length], and after it up to `count` tokens that `sample` draws one by one.

    `model(tokens, start)` gives the logits for tokens that stand at `start`, and remembers them, as an
    `nn.KeyValueCache` does. A row that has drawn `stop` repeats it until all have. `report` is called with each new
    column of tokens; make it a `td.Receiver` to see them as they come.
    """
    prompt, count = F.asarray(prompt), as_size(count)
    valid = prompt.ndim == 2 and prompt.dtype in dtypes.INTEGERS
    require(valid, f"a prompt is integers of shape [batch, length], not {prompt.type}")
    batch, length = prompt.shape
    require(lowest(length) >= 1, "a prompt needs at least one token; give its td.Dim a min of 1")
    require(lowest(count) >= 0, f"count must not be negative, and is {count}")
    tokens = F.concat([prompt, F.zeros((batch, count), prompt.dtype)], 1)
    if count == 0:
        return tokens
    if length - 1 != 0:
        model(prompt[:, :-1], 0)

    def goes_on(state: tuple[Tensor, Tensor]) -> Tensor:
        known, stopped = state
        room = F.less(known, length + count)
        return room if stop is None else F.logical_and(room, ~F.all(stopped))

    def extend(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        known, stopped = state
        last = measure(known - 1, length + count - 2)
        drawn = sample(model(F.narrow(tokens, 1, last, 1), last)[:, 0], temperature, top_k, top_p)
        drawn = F.astype(drawn if stop is None else F.where(stopped, stop, drawn), tokens.dtype)
        tokens[:, last + 1] = drawn
        if report:
            report(drawn)
        return known + 1, stopped if stop is None else drawn == stop

    known, _ = while_loop(goes_on, extend, (F.asarray(length, dtypes.int32), F.zeros(batch, dtypes.bool_)))
    return tokens if stop is None else slice_axis(tokens, 1, slice(known))
