"""fp8 with dynamic row-wise scaling: a matmul with one matrix of weights takes 8-bit operands, and all else is bf16."""

from dataclasses import replace
from functools import partial

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, transposed
from tandem.compiler.ir.control import RegionOp
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Broadcast, MatMul, Reduce
from tandem.compiler.ir.views import before_batching

_LEAST_PEAK = 2.0**-60


def with_fp8_scaling(graph: Graph, dtype: DType) -> Graph:
    return graph.rewrite(partial(_scaled_matmul, dtype=dtype))


def _scaled_matmul(node: Node, dtype: DType) -> Node:
    if isinstance(node.op, RegionOp):
        return replace(node, op=node.op.map_regions(lambda region: with_fp8_scaling(region, dtype)))
    if node.op != MatMul() or node.inputs[0].dtype != dtypes.float32:
        return node
    a, b = node.inputs
    weights = before_batching(b)
    if len(weights.shape) > 2:  # Even a batch of one, or a decomposed convolution would differ from a native one.
        return node
    (a, row_scales), (columns, column_scales) = _scaled_rows(a, dtype), _scaled_rows(transposed(weights), dtype)
    result = apply(node.op, a, apply(Broadcast(b.shape), transposed(columns)))
    for scales in (row_scales, transposed(column_scales)):
        result = call(Fn.MUL, result, apply(Broadcast(node.shape), scales))
    return result


def _scaled_rows(x: Node, dtype: DType) -> tuple[Node, Node]:
    """Scales each row so that its largest element is the type's largest, and gives the column of scales too."""
    peaks = call(Fn.MAX, apply(Reduce(Fn.MAX, len(x.shape) - 1), call(Fn.ABS, x)), _LEAST_PEAK)
    scales = reshaped(call(Fn.DIV, peaks, dtypes.largest(dtype)), *x.shape[:-1], 1)
    return cast(call(Fn.DIV, x, apply(Broadcast(x.shape), scales)), dtype), scales
