"""Grouped GEMM: the matmuls of a mixture of experts, whose sizes come from data, as one operator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tandem.compiler.composites.axes import narrow, positions, repeated, size_value
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, permuted, reshaped, transposed, zeros
from tandem.compiler.ir.composite import Composite, SharedAxis
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Node, apply
from tandem.compiler.ir.primitives import Concat, Contraction, MatMul, Shape, TensorType, require
from tandem.compiler.ir.symbolic import vmax, vmin
from tandem.compiler.target import Target


@dataclass(frozen=True)
class GroupedMatMul(Composite, Contraction):
    """A matmul for each group. The third operand says where each group ends, and must not decrease.

    `[m, k] @ [groups, k, n]` groups the rows, and the last group takes all that remain. `[m, k] @ [k, n]` groups K and
    gives `[groups, m, n]`, which is the gradient of the other form's rhs.
    """

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        a, b, ends = inputs
        fits = ends.dtype == dtypes.int32 and len(ends.shape) == 1 and b.shape[:-2] in ((), ends.shape)
        require(fits and vmin(ends.shape[0]) > 0, f"{ends} cannot be the ends of groups for {b}")
        result = MatMul().infer([a, TensorType(b.dtype, b.shape[-2:])])
        return result if len(b.shape) == 3 else TensorType(result.dtype, (*ends.shape, *result.shape))

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        """The work splits along N."""
        yield len(shapes[0]) - 1, None, len(shapes[2]) - 1, None

    def is_native(self, node: Node, target: Target) -> bool:
        return target.grouped_matmuls and all(vmax(size) > 1 for x in node.inputs for size in x.shape)

    def decompose(self, *inputs: Node) -> Node:
        """Every group multiplies everything, and keeps its own part."""
        a, b, ends = inputs
        (groups,), matmul = ends.shape, MatMul(full_precision=self.full_precision)
        starts = apply(Concat(0), zeros((1,), ends.dtype), narrow(ends, 0, 0, groups - 1))
        if len(b.shape) == 2:
            return apply(matmul, transposed(_own_rows(transposed(a), starts, ends)), _own_rows(b, starts, ends))
        everything = size_value(a.shape[0], (1,), ends.dtype)
        own = _own_rows(a, starts, apply(Concat(0), narrow(ends, 0, 0, groups - 1), everything))
        side_by_side = reshaped(permuted(own, 1, 0, 2), a.shape[0], groups * a.shape[1])
        return apply(matmul, side_by_side, reshaped(b, groups * b.shape[1], b.shape[2]))


def _own_rows(matrix: Node, starts: Node, ends: Node) -> Node:
    """Repeats a matrix for each group, with zeros in the rows of the others."""
    (rows, columns), groups, wide = matrix.shape, ends.shape[0], dtypes.arithmetic_type(matrix.dtype)
    row = positions((groups, rows), 1, ends.dtype)
    inside = call(Fn.AND, call(Fn.LE, repeated(starts, 1, rows), row), call(Fn.LT, row, repeated(ends, 1, rows)))
    return cast(call(Fn.SELECT, repeated(inside, 2, columns), repeated(cast(matrix, wide), 0, groups), 0), matrix.dtype)
