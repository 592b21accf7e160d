"""Pads tensors with data-dependent sizes to their upper bounds, so that they can pass to the host."""

from collections.abc import Sequence

import numpy as np

from tandem.compiler.ir.builders import zeros
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Iota, Update
from tandem.compiler.ir.symbolic import positive_part
from tandem.compiler.ir.unbacked import unbacked, upper_bound


class Padding:
    """The padded form of some tensors, and the way back from it."""

    def __init__(self, tensors: Sequence[Node]) -> None:
        self._shapes = [x.shape for x in tensors]
        self.sizes = list(dict.fromkeys(size for shape in self._shapes for size in shape if unbacked(size)))
        self.nodes = [*map(_padded, tensors), *(apply(Iota(size, 0, 1)) for size in self.sizes)]
        """The padded tensors, followed by their data-dependent sizes."""

    def trimmed(self, arrays: Sequence[Array]) -> list[Array]:
        """Cuts the values of `nodes` back to the tensors' real sizes."""
        ends = {size: array.item() for size, array in zip(self.sizes, arrays[len(self._shapes) :], strict=True)}
        windows = (tuple(slice(ends.get(size)) for size in shape) for shape in self._shapes)
        return [np.asarray(array[window], order="C") for array, window in zip(arrays, windows, strict=False)]


def _padded(x: Node) -> Node:
    if not unbacked(*x.shape):
        return x
    room = tuple(positive_part(upper_bound(size)) for size in x.shape)
    return apply(Update.along(0, len(room), 0), zeros(room, x.dtype), x)
