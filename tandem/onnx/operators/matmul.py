"""Matmuls and convolutions."""

from tandem import functions as td
from tandem.frontend.tensor import Tensor
from tandem.importers.integers import scaled_by
from tandem.nn.convolution import convolve
from tandem.onnx.node import OPERATORS, OnnxNode, operator
from tandem.onnx.operators.networks import windows_of


def _matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.mT if node.get(name) and x.ndim > 1 else x for name, x in (("transA", a), ("transB", b)))
    return a @ b


OPERATORS["MatMul"] = _matmul


@operator("Gemm")
def _gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    result, beta = scaled_by(_matmul(node, a, b), node.get("alpha", 1)), node.get("beta", 1)
    return td.astype(result if c is None or beta == 0 else result + scaled_by(c, beta), a.dtype)


@operator("Conv")
def _conv(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return convolve(x, weight, bias, windows_of(node, x, weight.raw_shape[2:]), node.get("group", 1))
