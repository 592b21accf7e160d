"""Convolution, and the two convolutions that are its gradients.

Each gives one of three tensors from the other two, so the gradients of any one of them are the other two. The axis of
groups plays the part of a matmul's batch axis:

    image    [batch, groups, inputs, *sizes]
    weights  [groups, outputs, inputs, *widths]
    result   [batch, groups, outputs, *counts]
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tandem.compiler.composites.window import (
    WindowDim,
    WindowDims,
    col2im,
    counts,
    im2col,
    reads_in_place,
    widths,
    window_sizes,
)
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import cast, permuted, reshaped, transposed
from tandem.compiler.ir.composite import Composite, SharedAxis
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Broadcast, Contraction, MatMul, Shape, TensorType
from tandem.compiler.ir.symbolic import Size, product
from tandem.compiler.ir.vjp_registry import Gradients, vjp
from tandem.compiler.target import Target
from tandem.errors import ProgramError

IMAGE, WEIGHTS, RESULT = range(3)
_SHARED_AXES = {"batch": (0, None, 0), "groups": (1, 0, 1), "outputs": (None, 1, 2), "inputs": (2, 2, None)}
"""The position of each logical axis in the image, the weights and the result."""


@dataclass(frozen=True)
class Convolution(Composite, Contraction):
    """The base of the three convolutions. As with a matmul, the value has the accumulators' type."""

    window: tuple[WindowDim, ...]

    roles: ClassVar[tuple[int, int, int]]
    """Which of the three tensors the value is, and which each operand is."""

    @property
    def sizes(self) -> Shape:
        return window_sizes(self.window)

    @abstractmethod
    def value_shape(self, a: Shape, b: Shape) -> Shape: ...

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        a, b = inputs
        if len(a.shape) == len(b.shape) == 3 + len(self.window) and a.dtype == b.dtype != dtypes.bool_:
            shape = self.value_shape(a.shape, b.shape)
            image, weights, result = self.by_role((shape, a.shape, b.shape))
            expected = (result[1], result[2], image[2], *widths(self.window))
            if weights == expected and result == (*image[:2], weights[1], *counts(self.window)):
                return TensorType(dtypes.arithmetic_type(a.dtype), shape)
        raise ProgramError(f"{self} cannot take {a} and {b}")

    def by_role(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Puts the shapes of the value and the operands in the order image, weights, result."""
        return [shapes[self.roles.index(role)] for role in (IMAGE, WEIGHTS, RESULT)]

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        """The spatial axes are not split, since shards would have to exchange halos."""
        return (tuple(positions[role] for role in self.roles) for positions in _SHARED_AXES.values())

    def macs(self, node: Node) -> Size:
        _, weights, result = self.by_role([x.shape for x in (node, *node.inputs)])
        return product(result) * product(weights[2:])

    def is_native(self, node: Node, target: Target) -> bool:
        image, weights, result = self.by_role([x.shape for x in (node, *node.inputs)])
        windows = (*result[:2], *weights[2:], *result[3:])
        on_matrix_unit = target.storage_dtype(node.inputs[0].dtype) in target.matrix_types
        return on_matrix_unit and 0 not in (*image, *weights) and reads_in_place(target, windows)

    def matmul(self, a: Node, b: Node) -> Node:
        """`a @ b` in this convolution's precision. The lhs is broadcast over the batch of the rhs."""
        a = apply(Broadcast((*b.shape[:-2], *a.shape[-2:])), a)
        return apply(MatMul(full_precision=self.full_precision), a, b)


@dataclass(frozen=True)
class Conv(Convolution):
    """An N-d convolution of an image with weights. As in every framework, the weights are not flipped."""

    roles = RESULT, IMAGE, WEIGHTS

    def value_shape(self, a: Shape, b: Shape) -> Shape:
        return *a[:2], b[1], *counts(self.window)

    def decompose(self, *inputs: Node) -> Node:
        image, weights = inputs
        result = self.matmul(_flattened(weights, 2), _columns(image, self.window))
        return reshaped(result, *self.value_shape(image.shape, weights.shape))


@dataclass(frozen=True)
class ConvTranspose(Convolution):
    """A transposed convolution, which is the data gradient: it takes a result and weights, and gives an image."""

    image: Shape
    """The image's spatial sizes."""

    roles = IMAGE, RESULT, WEIGHTS

    @property
    def sizes(self) -> Shape:
        return *super().sizes, *self.image

    def value_shape(self, a: Shape, b: Shape) -> Shape:
        return *a[:2], b[2], *self.image

    def decompose(self, *inputs: Node) -> Node:
        result, weights = inputs
        columns = self.matmul(transposed(_flattened(weights, 2)), _flattened(result, 3))
        shape = (*result.shape[:2], weights.shape[2], product(widths(self.window)), *counts(self.window))
        return col2im(reshaped(columns, *shape), self.window, self.image)


@dataclass(frozen=True)
class ConvWeightGradient(Convolution):
    """The weight gradient, a convolution over the batch: it takes an image and a result, and gives weights."""

    roles = WEIGHTS, IMAGE, RESULT

    def value_shape(self, a: Shape, b: Shape) -> Shape:
        return *b[1:3], a[2], *widths(self.window)

    def is_native(self, node: Node, target: Target) -> bool:
        return target.caches_loads and super().is_native(node, target)

    def decompose(self, *inputs: Node) -> Node:
        def by_pixel(x: Node) -> Node:
            """Turns [batch, groups, features, pixels] into [groups, batch × pixels, features]."""
            batch, groups, features, pixels = x.shape
            return reshaped(permuted(x, 1, 0, 3, 2), groups, batch * pixels, features)

        image, result = inputs
        weights = self.matmul(transposed(by_pixel(_flattened(result, 3))), by_pixel(_columns(image, self.window)))
        return reshaped(weights, *self.value_shape(image.shape, result.shape))


def _flattened(x: Node, first: int) -> Node:
    return reshaped(x, *x.shape[:first], product(x.shape[first:]))


def _columns(image: Node, window: WindowDims) -> Node:
    """The im2col matrices, as [batch, groups, inputs × taps, pixels]."""
    x = im2col(image, window)
    return reshaped(x, *x.shape[:2], product(x.shape[2:4]), product(x.shape[4:]))


@vjp(Conv)
@vjp(ConvTranspose)
@vjp(ConvWeightGradient)
def _convolution_vjp(op: Convolution, node: Node, cotangent: Node) -> Gradients:
    """An operand's gradient is the convolution that gives that tensor, from the cotangent and the other operand."""
    tensors = dict(zip(op.roles, (cast(cotangent, node.inputs[0].dtype), *node.inputs), strict=True))
    giving = {
        RESULT: Conv(op.window, full_precision=op.full_precision),
        IMAGE: ConvTranspose(op.window, tensors[IMAGE].shape[3:], full_precision=op.full_precision),
        WEIGHTS: ConvWeightGradient(op.window, full_precision=op.full_precision),
    }
    return [apply(giving[role], *(tensors[other] for other in giving[role].roles[1:])) for role in op.roles[1:]]
