"""The elementwise operators of several tensors."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tandem import functions as td
from tandem.compiler.composites.integer_ops import fixed_point, rescaled
from tandem.compiler.composites.quantized_arithmetic import (
    ClampedEncoding,
    all_codes,
    quantized_add,
    quantized_mul,
    quantized_squared_difference,
    tabulated,
)
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply, compute_node
from tandem.compiler.ir.primitives import Constant
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import elementwise, truncated_quotient
from tandem.importers.integers import power
from tandem.tflite.fixed_point import INT32
from tandem.tflite.node import OPERATORS, QUANTIZED, Operator, TfliteNode, any_type, plain, quantized

_COMPARISONS = {
    "EQUAL": td.equal,
    "GREATER": td.greater,
    "GREATER_EQUAL": td.greater_equal,
    "LESS": td.less,
    "LESS_EQUAL": td.less_equal,
    "NOT_EQUAL": td.not_equal,
}
_COMPARISON_HEADROOM = 8
"""The bits by which codes are shifted left before they are scaled to be compared."""


def _fusing(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda node, x, y: node.activated(function(x, y))


_TABLE: dict[str, Operator] = {
    "ADD": _fusing(td.add),
    "ADD_N": plain(lambda *inputs: reduce(td.add, inputs)),
    "ATAN2": plain(td.atan2),
    "BITWISE_XOR": plain(td.bitwise_xor),
    "DIV": _fusing(lambda x, y: x / y if x.dtype in dtypes.FLOATS else truncated_quotient(x, y)),
    "FLOOR_DIV": plain(lambda x, y: td.floor(x / y) if x.dtype in dtypes.FLOATS else x // y),
    "FLOOR_MOD": plain(td.remainder),
    "LOGICAL_AND": plain(td.logical_and),
    "LOGICAL_OR": plain(td.logical_or),
    "MUL": _fusing(td.multiply),
    "POW": plain(power),
    "RIGHT_SHIFT": plain(td.bitwise_right_shift),
    "SQUARED_DIFFERENCE": plain(lambda x, y: td.square(x - y)),
    "SUB": _fusing(td.subtract),
}
OPERATORS.update(_TABLE)
OPERATORS.update({name: plain(function) for name, function in _COMPARISONS.items()})


def _arithmetic(function: Callable[..., Node]) -> Operator:
    def run(node: TfliteNode, x: Tensor, y: Tensor) -> Tensor:
        x, y = td.broadcast_arrays(x, y)
        return Tensor(function(x.node, node.input(0).params, y.node, node.input(1).params, node.result))

    return run


def _quantized_div(
    a: Node, a_params: ClampedEncoding, b: Node, b_params: ClampedEncoding, result: ClampedEncoding
) -> Node:
    """Divides by a table of all pairs of codes. LiteRT multiplies by a reciprocal, with both operands normalised."""
    divisors = all_codes(b.dtype).astype(np.int64) - b_params.zero
    dividends = np.outer(all_codes(a.dtype).astype(np.int64) - a_params.zero, np.sign(divisors))
    fractions, lengths = np.frexp(np.maximum(np.abs(divisors), 1))
    reciprocals = INT32.one_over_one_plus(np.ldexp(2 * fractions - 1, 31).astype(np.int64))
    headroom = 31 - np.frexp(np.maximum(dividends, ~dividends))[1]
    multiplier, shift = map(int, fixed_point(a_params.scale / (b_params.scale * result.scale)))
    quotients = INT32.times(INT32.times(dividends << headroom, reciprocals), multiplier)
    steps = INT32.scaled(quotients, 32 - shift - lengths - headroom).clip(-256, 256).astype(np.int32)
    table = compute_node(result.saturated(apply(Constant(steps.reshape(-1)))), {}, int)

    def divide(a: Node, b: Node) -> Node:
        row, column = (td.astype(Tensor(x), dtypes.int32) - np.iinfo(x.dtype).min for x in (a, b))
        return td.take(table, row * 256 + column, 0).node

    return tabulated(divide, a, b)


QUANTIZED.update(
    DIV=_arithmetic(_quantized_div),
    ADD=_arithmetic(quantized_add),
    MUL=_arithmetic(quantized_mul),
    SQUARED_DIFFERENCE=_arithmetic(quantized_squared_difference),
    SUB=_arithmetic(partial(quantized_add, fn=Fn.SUB)),
)


@quantized(*_COMPARISONS)
def _quantized_comparison(node: TfliteNode, *inputs: Tensor) -> Tensor:
    def scaled(index: int, x: Tensor) -> Tensor:
        params = node.input(index).params
        shifted = call(Fn.SHL, params.centred(x.node), _COMPARISON_HEADROOM)
        return Tensor(rescaled(shifted, params.scale, double_rounding=True))

    return _COMPARISONS[node.operation.name](*(scaled(i, x) for i, x in enumerate(inputs)))


@any_type("MAXIMUM", "MINIMUM")
def _extreme(node: TfliteNode, x: Tensor, y: Tensor) -> Tensor:
    fn = Fn.MAX if node.operation.name == "MAXIMUM" else Fn.MIN
    operands = (z.node for z in td.broadcast_arrays(x, y))
    return Tensor(tabulated(lambda a, b: elementwise(fn, Tensor(a), Tensor(b)).node, *operands))


@any_type("CAST")
def _cast(node: TfliteNode, x: Tensor) -> Tensor:
    return td.astype(x, node.output.dtype)


@any_type("SELECT", "SELECT_V2")
def _select(node: TfliteNode, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if node.operation.name == "SELECT" and condition.ndim == 1:  # A vector picks whole rows.
        condition = td.reshape(condition, condition.raw_shape + (1,) * (x.ndim - 1))
    return td.where(condition, x, y)
