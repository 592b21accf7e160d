"""The batched matmul, with the batch axes that PyTorch joined for it taken apart again, and the grouped one."""

from typing import Any

from tandem import functions as td
from tandem.compiler.composites.grouped_matmul import GroupedMatMul
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.graph import Node
from tandem.compiler.ir.primitives import Permute, Reshape, Shape, TensorType, require
from tandem.frontend.tensor import Tensor
from tandem.functions.arithmetic import wide_matmul
from tandem.functions.creation import build
from tandem.torch.table import operator


@operator("bmm")
def _bmm(out: TensorType, a: Tensor, b: Tensor, *_: object) -> Tensor:
    """PyTorch joins a batch and its heads into one axis, which would copy a strided operand and hide attention."""
    operands = [_untransposed(x.node) for x in (a, b)]
    batch = next(filter(None, (_joined_batch(matrices) for matrices, _ in operands)), ())
    if not batch or 0 in batch or a.node.shape[0] != b.node.shape[0]:
        return wide_matmul(a, b)
    apart = [(td.reshape(Tensor(x), (*batch, *x.shape[1:])), transposed) for x, transposed in operands]
    result = wide_matmul(*(x.mT if transposed else x for x, transposed in apart))
    return td.reshape(result, (a.node.shape[0], *result.node.shape[2:]))


@operator("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(out: TensorType, a: Tensor, b: Tensor, ends: Tensor | None, bias: Any = None, *_: object) -> Tensor:
    """Group i has the rows, the columns or the terms from `ends[i - 1]` to `ends[i]`. Those of no group give zeros."""
    require(bias is None, "a bias is not supported")
    if ends is None:
        return wide_matmul(a, b)
    if a.ndim == 3:
        return _grouped_mm(out, b.mT, a.mT, ends).mT
    result = build(GroupedMatMul(), a, b, ends := td.astype(ends, dtypes.int32))
    return result if b.ndim == 2 else td.where(td.arange(a.raw_shape[0])[:, None] < ends[-1], result, 0)


@operator("transformers::grouped_mm_fallback_backward")
def _grouped_mm_backward(out: TensorType, a: Tensor, b: Tensor, ends: Tensor, cotangent: Tensor) -> list[Tensor]:
    return [_grouped_mm(out, cotangent, b.mT, ends), _grouped_mm(out, a.mT, cotangent, ends)]


def _untransposed(x: Node) -> tuple[Node, bool]:
    """The matrices before any transposes, and whether they were transposed."""
    transposed = False
    while x.op == Permute((0, 2, 1)):
        x, transposed = x.inputs[0], not transposed
    return x, transposed


def _joined_batch(matrices: Node) -> Shape:
    """The two axes that reshapes have joined into the batch, if they have."""
    source = matrices
    while isinstance(source.op, Reshape):
        (source,) = source.inputs
    return source.shape[:2] if len(source.shape) == 4 and source.shape[2:] == matrices.shape[1:] else ()
