"""Counter-based random numbers, which are the same on every device.

Each is Threefry of the seed, the number of the draw and the element's position.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from tandem import functions as F
from tandem.backends.protocol import AnyArray
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, product, vmax
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.state import assign_all, copies
from tandem.frontend.tensor import Tensor, is_tracing
from tandem.functions.creation import TensorLike, as_shape
from tandem.functions.shapes import broadcast_shapes
from tandem.support.transactions import Change, Transaction

Sizes: TypeAlias = Size | Iterable[Size]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


class _State(Tensor):
    """A tensor of the random state, which follows the work from device to device and never decides where it runs."""

    def change_to(self, array: AnyArray, device: str | None) -> Change:
        return super().change_to(array, None)


_key, _draws = _State(np.zeros(2, np.int32)), _State(np.zeros((), np.int32))
_source = ContextVar[tuple[Tensor, Tensor]]("source", default=(_key, _draws))
_initializer = np.random.default_rng(0)


def seed(number: int) -> None:
    """Seeds the random numbers, and the initial weights of new layers. Until it is called, the seed is 0."""
    require(isinstance(number, int | np.integer) and 0 <= number < 2**64, f"a seed is 0 to 2**64 - 1, not {number!r}")
    start = {"key": np.array([number], "<u8").view("<i4"), "draws": np.zeros((), np.int32)}
    load_state_dict({**start, "host": np.random.default_rng(number).bit_generator.state})


@contextmanager
def keyed(key: Tensor) -> Iterator[None]:
    """Makes the draws of a trace from this key of two int32, instead of from the random state."""
    token = _source.set((key, F.zeros((), dtypes.int32)))
    try:
        yield
    finally:
        _source.reset(token)


def host_generator() -> np.random.Generator:
    """Returns the NumPy generator for what is drawn on the host: initial weights, and a DataLoader's seed."""
    return _initializer


def state_dict() -> dict[str, Any]:
    return {**copies({"key": _key, "draws": _draws}), "host": _initializer.bit_generator.state}


def load_state_dict(state: Mapping[str, Any]) -> None:
    tensors = {name: value for name, value in state.items() if name != "host"}
    host = np.random.PCG64(0)
    host.state = state.get("host", _initializer.bit_generator.state)  # This checks it, so the commit cannot fail.
    also = [(_initializer.bit_generator, "state", host.state)]
    assign_all({"key": _key, "draws": _draws}, tensors, "the random state", also=also)


