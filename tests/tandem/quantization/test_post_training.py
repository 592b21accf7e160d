"""Post-training quantisation, against the float model in ONNX Runtime or PyTorch."""

import tracemalloc
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import tandem as td
from tandem.compiler.ir.dtypes import FLOATS
from tandem.compiler.ir.primitives import Broadcast, Constant
from tandem.compiler.passes.quantization.folding import fold_quantization
from tandem.errors import ConfigError, InputError, ModelError
from tandem.model import import_graph
from tests.support import assert_close, onnx_model, relative_l2
from tests.tandem.tflite.cases import streaming
from tests.tandem.tflite.files import LiteRT, Random, save


class Network:
    """Writes a float ONNX model with one input, `x`."""

    def __init__(self, rng, *shape):
        self.rng, self.shape, self.nodes, self.constants = rng, shape, [], {}

    def op(self, kind, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [name := f"{kind}{len(self.nodes)}"], **attributes))
        return name

    def constant(self, value):
        array = np.asarray(value)
        self.constants[name := f"c{len(self.constants)}"] = array.astype("f4") if array.dtype == "f8" else array
        return name

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def conv(self, x, inputs, outputs, width=3, group=1, stride=1):
        weights = self.normal(outputs, inputs // group, width, width) / np.sqrt(inputs // group) / width
        return self.op(
            "Conv", x, weights, self.normal(outputs) / 4, pads=[width // 2] * 4, group=group, strides=[stride] * 2
        )

    def norm(self, x, channels):
        gains = self.rng.uniform(0.7, 1.4, channels) * self.rng.choice([-1, 1], channels)
        gains[0] = 0
        return self.op(
            "BatchNormalization", x, gains, *self.normal(2, channels) / 4, self.rng.uniform(0.5, 2, channels)
        )

    def linear(self, x, inputs, outputs):
        return self.op(
            "Add", self.op("MatMul", x, self.normal(inputs, outputs) / np.sqrt(inputs)), self.normal(outputs) / 4
        )

    def save(self, y, folder):
        onnx.save(onnx_model(self.nodes, {"x": ("f4", self.shape)}, [y], self.constants, opset=20), folder / "m.onnx")
        return folder / "m.onnx"

    def samples(self, count, **sizes):
        shape = [sizes.get(size, size) for size in self.shape]
        return ({"x": self.rng.standard_normal(shape, np.float32)} for _ in range(count))


def residual(n):
    x = n.op("MaxPool", n.op("Relu", n.norm(n.conv("x", 3, 8), 8)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = n.op("Relu", n.op("Add", n.norm(n.conv(n.op("Relu", n.conv(x, 8, 8)), 8, 8), 8), x))
    return n.op("Gemm", n.op("Flatten", n.op("GlobalAveragePool", x)), n.normal(7, 8), n.normal(7), transB=1)


def inverted_residual(n):
    x = n.op("HardSwish", n.conv("x", 3, 12, 1))
    x = n.op("Clip", n.norm(n.conv(x, 12, 12, group=12, stride=2), 12), 0.0, 6.0)
    gate = n.op("Sigmoid", n.conv(n.op("Relu", n.conv(n.op("GlobalAveragePool", x), 12, 4, 1)), 4, 12, 1))
    return n.conv(n.op("Mul", x, gate), 12, 5, 1)


def encoder_decoder(n):
    x = n.op("Mul", x := n.conv("x", 3, 6), n.op("Sigmoid", x))
    small = n.op("LeakyRelu", n.conv(n.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]), 6, 8))
    learnt = n.op("Relu", n.norm(n.op("ConvTranspose", small, n.normal(8, 4, 2, 2) / 3, strides=[2, 2]), 4))
    half = n.op("Slice", n.op("Resize", small, "", [1.0, 1, 2, 2]), [0], [4], [1])
    return n.conv(n.op("Concat", x, learnt, half, axis=1), 14, 2)


def dense(n):
    x = n.op("Concat", "x", n.conv("x", 3, 5), axis=1)
    return n.conv(n.op("Pad", n.op("Relu", n.norm(x, 8)), [0, 0, 1, 0, 0, 0, 1, 2]), 8, 4)


def transformer(n, width=32):
    """One block, whose norm makes outliers in a few channels."""
    gains = np.where(np.arange(width) % 11 == 3, 40.0, 1.0)
    normed = n.op("LayerNormalization", "x", gains, n.normal(width))
    q, k, v = (n.op("MatMul", normed, n.normal(width, width) / gains[:, None] / 8) for _ in range(3))
    weights = n.op("Softmax", n.op("MatMul", q, n.op("Transpose", k, perm=[0, 2, 1])))
    x = n.op("Add", n.linear(n.op("MatMul", weights, v), width, width), "x")
    hidden = n.op("Gelu", n.linear(n.op("LayerNormalization", x, np.ones(width)), width, 48))
    return n.op("Add", n.linear(hidden, 48, width), x)


def folded(path, samples):
    return fold_quantization(import_graph(path, None, samples))


def kinds(graph):
    return Counter(type(x.op).__name__ for x in graph.nodes)


def conversions(graph):
    """The number of times that floats become integers."""
    return sum(x.dtype not in FLOATS and any(y.dtype in FLOATS for y in x.inputs) for x in graph.nodes)


def quantized_output(path, device, samples, feed, **options):
    (y,) = td.load(path, device=device, dtype="int8", calibration=samples, **options)(**feed).values()
    return y.numpy()


def float_output(path, feed):
    return onnxruntime.InferenceSession(path).run(None, feed)[0]


NETWORKS = pytest.mark.parametrize("build", [residual, inverted_residual, encoder_decoder, dense])


@NETWORKS
def test_a_convolutional_network_is_in_integers_and_close_to_the_float_one(build, tmp_path, rng):
    path = (n := Network(rng, 2, 3, 10, 14)).save(build(n), tmp_path)
    graph, (feed,) = folded(path, samples := list(n.samples(16))), n.samples(1)
    assert (conversions(graph), kinds(graph)["Dequantize"]) == (1, 1)
    assert len([x for x in graph.nodes if x.dtype in FLOATS and len(x.inputs) > 1]) <= 5
    actual = quantized_output(path, "numpy", samples, feed)
    assert actual.dtype == np.float32
    assert relative_l2(actual, float_output(path, feed)) < 0.03


@NETWORKS
@pytest.mark.parametrize("device", ["sim", "cuda", pytest.param("opencl", marks=pytest.mark.full)], indirect=True)
def test_every_device_gives_the_same_codes(build, device, tmp_path, rng):
    path = (n := Network(rng, 1, 3, 10, 14)).save(build(n), tmp_path)
    feed, *samples = n.samples(3)
    assert_close(*(quantized_output(path, x, samples, feed) for x in (device, "numpy")), 1e-6)


@pytest.mark.parametrize("plan", ["data", "tensor", "pipeline"])
def test_a_mesh_gives_the_same_codes(plan, tmp_path, rng):
    path = (n := Network(rng, 2, 3, 10, 14)).save(residual(n), tmp_path)
    feed, *samples = n.samples(3)
    actual = quantized_output(path, "sim", samples, feed, mesh=td.Mesh(**{plan: 2}))
    assert_close(actual, quantized_output(path, "numpy", samples, feed), 1e-6)


@pytest.mark.parametrize(("kind", "window"), [("AveragePool", {"kernel_shape": [3, 3]}), ("GlobalAveragePool", {})])
def test_an_average_that_ends_a_network_is_in_integers(kind, window, tmp_path, rng):
    path = (n := Network(rng, 1, 3, 10, 14)).save(n.op(kind, n.op("Relu", n.conv("x", 3, 8)), **window), tmp_path)
    feed, *samples = n.samples(17)
    sums = [x for x in folded(path, samples).nodes if "Reduce" in type(x.op).__name__]
    assert not any(x.dtype in FLOATS for x in sums)
    assert relative_l2(quantized_output(path, "sim", samples, feed, chip="edge"), float_output(path, feed)) < 0.03


def test_concatenated_tensors_share_an_encoding(tmp_path, rng):
    """So the only tables are SiLU's and the leaky ReLU's."""
    path = (n := Network(rng, 1, 3, 10, 14)).save(encoder_decoder(n), tmp_path)
    assert kinds(folded(path, n.samples(2)))["Lookup"] == 2


def test_batch_norm_goes_into_symmetric_weights_with_a_scale_for_each_channel(tmp_path, rng):
    path = (n := Network(rng, 1, 3, 6, 6)).save(n.norm(n.conv("x", 3, 8), 8), tmp_path)
    graph = folded(path, n.samples(2))
    (conv,) = (x for x in graph.nodes if type(x.op).__name__ == "IntegerConv")
    zero = conv.inputs[3].inputs[0] if isinstance(conv.inputs[3].op, Broadcast) else conv.inputs[3]
    assert isinstance(zero.op, Constant) and not zero.op.array.any()
    assert np.abs(conv.inputs[1].op.array).max((0, 2, 3, 4)).tolist() == [0] + [127] * 7
    (biased,) = graph.users[conv]
    assert [x.op.fn.name for x in (biased, *graph.users[biased])] == ["ADD", "RESCALE"]


@pytest.mark.parametrize(
    "device", ["numpy", "sim", "cuda", pytest.param("opencl", marks=pytest.mark.full)], indirect=True
)
def test_a_transformer_has_int8_weights_and_bears_outliers(device, tmp_path, rng):
    path = (n := Network(rng, 2, "n", 32)).save(transformer(n), tmp_path)
    samples, (feed,) = [*n.samples(8, n=40), *n.samples(8, n=7)], n.samples(1, n=19)
    counts = kinds(graph := folded(path, samples))
    assert [conversions(graph), *(counts[x] for x in ("IntegerMatMul", "MatMul", "Lookup"))] == [4, 6, 2, 0]
    assert relative_l2(quantized_output(path, device, samples, feed), float_output(path, feed)) < 0.03


@pytest.mark.parametrize("width", [20, 56])
def test_on_the_chip_a_transformer_keeps_float_activations_and_is_no_slower_than_in_bf16(width, tmp_path, rng):
    path = (n := Network(rng, 2, "n", width)).save(transformer(n, width), tmp_path)
    samples, (feed,) = list(n.samples(4, n=40)), n.samples(1, n=19)
    assert conversions(fold_quantization(import_graph(path, None, samples, td.ChipConfig()))) == 0
    ours = td.load(path, device="sim", dtype="int8", calibration=samples)
    assert ours.time(**feed).cycles <= td.load(path, device="sim", dtype="bf16").time(**feed).cycles
    assert relative_l2(*ours(**feed).values(), float_output(path, feed)) < 0.03


def test_a_few_rows_do_not_decide_the_range_of_each_channel(tmp_path, rng):
    path = (n := Network(rng, 1, 200)).save(n.linear("x", 200, 30), tmp_path)
    feed, *samples = n.samples(3)
    assert relative_l2(quantized_output(path, "numpy", samples, feed), float_output(path, feed)) < 0.03


def test_a_range_leaves_out_a_rare_outlier(tmp_path, rng):
    path = (n := Network(rng, 1, 3, 128, 128)).save(n.conv("x", 3, 4, 1), tmp_path)
    feed, *samples = n.samples(9)
    errors = []
    for outlier in (0, 12):
        samples[0]["x"][0, :, 0, 0] = outlier, 0, 0
        errors.append(relative_l2(quantized_output(path, "numpy", samples, feed), float_output(path, feed)))
    assert errors[1] < 1.6 * errors[0]


def test_layers_in_a_branch_are_quantised_if_a_sample_takes_it(tmp_path, rng):
    n = Network(rng, 5, 16)
    condition = n.op("Less", n.op("ReduceMax", "x", keepdims=0), 100.0)
    start, branches = len(n.nodes), {}
    for name in ("then_branch", "else_branch"):
        y = n.linear(n.op("Relu", n.linear("x", 16, 9)), 9, 4)
        nodes = n.nodes[start + 5 * len(branches) :]
        branches[name] = helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(y, 1, [5, 4])])
    del n.nodes[start:]
    path = n.save(n.op("If", condition, **branches), tmp_path)
    feed, *samples = n.samples(40)
    (match,) = (x for x in folded(path, samples).nodes if hasattr(x.op, "regions"))
    assert sorted(kinds(arm)["IntegerMatMul"] for arm in match.op.regions) == [0, 2]
    for given in (feed, {"x": feed["x"] * 200}):
        assert relative_l2(quantized_output(path, "numpy", samples, given), float_output(path, given)) < 0.04


