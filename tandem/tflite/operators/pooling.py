"""Pooling, and the windows that it shares with convolutions."""

from collections.abc import Sequence

from tflite import Padding

from tandem import functions as td
from tandem.compiler.composites.quantized_arithmetic import quantized_average_pool, tabulated
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Size, product, vmax
from tandem.frontend.tensor import Tensor
from tandem.importers import spatial
from tandem.nn.pooling import pool
from tandem.nn.windows import Windows, per_axis, window_dims
from tandem.tflite.node import TfliteNode, clamp, operator, quantized

_MOST_PADDING = 1 << 18
"""The pixels of padding that any image may have. A corrupt dilation could otherwise ask for gigabytes of it."""


def channels_first(x: Tensor) -> Tensor:
    return td.moveaxis(x, -1, 1)


def channels_last(x: Tensor) -> Tensor:
    return td.moveaxis(x, 1, -1)


def strides(node: TfliteNode, axes: int) -> tuple[int, ...]:
    return per_axis([node[f"Stride{axis}"] for axis in "DHW"[-axes:]], axes, "its stride")


def margins(node: TfliteNode, size: Size, reach: int, step: int) -> tuple[Size, Size]:
    """The padding before and after an axis, for windows that span `reach` elements."""
    require(node["Padding"] in (Padding.SAME, Padding.VALID), f"there is no padding number {node['Padding']}")
    whole = spatial.same_padding(size, reach, step) if node["Padding"] == Padding.SAME else 0
    return whole // 2, whole - whole // 2


def windows_of(node: TfliteNode, x: Tensor, widths: Sequence[Size]) -> list[Windows]:
    """The windows over an image with its channels last."""
    axes = len(widths)
    require(x.ndim == axes + 2, f"a window of {list(widths)} does not fit {x.type}")
    gaps = [node.operation.options.get(f"Dilation{axis}Factor", 1) for axis in "DHW"[-axes:]]
    columns = (
        per_axis(list(map(int, widths)), axes, "its window"),
        strides(node, axes),
        per_axis(gaps, axes, "dilation"),
    )
    found = []
    for size, width, step, gap in zip(x.raw_shape[1:-1], *columns, strict=True):
        found.append(Windows.strided(size, width, step, margins(node, size, (width - 1) * gap + 1, step), gap))
    spans, pixels = product(along.dim.span for along in found if along.dim), product(x.raw_shape[1:-1])
    require(vmax(spans) <= 4 * vmax(pixels) + _MOST_PADDING, f"its windows reach far outside {x.type}")
    return found


def _windows(node: TfliteNode, x: Tensor) -> list[Windows]:
    return windows_of(node, x, [node["FilterHeight"], node["FilterWidth"]])


@operator("AVERAGE_POOL_2D")
def _average_pool(node: TfliteNode, x: Tensor) -> Tensor:
    return node.activated(channels_last(pool(channels_first(x), _windows(node, x), "mean")))


@operator("L2_POOL_2D")
def _l2_pool(node: TfliteNode, x: Tensor) -> Tensor:
    return node.activated(td.sqrt(channels_last(pool(channels_first(td.square(x)), _windows(node, x), "mean"))))


def _maxima(node: TfliteNode, x: Tensor) -> Tensor:
    return channels_last(pool(channels_first(x), _windows(node, x), "max"))


@operator("MAX_POOL_2D")
def _max_pool(node: TfliteNode, x: Tensor) -> Tensor:
    return node.activated(_maxima(node, x))


@quantized("MAX_POOL_2D")
def _quantized_max_pool(node: TfliteNode, x: Tensor) -> Tensor:
    limits = node.result.low, node.result.high
    return Tensor(tabulated(lambda codes: clamp(Tensor(codes), limits).node, _maxima(node, x).node))


@quantized("AVERAGE_POOL_2D")
def _quantized_average_pool(node: TfliteNode, x: Tensor) -> Tensor:
    window = window_dims(_windows(node, x))
    assert window is not None, "the windows are strided"
    return channels_last(Tensor(quantized_average_pool(channels_first(x).node, window, node.result)))
