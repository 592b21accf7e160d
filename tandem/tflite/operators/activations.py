"""The functions of one tensor. On bytes each is a table of 256 entries, which is worked out here."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tandem import functions as td
from tandem.compiler.composites.integer_ops import fixed_point, rescaled
from tandem.compiler.composites.quantized_arithmetic import (
    ClampedEncoding,
    all_codes,
    lookup,
    tabulated,
)
from tandem.compiler.ir.builders import call
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import require
from tandem.frontend.tensor import Tensor
from tandem.tflite.fixed_point import INT16, inverse_square_root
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

_ROOT_BITS = 20
"""The fraction bits of an inverse square root of codes."""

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


@quantized("ELU")
def _quantized_elu(node: TfliteNode, x: Tensor) -> Tensor:
    """Imports ELU, for which LiteRT rounds the exponential to float32 before it subtracts 1."""
    real, result = node.input(0).params.values(all_codes(x.dtype)), node.output.params
    values = np.where(real < 0, np.exp(real, dtype=np.float64).astype(np.float32) - 1, real)
    return Tensor(lookup(x.node, nearest_codes(values * (1 / np.float32(result.scale)), result)))


@quantized("EXP", "GELU", "LOG", "LOGISTIC", "SQRT", "TANH")
def _through_floats(node: TfliteNode, x: Tensor) -> Tensor:
    """Tabulates a function's float32 values. LiteRT rounds them to the nearest code, but a square root toward 0."""
    params, result = node.input(0).params, node.output.params
    real = td.asarray(params.values(all_codes(x.dtype)), np.float64)
    values = node.shapes(OPERATORS[node.operation.name](node, real).node).astype(np.float32)
    scale = np.float32(result.scale)
    steps = np.trunc(values / scale) if node.operation.name == "SQRT" else values * (1 / scale)
    return Tensor(lookup(x.node, nearest_codes(steps, result)))


def _on_codes(function: Callable[[TfliteNode, ClampedEncoding, ClampedEncoding, Node], Node]) -> Operator:
    """An operator from a function of the operand's quantisation, the result's, and the codes."""
    return lambda node, x: Tensor(tabulated(partial(function, node, node.input(0).params, node.output.params), x.node))


def _quantized_clamp(node: TfliteNode, params: ClampedEncoding, result: ClampedEncoding, x: Node) -> Node:
    return limited(result, CLAMPS[node.operation.name]).requantized(params.centred(x), params.scale / result.scale)


def _quantized_abs(node: TfliteNode, params: ClampedEncoding, result: ClampedEncoding, x: Node) -> Node:
    return result.requantized(call(Fn.ABS, params.centred(x)), params.scale / result.scale)


def _sloped(x: Node, negative: Node, params: ClampedEncoding, result: ClampedEncoding, slope: float) -> Node:
    """The codes for x where that is not negative, and elsewhere for `negative * slope`."""
    above = rescaled(x, params.scale / result.scale, double_rounding=True)
    below = rescaled(negative, params.scale * slope / result.scale, double_rounding=True)
    return result.saturated(call(Fn.SELECT, call(Fn.LT, x, 0), below, above))


def _quantized_leaky_relu(node: TfliteNode, params: ClampedEncoding, result: ClampedEncoding, x: Node) -> Node:
    x, alpha = params.centred(x), node["Alpha"]
    return _sloped(x, x if alpha >= 0 else call(Fn.NEG, x), params, result, abs(alpha))


def _quantized_rsqrt(node: TfliteNode, params: ClampedEncoding, result: ClampedEncoding, x: Node) -> Node:
    multiplier, shift = inverse_square_root(x := params.centred(x))
    root = call(Fn.RESCALE, 1, multiplier, call(Fn.ADD, shift, 31 - _ROOT_BITS))
    factor = 2**-_ROOT_BITS / (np.sqrt(params.scale) * result.scale)
    return result.saturated(call(Fn.SELECT, call(Fn.LE, x, 0), 255, rescaled(root, factor, double_rounding=True)))


QUANTIZED.update(dict.fromkeys(CLAMPS, _on_codes(_quantized_clamp)))
QUANTIZED.update(
    ABS=_on_codes(_quantized_abs), LEAKY_RELU=_on_codes(_quantized_leaky_relu), RSQRT=_on_codes(_quantized_rsqrt)
)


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

    early = max(gate_exponent - 1, 0)
    gate = INT16.scaled(INT16.times(INT16.scaled(fine, early), gate_multiplier), gate_exponent - early) + 2**15 >> 1
    steps = np.trunc(gate * INT16.times(fine, multiplier) / 2**15) * 2.0**exponent
    return Tensor(lookup(x.node, nearest_codes(steps, result)))
