"""The ONNX operators, each a function of tensors. One that is not here is imported through the standard's definition.

Sizes are tensors like any other. Where an operator needs numbers while compiling, such as the target of a Reshape, it
asks for them with `node.sizes`, which works the tensor out symbolically; the nodes that built it are then dead code.
"""

from tandem.onnx.node import OPERATORS, OnnxNode, Operator, constant, element_type, operator
from tandem.onnx.operators import (  # noqa: F401  Each fills the table.
    control,
    elementwise,
    indexing,
    matmul,
    networks,
    quantized,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
)

__all__ = ["OPERATORS", "OnnxNode", "Operator", "constant", "element_type", "operator"]
