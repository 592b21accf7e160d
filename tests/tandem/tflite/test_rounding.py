"""Tensors on which the last bits of a multiplier show, and with them the float type that LiteRT works it out in."""

import numpy as np
import pytest

from tandem.compiler.composites.integer_ops import fixed_point
from tandem.compiler.ir.elementwise import MEANINGS, Fn
from tests.support import seeds
from tests.tandem.tflite.cases import window
from tests.tandem.tflite.files import Graph, Random, Tensor, compare, constant, single

pytestmark = pytest.mark.parametrize("seed", seeds(1, 12))


def layer(name, r):
    x, y = r(1, 64, 64, 8), r.result(1)
    if name == "DEPTHWISE_CONV_2D":
        weights = r.weights(1, 2, 2, 64, axis=3)
        return single(name, [x, weights, r.bias(64, x, weights)], y, "DepthwiseConv2D", depthMultiplier=8, **window())
    if name == "BATCH_MATMUL":
        return single(name, [x, r(8, 64, span=0.3)], y, "BatchMatMul")
    if name == "FULLY_CONNECTED":
        return single(name, [x, weights := r.weights(64, 8), r.bias(64, x, weights)], y, "FullyConnected")
    weights = r.weights(64, 1, 1, 8, axis=0 if r.rng.random() < 0.5 else None)
    if name == "CONV_2D":
        return single(name, [x, weights, r.bias(64, x, weights)], y, "Conv2D", **window())
    (graph := Graph(x)).add(name, [[1, 64, 64, 64], weights, x], y, "TransposeConv", **window())
    return graph


LAYERS = ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, dtype) for name in LAYERS for dtype in ("int8", "uint8")), ("BATCH_MATMUL", "int8")]
)
def test_layers(tmp_path, name, dtype, seed):
    compare(tmp_path, "numpy", layer(name, Random(dtype, seed)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "PRELU"])
def test_every_pair_of_codes(tmp_path, name, dtype, seed):
    r, codes = Random(dtype, seed), np.arange(256).astype(dtype)
    graph = Graph(x := r(256, 256), y := r(256, 256))
    x.value[:], y.value[:] = codes[:, None], codes
    table = None if name == "PRELU" else name.title()
    compare(tmp_path, "numpy", graph.giving(*(graph.add(name, [x, y], r.result(2), table) for _ in range(8))))


@pytest.mark.parametrize("name", ["ABS", "LEAKY_RELU", "MUL", "PRELU", "QUANTIZE", "RELU", "SUM"])
def test_scales_at_which_float32_would_give_another_table(tmp_path, name, seed):
    rng, codes = np.random.default_rng(seed), np.arange(-128, 128)
    scale, slope, results = np.float32(0.0123), np.float32(0.83), rng.uniform(0.006, 0.02, 60_000).astype(np.float32)
    product = np.array([scale, slope if name in ("LEAKY_RELU", "MUL", "PRELU") else 1], np.float32)
    factors = product.prod() / results, product.prod(dtype=np.float64) / results.astype(np.float64)
    tables = [MEANINGS[Fn.RESCALE_DOUBLE].numpy(codes, *fixed_point(x[:, None])) for x in factors]
    telling = results[(tables[0] != tables[1]).any(1)]
    assert telling.size
    graph, one = Graph(x := constant(codes.reshape(1, 1, 1, -1), "int8", scale)), constant([1], "int8", slope)
    others = {"MUL": [one], "PRELU": [one], "SUM": [[1, 2]]}.get(name, [])
    table = {"LEAKY_RELU": "LeakyRelu", "MUL": "Mul", "SUM": "Reducer"}.get(name)
    options = {"alpha": slope} if name == "LEAKY_RELU" else {}
    outputs = [graph.add(name, [x, *others], Tensor((), "int8", y), table, **options) for y in telling]
    compare(tmp_path, "numpy", graph.giving(*outputs))


@pytest.mark.parametrize("per_channel", [False, True])
def test_fully_connected_at_every_step_of_a_tiny_factor(tmp_path, per_channel, seed):
    """With sums of 30 bits no multiplier of 31 bits equals float64 everywhere. The biases are all around the steps."""
    r, y = Random("int8", seed), Tensor((), "int8", 1.0, 3)
    scales = r.rng.uniform(2e-7, 4e-7, 200 if per_channel else 1).astype(np.float32)
    bias = np.round((np.arange(-100, 100) + 0.5) / scales.astype(np.float64))
    x = constant(np.arange(-3, 4)[:, None], "int8", 1.0)
    inputs = [x, constant(np.ones((200, 1)), "int8", scales), constant(bias, "int32", scales)]
    compare(tmp_path, "numpy", single("FULLY_CONNECTED", inputs, y, "FullyConnected"))