def threefry(key: tuple[Tensor, Tensor], counter: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Computes Threefry-2x32 with 20 rounds, on int32."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits & (1 << bits) - 1) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def _random_bits(shape: Sizes) -> tuple[Tensor, Tensor]:
    """Makes one draw, and returns 64 random bits for each element, as two int32 tensors."""
    shape = as_shape(shape)
    require(vmax(product(shape)) <= 2**32, f"one draw gives at most 2**32 numbers, not {list(shape)}")
    key, draw = _take_draw() if is_tracing() else Transaction([_draws], [_key]).run(_take_draw)
    position = F.zeros((), dtypes.int32)
    for i, size in enumerate(shape):
        ramp = F.arange(size) * product(shape[i + 1 :])
        position = position + F.reshape(F.astype(ramp, dtypes.int32), (size,) + (1,) * (len(shape) - 1 - i))
    return threefry((key[0], key[1]), (position, draw))


def _take_draw() -> tuple[Tensor, Tensor]:
    """Returns the key and the number of the next draw, and counts that draw."""
    if is_tracing():
        key, draws = _source.get()
        draws.assign((draw := draws.copy()) + 1)
        return key, draw
    number = _draws.numpy()
    _draws.assign((number.astype(np.int64) + 1).astype(np.int32))
    return _key.copy(), Tensor.holding(number, None)  # As a constant, each draw would be compiled anew.


def _fraction(word: Tensor) -> Tensor:
    """Turns 24 random bits into a float in [0, 1)."""
    return F.astype(word >> 8 & 2**24 - 1, dtypes.float32) * 2.0**-24


def _open_fraction(word: Tensor) -> Tensor:
    """Turns 23 random bits into a float in (0, 1)."""
    return F.astype(word >> 8 & 2**24 - 1 | 1, dtypes.float32) * 2.0**-24


def _shape(shape: Sizes | None, *parameters: TensorLike) -> tuple[Size, ...]:
    require(not any(isinstance(x, tuple) for x in parameters), "the shape is a random function's first argument")
    least = broadcast_shapes(*(F.asarray(x).raw_shape for x in parameters))
    return least if shape is None else broadcast_shapes(as_shape(shape), least)


def uniform(shape: Sizes | None = None, low: TensorLike = 0.0, high: TensorLike = 1.0, dtype: Any = "fp32") -> Tensor:
    """Draws floats uniformly from `low` up to `high`."""
    shape = unwrap(shape)
    return F.astype(_fraction(_random_bits(_shape(shape, low, high))[0]) * (high - low) + low, dtype)


def normal(shape: Sizes | None = None, mean: TensorLike = 0.0, std: TensorLike = 1.0, dtype: Any = "fp32") -> Tensor:
    """Draws from a normal distribution, by the Box-Muller transform."""
    shape = unwrap(shape)
    a, b = _random_bits(_shape(shape, mean, std))
    return F.astype(F.sqrt(-2 * F.log(_open_fraction(a))) * F.cos(2 * math.pi * _fraction(b)) * std + mean, dtype)


def exponential(shape: Sizes | None = None, scale: TensorLike = 1.0, dtype: Any = "fp32") -> Tensor:
    """Draws from an exponential distribution with mean `scale`."""
    shape = unwrap(shape)
    return F.astype(-F.log(_open_fraction(_random_bits(_shape(shape, scale))[0])) * scale, dtype)


def bernoulli(shape: Sizes | None = None, p: TensorLike = 0.5) -> Tensor:
    """Draws booleans, each true with probability p."""
    shape = unwrap(shape)
    return F.less(_fraction(_random_bits(_shape(shape, p))[0]), p)


def integers(
    shape: Sizes | None = None, low: TensorLike = 0, high: TensorLike = 2, dtype: Any = dtypes.int64
) -> Tensor:
    """Draws integers from `low` up to `high`, which are at most 2**31 - 1 apart.

    No value is favoured by more than 1 in 2**31.
    """
    shape = unwrap(shape)
    if isinstance(low, int) and isinstance(high, int):
        require(0 < high - low < 2**31, f"integers needs 0 < high - low < 2**31, not {low} to {high}")
    span = F.astype(F.asarray(high) - low, dtypes.int32)
    a, b = (word & 2**31 - 1 for word in _random_bits(_shape(shape, low, high)))
    below, above = _wide_multiply(a, span), _wide_multiply(b, span)
    carry = F.astype(below[1] + above[0] < 0, dtypes.int32)
    return F.astype(F.astype(above[1] + carry, dtypes.int64) + low, dtype)


def _wide_multiply(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the low and the high 31 bits of the product of two 31-bit numbers, using 32-bit arithmetic."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 15, b & 0x7FFF
    cross, other = a0 * b1, a1 * b0  # At 2**15, and unsigned; at 2**16.
    middle = (a0 * b0 >> 15) + (cross & 0xFFFF) + ((other & 0x7FFF) << 1)
    return a * b & 2**31 - 1, a1 * b1 + (cross >> 16 & 0xFFFF) + (other >> 15) + (middle >> 16)


def categorical(logits: TensorLike, axis: int = -1) -> Tensor:
    """Draws indices along an axis, each with the probability that softmax gives it, by the Gumbel-max trick."""
    logits = F.asarray(logits)
    return F.argmax(logits - F.log(exponential(logits.raw_shape)), axis)
