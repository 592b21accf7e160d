"""Cascades: networks of layers that a target runs as one unit, so that their feature maps can stay on the chip.

A cascade works on one image of a batch at a time. Its feature maps are NHWC and are known by their numbers. A layer
reads a concatenation of slices of them, so that concatenation, slicing and upsampling copy nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from typing import TypeAlias

from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import Value
from tandem.compiler.ir.primitives import Constant, MultiResult, Shape, TensorType
from tandem.compiler.ir.symbolic import Size


@dataclass(frozen=True)
class FeatureMap:
    height: int
    width: int
    channels: int
    dtype: DType

    @property
    def pixels(self) -> int:
        return self.height * self.width


@dataclass(frozen=True)
class ChannelSlice:
    """Some adjacent channels of a feature map."""

    map: int
    first: int
    count: int
    upsampling: tuple[int, int] = (0, 0)
    """Each row, and each column, is repeated 2 to the power of this many times."""


Concatenation: TypeAlias = tuple[ChannelSlice, ...]


@dataclass(frozen=True)
class Taps:
    """The windows along one axis. Tap k of window i reads `i * stride + k * dilation - padding`, if that exists."""

    width: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0


class WindowKind(Enum):
    CONV = auto()
    SUM = auto()
    MAX = auto()


@dataclass(frozen=True)
class Requantization:
    """Fixed-point factors for each channel, as `Fn.RESCALE` takes them, and the zero point that is then added."""

    multiplier: Constant
    shift: Constant
    double_rounding: bool = False
    zero: int = 0


@dataclass(frozen=True, kw_only=True)
class WindowLayer:
    """A convolution or a pooling, and its output stage: a bias, for codes a requantisation, and a clamp."""

    name: str = ""
    output: int = 0
    image: Concatenation = ()
    kind: WindowKind = WindowKind.CONV
    window: tuple[Taps, Taps] = (Taps(), Taps())
    weights: Constant | None = None
    """A convolution's weights are [rows, columns, inputs of a group, outputs]."""
    groups: int = 1
    image_zero: int = 0
    weight_zero: int = 0
    bias: Constant | None = None
    requantization: Requantization | None = None
    low: Constant | None = None
    high: Constant | None = None
    phase: tuple[int, int] = (0, 0)
    phases: tuple[int, int] = (1, 1)
    """A transposed convolution is a layer for each `phase` of its stride, which writes one in so many pixels."""

    def counts(self, output: FeatureMap) -> tuple[int, int]:
        """The rows and the columns that it writes."""
        sizes = output.height, output.width
        rows, columns = (len(range(*x)) for x in zip(self.phase, sizes, self.phases, strict=True))
        return rows, columns


@dataclass(frozen=True, kw_only=True)
class PointwiseLayer:
    """A function of each pixel's channels: elementwise work, and reductions over the channels.

    The slot of a `Load` in the body numbers the operands, and after those the constants. An operand may have one pixel.
    """

    name: str
    output: int
    operands: tuple[Concatenation, ...]
    constants: tuple[Constant, ...]
    """Each has an element for each channel."""
    body: tuple[Value, ...]


@dataclass(frozen=True, kw_only=True)
class LookupLayer:
    """The entry of a table for each code. The table starts with the least code of the operand's type."""

    name: str
    output: int
    operand: Concatenation
    table: Constant


Layer: TypeAlias = WindowLayer | PointwiseLayer | LookupLayer


def operands_of(layer: Layer) -> tuple[Concatenation, ...]:
    if isinstance(layer, PointwiseLayer):
        return layer.operands
    return (layer.image if isinstance(layer, WindowLayer) else layer.operand,)


@dataclass(frozen=True)
class Binding:
    """Where a feature map lies in an operand or a result. The strides are in elements, and pixels may overlap."""

    map: int
    image_stride: int
    row_stride: int
    pixel_stride: int

    @staticmethod
    def dense(number: int, x: FeatureMap) -> "Binding":
        return Binding(number, x.pixels * x.channels, x.width * x.channels, x.channels)


@dataclass(frozen=True, kw_only=True)
class Cascade(MultiResult):
    """Runs its layers for each image. Each result is a dense [batch, height, width, channels]."""

    batch: Size
    maps: tuple[FeatureMap, ...]
    layers: tuple[Layer, ...]
    inputs: tuple[Binding, ...]
    outputs: tuple[int, ...]

    @property
    def sizes(self) -> Shape:
        return (self.batch,)

    def results(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        maps = (self.maps[number] for number in self.outputs)
        return [TensorType(x.dtype, (self.batch, x.height, x.width, x.channels)) for x in maps]

    @property
    def macs(self) -> Size:
        convolutions = ((x, x.weights) for x in self.layers if isinstance(x, WindowLayer) and x.weights)
        return self.batch * sum(prod(x.counts(self.maps[x.output])) * weights.array.size for x, weights in convolutions)
