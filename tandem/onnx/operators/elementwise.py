"""The elementwise operators."""

import math
from collections.abc import Callable
from functools import reduce

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import truncated_quotient
from tandem.importers.integers import power
from tandem.onnx.node import OPERATORS, OnnxNode, Operator, element_type, operator, plain


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda node, *inputs: reduce(function, inputs)


_TABLE: dict[str, Operator] = {
    "Abs": plain(td.abs),
    "Acos": plain(td.acos),
    "Acosh": plain(td.acosh),
    "Add": plain(td.add),
    "And": plain(td.logical_and),
    "Asin": plain(td.asin),
    "Asinh": plain(td.asinh),
    "Atan": plain(td.atan),
    "Atanh": plain(td.atanh),
    "BitwiseAnd": plain(td.bitwise_and),
    "BitwiseNot": plain(td.bitwise_invert),
    "BitwiseOr": plain(td.bitwise_or),
    "BitwiseXor": plain(td.bitwise_xor),
    "Ceil": plain(td.ceil),
    "Cos": plain(td.cos),
    "Cosh": plain(td.cosh),
    "Equal": plain(td.equal),
    "Erf": plain(td.erf),
    "Exp": plain(td.exp),
    "Expm1": plain(td.expm1),
    "Floor": plain(td.floor),
    "Greater": plain(td.greater),
    "GreaterOrEqual": plain(td.greater_equal),
    "IsNaN": plain(td.isnan),
    "Less": plain(td.less),
    "LessOrEqual": plain(td.less_equal),
    "Log1p": plain(td.log1p),
    "Mul": plain(td.multiply),
    "Neg": plain(td.negative),
    "Not": plain(td.logical_not),
    "Or": plain(td.logical_or),
    "Reciprocal": plain(td.reciprocal),
    "Relu": plain(td.relu),
    "Round": plain(td.round),
    "Sigmoid": plain(td.sigmoid),
    "Sign": plain(td.sign),
    "Sin": plain(td.sin),
    "Sinh": plain(td.sinh),
    "Sqrt": plain(td.sqrt),
    "Sub": plain(td.subtract),
    "Tan": plain(td.tan),
    "Tanh": plain(td.tanh),
    "Where": plain(td.where),
    "Xor": plain(td.logical_xor),
    "BitShift": lambda node, x, y: x << y if node.get("direction") == "LEFT" else x >> y,
    "CastLike": lambda node, x, like: td.astype(x, like.dtype),
    "Div": lambda node, x, y: x / y if x.dtype in dtypes.FLOATS else truncated_quotient(x, y),
    "Elu": lambda node, x: td.elu(x, node.get("alpha", 1.0)),
    "Gelu": lambda node, x: td.gelu(x, node.get("approximate", "none")),
    "LeakyRelu": lambda node, x: td.where(x < 0, x * node.get("alpha", 0.01), x),
    "Max": _variadic(td.maximum),
    "Mean": lambda node, *inputs: reduce(td.add, inputs) / len(inputs),
    "Min": _variadic(td.minimum),
    "Mod": lambda node, x, y: td.fmod(x, y) if node.get("fmod") else x % y,
    "Pow": plain(power),
    "Softplus": lambda node, x: td.logaddexp(x, 0),
    "Sum": _variadic(td.add),
}
OPERATORS.update(_TABLE)


@operator("Cast")
def _cast(node: OnnxNode, x: Tensor) -> Tensor:
    return td.astype(x, element_type(node.get("to"), "its result"))


@operator("Clip")
def _clip(node: OnnxNode, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return td.clip(x, node.get("min", low), node.get("max", high))


@operator("Dropout")
def _dropout(node: OnnxNode, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    require(
        training is None or not any(node.sizes(training)) or (ratio is not None and node.sizes(ratio) == [0]),
        "training mode is not supported",
    )
    return [x, td.ones_like(x, dtypes.bool_)]


@operator("IsInf")
def _is_inf(node: OnnxNode, x: Tensor) -> Tensor:
    above, below = (bool(node.get(f"detect_{side}", 1)) for side in ("positive", "negative"))
    return ((x == math.inf) & above) | ((x == -math.inf) & below)
