"""Operators that make tensors, or rearrange them by rules that do not depend on data."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import Iota, Slice, TensorType, Update
from tandem.compiler.ir.symbolic import Expr, Size, minimum, positive_part
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike, build
from tandem.functions.indexing import slice_axis
from tandem.functions.shapes import as_axis, diagonal
from tandem.importers.rearranging import padded
from tandem.nn.windows import Windows
from tandem.torch.table import OPERATORS, Operator, operator
from tandem.torch.values import inverse_order


def _start(position: Size | None, size: Size) -> Size:
    return 0 if position is None else minimum(position, size) if position >= 0 else positive_part(position + size)


@operator("slice")
def _slice(out: TensorType, x: Tensor, axis: int, start: Any, end: Any, step: Size) -> Tensor:
    """A slice. It takes PyTorch's own length, so that later shapes have the forms that PyTorch gives them."""
    axis = as_axis(axis, x.ndim)
    if (length := out.shape[axis]) is None:
        return slice_axis(x, axis, slice(start, end, step))
    if isinstance(start, Tensor):
        return td.take(x, start + td.arange(length) * step, axis)
    return build(Slice(axis, _start(start, x.raw_shape[axis]) if length != 0 else 0, int(step), length), x)


@operator("slice_scatter")
def _slice_scatter(out: TensorType, x: Tensor, part: Tensor, axis: int, start: Any, end: Any, step: Size) -> Tensor:
    axis = as_axis(axis, x.ndim)
    return build(Update.along(axis, x.ndim, _start(start, x.raw_shape[axis]), int(step)), x, td.astype(part, x.dtype))


@operator("split_with_sizes")
def _split(out: TensorType, x: Tensor, lengths: Sequence[Size], axis: int) -> list[Tensor]:
    starts = accumulate(lengths, initial=0)
    return [build(Slice(as_axis(axis, x.ndim), a, 1, n), x) for a, n in zip(starts, lengths, strict=False)]


@operator("cat", "prims::cat")
def _cat(out: TensorType, parts: Sequence[Tensor], axis: int) -> Tensor:
    """A concatenation, in which an empty vector joins a tensor of any shape."""
    return td.concat([td.astype(x, out.dtype) for x in parts if x.ndim == len(out.shape)], axis)


@operator("diagonal")
def _diagonal(out: TensorType, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    for axis, start in ((first, max(-offset, 0)), (second, max(offset, 0))):
        x = td.narrow(x, axis, start if out.shape[-1] != 0 else 0, out.shape[-1])
    return diagonal(x, as_axis(first, x.ndim), as_axis(second, x.ndim))


@operator("diagonal_scatter")
def _diagonal_scatter(out: TensorType, x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes, places = [as_axis(first, x.ndim), as_axis(second, x.ndim)], td.arange(part.raw_shape[-1])
    order = [*(i for i in range(x.ndim) if i not in axes), *axes]
    x = td.updated(td.permute_dims(x, order), (..., places + max(-offset, 0), places + max(offset, 0)), part)
    return td.permute_dims(x, inverse_order(order))


@operator("unfold")
def _unfold(out: TensorType, x: Tensor, axis: int, width: int, step: int) -> Tensor:
    axis = as_axis(axis, (x := x if x.ndim else x[None]).ndim)
    windows = Windows.strided(x.raw_shape[axis], width, step, (0, 0)).take(x, axis, 0)
    return td.reshape(td.moveaxis(windows, axis, -1), out.shape)


def _padding(mode: str) -> Operator:
    def run(out: TensorType, x: Tensor, widths: Sequence[Size], value: TensorLike = 0) -> Tensor:
        pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
        return padded(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, value)

    return run


@operator("arange.start_step")
def _arange(out: TensorType, start: Any, end: Any, step: Any, *_: Any) -> Tensor:
    if out.dtype == dtypes.int64:  # PyTorch truncates them.
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    if out.dtype not in dtypes.FLOATS and isinstance(start, int | Expr) and isinstance(step, int):
        return build(Iota(start, step, *out.shape))
    return td.add(td.arange(out.shape[0], dtype=dtypes.arithmetic_type(out.dtype)) * step, start)


@operator("prims::broadcast_in_dim")
def _broadcast_in_dim(out: TensorType, x: Tensor, shape: Any, axes: Sequence[int]) -> Tensor:
    return td.broadcast_to(td.expand_dims(x, [i for i in range(len(shape)) if i not in axes]), out.shape)


def _at(x: Tensor, axis: int, position: Any) -> tuple[Any, ...]:
    return (slice(None),) * as_axis(axis, x.ndim) + (position,)


@operator(
    "_to_copy",
    "alias",
    "clone",
    "detach",
    "lift_fresh",
    "lift_fresh_copy",
    "prims::convert_element_type",
    "prims::copy_strided",
    "prims::view_of",
)
def _same(out: TensorType, x: Tensor, *_: Any) -> Tensor:
    return x


@operator(
    "_unsafe_view", "squeeze", "unsqueeze", "view.default", "prims::collapse_view", "prims::split_dim", "prims::squeeze"
)
def _reshape(out: TensorType, x: Tensor, *_: Any) -> Tensor:
    return td.reshape(x, [-1 if size is None else size for size in out.shape])


@operator(
    "_efficientzerotensor", "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"
)
def _empty(out: TensorType, *_: Any) -> Tensor:
    return td.zeros(out.shape, out.dtype)


@operator("fill", "full", "full_like")
def _full(out: TensorType, like: Any, value: TensorLike, *_: Any) -> Tensor:
    return td.full(out.shape, value, out.dtype)


_TABLE: dict[str, Operator] = {
    "arange.default": lambda out, end, *_: _arange(out, 0, end, 1),
    "arange.start": lambda out, start, end, *_: _arange(out, start, end, 1),
    "constant_pad_nd": _padding("constant"),
    "copy": lambda out, target, x, *_: td.broadcast_to(x, out.shape),
    "expand": lambda out, x, *_: td.broadcast_to(x, out.shape),
    "flip": lambda out, x, axes: td.flip(x, axes) if x.ndim else x,
    "permute": lambda out, x, axes: td.permute_dims(x, axes),
    "prims::iota": lambda out, length, start, step, *_: _arange(out, start, None, step),
    "prims::scalar_tensor": lambda out, value, *_: td.asarray(value, out.dtype),
    "repeat": lambda out, x, counts: td.tile(x, counts),
    "scalar_tensor": lambda out, value, *_: td.asarray(value, out.dtype),
    "select.int": lambda out, x, axis, position: x[_at(x, axis, position)],
    "select_scatter": lambda out, x, part, axis, position: td.updated(x, _at(x, axis, position), part),
    "sym_size": lambda out, x, axis: unwrap(x.shape)[axis],
    **{f"reflection_pad{axes}d": _padding("reflect") for axes in (1, 2, 3)},
    **{f"replication_pad{axes}d": _padding("edge") for axes in (1, 2, 3)},
}
OPERATORS.update(_TABLE)