@pytest.mark.full
def test_an_exported_program():
    torch.manual_seed(0)
    layers = [torch.nn.Conv1d(3, 8, 3), torch.nn.BatchNorm1d(8), torch.nn.SiLU(), torch.nn.Flatten()]
    module, x = torch.nn.Sequential(*layers, torch.nn.Linear(56, 5)).eval(), torch.rand(33, 4, 3, 9)
    program = torch.export.export(module, (x[0],))
    samples = [{"input": sample} for sample in x[1:]]
    assert kinds(fold_quantization(import_graph(program, None, samples)))["Lookup"] == 1
    assert relative_l2(quantized_output(program, "sim", samples, {"input": x[0]}), module(x[0]).detach()) < 0.03


def test_a_streaming_tflite_model_keeps_its_state_between_samples(tmp_path, rng):
    path = save(tmp_path, *streaming(Random("float32")))
    frames = rng.uniform(-2, 2, (24, 1, 1, 1, 5)).astype(np.float32)
    model, oracle = td.load(path, device="sim", dtype="int8", calibration=({"t0": x} for x in frames)), LiteRT(path)
    actual, expected = zip(*((*model(x).values(), *oracle(x)) for x in frames[:6]), strict=True)
    assert 0 < relative_l2(actual, expected) < 0.02


