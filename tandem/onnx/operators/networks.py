"""Pooling, norms and transposed convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, product
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import widened
from tandem.functions.shapes import as_axis
from tandem.importers import spatial
from tandem.nn.convolution import convolve_transposed
from tandem.nn.normalization import batch_norm
from tandem.nn.pooling import pool, window_argmax, window_sums
from tandem.nn.windows import Windows, per_axis
from tandem.onnx.node import OPERATORS, OnnxNode, Operator, operator


def _geometry(node: OnnxNode, axes: int) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int]]]:
    """The strides, the dilations and the stated padding."""
    steps, gaps = (per_axis(node.get(name, 1), axes, name) for name in ("strides", "dilations"))
    pads = per_axis(node.get("pads", 0), 2 * axes, "pads", 0)
    return steps, gaps, list(zip(pads[:axes], pads[axes:], strict=True))


def _halves(whole: Any, *, upper: bool) -> tuple[Any, Any]:
    return (whole // 2, whole - whole // 2) if upper else (whole - whole // 2, whole // 2)


def windows_of(node: OnnxNode, x: Tensor, widths: Sequence[Size]) -> list[Windows]:
    require(x.ndim == len(widths) + 2, f"a window of {list(widths)} does not fit {x.type}")
    found, rule = [], node.get("auto_pad", "NOTSET")
    for size, width, step, gap, pads in zip(x.raw_shape[2:], widths, *_geometry(node, len(widths)), strict=True):
        if rule.startswith("SAME"):
            pads = _halves(spatial.same_padding(size, (width - 1) * gap + 1, step), upper="UPPER" in rule)
        ceil = bool(node.get("ceil_mode")) and rule == "NOTSET"
        found.append(Windows.strided(size, int(width), step, pads, gap, ceil))
    return found


@operator("ConvTranspose")
def _conv_transpose(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    axes, rule, wanted = x.ndim - 2, node.get("auto_pad", "NOTSET"), node.get("output_shape")
    (steps, gaps, pads), extras = (
        _geometry(node, axes),
        per_axis(node.get("output_padding", 0), axes, "output_padding", 0),
    )
    for i, (size, width) in enumerate(zip(x.raw_shape[2:], weight.raw_shape[2:], strict=True)):
        if wanted or rule.startswith("SAME"):
            whole = (size - 1) * steps[i] + (width - 1) * gaps[i] + 1 + extras[i]
            surplus = int(whole - (wanted[i - axes] if wanted else size * steps[i]))
            pads[i] = _halves(surplus, upper="UPPER" in rule) if surplus >= 0 else (0, surplus)
    cuts = [(before, after - extra) for (before, after), extra in zip(pads, extras, strict=True)]
    return convolve_transposed(x, weight, bias, steps, cuts, gaps, node.get("group", 1))


@operator("AveragePool")
def _average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    """Where a last window hangs over the padding, PyTorch counts that part out, and the standard's dilated ones in."""
    windows = windows_of(node, x, node.get("kernel_shape"))
    if any(along.dilation > 1 for along in windows):
        windows = [replace(along, ends=along.starts + along.width * along.dilation) for along in windows]
    return pool(x, windows, "padded_mean" if node.get("count_include_pad") else "mean")


@operator("MaxPool")
def _max_pool(node: OnnxNode, x: Tensor) -> list[Tensor]:
    windows, image = windows_of(node, x, node.get("kernel_shape")), x.raw_shape[2:]
    places = window_argmax(x, windows)
    if node.get("storage_order"):
        places = td.take(td.reshape(td.arange(product(image)), image[::-1]).T, places)
    firsts = td.reshape(td.arange(product(x.raw_shape[:2])) * product(image), x.raw_shape[:2] + (1,) * len(image))
    return [pool(x, windows, "max"), firsts + places]


def _norm(x: Tensor, p: int, axes: Any, *, keepdims: bool) -> Tensor:
    x, dtype = widened(x)
    return td.astype(td.sum(td.abs(x) ** p, axes, keepdims=keepdims) ** (1 / p), dtype)


@operator("LpPool")
def _lp_pool(node: OnnxNode, x: Tensor) -> Tensor:
    (x, dtype), p = widened(x), node.get("p", 2)
    return td.astype(window_sums(td.abs(x) ** p, windows_of(node, x, node.get("kernel_shape"))) ** (1 / p), dtype)


@operator("LpNormalization")
def _lp_normalization(node: OnnxNode, x: Tensor) -> Tensor:
    return td.where((norm := _norm(x, node.get("p", 2), node.get("axis", -1), keepdims=True)) == 0, 0, x / norm)


_TABLE: dict[str, Operator] = {
    "GlobalAveragePool": lambda node, x: td.mean(x, range(2, x.ndim), keepdims=True),
    "GlobalLpPool": lambda node, x: _norm(x, node.get("p", 2), range(2, x.ndim), keepdims=True),
    "GlobalMaxPool": lambda node, x: td.max(x, range(2, x.ndim), keepdims=True),
    "InstanceNormalization": lambda node, x, *affine: spatial.group_norm(
        x, unwrap(x.shape)[1], affine[0], affine[1], node.get("epsilon", 1e-5)
    ),
}
OPERATORS.update(_TABLE)


@operator("BatchNormalization")
def _batch_normalization(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor) -> list[Tensor]:
    eps, kept, training = node.get("epsilon", 1e-5), node.get("momentum", 0.9), node.get("training_mode")
    seen = [td.flatten(y) for y in spatial.moments(x, [0, *range(2, x.ndim)])] if training else running
    moved = (td.astype(old * kept + new * (1 - kept), old.dtype) for old, new in zip(running, seen, strict=True))
    return [batch_norm(x, seen[0], seen[1], scale, bias, eps=eps), *(moved if training else ())]


@operator("LayerNormalization")
def _layer_normalization(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes, eps = range(as_axis(node.get("axis", -1), x.ndim), x.ndim), node.get("epsilon", 1e-5)
    wide = td.astype(x, dtypes.float32)
    statistics = [td.mean(wide, axes, keepdims=True), td.rsqrt(td.var(wide, axes, keepdims=True) + eps)]
    return [td.layer_norm(x, scale, bias, axis=axes, eps=eps), *statistics]


@operator("LRN")
def _lrn(node: OnnxNode, x: Tensor) -> Tensor:
    width, beta = node.get("size"), node.get("beta", 0.75)
    reach, alpha = _halves(width - 1, upper=True), node.get("alpha", 1e-4) / width
    return spatial.local_response_norm(x, 1, reach, node.get("bias", 1.0), alpha, beta)
