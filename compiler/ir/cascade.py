"""Cascades: networks of layers that a target runs as one unit, so that their feature maps can stay on the chip.

A cascade works on one image of a batch at a time. Its feature maps are NHWC and are known by their numbers. A layer
reads a concatenation of slices of them, so that concatenation, slicing and upsampling copy nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import Reduction, Value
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


@dataclass(frozen=True)
class Span:
    """Some evenly spaced rows or columns, as a slice gives them."""

    start: int = 0
    stop: int | None = None
    step: int = 1

    def of(self, size: int) -> range:
        return range(size)[self.start : self.stop : self.step]


class WindowKind(Enum):
    CONV = auto()
    GATHER = auto()
    """Each output channel is one input channel, or with an index of -1 zero. It runs as a convolution."""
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
    """A convolution or a pooling, with a bias, for codes a requantisation, and a clamp. A float maximum has no bias."""

    name: str = ""
    output: int = 0
    image: Concatenation = ()
    kind: WindowKind = WindowKind.CONV
    window: tuple[Taps, Taps] = (Taps(), Taps())
    weights: Constant | None = None
    """A convolution's weights are [rows, columns, inputs of a group, outputs], and a gather's are its indices."""
    groups: int = 1
    image_zero: int = 0
    weight_zero: int = 0
    bias: Constant | None = None
    requantization: Requantization | None = None
    low: Constant | None = None
    high: Constant | None = None
    spans: tuple[Span, Span] = (Span(), Span())
    """The rows and the columns that it writes. A transposed convolution or a resize is a layer for each phase."""
    is_interpolation: bool = False
    """Whether its weights are a resize's, and so do not count as the program's multiply-accumulates."""

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel depends on its own input channel alone."""
        return self.weights is None or self.weights.array.shape[2:] == (1, self.groups)

    def macs(self, output: FeatureMap) -> int:
        if self.kind is not WindowKind.CONV or self.is_interpolation or self.weights is None:
            return 0
        return len(self.spans[0].of(output.height)) * len(self.spans[1].of(output.width)) * self.weights.array.size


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
    """The entry of a table for each code. The table starts with the least code of the operand's type.

    It is [256], or [256, channels] for a function that differs by channel.
    """

    name: str
    output: int
    operand: Concatenation
    table: Constant


Layer: TypeAlias = WindowLayer | PointwiseLayer | LookupLayer


def operands_of(layer: Layer) -> tuple[Concatenation, ...]:
    if isinstance(layer, PointwiseLayer):
        return layer.operands
    return (layer.image if isinstance(layer, WindowLayer) else layer.operand,)


def reduces_channels(layer: Layer) -> bool:
    return isinstance(layer, PointwiseLayer) and any(isinstance(value, Reduction) for value in layer.body)


@dataclass(frozen=True)
class Binding:
    """Where a feature map lies in an operand or a result. The strides are in elements, and pixels may overlap."""

    map: int
    image_stride: int
    row_stride: int
    pixel_stride: int
    planes: int = 1
    plane_stride: int = 0
    """A pixel's channels are so many equal runs, this far apart, as when they come from the planes of an NCHW image."""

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
        return self.batch * sum(x.macs(self.maps[x.output]) for x in self.layers if isinstance(x, WindowLayer))
