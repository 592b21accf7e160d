"""Text generation: sampling a token from logits, and the autoregressive decoding loop, inside a compiled program."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from tandem import functions as F
from tandem import random
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, vmin
from tandem.compiler.ir.symint import unwrap, wrap
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.control_flow import for_loop, while_loop
from tandem.frontend.sorting import topk
from tandem.frontend.streams import Receiver
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.creation import TensorLike, as_size
from tandem.functions.indexing import slice_axis
from tandem.functions.sizes import unbacked_size

__all__ = ["generate", "sample"]

_EMPTY = "a prompt needs at least one token"
_FEW_TOKENS = 64
"""Up to this many are selected by top-k. For more, a bisection on the threshold is cheaper."""
_BISECTIONS = 32
_SPAN = 128.0
"""A logit this far below the largest has a probability that float32 cannot tell from zero."""


@implicit_jit
def sample(
    logits: TensorLike, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None
) -> Tensor:
    """Samples a position along the last axis. At a temperature of 0 it is that of the largest logit.

    `top_k` keeps the k likeliest, and `top_p` then the fewest whose probabilities add up to p. Ties are kept together.
    """
    _check_constants(temperature=temperature, top_k=top_k, top_p=top_p)
    require(isinstance(temperature, Real) and temperature >= 0, f"temperature is 0 or more, not {temperature!r}")
    require(top_k is None or (isinstance(top_k, Integral) and top_k >= 1), f"top_k is a count from 1, not {top_k!r}")
    require(top_p is None or (isinstance(top_p, Real) and 0 < top_p <= 1), f"top_p is in (0, 1], not {top_p!r}")
    scores, _ = widened(logits)
    if temperature == 0:
        return F.argmax(scores, -1)
    top = F.max(scores, -1, keepdims=True)
    below = F.where(F.isfinite(top), (scores - top) / temperature, -math.inf)
    scores = F.where((scores == top) | F.isnan(scores), 0, below)
    if top_k is not None and top_k <= min(_FEW_TOKENS, vmin(scores.raw_shape[-1])):
        scores = F.where(scores >= topk(scores, top_k)[0][..., -1:], scores, -math.inf)
    elif top_k is not None:
        scores = _likeliest(scores, F.ones_like(scores), top_k)
    if top_p is not None:
        scores = _likeliest(scores, F.softmax(scores), top_p)
    return random.categorical(scores)


def _check_constants(**settings: Any) -> None:
    for name, value in settings.items():
        cure = "so let the compiled function close over it; a float or an array that it takes is a tensor"
        require(not isinstance(value, Tensor), f"{name} is a constant of the compilation, {cure}")


def _likeliest(scores: Tensor, weights: Tensor, needed: float) -> Tensor:
    """Masks the scores below the highest threshold that keeps the needed weight. Bisection finds it, with no sort."""

    def bisect(i: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        threshold, step = state
        enough = F.sum(F.where(scores >= threshold + step, weights, 0), -1, keepdims=True) >= needed
        return F.where(enough, threshold + step, threshold), step / 2

    lowest = F.full((*scores.raw_shape[:-1], 1), -_SPAN, scores.dtype)
    threshold, _ = for_loop(_BISECTIONS, bisect, (lowest, F.asarray(_SPAN / 2, scores.dtype)))
    return F.where(scores >= threshold, scores, -math.inf)


@implicit_jit
def generate(
    model: Callable[[Tensor, Size], Tensor],
    prompt: TensorLike,
    count: Size,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Iterable[int] | None = None,
    report: Callable[[Any], Any] | None = None,
) -> Tensor:
    """The prompt, which is [batch, length], and after it up to `count` tokens that `sample` draws one by one.

    `model(tokens, start)` gives the logits for tokens that stand at `start`, and remembers them, as an
    `nn.KeyValueCache` does. A row that has drawn a token of `stop` repeats it until all have. `report` is called with
    each new column of tokens as the program runs.
    """
    count = unwrap(count)
    _check_constants(count=count, stop=stop)
    prompt, count = F.asarray(prompt), as_size(count)
    stops = [] if stop is None else list(map(as_size, stop if isinstance(stop, Iterable) else [stop]))
    require(not prompt.ndim or prompt.raw_shape[-1] != 0, _EMPTY)
    valid = prompt.ndim == 2 and prompt.dtype in dtypes.INTEGERS
    require(valid, f"a prompt is integers of shape [batch, length], not {prompt.type}")
    batch, length = prompt.raw_shape
    require(vmin(length) >= 1, f"{_EMPTY}; give its td.Dim a min of 1")
    require(vmin(count) >= 0, f"count must not be negative, and is {count}")
    prompt = prompt if prompt.dtype == dtypes.int32 else F.astype(prompt, dtypes.int64)
    tokens = F.pad(prompt, [(0, 0), (0, count)])
    if count == 0:
        return tokens
    if length - 1 != 0:
        model(prompt[:, :-1], 0)

    def goes_on(state: tuple[Tensor, Tensor]) -> Tensor:
        known, stopped = state
        room = F.less(known, length + count)
        return F.logical_and(room, ~F.all(stopped)) if stops else room

    def extend(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        known, stopped = state
        last = unbacked_size(known - 1, length + count - 2)
        logits = model(latest := F.narrow(tokens, 1, last, 1), wrap(last))
        fits = isinstance(logits, Tensor) and logits.raw_shape[:-1] == latest.raw_shape
        require(fits, f"for tokens {latest.type} the model must give logits [{batch}, 1, vocabulary], not {logits!r}")
        drawn = F.astype(sample(logits[:, 0], temperature, top_k, top_p), tokens.dtype)
        drawn = F.where(stopped, latest[:, 0], drawn) if stops else drawn
        tokens[:, last + 1] = drawn
        if report:
            (report if isinstance(report, Receiver) else Receiver(report))(drawn)
        return known + 1, F.any(drawn[:, None] == F.asarray(stops), 1) if stops else stopped

    known, _ = while_loop(goes_on, extend, (F.asarray(length, dtypes.int32), F.zeros(batch, dtypes.bool_)))
    return slice_axis(tokens, 1, slice(known)) if stops else tokens
