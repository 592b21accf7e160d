"""QDQ folding, layer by layer against ONNX Runtime, on models from its quantiser and on hand-written ones."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.helper import make_node as node
from onnxruntime import quantization

import tandem as td
from tandem.compiler.ir.dtypes import FLOATS
from tandem.compiler.passes.quantization.folding import fold_quantization
from tandem.model import import_graph
from tests.support import assert_close, onnx_model

ALL = pytest.mark.parametrize(
    "device", ["numpy", "sim", "cuda", pytest.param("opencl", marks=pytest.mark.full)], indirect=True
)
SAME = {"pads": [1, 1, 1, 1]}


def reference(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def folded(path):
    return fold_quantization(import_graph(path))


def kinds(path):
    return Counter(type(x.op).__name__ for x in folded(path).nodes)


def assert_in_integers(path):
    assert [x for x in folded(path).nodes if x.dtype in FLOATS] == []


def assert_within_a_step(path, device, feed, share=0.97):
    """Ties round otherwise, and are rare except in an average."""
    (ours,), (theirs,) = td.load(path, device=device)(**feed).values(), reference(path, feed)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    difference = np.abs(ours.numpy().astype(int) - theirs)
    assert difference.max() <= 1 and np.mean(difference == 0) >= share
    assert len(np.unique(theirs)) > 3


class Builder:
    """Writes a QDQ model from codes to codes."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.nodes, self.constants, self.feed = rng, np.dtype(dtype), [], {}, {}

    def op(self, kind, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.asarray(value)
        self.constants[name := f"c{len(self.constants)}"] = array.astype("f4") if array.dtype == "f8" else array
        return name

    def zero(self, offset):
        return self.dtype.type(np.iinfo(self.dtype).min + 128 + offset)

    def input(self, *shape, scale=0.031, offset=-9):
        limits = np.iinfo(self.dtype)
        self.feed[name := f"x{len(self.feed)}"] = self.rng.integers(limits.min, limits.max + 1, shape, self.dtype)
        return self.op("DequantizeLinear", name, scale, self.zero(offset))

    def weights(self, *shape, axis=0, zero=0):
        codes, scales = self.rng.integers(-127, 128, shape, np.int8), self.rng.uniform(1e-3, 2e-3, shape[axis])
        return self.op("DequantizeLinear", codes, scales, np.full(shape[axis], zero, np.int8), axis=axis)

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def pair(self, x, scale=0.043, offset=5):
        return self.op(
            "DequantizeLinear", self.op("QuantizeLinear", x, scale, self.zero(offset)), scale, self.zero(offset)
        )

    def save(self, x, folder, scale=0.047, offset=11, shapes=None):
        y = self.op("QuantizeLinear", x, scale, self.zero(offset))
        inputs = {name: (x.dtype, (shapes or {}).get(name, x.shape)) for name, x in self.feed.items()}
        onnx.save(onnx_model(self.nodes, inputs, [y], self.constants, opset=20), folder / "m.onnx")
        return folder / "m.onnx"


def batch_norm(b, x, channels):
    return b.op("BatchNormalization", x, *b.normal(3, channels), b.rng.uniform(0.5, 2, channels))


def silu(b, x):
    return b.op("Mul", x, b.pair(b.op("Sigmoid", x), 1 / 256, -128))


LAYERS = {
    "conv": lambda b: b.op("Relu", b.op("Conv", b.input(2, 5, 9, 7), b.weights(6, 5, 3, 3), b.normal(6), **SAME)),
    "depthwise": lambda b: b.op(
        "Clip", b.op("Conv", b.input(1, 6, 9, 7), b.weights(12, 1, 3, 2, zero=3), group=6, strides=[2, 1]), -0.5, 1.0
    ),
    "conv_norm": lambda b: batch_norm(b, b.op("Conv", b.input(1, 4, 23), b.weights(6, 2, 3), group=2), 6),
    "conv_pool": lambda b: b.op(
        "MaxPool", b.op("Relu", b.op("Conv", b.input(1, 3, 9, 7), b.weights(5, 3, 1, 1))), kernel_shape=[3, 3], **SAME
    ),
    "conv_residual": lambda b: b.op("Add", b.op("Conv", x := b.input(1, 4, 5, 7), b.weights(4, 4, 3, 3), **SAME), x),
    "padded_conv": lambda b: b.op(
        "Conv", b.op("Pad", b.input(1, 3, 5, 7), [0, 0, 1, 0, 0, 0, 2, 1]), b.weights(5, 3, 3, 3)
    ),
    "transposed": lambda b: b.op(
        "Relu",
        b.op("ConvTranspose", b.input(2, 5, 4, 3), b.weights(5, 6, 4, 3, axis=1), b.normal(6), strides=[2, 2], **SAME),
    ),
    "transposed_dilated": lambda b: b.op(
        "ConvTranspose",
        b.input(1, 4, 5, 6),
        b.weights(4, 3, 3, 1, axis=1, zero=-2),
        group=2,
        strides=[3, 2],
        dilations=[2, 1],
        pads=[4, 0, 0, 1],
        output_padding=[1, 1],
    ),
    "gemm": lambda b: b.op("Gemm", b.input(5, 19), b.weights(11, 19), b.normal(11), transB=1, alpha=0.5),
    "matmul": lambda b: b.op("Add", b.op("MatMul", b.input(2, 5, 19), b.weights(19, 11, axis=1)), b.normal(11)),
    "activations_matmul": lambda b: b.op(
        "MatMul", b.input(2, 9, 3), b.op("Transpose", b.input(2, 7, 3, scale=0.01), perm=[0, 2, 1])
    ),
    "add": lambda b: b.op("Relu", b.op("Add", b.input(3, 37), b.input(3, 37, scale=0.017, offset=40))),
    "sub": lambda b: b.op("Sub", b.input(3, 37), b.input(37, scale=0.017)),
    "mul": lambda b: b.op("Mul", b.input(1, 5, 4, 7), b.input(1, 5, 1, 1, scale=0.004, offset=-128)),
    "max": lambda b: b.op("Max", b.input(3, 37), b.input(3, 37, scale=0.02)),
    "norm": lambda b: batch_norm(b, b.input(2, 7, 9), 7),
    "silu": lambda b: silu(b, b.input(3, 99)),
    "gelu": lambda b: b.op("Gelu", b.input(3, 99)),
    "hard_swish": lambda b: b.op("HardSwish", b.op("Transpose", b.input(3, 99))),
    "average": lambda b: b.op("AveragePool", b.input(1, 5, 9, 7), kernel_shape=[3, 2], strides=[2, 1]),
    "padded_average": lambda b: b.op("AveragePool", b.input(1, 5, 9, 7), kernel_shape=[3, 3], **SAME),
    "global_average": lambda b: b.op("GlobalAveragePool", b.input(3, 37, 3, 5)),
    "mean": lambda b: b.op("ReduceMean", b.input(5, 7, 9), [1]),
    "resize": lambda b: b.op("Resize", b.input(1, 3, 4, 5), "", [1.0, 1, 2, 3]),
    "concat": lambda b: b.op("Concat", b.input(2, 3, 9), b.op("Relu", b.input(2, 4, 9, scale=0.02)), axis=1),
    "pad": lambda b: b.op("Pad", b.input(5, 7), [1, 0, 2, 3], 0.7),
    "where": lambda b: b.op("Where", b.normal(5, 7) > 0, b.input(5, 7), b.input(7, scale=0.02)),
}


@ALL
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_stays_in_integers_and_is_within_a_step(name, device, tmp_path, rng):
    for dtype in ["i1", "u1"] if device == "numpy" else ["i1"]:
        path = (b := Builder(rng, dtype)).save(LAYERS[name](b), tmp_path)
        assert_in_integers(path)
        assert_within_a_step(path, device, b.feed)


def test_a_chain_on_one_tensor_is_one_lookup(tmp_path, rng):
    b = Builder(rng, "i1")
    path = b.save(b.op("Tanh", b.pair(silu(b, b.input(3, 99)))), tmp_path, scale=0.01)
    assert kinds(path) == {"Input": 1, "Constant": 1, "Lookup": 1}
    assert_within_a_step(path, "numpy", b.feed, share=1)


def test_movement_with_one_encoding_does_no_arithmetic(tmp_path, rng):
    b = Builder(rng, "u1")
    pooled = b.op("MaxPool", b.op("Concat", b.input(1, 2, 6, 6), b.input(1, 3, 6, 6), axis=1), kernel_shape=[2, 2])
    path = b.save(b.op("Flatten", pooled), tmp_path, scale=0.031, offset=-9)
    assert kinds(path) == {"Input": 2, "Concat": 1, "ReduceWindow": 1, "Cast": 1, "Reshape": 1}
    assert_within_a_step(path, "numpy", b.feed, share=1)


@pytest.mark.parametrize("name", ["conv", "transposed", "gemm"])
def test_a_layer_is_sums_a_bias_and_one_rescale(name, tmp_path, rng):
    path = (b := Builder(rng, "i1")).save(LAYERS[name](b), tmp_path)
    graph = folded(path)
    (x,) = (x for x in graph.nodes if type(x.op).__name__.startswith("Integer"))
    assert type(x.inputs[1].op).__name__ == "Constant"
    steps = [(x := graph.users[x][0]).op.fn.name for _ in range(5)]
    assert steps == ["ADD", "RESCALE", "ADD", "MAX", "MIN"]


@ALL
@pytest.mark.parametrize(
    ("name", "shape"), [("conv", ["n", 5, "h", 7]), ("matmul", ["n", "h", 19]), ("transposed", ["n", 5, "h", 3])]
)
def test_dynamic_sizes(name, shape, device, tmp_path, rng):
    path = (b := Builder(rng, "i1")).save(LAYERS[name](b), tmp_path, shapes={"x0": shape})
    assert_in_integers(path)
    assert_within_a_step(path, device, b.feed)


def test_float_weights_with_their_own_quantize_are_constant(tmp_path, rng):
    b = Builder(rng, "i1")
    path = b.save(b.op("Conv", b.input(1, 3, 7, 7), b.pair(b.normal(4, 3, 3, 3) / 8, 0.003, 0)), tmp_path)
    assert_in_integers(path)
    assert_within_a_step(path, "numpy", b.feed)


def test_a_scale_along_k_stays_in_floats(tmp_path, rng):
    b = Builder(rng, "i1")
    path = b.save(b.op("MatMul", b.input(5, 19), b.weights(19, 11, axis=0)), tmp_path)
    assert kinds(path)["MatMul"] == 1
    assert_within_a_step(path, "numpy", b.feed)


def network(folder, rng):
    """A float model with every operator that ONNX Runtime has a quantised form of."""
    nodes = [
        node("Conv", ["x", "w", "b"], ["conv"], **SAME),
        node("LeakyRelu", ["conv"], ["leaky"], alpha=0.1),
        node("Sigmoid", ["conv"], ["gate"]),
        node("Mul", ["leaky", "gate"], ["gated"]),
        node("Add", ["gated", "x"], ["sum"]),
        node("Where", ["mask", "sum", "conv"], ["chosen"]),
        node("MaxPool", ["chosen"], ["most"], kernel_shape=[2, 2]),
        node("AveragePool", ["sum"], ["mean"], kernel_shape=[2, 2]),
        node("Concat", ["most", "mean"], ["both"], axis=1),
        node("GlobalAveragePool", ["both"], ["pooled"]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Gemm", ["flat", "v", "d"], ["hidden"], transB=1),
        node("MatMul", ["hidden", "u"], ["logits"]),
        node("Softmax", ["logits"], ["y"]),
    ]
    shapes = {"w": (4, 4, 3, 3), "b": (4,), "v": (13, 8), "d": (13,), "u": (13, 9)}
    weights = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    model = onnx_model(nodes, {"x": ("f4", [3, 4, 7, 6])}, [], weights | {"mask": rng.random((7, 6)) > 0.5})
    model.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3, 9]))
    onnx.save(model, folder / "float.onnx")
    return folder / "float.onnx"


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def quantize_network(path, rng, feed, form):
    quantization.quantize_static(
        network(path.parent, rng),
        path,
        Reader([feed]),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"ForceQuantizeNoInputCheck": True},
    )


