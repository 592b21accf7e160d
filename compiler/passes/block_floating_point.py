"""Chooses the matmuls that need full precision on a matrix unit that works in block floating point.

Such a unit rounds a block of K to 17 bits of its largest element, so a rate beside a price is lost. float32 always
takes full precision. In 16 bits, a matmul takes it where constant weights show that its inputs may differ so in scale.
"""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from tandem.compiler.composites.convolution import WEIGHTS, Conv, Convolution
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.constants import constant_array, is_constant
from tandem.compiler.ir.control import Recv, Result, Send
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Contraction, Gather, Input, MatMul, Primitive
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.ir.views import before_batching
from tandem.compiler.target import Target

_SPAN = 2.0**16
"""The ratio of a block's largest element to the last bit that the matrix unit keeps of any of its elements."""
_FEW_FEATURES = 32
"""A first layer with no more than these costs little, and takes full precision even if its weights are unknown."""


@np.errstate(all="ignore")
def with_accurate_matmuls(graph: Graph, target: Target) -> Graph:
    """Marks the matmuls and the convolutions that need full precision."""
    unscaled: set[Node] = set()  # The model's inputs, until a layer has brought their features to one scale.
    # All that follows from a matmul, or from a link. A mesh's first layers are marked before it is partitioned, since
    # its devices would disagree on them, and their replicas of a weight would then drift apart.
    later = {x for node in graph.effects if isinstance(node.op, Send | Recv) for x in (node, *node.inputs)}
    marked: dict[Node, Primitive] = {}
    for node in graph.nodes:
        if isinstance(node.op, Contraction) or not later.isdisjoint(node.inputs):
            later.add(node)
        if not isinstance(node.op, Contraction):
            sources = node.inputs[:1] if isinstance(node.op, Gather) else node.inputs
            if isinstance(node.op, Input | Result) or not unscaled.isdisjoint(sources):
                unscaled.add(node)
            continue
        held = target.storage_dtype(node.inputs[0].dtype)
        stored = target.precision if held == dtypes.float32 else held
        at_risk = stored == dtypes.float32
        if stored in (dtypes.bfloat16, dtypes.float16) and not unscaled.isdisjoint(node.inputs):
            if (weights := _weights(node)) is None:
                is_linear_layer = isinstance(node.op, MatMul) and any(map(_is_unbatched, node.inputs))
                first_layer = is_linear_layer and later.isdisjoint(node.inputs)
                at_risk = first_layer and vmax(node.inputs[0].shape[-1]) <= _FEW_FEATURES
            elif (at_risk := _ignores_a_feature(weights, stored)) or _magnifies_a_feature(weights, stored):
                unscaled.add(node)
        if at_risk:
            marked[node] = replace(node.op, full_precision=True)
    return graph.with_ops(marked)


def _is_unbatched(operand: Node) -> bool:
    return len(before_batching(operand).shape) == 2


def _weights(matmul: Node) -> Array | None:
    """The magnitudes of a constant operand, as [..., features, outputs]."""
    if isinstance(matmul.op, Convolution):
        if matmul.op.roles[2] != WEIGHTS or not is_constant(weights := matmul.inputs[1]):
            return None
        magnitudes = np.abs(constant_array(weights).astype(np.float32))
        by_output = magnitudes.reshape(*magnitudes.shape[:2], math.prod(magnitudes.shape[2:]))
        return by_output.mT if isinstance(matmul.op, Conv) else by_output
    for side, matrix in enumerate(map(before_batching, matmul.inputs)):
        if is_constant(matrix):
            magnitudes = np.abs(constant_array(matrix).astype(np.float32))
            return magnitudes if side else magnitudes.mT
    return None


def _headroom(dtype: DType) -> float:
    """How many times smaller than a block's largest an element can be, and still keep the accuracy of its type."""
    return _SPAN * float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def _ignores_a_feature(weights: Array, dtype: DType) -> bool:
    """Whether some feature has no weight in an output, or a negligible one in a quarter of them.

    Its value could then swamp the other features in the matrix unit, though not in the true sum.
    """
    negligible = weights < weights.max(-2, keepdims=True) / _headroom(dtype)
    return bool((negligible & (weights == 0)).any() or (negligible.mean(-1) >= 0.25).any())


def _magnifies_a_feature(weights: Array, dtype: DType) -> bool:
    """Whether some output is far larger than the usual one."""
    peaks = weights.max(-2)
    return bool(peaks.max() / _headroom(dtype) > np.quantile(peaks, 0.5, method="lower"))
