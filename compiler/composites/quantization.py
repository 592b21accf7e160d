"""Affine quantisation, in which the integer `code` stands for the real number `(code - zero_point) * scale`.

As with elementwise operators, the three operands have one shape, and broadcasts are nodes of their own.

Only `Dequantize` has a gradient rule, for its scale. Gradients flow only through floats, and the other two
give integers, so no cotangent ever arrives for a rule of theirs to pass on. PyTorch's fake quantisation can have a
straight-through estimator because its result is a float; its `quantize_per_tensor` has no gradient either.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast
from tandem.compiler.ir.composite import Composite, SharedAxis
from tandem.compiler.ir.dtypes import FLOATS, INTEGERS, DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Shape, TensorType
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.errors import ProgramError


class _Quantization(Composite):
    """The base of the operators that take values, scales and zero points."""

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        return ((axis,) * len(shapes) for axis in range(len(shapes[0])))

    def checked_shape(self, inputs: Sequence[TensorType], takes: Sequence[DType]) -> Shape:
        x, scale, zero_point = inputs
        typed = x.dtype in takes and scale.dtype in FLOATS and zero_point.dtype in INTEGERS
        if not typed or not x.shape == scale.shape == zero_point.shape:
            raise ProgramError(f"{self} cannot take {list(inputs)}")
        return x.shape


@dataclass(frozen=True)
class Quantize(_Quantization):
    """`x / scale + zero_point`, to the nearest code of a type. The quotient is first rounded to the type of `x`."""

    dtype: DType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return _code_type(self.dtype, self.checked_shape(inputs, FLOATS))

    def decompose(self, *inputs: Node) -> Node:
        x, scale, zero_point = inputs
        wide = dtypes.arithmetic_type(x.dtype)
        steps = cast(call(Fn.DIV, cast(x, wide), cast(scale, wide)), x.dtype)
        return _nearest_code(cast(steps, dtypes.float32), zero_point, self.dtype)


@dataclass(frozen=True)
class Requantize(_Quantization):
    """`sums * scale + zero_point`, to the nearest code of a type. It takes a matmul's integers to the next layer's."""

    dtype: DType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return _code_type(self.dtype, self.checked_shape(inputs, INTEGERS))

    def decompose(self, *inputs: Node) -> Node:
        sums, scale, zero_point = inputs
        steps = call(Fn.MUL, cast(sums, dtypes.float32), cast(scale, dtypes.float32))
        return _nearest_code(steps, zero_point, self.dtype)


@dataclass(frozen=True)
class Dequantize(_Quantization):
    """`(codes - zero_point) * scale`, in float32."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(dtypes.float32, self.checked_shape(inputs, INTEGERS))

    def decompose(self, *inputs: Node) -> Node:
        codes, scale, zero_point = inputs
        return call(Fn.MUL, _centred(codes, zero_point), cast(scale, dtypes.float32))


def _code_type(dtype: DType, shape: Shape) -> TensorType:
    if dtype not in INTEGERS:
        raise ProgramError(f"quantising to {dtype} is not supported")
    return TensorType(dtype, shape)


def _nearest_code(steps: Node, zero_point: Node, dtype: DType) -> Node:
    """Rounds ties to even, and saturates."""
    limits, code = np.iinfo(dtype), call(Fn.ADD, call(Fn.ROUND, steps), cast(zero_point, dtypes.float32))
    return cast(call(Fn.MIN, call(Fn.MAX, code, float(limits.min)), float(limits.max)), dtype)


def _centred(codes: Node, zero_point: Node) -> Node:
    """`codes - zero_point` in float32, which holds codes of up to 16 bits exactly."""
    exact = dtypes.float32 if codes.dtype.itemsize <= 2 else dtypes.int32
    return cast(call(Fn.SUB, cast(codes, exact), cast(zero_point, exact)), dtypes.float32)


@vjp(Dequantize)
def _dequantize_vjp(op: Dequantize, node: Node, cotangent: Node) -> Gradients:
    codes, scale, zero_point = node.inputs
    gradient = call(Fn.MUL, cotangent, _centred(codes, zero_point))
    return None, cast(gradient, dtypes.arithmetic_type(scale.dtype)), None