def single_nodes(path, feed):
    """Each node of a model as a model of its own, with the inputs that it has in ONNX Runtime."""
    model = onnx.load(path)
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for x in model.graph.node for name in x.output)
    values = feed | dict(
        zip((x.name for x in model.graph.output), reference(model.SerializeToString(), feed), strict=True)
    )
    for step in model.graph.node:
        given = {name: values[name] for name in step.input if name in values}
        own = {name: constants[name] for name in step.input if name in constants}
        single = onnx_model([step], {name: (x.dtype, x.shape) for name, x in given.items()}, step.output, own)
        single.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        onnx.save(single, path.with_name("node.onnx"))
        yield step.op_type, path.with_name("node.onnx"), given


@ALL
def test_each_operator_form_is_within_a_step(device, tmp_path, rng):
    feed, path, seen = {"x": rng.standard_normal((3, 4, 7, 6), np.float32)}, tmp_path / "q.onnx", set()
    quantize_network(path, rng, feed, "QOperator")
    for kind, single, given in single_nodes(path, feed):
        if kind.startswith(("QLinear", "QGemm")):
            seen.add(kind.removeprefix("QLinear"))
            assert_within_a_step(single, device, given, share=0.8)
            if kind != "QLinearSoftmax":
                assert_in_integers(single)
    names = "Conv LeakyRelu Sigmoid Mul Add Where AveragePool Concat GlobalAveragePool QGemm MatMul Softmax"
    assert seen == set(names.split())


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("device", ["numpy", "sim", "opencl", "cuda"], indirect=True)
def test_a_whole_network_has_floats_only_at_its_ends(form, device, tmp_path, rng):
    feed, path = {"x": rng.standard_normal((3, 4, 7, 6), np.float32)}, tmp_path / "q.onnx"
    quantize_network(path, rng, feed, form)
    counts = kinds(path)
    assert [counts[x] for x in ("Quantize", "Dequantize", "IntegerConv", "IntegerMatMul", "Conv")] == [2, 2, 1, 2, 0]
    ours = td.load(path, device=device)(**feed)["y"]
    assert_close(ours, *reference(path, feed), 0.03)
    assert_close(ours, td.load(path, device="numpy")(**feed)["y"], 0)


def test_dynamic_quantisation_of_an_lstm(tmp_path, rng):
    shapes = {"w": (2, 28, 5), "r": (2, 28, 7), "b": (2, 56)}
    weights = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    lstm = node("LSTM", ["x", *weights], ["y"], hidden_size=7, direction="bidirectional")
    model = onnx_model([lstm], {"x": ("f4", [4, 3, 5])}, [], weights)
    model.graph.output.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [4, 2, 3, 7]))
    feed = {"x": rng.standard_normal((4, 3, 5), np.float32)}
    for per_channel in (False, True):
        quantization.quantize_dynamic(model, path := tmp_path / "q.onnx", per_channel=per_channel)
        assert "DynamicQuantizeLSTM" in [x.op_type for x in onnx.load(path).graph.node]
        assert_close(td.load(path, device="numpy")(**feed)["y"], *reference(path, feed), 0.02)
