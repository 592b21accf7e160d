"""Attention: `weight_mod(softmax(score_mod(query @ key.T))) @ value`, as one operator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tandem.compiler.composites import scalar_functions
from tandem.compiler.composites.axes import broadcast
from tandem.compiler.composites.softmax import Softmax
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, transposed
from tandem.compiler.ir.composite import Composite, SharedAxis
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Broadcast, MatMul, Shape, TensorType
from tandem.compiler.ir.views import before_batching
from tandem.errors import ProgramError


@dataclass(frozen=True)
class Attention(Composite):
    """Attention over `[..., position, feature]`, with a result in the accumulators' type.

    The operands are the query, the key, the value, and then those of `score_mod` and of `weight_mod`, which broadcast
    against the scores. Keys and values have a length of 1 along the batch axes over which queries share them, so
    grouped queries are `[batch, group, head, ...]` against `[batch, group, 1, ...]`.

    Its gradient rule is `attention_vjp`, in transforms/vjp.py.
    """

    score_mod: Graph
    """The scalar function that makes a logit of a score. It holds the scale, the biases and the masks."""
    weight_mod: Graph
    """The scalar function that follows the softmax. It holds dropout, and the rounding to the values' type."""
    safe: bool = True
    """Whether a query that may attend to no key gives zeros. Otherwise it gives NaN."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        query, key, value, *operands = inputs
        batch, parameters = query.shape[:-2], (*self.score_mod.inputs[1:], *self.weight_mod.inputs[1:])
        fits = (
            len(query.shape) == len(key.shape) == len(value.shape) >= 2
            and (query.dtype, query.shape[-1], key.shape[-2]) == (key.dtype, key.shape[-1], value.shape[-2])
            and dtypes.arithmetic_type(query.dtype) == self.score_mod.inputs[0].dtype
            and value.dtype == self.weight_mod.outputs[0].dtype
            and [x.dtype for x in operands] == [x.dtype for x in parameters]
        )
        if not fits:
            raise ProgramError(f"attention cannot take {list(inputs)}")
        for x in (key, value):
            Broadcast((*batch, *x.shape[-2:])).infer([x])
        for x in operands:
            Broadcast((*query.shape[:-1], key.shape[-2])).infer([x])
        return TensorType(dtypes.arithmetic_type(value.dtype), (*query.shape[:-1], value.shape[-1]))

    def shared_axes(self, shapes: Sequence[Shape]) -> Iterator[SharedAxis]:
        """The work splits along the batch axes and the queries."""
        result, query = shapes[0], len(shapes[0]) - 2

        def position(axis: int, shape: Shape) -> int | None:
            own = axis + len(shape) - len(result)
            return own if own >= 0 and shape[own] == result[axis] else None

        for axis in range(query):
            yield tuple(position(axis, shape) for shape in shapes)
        yield query, query, None, None, *(position(query, shape) for shape in shapes[4:])

    def decompose(self, *inputs: Node) -> Node:
        query, key, value, *operands = inputs
        key, value = (for_each_query_head(x, query.shape[:-2]) for x in (key, value))
        return apply(MatMul(), self.weights(apply(MatMul(), query, transposed(key)), *operands), value)

    def weights(self, scores: Node, *operands: Node) -> Node:
        """Builds what multiplies the values, from `query @ key.T` and the operands of the two scalar functions."""
        count = len(self.score_mod.inputs) - 1
        logits = scalar_functions.evaluate(self.score_mod, scores, *operands[:count])
        probabilities = apply(Softmax(len(logits.shape) - 1, self.safe), logits)
        return scalar_functions.evaluate(self.weight_mod, probabilities, *operands[count:])


def as_attention(scores: Node, softmax: Node, result: Node) -> Node:
    """The value of `result` as one operator, given the matmul and the softmax that its weights are made from.

    Where a mask or the values add batch axes to the scores', it is `result` itself.
    """
    assert isinstance(softmax.op, Softmax)
    if scores.op != MatMul() or result.op != MatMul() or not scores.shape == softmax.shape == result.inputs[0].shape:
        return result
    score_mod, score_operands = scalar_functions.extract(scores, *softmax.inputs)
    weight_mod, weight_operands = scalar_functions.extract(softmax, result.inputs[0])
    key, value = (_unbroadcast(x.inputs[1]) for x in (scores, result))
    op = Attention(score_mod, weight_mod, softmax.op.safe)
    return apply(op, scores.inputs[0], transposed(key), value, *score_operands, *weight_operands)


def _unbroadcast(operand: Node) -> Node:
    """A matmul's operand with a length of 1 along the batch axes that it was broadcast over."""
    shared = before_batching(operand)
    return reshaped(shared, *(1 for _ in operand.shape[len(shared.shape) :]), *shared.shape)


def for_each_query_head(x: Node, batch: Shape) -> Node:
    """Broadcasts shared keys or values over the queries' batch."""
    if x.shape[:-2] == batch:
        return x
    # The factor, which simplification removes, keeps each head's gradient a matmul of its own, which can be fused.
    wide = cast(broadcast(x, (*batch, *x.shape[-2:])), dtypes.arithmetic_type(x.dtype))
    return cast(call(Fn.MUL, wide, 1), x.dtype)
