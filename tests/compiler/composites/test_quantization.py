"""The quantisation operators, against ONNX Runtime and NumPy, and the bytes that quantised weights take."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import tandem as td
from tandem.compiler.composites.quantization import Dequantize, Quantize
from tandem.compiler.ir.primitives import TensorType
from tandem.compiler.pipeline import compile_graph
from tandem.compiler.target import Target
from tandem.errors import ProgramError
from tandem.importers.quantization import Quantized, quantize
from tandem.model import import_graph
from tests.support import assert_close, onnx_model, run


def saved(folder, nodes, x, weights):
    onnx.save(onnx_model(nodes, {"x": (x.dtype, x.shape)}, ["y"], weights), folder / "m.onnx")
    return folder / "m.onnx"


def test_ties_go_to_even_and_codes_saturate(device):
    x = np.float32([-1000, -1.25, -0.75, 0.25, 0.75, 62, 62.5, np.inf])
    assert run(device, lambda x: quantize(x, 0.5, 3, td.int8), x).tolist() == [-128, 1, 1, 3, 5, 127, 127, 127]


def test_the_scale_has_a_gradient(rng):
    codes, scale, zero = rng.integers(256, size=(5, 7), dtype=np.uint8), rng.random(7, np.float32), np.uint8(9)
    gradient = td.grad(lambda scale: td.sum(Quantized(td.asarray(codes), scale, td.asarray(zero)).dequantize()))
    assert_close(run("numpy", gradient, scale), (codes - 9.0).sum(0), 0)


@pytest.mark.parametrize("op", [Quantize(td.int8), Quantize(td.float32), Dequantize()], ids=str)
def test_operands_of_the_wrong_kind_are_refused(op):
    values = td.float32 if isinstance(op, Dequantize) else td.int32
    with pytest.raises(ProgramError):
        op.infer([TensorType(dtype, (3,)) for dtype in (values, td.float32, td.int8)])


@pytest.mark.parametrize(("groups", "zero"), [(1, 0), (1, 3), (3, 0), (3, 3)])
@pytest.mark.parametrize("device", ["numpy", "sim", "cuda"], indirect=True)
def test_a_quantised_convolution_with_a_bias(device, groups, zero, tmp_path, rng):
    x = rng.integers(256, size=(2, 6, 9, 7), dtype=np.uint8)
    weights = {
        "x_scale": np.float32(2**-4),
        "x_zero": np.uint8(120),
        "w": rng.integers(-60, 60, (9, 6 // groups, 3, 2), np.int8),
        "w_scale": np.exp2(-rng.integers(5, 8, 9)).astype(np.float32),
        "w_zero": np.full(9, zero, np.int8),
        "y_scale": np.float32(0.5),
        "y_zero": np.uint8(100),
        "bias": rng.integers(-9000, 9000, 9, np.int32),
    }
    node = helper.make_node("QLinearConv", ["x", *weights], ["y"], group=groups, pads=[1, 0, 2, 1], strides=[2, 1])
    path = saved(tmp_path, [node], x, weights)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    image = torch.nn.functional.pad(torch.tensor(x - 120.0), (0, 1, 1, 2))
    kernel, bias = torch.tensor(weights["w"] - float(zero)), torch.tensor(weights["bias"] * 1.0)
    steps = torch.conv2d(image, kernel, bias, (2, 1), groups=groups).numpy() * weights["w_scale"][:, None, None] / 8
    rounded_down = (steps % 2 == 0.5) & (steps > -101) & (steps < 155)  # Fixed point rounds a tie up, not to even.
    assert_close(td.load(path, device=device)(x)["y"], expected + rounded_down, 0)


@pytest.mark.parametrize("user", ["MatMul", "Gather"])
def test_dequantised_weights_stay_bytes(user, tmp_path, rng):
    codes, scales = rng.integers(-127, 128, (256, 192), np.int8), rng.random(192, np.float32)
    x = rng.standard_normal((3, 256), np.float32) if user == "MatMul" else np.int64([5, 200, -1])
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scales"], ["w"], axis=1),
        helper.make_node(user, ["x", "w"] if user == "MatMul" else ["w", "x"], ["y"]),
    ]
    path, weights = saved(tmp_path, nodes, x, {"codes": codes, "scales": scales}), codes * np.float64(scales)
    program = compile_graph(import_graph(path, None), Target("test"))
    assert len(program.weights) < 1.05 * codes.nbytes
    assert user == "MatMul" or program.costs.arena == 0
    assert_close(td.load(path, device="sim")(x)["y"], x @ weights if user == "MatMul" else weights[x], 1e-5)


def test_the_chip_reads_each_weight_of_a_gemv_as_one_byte(tmp_path, rng):
    codes, x = rng.integers(-127, 128, (576, 256), np.int8), rng.standard_normal((1, 576), np.float32)
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scale"], ["w"]),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model = td.load(saved(tmp_path, nodes, x, {"codes": codes, "scale": np.float32(0.5)}), device="sim", dtype="bf16")
    assert_close(model(x)["y"], x @ (codes / 2), 1e-2)
    assert model.stats.dram_read_bytes < 1.25 * codes.nbytes
