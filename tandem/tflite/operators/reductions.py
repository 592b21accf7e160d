"""Reductions, scans, softmax, norms and top-k."""

from collections.abc import Callable

import numpy as np

from tandem import functions as td
from tandem.compiler.composites.axes import broadcast, reduced
from tandem.compiler.composites.quantized_arithmetic import quantized_mean, quantized_sum
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import vmax
from tandem.frontend import sorting
from tandem.frontend.tensor import Tensor
from tandem.functions.shapes import as_axis
from tandem.importers import spatial
from tandem.importers.integers import integer_mean
from tandem.importers.quantization import quantize
from tandem.importers.rearranging import running
from tandem.tflite.fixed_point import MOST_ROOTED, inverse_square_root
from tandem.tflite.node import OPERATORS, QUANTIZED, Operator, TfliteNode, any_type, operator, quantized

_LEAST_NORM = 1e-6


def _axes(node: TfliteNode, x: Tensor, axes: Tensor) -> list[int]:
    return sorted({as_axis(axis, x.ndim) for axis in node.ints(axes)}) if x.ndim else []


def _reduction(function: Callable[..., Tensor]) -> Operator:
    return lambda node, x, axes: td.astype(function(x, _axes(node, x, axes), keepdims=bool(node["KeepDims"])), x.dtype)


def _quantized_reduction(function: Callable[..., Node]) -> Operator:
    def run(node: TfliteNode, x: Tensor, given: Tensor) -> Tensor:
        axes = _axes(node, x, given)
        y = Tensor(function(x.node, node.input(0).params, axes, node.output.params))
        return td.expand_dims(y, axes) if node["KeepDims"] else y

    return run


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return (td.mean if x.dtype in dtypes.FLOATS else integer_mean)(x, axes, keepdims=keepdims)


_TABLE: dict[str, Operator] = {
    "CUMSUM": lambda node, x, axis: running(
        td.cumsum, x, *node.ints(axis), start=0, reverse=node["Reverse"], exclusive=node["Exclusive"]
    ),
    "L2_NORMALIZATION": lambda node, x: x / td.maximum(td.sqrt(td.sum(x * x, -1, keepdims=True)), _LEAST_NORM),
    "LOG_SOFTMAX": lambda node, x: td.log_softmax(x),
    "MEAN": _reduction(_mean),
    "REDUCE_ALL": _reduction(td.all),
    "REDUCE_ANY": _reduction(td.any),
    "REDUCE_PROD": _reduction(td.prod),
    "SOFTMAX": lambda node, x: td.softmax(x if node["Beta"] == 1 else x * node["Beta"]),
    "SUM": _reduction(td.sum),
}
OPERATORS.update(_TABLE)
QUANTIZED.update(MEAN=_quantized_reduction(quantized_mean), SUM=_quantized_reduction(quantized_sum))
any_type("REDUCE_MAX")(_reduction(td.max))
any_type("REDUCE_MIN")(_reduction(td.min))


@any_type("ARG_MAX", "ARG_MIN")
def _arg_extreme(node: TfliteNode, x: Tensor, axis: Tensor) -> Tensor:
    function = td.argmax if node.operation.name == "ARG_MAX" else td.argmin
    return td.astype(function(x, *node.ints(axis)), node.output.dtype)


@any_type("TOPK_V2")
def _top_k(node: TfliteNode, x: Tensor, k: Tensor) -> list[Tensor]:
    (count,) = node.sizes(k)
    values, places = sorting.topk(x, count)
    return [values, td.astype(places, node.operation.outputs[1].dtype)]


@quantized("LOG_SOFTMAX", "SOFTMAX")
def _quantized_softmax(node: TfliteNode, x: Tensor) -> Tensor:
    """Imports a softmax of codes through floats, which is within one step of LiteRT's fixed point."""
    y, result = OPERATORS[node.operation.name](node, node.real(0, x)), node.output.params
    return quantize(y * float(1 / np.float32(result.scale)), 1, result.zero, result.dtype)


@quantized("L2_NORMALIZATION")
def _quantized_l2_normalization(node: TfliteNode, x: Tensor) -> Tensor:
    """Imports L2_NORMALIZATION, whose codes always have a scale of 1/128."""
    require(vmax(x.raw_shape[-1]) * 255**2 < MOST_ROOTED, f"the rows of {x.type} are too long for its fixed point")
    centred = node.input(0).params.centred(x.node)
    squares = reduced(Fn.ADD, call(Fn.MUL, centred, centred), x.ndim - 1)
    multiplier, shift = inverse_square_root(squares)
    if x.dtype == dtypes.uint8:
        centred, shift = call(Fn.SHL, centred, 7), call(Fn.ADD, shift, 7)
    operands = (broadcast(y, x.raw_shape) for y in (multiplier, call(Fn.ADD, shift, 31 - 7)))
    return Tensor(node.output.params.saturated(call(Fn.RESCALE_DOUBLE, centred, *operands)))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(node: TfliteNode, x: Tensor) -> Tensor:
    reach = min(node["Radius"], int(x.raw_shape[-1]))
    return spatial.local_response_norm(x, x.ndim - 1, (reach, reach), node["Bias"], node["Alpha"], node["Beta"])
