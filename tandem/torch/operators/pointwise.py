"""The elementwise operators."""

from collections.abc import Callable
from typing import Any

from tandem import functions as td
from tandem import random
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import TensorType
from tandem.frontend import sorting
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import copysign, signbit, truncated_quotient
from tandem.functions.transcendental import erfc, hypot
from tandem.torch.table import OPERATORS, Operator, operator

_SAME_NAMES = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    ceil cos cosh erf exp exp2 expm1 floor floor_divide fmod log log10 log1p log2 logaddexp maximum minimum pow
    reciprocal relu remainder rsqrt sigmoid silu sin sinh sqrt tan tanh trunc
"""


_SAME_IN_PRIMS = "abs eq exp ge gt le log lt maximum minimum mul ne neg pow rsqrt sqrt"


def _pointwise(function: Callable[..., Tensor]) -> Operator:
    """Makes an elementwise operator, whose numbers are converted to the type that the result is computed in."""

    def run(out: TensorType, *operands: Any) -> Tensor:
        wide = dtypes.arithmetic_type(out.dtype)
        return function(*(x if x is None or isinstance(x, str) else td.asarray(x, wide) for x in operands))

    return run


def _comparison(function: Callable[[Any, Any], Tensor]) -> Operator:
    """Makes a comparison. A tensor with no axes is as weak as a number, beside one that has axes and is of its kind."""

    def run(out: TensorType, x: Tensor, y: Any) -> Tensor:
        if (
            isinstance(y, Tensor)
            and x.dtype in dtypes.FLOATS
            and y.dtype in dtypes.FLOATS
            and bool(x.ndim) != bool(y.ndim)
        ):
            x, y = (td.astype(z, (x if x.ndim else y).dtype) for z in (x, y))
        return function(x, td.asarray(y) if type(y) is int and x.dtype not in dtypes.FLOATS else y)

    return run


def _divide(x: Tensor, y: Tensor, rounding: str | None = None) -> Tensor:
    return x / y if rounding is None else x // y if rounding == "floor" else truncated_quotient(x, y)


OPERATORS.update({name: _pointwise(getattr(td, name)) for name in _SAME_NAMES.split()})
_TABLE: dict[str, Operator] = {
    "add": _pointwise(lambda x, y, alpha: x + y * alpha),
    "bitwise_not": lambda out, x: ~x,
    "clamp": _pointwise(td.clip),
    "copysign": _pointwise(copysign),
    "div": _pointwise(_divide),
    "elu": _pointwise(lambda x, alpha, scale, inner: scale * td.where(x > 0, x, alpha * td.expm1(x * inner))),
    "eq": _comparison(td.equal),
    "erfc": _pointwise(erfc),
    "ge": _comparison(td.greater_equal),
    "gelu": lambda out, x, approximate: td.gelu(x, approximate),
    "gt": _comparison(td.greater),
    "hardtanh": _pointwise(td.clip),
    "isinf": lambda out, x: td.isinf(x),
    "isnan": lambda out, x: td.isnan(x),
    "le": _comparison(td.less_equal),
    "leaky_relu": _pointwise(lambda x, slope: td.where(x > 0, x, x * slope)),
    "logical_and": lambda out, x, y: td.logical_and(x, y),
    "logical_not": lambda out, x: td.logical_not(x),
    "logical_or": lambda out, x, y: td.logical_or(x, y),
    "logical_xor": lambda out, x, y: td.logical_xor(x, y),
    "lt": _comparison(td.less),
    "mul": _pointwise(td.multiply),
    "ne": _comparison(td.not_equal),
    "neg": _pointwise(td.negative),
    "prims::add": _pointwise(td.add),
    "prims::div": _pointwise(lambda x, y: _divide(x, y, None if x.dtype in dtypes.FLOATS else "trunc")),
    "prims::fma": _pointwise(lambda x, y, z: x * y + z),
    "prims::fmax": _pointwise(lambda x, y: td.where(td.isnan(y) | (x >= y), x, y)),
    "prims::fmin": _pointwise(lambda x, y: td.where(td.isnan(y) | (x <= y), x, y)),
    "prims::hypot": _pointwise(hypot),
    "prims::signbit": lambda out, x: signbit(x) if x.dtype in dtypes.FLOATS else x < 0,
    "prims::sub": _pointwise(td.subtract),
    "round": _pointwise(td.round),
    "round.decimals": lambda out, x, decimals: td.round(x, decimals),
    "sign": lambda out, x: td.astype(x > 0, dtypes.int32) - td.astype(x < 0, dtypes.int32),
    "sub": _pointwise(lambda x, y, alpha: x - y * alpha),
    "where.self": lambda out, condition, x, y: td.where(condition, td.asarray(x, out.dtype), td.asarray(y, out.dtype)),
}
OPERATORS.update(_TABLE)
OPERATORS.update({"prims::where": OPERATORS["where.self"], "true_divide": OPERATORS["div"]})
OPERATORS.update({f"prims::{name}": OPERATORS[name] for name in _SAME_IN_PRIMS.split()})


@operator("native_dropout")
def _dropout(out: TensorType, x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    if train is False:
        return [x, td.ones_like(x, dtypes.bool_)]
    kept = random.bernoulli(x.raw_shape, 1 - p)
    return [td.where(kept, x * (1 / (1 - p) if p < 1 else 0.0), 0), kept]


_RANDOM: dict[str, Operator] = {
    "bernoulli": lambda out, x, *_: random.bernoulli(out.shape, x),
    "bernoulli.p": lambda out, x, p, *_: random.bernoulli(out.shape, p),
    "rand": lambda out, *_: random.uniform(out.shape, dtype=out.dtype),
    "rand_like": lambda out, *_: random.uniform(out.shape, dtype=out.dtype),
    "randint": lambda out, high, *_: random.integers(out.shape, 0, high),
    "randint.low": lambda out, low, high, *_: random.integers(out.shape, low, high),
    "randn": lambda out, *_: random.normal(out.shape),
    "randn_like": lambda out, *_: random.normal(out.shape),
    "randperm": lambda out, *_: sorting.argsort(random.integers(out.shape, 0, 2**31)),
    "uniform": lambda out, x, low, high, *_: random.uniform(out.shape, low, high),
}
OPERATORS.update(_RANDOM)
