"""Data-dependent (unbacked) sizes, which are read from integer tensors, and run-time checks."""

from collections.abc import Hashable

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import Check, ReadSize
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Input,
    Iota,
    MultiResult,
    Reshape,
    require,
)
from tandem.compiler.ir.shape_values import ARITHMETIC
from tandem.compiler.ir.symbolic import Size, bounds, vmax
from tandem.compiler.ir.unbacked import Unbacked
from tandem.errors import ProgramError, user_line
from tandem.frontend.scope import open_scope
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import clip
from tandem.functions.creation import TensorLike, astype

_DEPTH = 8
"""An integer is followed back through at most this many operations."""


class Index(Tensor):
    """A loop's index. It is a size in any scope inside the loop, so indexing by it gives a view."""

    def __init__(self, size: Size) -> None:
        super().__init__(apply(Reshape(()), apply(Iota(size, 0, 1))))

    @property
    def node(self) -> Node:
        return self._node if self._scope and self._scope.is_open else super().node

    def rebind(self, node: Node) -> None:
        raise ProgramError("a loop's index cannot be assigned to")


def as_symbolic(x: Tensor) -> Size | None:
    """Returns an integer tensor as a symbolic size, if it was made from sizes and constants alone."""
    return _as_symbolic(x.node, _DEPTH) if x.raw_shape == () else None


def _as_symbolic(node: Node, depth: int) -> Size | None:
    if node.dtype not in (dtypes.int32, dtypes.int64) or node.shape not in ((), (1,)) or not depth:
        return None
    match node.op:
        case Iota(start):
            return start
        case Constant(array):
            return int(array.item())
        case Reshape() | Broadcast() | Cast():
            size = _as_symbolic(node.inputs[0], depth)
        case Elementwise(fn) if fn in ARITHMETIC:
            operands = [_as_symbolic(source, depth - 1) for source in node.inputs]
            size = None if None in operands else ARITHMETIC[fn](*operands)
        case _:
            return None
    return size if size is not None and max(map(abs, bounds(size))) < 2**31 else None


def unbacked_size(x: Tensor, limit: Size, least: int = 0) -> Size:
    """Reads an unbacked size from a tensor, clamped to a range. Equal computations give one symbol, so slices fit."""
    require(vmax(limit) < 2**31, f"a size that comes from a tensor must stay below 2**31, and this may reach {limit}")
    scope, key = open_scope(), (structural_key(x.node), limit, least)
    if limit == least:
        return least
    if key not in scope.memo:
        size = scope.memo[key] = Unbacked.up_to(f"size#{next(scope.recording.names)}", limit, least)
        scope.perform(ReadSize(size), astype(clip(astype(x, dtypes.int64), least, limit), dtypes.int32).node)
    result: Size = scope.memo[key]
    return result


def check(failed: TensorLike, message: str) -> None:
    """Ends the run with an error if `failed` is true."""
    open_scope().perform(Check(message + user_line()), astype(failed, dtypes.int32).node)


def structural_key(node: Node, depth: int = _DEPTH) -> Hashable:
    """Returns a key that is equal for nodes that were made in the same way from the same nodes."""
    if not depth or isinstance(node.op, Input | MultiResult):
        return node
    return node.op, tuple(structural_key(source, depth - 1) for source in node.inputs)
