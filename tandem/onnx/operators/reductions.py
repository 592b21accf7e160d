"""ONNX's reductions, scans, softmax and top-k."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tandem import functions as td
from tandem.compiler.composites.softmax import fills_tiles
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.symbolic import product, vmax
from tandem.frontend import sorting
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.scans import associative_scan
from tandem.functions.shapes import as_axes, as_axis
from tandem.importers.integers import integer_mean, integer_sqrt
from tandem.importers.rearranging import running
from tandem.onnx.node import OPERATORS, OnnxNode, Operator, operator


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def run(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
        listed = node.ints("axes", axes) or ([] if node.get("noop_with_empty_axes") else None)
        return td.astype(function(x, listed, keepdims=bool(node.get("keepdims", 1))), x.dtype)

    return run


def _arg_reduction(function: Callable[..., Tensor]) -> Operator:
    def run(node: OnnxNode, x: Tensor) -> Tensor:
        axis, keepdims = as_axis(node.get("axis", 0), x.ndim), bool(node.get("keepdims", 1))
        if node.get("select_last_index"):
            return -function(td.flip(x, axis), axis, keepdims=keepdims) + (x.raw_shape[axis] - 1)
        return function(x, axis, keepdims=keepdims)

    return run


def _normalisation(function: Callable[..., Tensor]) -> Operator:
    def run(node: OnnxNode, x: Tensor) -> Tensor:
        if node.opset >= 13:
            return function(x, node.get("axis", -1))
        return function(x, range(as_axis(node.get("axis", 1), x.ndim), x.ndim))

    return run


def _log_of_sum(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    """Returns the log-sum-exp as two terms: the maximum, and a rest that keeps its digits however small it is."""
    peak = td.where(td.isfinite(top := td.max(x, axes, keepdims=True)), top, 0)
    others = td.sum(td.where(x == peak, 0, td.exp(x - peak)), axes, keepdims=True)
    peaks = td.sum(td.astype(x == peak, x.dtype), axes, keepdims=True)
    return peak, td.log1p(others + (peaks - 1))


def _log_softmax(x: Tensor, axes: Any) -> Tensor:
    x, dtype = widened(x)
    peak, rest = _log_of_sum(x, axes)
    return td.astype(x - peak - rest, dtype)


def _softmax(x: Tensor, axes: Any) -> Tensor:
    """Imports `Softmax`. In float16 it rounds at each step, as the standard's definition does.

    That leaves out a sum that might then overflow, and scores that are large enough for flash attention.
    """
    length = vmax(product(x.raw_shape[i] for i in as_axes(axes, x.ndim)))
    if x.dtype != dtypes.float16 or length > np.finfo(x.dtype).max.item() or fills_tiles(x.raw_shape):
        return td.softmax(x, axes)
    weights = td.exp(x - td.where(td.isinf(top := td.max(x, axes, keepdims=True)), 0, top))
    return weights / td.maximum(td.sum(weights, axes, keepdims=True), 1)


@operator("Log")
def _log(node: OnnxNode, x: Tensor) -> Tensor:
    """Imports `Log`. That of a sum of exponentials is computed from their arguments, so that it cannot overflow."""
    if (summed := node.made_by("ReduceSum", x)) and (raised := node.made_by("Exp", summed[1][0])):
        log_sum = _reduction(lambda x, axes, keepdims: td.add(*_log_of_sum(x, axes)))
        return td.astype(td.reshape(log_sum(summed[0], widened(*raised[1])[0], *summed[1][1:]), x.raw_shape), x.dtype)
    return td.log(x)


def _running(function: Callable[[Tensor, int], Tensor], start: float) -> Operator:
    def run(node: OnnxNode, x: Tensor, given: Tensor | None = None) -> Tensor:
        axis = node.get("axis", -1) if given is None else int(*node.sizes(given))
        return running(function, x, axis, start=start, reverse=node.get("reverse"), exclusive=node.get("exclusive"))

    return run


def _hardmax(x: Tensor, axes: int | range) -> Tensor:
    first, *_, last = as_axes(axes, x.ndim) * 2
    merged = td.flatten(x, first, last)
    places = td.reshape(
        td.arange(merged.raw_shape[first]), merged.raw_shape[first : first + 1] + (1,) * (x.ndim - 1 - last)
    )
    return td.reshape(td.astype(places == td.argmax(merged, first, keepdims=True), x.dtype), x.raw_shape)


def _sum_of(function: Callable[[Tensor], Tensor], then: Callable[[Tensor], Tensor] = td.asarray) -> Operator:
    def run(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
        return then(td.sum(function(td.astype(x, dtypes.arithmetic_type(x.dtype))), axes, keepdims=keepdims))

    return _reduction(run)


def _mean(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    return (td.mean if x.dtype in dtypes.FLOATS else integer_mean)(x, axes, keepdims=keepdims)


def _euclidean_norm(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    if x.dtype in dtypes.FLOATS:
        return td.sqrt(td.sum(td.square(widened(x)[0]), axes, keepdims=keepdims))
    wide = x if x.dtype == dtypes.uint64 else td.astype(x, dtypes.int64)
    return integer_sqrt(td.sum(td.square(wide), axes, keepdims=keepdims))


def _log_sum_exp(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    """Imports `ReduceLogSumExp`. For integers, the maximum stays exact, and the result is rounded toward zero."""
    if x.dtype in dtypes.FLOATS:
        return td.logsumexp(x, axes, keepdims=keepdims)
    peak = td.max(x, axes, keepdims=True)
    gaps = td.astype(peak - x, dtypes.float32)
    rest = td.logsumexp(td.where(gaps < 0, -math.inf, -gaps), axes, keepdims=keepdims)  # A negative gap has wrapped.
    peak = td.reshape(peak, rest.raw_shape)
    floor = peak + td.astype(rest, x.dtype)
    return td.where((floor < 0) & (td.floor(rest) != rest), floor + 1, floor)


_TABLE: dict[str, Operator] = {
    "ArgMax": _arg_reduction(td.argmax),
    "ArgMin": _arg_reduction(td.argmin),
    "CumProd": _running(td.cumprod, 1),
    "CumSum": _running(td.cumsum, 0),
    "Einsum": lambda node, *inputs: td.einsum(node.get("equation"), *inputs),
    "Hardmax": _normalisation(_hardmax),
    "LogCumSumExp": _running(lambda x, axis: associative_scan(td.logaddexp, widened(x)[0], axis), -math.inf),
    "LogSoftmax": _normalisation(_log_softmax),
    "ReduceL1": _sum_of(td.abs),
    "ReduceL2": _reduction(_euclidean_norm),
    "ReduceLogSum": _sum_of(td.asarray, td.log),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": _reduction(td.max),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(td.min),
    "ReduceProd": _reduction(td.prod),
    "ReduceSum": _reduction(td.sum),
    "ReduceSumSquare": _sum_of(td.square),
    "Softmax": _normalisation(_softmax),
}
OPERATORS.update(_TABLE)


@operator("TopK")
def _top_k(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    (count,) = [node.get("k")] if k is None else node.sizes(k)
    return list(sorting.topk(x, count, node.get("axis", -1), largest=bool(node.get("largest", 1))))
