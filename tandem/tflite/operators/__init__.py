"""The TFLite operators, each a function of tensors. Quantised ones round as LiteRT's reference kernels do.

Images are [batch, height, width, channel]. They are transposed around each convolution and pooling, and the layout pass
cancels those transposes against each other.
"""

from tandem.tflite.node import OPERATORS, QUANTIZED
from tandem.tflite.operators import (  # noqa: F401  Each fills the tables.
    activations,
    control,
    detection,
    elementwise,
    indexing,
    matmul,
    pooling,
    quantization,
    recurrent,
    reductions,
    resampling,
    shapes,
)

__all__ = ["OPERATORS", "QUANTIZED"]