def test_memory_does_not_grow_with_the_samples(tmp_path, rng):
    path, peaks = (n := Network(rng, 1, 3, 64, 64)).save(residual(n), tmp_path), []
    for count in (1, 2, 20):
        tracemalloc.start()
        import_graph(path, None, n.samples(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_samples_of_zeros_give_a_finite_model(tmp_path, rng):
    zeros = {"x": np.zeros((1, 3, 6, 6), np.float32)}
    path = (n := Network(rng, 1, 3, 6, 6)).save(residual(n), tmp_path)
    assert np.isfinite(quantized_output(path, "numpy", [zeros], zeros)).all()


GOOD = {"x": np.ones((5, 16), np.float32)}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": None}, ConfigError, "int8 needs calibration samples"),
        ({"dtype": "bf16"}, ConfigError, "needs dtype int8"),
        ({"dtype": None}, ConfigError, "needs dtype int8"),
        ({"calibration": GOOD}, ConfigError, "dicts of inputs, not a dict"),
        ({"calibration": "samples.npz"}, ConfigError, "dicts of inputs, not a str"),
        ({"calibration": []}, InputError, "no calibration samples"),
        ({"calibration": [GOOD["x"]]}, InputError, "sample 0: the model takes a dict .* not a ndarray"),
        ({"calibration": [GOOD, {"z": GOOD["x"]}]}, InputError, r"sample 1: the model takes \['x'\].* given \['z'\]"),
        ({"calibration": [{"x": np.ones(16)}]}, InputError, r"sample 0: input 'x' has shape \[16\].*\[5, 16\]"),
        ({"calibration": [GOOD, {"x": GOOD["x"] * np.nan}]}, InputError, "sample 1: input 'x' holds NaN"),
        ({"calibration": [{"x": -GOOD["x"]}]}, InputError, "sample 0: it makes NaN or an infinity at layer 'Sqrt0'"),
    ],
)
def test_bad_options_and_samples_are_refused(options, error, message, tmp_path, rng):
    path = (n := Network(rng, 5, 16)).save(n.linear(n.op("Sqrt", "x"), 16, 4), tmp_path)
    with pytest.raises(error, match=message):
        td.load(path, device="numpy", **{"dtype": "int8", "calibration": [GOOD]} | options)


def already_quantized(n):
    x = n.op("DequantizeLinear", n.op("QuantizeLinear", "x", 0.1), 0.1)
    return n.op("MatMul", x, n.op("DequantizeLinear", np.ones((16, 4), np.int8), 0.1))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (already_quantized, ConfigError, "already quantised"),
        (lambda n: n.op("Tanh", "x"), ConfigError, "no convolution or matmul"),
        (lambda n: n.op("MatMul", "x", n.normal(16, 4) * np.inf), ModelError, "'MatMul0' cannot be quantised"),
    ],
)
def test_models_that_cannot_be_quantised_are_refused(build, error, message, tmp_path, rng):
    path = (n := Network(rng, 5, 16)).save(build(n), tmp_path)
    with pytest.raises(error, match=message):
        td.load(path, device="numpy", dtype="int8", calibration=[GOOD])
