"""The primitive of prologue fusion: a matmul that computes its operands as it reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph, compute_node
from tandem.compiler.ir.primitives import Contraction, Known, MatMul, Shape, TensorType


@dataclass(frozen=True)
class FusedMatMul(Contraction):
    """A matmul whose lhs or rhs is a prologue: a graph of views and elementwise operations that takes all its inputs.

    The first two inputs are the operands, or for one with a prologue the largest tensor that that reads.
    """

    prologues: tuple[Graph | None, Graph | None]

    @property
    def sizes(self) -> Shape:
        return tuple(dim for prologue in self.prologues if prologue for dim in prologue.dims)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return MatMul().infer([x.outputs[0].type if x else inputs[side] for side, x in enumerate(self.prologues)])

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        operands = list(inputs[:2])
        for side, prologue in enumerate(self.prologues):
            if prologue:
                given = dict(zip(prologue.inputs, inputs, strict=True))
                operands[side] = compute_node(prologue.outputs[0], given, known)
        return MatMul().compute(operands, known)
