"""Parameter initialisation. Values are drawn on the host, from the generator that `td.random.seed` starts."""

import math
from typing import TypeVar

import numpy as np

from tandem.compiler.ir.dtypes import Array, convert
from tandem.compiler.ir.primitives import require
from tandem.frontend.tensor import Parameter, Tensor
from tandem.random import host_generator

AnyTensor = TypeVar("AnyTensor", bound=Tensor)


def filled(value: float, *shape: int) -> Parameter:
    valid = all(isinstance(size, int | np.integer) and size >= 0 for size in shape)
    require(valid, f"a layer's sizes must be integers, and not negative; these give a parameter of {list(shape)}")
    return Parameter(np.full(shape, value, np.float32))


def fan_in_uniform(fan_in: int, *shape: int) -> Parameter:
    """The initial values of PyTorch's linear, convolutional and recurrent layers."""
    bound = 1 / math.sqrt(fan_in) if fan_in > 0 else 0.0
    return uniform_(filled(0, *shape), -bound, bound)


def _shape(x: Tensor) -> list[int]:
    return [int(size) for size in x.raw_shape]


def _given(x: AnyTensor, values: Array) -> AnyTensor:
    return x.assign(convert(values, x.dtype))


def constant_(x: AnyTensor, val: float) -> AnyTensor:
    return _given(x, np.full(_shape(x), val))


def zeros_(x: AnyTensor) -> AnyTensor:
    return constant_(x, 0)


def ones_(x: AnyTensor) -> AnyTensor:
    return constant_(x, 1)


def uniform_(x: AnyTensor, a: float = 0.0, b: float = 1.0) -> AnyTensor:
    return _given(x, host_generator().uniform(a, b, _shape(x)))


def normal_(x: AnyTensor, mean: float = 0.0, std: float = 1.0) -> AnyTensor:
    return _given(x, host_generator().normal(mean, std, _shape(x)))


def _fans(x: Tensor) -> tuple[int, int]:
    require(x.ndim >= 2, f"fan-in and fan-out need two axes or more, not {x.type}")
    outputs, inputs, *window = _shape(x)
    return inputs * math.prod(window), outputs * math.prod(window)


def xavier_uniform_(x: AnyTensor, gain: float = 1.0) -> AnyTensor:
    bound = gain * math.sqrt(6 / max(sum(_fans(x)), 1))
    return uniform_(x, -bound, bound)


def kaiming_uniform_(x: AnyTensor, a: float = 0.0) -> AnyTensor:
    bound = math.sqrt(6 / (1 + a * a) / max(_fans(x)[0], 1))
    return uniform_(x, -bound, bound)


def kaiming_normal_(x: AnyTensor, a: float = 0.0) -> AnyTensor:
    return normal_(x, 0, math.sqrt(2 / (1 + a * a) / max(_fans(x)[0], 1)))
