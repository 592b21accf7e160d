"""The functions of one tensor. On bytes each is a table of 256 entries, which is worked out here."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tandem import functions as td
from tandem.compiler.composites.integer_ops import fixed_point, rescaled
from tandem.compiler.composites.quantized_arithmetic import QuantParams, all_codes, lookup, round_away, tabulated
from tandem.compiler.ir.builders import call
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, compute_node
from tandem.compiler.ir.primitives import require
from tandem.frontend.tensor import Tensor
from tandem.tflite.node import (
    CLAMPS,
    OPERATORS,
    QUANTIZED,
    Operator,
    TfliteNode,
    clamp,
    limited,
    nearest_codes,
    operator,
    plain,
    quantized,
)

_TABLE: dict[str, Operator] = {
    "ABS": plain(td.abs),
    "CEIL": plain(td.ceil),
    "COS": plain(td.cos),
    "ELU": plain(td.elu),
    "EXP": plain(td.exp),
    "FLOOR": plain(td.floor),
    "GELU": lambda node, x: td.gelu(x, "tanh" if node["Approximate"] else "none"),
    "HARD_SWISH": lambda node, x: x * clamp(x + 3, (0, 6)) / 6,
    "LEAKY_RELU": lambda node, x: td.where(x < 0, x * node["Alpha"], x),
    "LOG": plain(td.log),
    "LOGICAL_NOT": plain(td.logical_not),
    "LOGISTIC": plain(td.sigmoid),
    "NEG": plain(td.negative),
    "PRELU": lambda node, x, alpha: td.where(x < 0, x * alpha, x),
    "ROUND": plain(td.round),
    "RSQRT": plain(td.rsqrt),
    "SIGN": plain(td.sign),
    "SIN": plain(td.sin),
    "SQRT": plain(td.sqrt),
    "SQUARE": plain(td.square),
    "TANH": plain(td.tanh),
}
OPERATORS.update(_TABLE)


@operator(*CLAMPS)
def _clamp(node: TfliteNode, x: Tensor) -> Tensor:
    return clamp(x, CLAMPS[node.operation.name])


@quantized("ELU", "EXP", "GELU", "LOG", "LOGISTIC", "SQRT", "TANH")
def _through_floats(node: TfliteNode, x: Tensor) -> Tensor:
    params, result = node.input(0).params, node.output.params
    real = (all_codes(x.dtype).astype(np.float32) - params.zero) * params.scale
    values = compute_node(OPERATORS[node.operation.name](node, td.asarray(real)).node, {}, int)
    return Tensor(lookup(x.node, nearest_codes(values * (1 / np.float32(result.scale)), result)))


def _ratio(params: QuantParams, result: QuantParams, slope: float = 1) -> np.float32:
    """The factor from one scale to another, which LiteRT's activations work out in float32."""
    return np.float32(params.scale) * np.float32(slope) / np.float32(result.scale)


def _on_codes(function: Callable[[TfliteNode, QuantParams, QuantParams, Node], Node]) -> Operator:
    """An operator from a function of the operand's quantisation, the result's, and the codes."""
    return lambda node, x: Tensor(tabulated(partial(function, node, node.input(0).params, node.output.params), x.node))


def _quantized_clamp(node: TfliteNode, params: QuantParams, result: QuantParams, x: Node) -> Node:
    return limited(result, CLAMPS[node.operation.name]).requantized(params.centred(x), _ratio(params, result))


def _quantized_abs(node: TfliteNode, params: QuantParams, result: QuantParams, x: Node) -> Node:
    return result.requantized(call(Fn.ABS, params.centred(x)), _ratio(params, result))


def _sloped(x: Node, negative: Node, params: QuantParams, result: QuantParams, slope: float) -> Node:
    """The codes for x where that is not negative, and elsewhere for `negative * slope`."""
    above = rescaled(x, _ratio(params, result), double_rounding=True)
    below = rescaled(negative, _ratio(params, result, slope), double_rounding=True)
    return result.saturated(call(Fn.SELECT, call(Fn.LT, x, 0), below, above))


def _quantized_leaky_relu(node: TfliteNode, params: QuantParams, result: QuantParams, x: Node) -> Node:
    x, alpha = params.centred(x), node["Alpha"]
    return _sloped(x, x if alpha >= 0 else call(Fn.NEG, x), params, result, abs(alpha))


QUANTIZED.update(dict.fromkeys(CLAMPS, _on_codes(_quantized_clamp)))
QUANTIZED.update(ABS=_on_codes(_quantized_abs), LEAKY_RELU=_on_codes(_quantized_leaky_relu))


@quantized("PRELU")
def _quantized_prelu(node: TfliteNode, x: Tensor, alpha: Tensor) -> Tensor:
    params, slopes, result = node.input(0).params, node.input(1).params, node.output.params

    def prelu(x: Node, alpha: Node) -> Node:
        x = params.centred(x)
        return _sloped(x, call(Fn.MUL, x, slopes.centred(alpha)), params, result, slopes.scale)

    return Tensor(tabulated(prelu, *(y.node for y in td.broadcast_arrays(x, alpha))))


def _short_multiplier(factor: np.float32) -> tuple[int, int]:
    """A factor as a fraction of 15 bits, and a power of two."""
    multiplier, shift = map(int, fixed_point(factor))
    return min(multiplier + 2**15 >> 16, 2**15 - 1), 31 - shift


@quantized("HARD_SWISH")
def _quantized_hard_swish(node: TfliteNode, x: Tensor) -> Tensor:
    """Imports HARD_SWISH, which LiteRT computes in 16-bit fixed point as x times a gate from 0 to 1."""
    params, result = node.input(0).params, node.output.params
    fine, fine_scale = all_codes(x.dtype).astype(np.int64) - params.zero << 7, np.float32(params.scale) / 128
    multiplier, exponent = _short_multiplier(fine_scale / np.float32(result.scale))
    require(exponent <= 0, "the scale of its output is too small for that of its input")
    gate_multiplier, gate_exponent = _short_multiplier(fine_scale / np.float32(3 / 2**15))

    def scaled(x: Array, power: int) -> Array:
        return np.asarray(np.clip(round_away(x * 2.0**power), -(2**15), 2**15 - 1), np.int64)

    early = max(gate_exponent - 1, 0)
    gate = scaled(scaled(fine, early) * gate_multiplier + 2**14 >> 15, gate_exponent - early) + 2**15 >> 1
    steps = np.trunc(gate * (fine * multiplier + 2**14 >> 15) / 2**15) * 2.0**exponent
    return Tensor(lookup(x.node, nearest_codes(steps, result)))
