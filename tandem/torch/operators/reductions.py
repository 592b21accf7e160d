"""ATen's reductions, scans, softmax, sorts and matmuls."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.primitives import TensorType
from tandem.compiler.ir.symbolic import Size
from tandem.frontend import sorting
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import wide_matmul, widened
from tandem.functions.reductions import extreme_with_index, var_mean
from tandem.functions.scans import associative_scan, running_extremes
from tandem.torch.table import OPERATORS, Operator


def _axes(x: Tensor, axes: Any) -> Any:
    """Converts ATen's axes, for which None or an empty list means all of them."""
    return () if not x.ndim else None if axes is None or axes == [] else axes


def _reduction(function: Callable[[Tensor, Any], Tensor], *, converts: bool = False) -> Operator:
    def run(out: TensorType, x: Tensor, axes: Any = None, *_: Any) -> Tensor:
        x = td.astype(x, out.dtype) if converts else x
        return td.reshape(function(x, _axes(x, axes)), out.shape)

    return run


def _of_all(operator: Operator) -> Operator:
    return lambda out, x, *_: operator(out, x)


def _along(function: Callable[..., Any]) -> Operator:
    """Wraps an operator along an axis, for which PyTorch treats a scalar as a vector of one element."""

    def run(out: TensorType, x: Tensor, *arguments: Any) -> list[Tensor]:
        results = function(out, x if x.ndim else x[None], *arguments)
        return [td.reshape(y, out.shape) for y in ([results] if isinstance(results, Tensor) else results)]

    return run


def _var_mean(out: TensorType, x: Tensor, axes: Any, correction: Any, *_: Any) -> list[Tensor]:
    results = var_mean(x, _axes(x, axes), correction=1 if correction is None else correction)
    return [td.reshape(y, out.shape) for y in results]


def _variance(out: TensorType, *arguments: Any) -> Tensor:
    return _var_mean(out, *arguments)[0]


def _sorted(x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    return list(sorting.sort_with_indices(x, axis, descending=descending))


def _ranked(x: Tensor, axis: int, rank: Size) -> list[Tensor]:
    return [td.narrow(y, axis, rank, 1) for y in _sorted(x, axis, descending=False)]


def _median(x: Tensor, axis: int) -> list[Tensor]:
    """Returns the median and its position. That is the lower of two in the middle, or the first NaN."""
    (values, places), spoilt = _ranked(x, axis, (x.raw_shape[axis] - 1) // 2), td.any(td.isnan(x), axis, keepdims=True)
    return [
        td.where(spoilt, td.max(x, axis, keepdims=True), values),
        td.where(spoilt, td.argmax(x, axis, keepdims=True), places),
    ]


def _pair_distances(out: TensorType, x: Tensor, p: float) -> Tensor:
    return _distances(x, x, p)[tuple(np.triu_indices(int(x.raw_shape[0]), 1))]


def _trilinear(out: TensorType, *arguments: Any) -> Tensor:
    a, b, c = map(td.expand_dims, arguments[:3], arguments[3:6])
    return td.sum(a * b * c, arguments[6])


def _addmm(out: TensorType, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    if out.dtype not in dtypes.FLOATS:  # PyTorch truncates the factors.
        alpha, beta = (int(x) if isinstance(x, float) else x for x in (alpha, beta))
    result = td.multiply(wide_matmul(a, b), alpha)
    return result if beta == 0 else result + td.astype(bias, result.dtype) * beta


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    gaps = td.abs(a[..., None, :] - b[..., None, :, :])
    return (
        td.sum(gaps != 0, -1) if p == 0 else td.max(gaps, -1) if p == math.inf else td.pow(td.sum(gaps**p, -1), 1 / p)
    )


_TABLE: dict[str, Operator] = {
    "_cdist_forward": lambda out, a, b, p, *_: _distances(a, b, p),
    "_log_softmax": _along(lambda out, x, axis, *_: td.log_softmax(td.astype(x, out.dtype), axis)),
    "_safe_softmax": _along(lambda out, x, axis, *_: td.softmax(td.astype(x, out.dtype), axis)),
    "_softmax": _along(lambda out, x, axis, *_: td.softmax(td.astype(x, out.dtype), axis)),
    "_pdist_forward": _pair_distances,
    "_trilinear": _trilinear,
    "addbmm": lambda out, bias, a, b, *factors: _addmm(
        out, bias, td.flatten(td.swapaxes(a, 0, 1), 1), td.flatten(b, 0, 1), *factors
    ),
    "addmm": _addmm,
    "amax": _reduction(td.max),
    "amin": _reduction(td.min),
    "any": _reduction(td.any),
    "any.dims": lambda out, x, axes, *_: td.reshape(td.any(x, axes if x.ndim else None), out.shape),
    "argmax": _along(lambda out, x, axis, *_: td.argmax(x, axis)),
    "argmin": _along(lambda out, x, axis, *_: td.argmin(x, axis)),
    "cummax": _along(lambda out, x, axis: running_extremes(Fn.MAX, x, axis)),
    "cummin": _along(lambda out, x, axis: running_extremes(Fn.MIN, x, axis)),
    "cumprod": _along(lambda out, x, axis, *_: td.cumprod(x, axis, out.dtype)),
    "cumsum": _along(lambda out, x, axis, *_: td.cumsum(x, axis, out.dtype)),
    "kthvalue": _along(lambda out, x, k, axis, *_: _ranked(x, axis, k - 1)),
    "logcumsumexp": _along(lambda out, x, axis: associative_scan(td.logaddexp, widened(x)[0], axis)),
    "max.default": _reduction(td.max),
    "max.dim": _along(lambda out, x, axis, *_: extreme_with_index(Fn.MAX, x, axis)),
    "mean.default": _of_all(_reduction(td.mean, converts=True)),
    "mean.dim": _reduction(td.mean, converts=True),
    "median.default": _along(lambda out, x: _median(td.flatten(x), 0)[0]),
    "median.dim": _along(lambda out, x, axis, *_: _median(x, axis)),
    "min.default": _reduction(td.min),
    "min.dim": _along(lambda out, x, axis, *_: extreme_with_index(Fn.MIN, x, axis)),
    "mm": lambda out, a, b, *_: wide_matmul(a, b),
    "_int_mm": lambda out, a, b: wide_matmul(a, b),
    "prims::sum": _reduction(td.sum, converts=True),
    "prims::var": _variance,
    "prod.default": _of_all(_reduction(td.prod, converts=True)),
    "prod.dim_int": _reduction(td.prod, converts=True),
    "sort.default": _along(lambda out, x, axis, descending: _sorted(x, axis, descending)),
    "sort.stable": _along(lambda out, x, _, axis, descending: _sorted(x, axis, descending)),
    "sum.default": _of_all(_reduction(td.sum, converts=True)),
    "sum.dim_IntList": _reduction(td.sum, converts=True),
    "topk": _along(lambda out, x, k, axis, largest, _: sorting.topk(x, k, axis, largest=largest)),
    "var.correction": _variance,
    "var_mean.correction": _var_mean,
}
OPERATORS.update(_TABLE)
