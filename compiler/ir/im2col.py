"""The primitives of implicit GEMM, which read an image's im2col patches without storing them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Contraction, Known, MatMul, Primitive, Shape, TensorType
from tandem.compiler.ir.symbolic import product, total


@dataclass(frozen=True)
class Patches(Primitive):
    """An im2col view: each axis of the result walks along one of the source's. Outside the source it is `fill`."""

    shape: Shape
    walks: tuple[tuple[int, int], ...]
    """For each axis, the source's axis and the step."""
    starts: Shape
    """Where it starts along each of the source's axes."""
    padded: tuple[int, ...] = ()
    """The axes of the source that it may reach outside."""
    fill: float = 0

    @property
    def sizes(self) -> Shape:
        return self.starts

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].dtype, self.shape)

    def source_index(self, index: Shape) -> Shape:
        moves = [(axis, step * i) for (axis, step), i in zip(self.walks, index, strict=True)]
        return tuple(start + total(move for axis, move in moves if axis == i) for i, start in enumerate(self.starts))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        places = [np.full([known(size) for size in self.shape], known(start)) for start in self.starts]
        for i, (axis, step) in enumerate(self.walks):
            places[axis] += step * np.indices(places[axis].shape, sparse=True)[i]
        framed = np.pad(inputs[0], [(0, 1)] * len(places), constant_values=self.fill)
        return np.asarray(framed[tuple(x.clip(-1, size) for x, size in zip(places, inputs[0].shape, strict=True))])


@dataclass(frozen=True)
class Convolve(Contraction):
    """An implicit GEMM: the patches of its lhs times a matrix. Their last axes together are K, and their fill is 0."""

    patches: Patches
    window: int
    """The number of axes that make up K."""

    @property
    def sizes(self) -> Shape:
        return *self.patches.shape, *self.patches.starts

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (image, weights), places = inputs, self.patches.shape[: -self.window]
        rows = TensorType(image.dtype, (product(places), product(self.patches.shape[-self.window :])))
        return TensorType(MatMul().infer([rows, weights]).dtype, (*places, weights.shape[1]))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        patches = self.patches.compute(inputs[:1], known)
        return MatMul().compute([patches.reshape(*patches.shape[: -self.window], len(inputs[1])), inputs[1]], known)


def zero_padded(x: Node, shape: Shape, starts: Shape) -> Node:
    """Places a tensor within a larger shape, as a predicated load that gives zeros around it."""
    axes = tuple(i for i, size in enumerate(shape) if size != x.shape[i])
    return apply(Patches(shape, tuple((i, 1) for i in range(len(shape))), tuple(-start for start in starts), axes), x)
