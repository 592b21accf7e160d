"""Integers that stand for real numbers, and their products in integer arithmetic."""

from dataclasses import dataclass

import numpy as np

from tandem import functions as F
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.primitives import require
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import wide_matmul


@dataclass(frozen=True)
class Quantized:
    """`(codes - zero) * scale`, where the last two broadcast."""

    codes: Tensor
    scale: Tensor
    zero: Tensor

    def real(self) -> Tensor:
        whole = F.astype(self.codes, dtypes.int32) - F.astype(self.zero, dtypes.int32)
        return F.astype(whole, dtypes.float32) * F.astype(self.scale, dtypes.float32)

    def varies(self, axis: int) -> bool:
        """Whether the scale or the zero differs along an axis, which is counted from the end."""
        return any(x.ndim >= -axis and x.shape[axis] != 1 for x in (self.scale, self.zero))


def quantized(steps: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    """Real numbers, already divided by their scale, to the nearest code that the type has."""
    require(dtype in dtypes.INTEGERS, f"quantising to {dtype} is not supported")
    limits, whole = np.iinfo(dtype), F.round(F.astype(steps, dtypes.float32)) + F.astype(zero, dtypes.float32)
    return F.astype(F.clip(whole, float(limits.min), float(limits.max)), dtype)


def integer_matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32, as a product of bytes and corrections. No zero varies along the depth."""
    require({a.dtype, b.dtype} <= {dtypes.int8, dtypes.uint8}, f"cannot multiply {a.type} and {b.type} as bytes")
    if a.ndim == 1:
        return F.squeeze(integer_matmul(a[None], a_zero, b, b_zero), -min(b.ndim, 2))
    if b.ndim == 1:
        return F.squeeze(integer_matmul(a, a_zero, b[:, None], b_zero), -1)
    (a, a_zero), (b, b_zero) = _signed(a, a_zero), _signed(b, b_zero)
    rows, columns = (F.sum(x, axis, dtype=dtypes.int32, keepdims=True) for x, axis in ((a, -1), (b, -2)))
    return wide_matmul(a, b) - rows * b_zero - a_zero * (columns - b_zero * a.shape[-1])


def _signed(codes: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    zero = F.astype(zero, dtypes.int32)
    if codes.dtype == dtypes.int8:
        return codes, zero
    return F.astype(F.astype(codes, dtypes.int32) - 128, dtypes.int8), zero - 128
