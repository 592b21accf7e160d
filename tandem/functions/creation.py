"""Functions that create tensors, and that change their type."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from tandem.backends import get_backend
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import results_of
from tandem.compiler.ir.graph import apply
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Iota,
    MultiResult,
    Primitive,
    Reshape,
    Shape,
    require,
)
from tandem.compiler.ir.symbolic import Expr, Question, Size, ceil_div
from tandem.compiler.ir.symint import SymInt, unwrap
from tandem.compiler.ir.unbacked import clamped
from tandem.frontend.scope import current_scope
from tandem.frontend.tensor import Tensor
from tandem.runtime.runner import host_array

__all__ = ["arange", "asarray", "astype", "eye", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"]

TensorLike: TypeAlias = Any
"""A Tensor, a NumPy array, nested lists, a Python number or a dynamic size."""


def build(op: Primitive, *inputs: Tensor) -> Tensor:
    return Tensor(apply(op, *(tensor.node for tensor in inputs)))


def build_all(op: MultiResult, *inputs: Tensor) -> list[Tensor]:
    """Applies an operator that has several results."""
    return list(map(Tensor, results_of(build(op, *inputs).node)))


def as_size(size: Any) -> Size:
    if isinstance(size, SymInt):
        size = size.expr
    require(isinstance(size, Expr) or hasattr(size, "__index__"), f"a size must be an integer, not {size!r}")
    return size if isinstance(size, Expr) else operator.index(size)


def as_shape(shape: Size | Iterable[Size]) -> Shape:
    return tuple(map(as_size, shape)) if isinstance(shape, Iterable) else (as_size(shape),)


def asarray(value: TensorLike, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """Converts a value to a tensor. Arrays keep their type, Python floats become float32, and integers int64."""
    if isinstance(value, SymInt):
        value = value.expr
    if isinstance(value, Question):
        value = asarray(value.margin) >= 0
    if isinstance(value, Expr):
        value = build(Reshape(()), build(Iota(value, 0, 1)))
    if isinstance(value, list | tuple) and _holds_tensors(value):
        parts = [asarray(part, dtype) for part in value]
        kind = reduce(dtypes.promote, (part.dtype for part in parts))
        value = build(Concat(0), *(build(Reshape((1, *unwrap(part.shape))), astype(part, kind)) for part in parts))
    if isinstance(value, Tensor) and device is None:
        return value if dtype is None else astype(value, dtype)
    array = host_array(value, "the value")
    if dtype is not None:
        array = dtypes.convert(array, dtypes.as_dtype(dtype))
    elif array.dtype == dtypes.float64 and not hasattr(value, "dtype"):
        array = dtypes.convert(array, dtypes.float32)
    if device is not None:
        backend = get_backend(device)
        return Tensor.holding(backend.place(np.asarray(array, order="C")), backend.name)
    array = array.copy()
    scope = current_scope()
    is_constant = array.ndim == 0 or (scope and not scope.recording.eager)
    return build(Constant(array)) if is_constant else Tensor.holding(array, None)


def _holds_tensors(value: Any) -> bool:
    return (
        any(map(_holds_tensors, value))
        if isinstance(value, list | tuple)
        else isinstance(value, Tensor | Expr | SymInt)
    )


def astype(x: TensorLike, dtype: Any) -> Tensor:
    x, dtype = asarray(x), dtypes.as_dtype(dtype)
    return x if x.dtype == dtype else build(Cast(dtype), x)


def full(shape: Size | Iterable[Size], fill_value: TensorLike, dtype: Any = None) -> Tensor:
    return build(Broadcast(as_shape(shape)), asarray(fill_value, dtype))


def zeros(shape: Size | Iterable[Size], dtype: Any = dtypes.float32) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Size | Iterable[Size], dtype: Any = dtypes.float32) -> Tensor:
    return full(shape, 1, dtype)


def full_like(x: TensorLike, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    x = asarray(x)
    return full(x.raw_shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: TensorLike, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: TensorLike, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


def eye(rows: Size, columns: Size | None = None, dtype: Any = dtypes.float32) -> Tensor:
    rows, columns = unwrap(rows), unwrap(columns)
    return astype(
        build(Reshape((as_size(rows), 1)), arange(rows)) == arange(rows if columns is None else columns), dtype
    )


def arange(start: Size | float, stop: Size | float | None = None, step: float = 1, dtype: Any = None) -> Tensor:
    start, stop = unwrap(start), unwrap(stop)
    if stop is None:
        start, stop = 0, start
    require(step != 0, "arange needs a step that is not 0")
    if any(isinstance(bound, float | np.floating) for bound in (start, stop, step)):
        return asarray(np.arange(float(start), float(stop), step), dtypes.float32 if dtype is None else dtype)
    first, stride = as_size(start), int(step)
    span = (as_size(stop) - first) * (1 if stride > 0 else -1)
    return asarray(build(Iota(first, stride, ceil_div(clamped(span), abs(stride)))), dtype)
