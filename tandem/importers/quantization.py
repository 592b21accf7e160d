"""Quantised tensors, and their matmuls and convolutions in integer arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem import functions as F
from tandem.compiler.composites.quantization import Dequantize, Quantize, Requantize
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import constant_array, is_constant
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import positive_part, product
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import wide_matmul
from tandem.functions.creation import TensorLike, build
from tandem.nn.convolution import split_groups, wide_convolve
from tandem.nn.windows import Windows


@dataclass(frozen=True)
class Quantized:
    """The real numbers `(codes - zero) * scale`, where the scale and the zero point broadcast."""

    codes: Tensor
    scale: Tensor
    zero: Tensor

    def dequantize(self) -> Tensor:
        return build(Dequantize(), *F.broadcast_arrays(self.codes, self.scale, _compacted(self.zero)))

    def requantize(self, scale: Tensor, zero: Tensor) -> Tensor:
        """The codes for another scale and zero point. This tensor's own zero point must be 0."""
        factor = self.scale / F.astype(scale, dtypes.float32)
        return build(Requantize(zero.dtype), *F.broadcast_arrays(self.codes, factor, zero))

    def varies(self, axis: int) -> bool:
        """Whether the scale or the zero point differs along an axis, which is counted from the end."""
        return any(x.ndim >= -axis and x.raw_shape[axis] != 1 for x in (self.scale, self.zero))


def quantize(x: Tensor, scale: TensorLike, zero: TensorLike, dtype: DType) -> Tensor:
    """The nearest codes that a type has. The division is in the type of `x`."""
    require(dtype in dtypes.INTEGERS, f"quantising to {dtype} is not supported")
    return build(Quantize(dtype), *F.broadcast_arrays(x, F.asarray(scale, x.dtype), F.asarray(zero)))


def _compacted(zero: Tensor) -> Tensor:
    """Zero points that are known to be equal, as in symmetric quantisation, become one number that can fold away."""
    if is_constant(zero.node) and (array := constant_array(zero.node)).size and (array == array.flat[0]).all():
        return F.asarray(array.flat[0], zero.dtype)
    return zero


def integer_matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32, as a matmul of bytes and corrections. No zero point varies along K."""
    _require_bytes(a, b)
    if a.ndim == 1:
        return F.squeeze(integer_matmul(a[None], a_zero, b, b_zero), -min(b.ndim, 2))
    if b.ndim == 1:
        return F.squeeze(integer_matmul(a, a_zero, b[:, None], b_zero), -1)
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    rows, columns = (F.sum(x, axis, dtype=dtypes.int32, keepdims=True) for x, axis in ((a, -1), (b, -2)))
    return wide_matmul(a, b) - rows * b_zero - a_zero * (columns - b_zero * a.raw_shape[-1])


def integer_convolution(x: Quantized, weight: Quantized, windows: Sequence[Windows], groups: int) -> Tensor:
    """`conv(x - x.zero, weight - weight.zero)` in int32.

    Only the weights' zero point may vary, with the output channel.
    """
    _require_bytes(x.codes, weight.codes)
    (image, zero), (weights, weight_zero) = _signed(x.codes, x.zero), _signed(weight.codes, F.flatten(weight.zero))
    margins, unpadded = [], []
    for along, size in zip(windows, image.raw_shape[2:], strict=True):
        dim = along.dim
        assert dim is not None, "a convolution's windows are strided"
        margins.append((dim.padding, positive_part(dim.span - dim.padding - size)))
        unpadded.append(replace(along, spacing=(0, dim.stride)))
    image = F.pad(image, [(0, 0), (0, 0), *margins], F.astype(zero, dtypes.int8))  # The padding stands for 0.
    sums = wide_convolve(image, weights, unpadded, groups)
    window_sums = wide_convolve(image, F.ones((groups, *weights.raw_shape[1:]), dtypes.int8), unpadded, groups)
    column = (-1, *[1] * len(windows))
    weight_sums = F.reshape(F.sum(F.flatten(weights, 1), 1, dtype=dtypes.int32), column)
    weight_zero = F.reshape(weight_zero, column) if weight_zero.ndim else weight_zero
    by_group = F.broadcast_to(F.expand_dims(window_sums, 2), split_groups(sums, 1, groups).raw_shape)
    return (
        sums
        - F.reshape(by_group, sums.raw_shape) * weight_zero
        - zero * (weight_sums - weight_zero * product(weights.raw_shape[1:]))
    )


def _require_bytes(a: Tensor, b: Tensor) -> None:
    require({a.dtype, b.dtype} <= {dtypes.int8, dtypes.uint8}, f"cannot multiply {a.type} and {b.type} as bytes")


def _signed(codes: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """The codes as int8, and the zero point that goes with those, as int32."""
    zero = F.astype(_compacted(zero), dtypes.int32)
    if codes.dtype == dtypes.int8:
        return codes, zero
    return F.astype(F.astype(codes, dtypes.int32) - 128, dtypes.int8), zero - 128
