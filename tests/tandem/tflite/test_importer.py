"""Names, dynamic sizes, state, refusals, and the operators that a TFLite model becomes."""

from collections import Counter

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import tandem as td
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.primitives import Elementwise
from tandem.compiler.passes.padding import fold_padding
from tandem.errors import InputError, ModelError
from tandem.importers.registry import REGISTERED
from tandem.isa.assembler import assemble, disassemble
from tandem.model import import_graph
from tests.tandem.tflite.cases import CASES, add_conv, fixed, window
from tests.tandem.tflite.files import (
    Graph,
    LiteRT,
    Random,
    Tensor,
    as_bytes,
    as_model,
    assert_agree,
    compare,
    filled,
    save,
    single,
)


def classifier(dtype="int8", signature=(-1, 8, 8, 3)):
    r = Random(dtype)
    graph = Graph(x := r(1, 8, 8, 3))
    x.name, x.fields = "image", {"shapeSignature": list(signature)}
    (y := add_conv(graph, r, x, 6, stride=(2, 2))).name = "stem"
    y = graph.add("AVERAGE_POOL_2D", [y], y.like(), "Pool2D", filterHeight=2, filterWidth=3, **window())
    y = graph.add("MEAN", [y, [1, 2]], r.result(1), "Reducer")
    weights = r.weights(5, 6)
    graph.add("FULLY_CONNECTED", [y, weights, r.bias(5, y, weights)], r.result(1), "FullyConnected").name = "logits"
    return graph


def case_file(folder, name):
    graphs = CASES[name].graphs(Random(CASES[name].dtype))
    return save(folder, *graphs), graphs[0].inputs[0].value


def operators(path):
    return Counter(
        x.op.fn if isinstance(x.op, Elementwise) else type(x.op).__name__
        for x in fold_padding(import_graph(path)).nodes
    )


def test_inputs_outputs_and_layers_have_the_names_of_their_tensors(tmp_path):
    path = save(tmp_path, graph := classifier())
    assert list(td.load(path, device="numpy")(image=graph.inputs[0].value)) == ["logits"]
    assert {x.layer for x in import_graph(path).nodes if type(x.op).__name__ == "IntegerConv"} == {"stem"}


def test_a_signature_names_the_ports_and_keeps_their_order(tmp_path):
    r = Random("float32")
    model = as_model(single("SUB", [x := r(3), y := r(3)], Tensor(), "Sub", given=2))
    ports = [filled(schema.TensorMapT(), name=name, tensorIndex=i) for name, i in {"a": 1, "b": 0, "c": 2}.items()]
    model.signatureDefs = [filled(schema.SignatureDefT(), inputs=ports[:2], outputs=ports[2:], signatureKey="main")]
    (path := tmp_path / "m.tflite").write_bytes(as_bytes(model))
    loaded = td.load(path, device="numpy")
    for outputs in (loaded(b=x.value, a=y.value), loaded(x.value, y.value)):
        np.testing.assert_array_equal(outputs["c"].numpy(), x.value - y.value)


def test_equal_names_are_numbered(tmp_path):
    graph = Graph(x := Random("float32")(3))
    graph.giving(*(graph.add(name, [x], Tensor(name="y")) for name in ("SIN", "COS")))
    assert [port.name for port in compare(tmp_path, "numpy", graph).signature.outputs] == ["y", "y.1"]


def test_a_dynamic_batch_keeps_its_size_unless_it_has_a_range(tmp_path):
    assert td.load(save(tmp_path, classifier()), device="numpy").signature.inputs[0].shape == (1, 8, 8, 3)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("device", ["numpy", "sim", pytest.param("opencl", marks=pytest.mark.full), "cuda"])
def test_dynamic_sizes(tmp_path, device, dtype):
    path = save(tmp_path, classifier(dtype, (-1, -1, -1, 3)))
    model = td.load(path, device=device, dims={"image_0": (1, 3), "image_1": (4, 20), "image_2": (4, 20)})
    for shape in [(1, 8, 8, 3), (3, 13, 6, 3), (2, 4, 20, 3)]:
        x = Random(dtype)(*shape).value
        assert_agree(model(x), LiteRT(path)(x))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_upsampling_to_sizes_that_the_model_computes(tmp_path, dtype):
    r = Random(dtype)
    graph, whole = Graph(x := r(1, 4, 4, 3)), Tensor(dtype="int32")
    x.name, x.fields = "image", {"shapeSignature": [-1, -1, -1, 3]}
    shape = graph.add("MUL", [graph.add("SHAPE", [x], whole.like(), "Shape", outType=2), [1, 2, 2, 1]], whole, "Mul")
    sizes = graph.add("STRIDED_SLICE", [shape, [1], [3], [1]], whole.like(), "StridedSlice")
    weights = r.weights(3, 3, 4, 3, axis=0)
    graph.giving(
        graph.add("TRANSPOSE_CONV", [shape, weights, x], r.result(), "TransposeConv", **window((2, 2))),
        graph.add("RESIZE_BILINEAR", [x, sizes], x.like(), "ResizeBilinear", halfPixelCenters=True),
        graph.add("RESIZE_BILINEAR", [x, sizes], x.like(), "ResizeBilinear", alignCorners=True),
        graph.add("RESIZE_NEAREST_NEIGHBOR", [x, sizes], x.like(), "ResizeNearestNeighbor"),
    )
    model = td.load(path := save(tmp_path, graph), device="numpy", dims={"image_0": (1, 2)})
    for image in (r(1, 1, 4, 3), r(2, 7, 3, 3)):
        assert_agree(model(image.value), LiteRT(path)(image.value))


def test_integer_layers_need_no_floats_and_no_int64(tmp_path):
    assert {x.dtype.name for x in import_graph(save(tmp_path, classifier())).nodes} == {"int8", "int32"}


def test_a_pad_becomes_the_padding_of_its_convolution(tmp_path):
    found = operators(case_file(tmp_path, "padded_conv-int8")[0])
    assert (found["IntegerConv"], found["Update"], found["Concat"]) == (1, 0, 0)


def test_a_transposed_convolution_is_one_convolution(tmp_path):
    assert operators(case_file(tmp_path, "transpose_conv-overlapping-int8")[0])["IntegerConvTranspose"] == 1


def test_ties_of_a_fully_connected_layer_need_no_corrections(tmp_path):
    found = operators(case_file(tmp_path, "fully_connected_with_ties-int8")[0])
    assert (found[Fn.RESCALE], found[Fn.SELECT]) == (1, 0)


def test_a_chain_of_functions_of_one_tensor_is_one_table(tmp_path):
    r = Random("int8")
    graph = Graph(x := r(16, 16))
    swish = graph.add("MUL", [x, graph.add("LOGISTIC", [x], fixed(r, 1 / 256, -128))], r.result(), "Mul")
    graph.add("RELU6", [graph.add("ADD", [r(), swish], r.result(), "Add")], r.result())
    compare(tmp_path, "numpy", graph, steps=1)
    assert operators(tmp_path / "m.tflite") == {"Input": 1, "Constant": 1, "Lookup": 1}


def test_a_table_that_changes_nothing_is_left_out(tmp_path):
    x = Random("int8")(5)
    assert operators(save(tmp_path, single("QUANTIZE", [x], x.like()))) == {"Input": 1}


def test_state_can_be_reset_passed_by_hand_and_kept_in_a_binary(tmp_path):
    path, x = case_file(tmp_path, "streaming-int8")
    oracle, model = LiteRT(path), td.load(path, device="sim")
    first, second = oracle(x), oracle(x)
    assert not np.array_equal(first, second)
    model.save(tmp_path / "m.tdm")
    for loaded in (model, td.load(tmp_path / "m.tdm")):
        assert_agree(loaded(x), first)
        assert_agree(loaded(x), second)
        loaded.state.clear()
        assert_agree(loaded(x), first)
    state = model.signature.fresh_state()
    assert list(state) == ["state/ring", "state/started"]
    for expected in (first, second):
        outputs = model(x, **state)
        state = {name: outputs.pop(name) for name in state}
        assert_agree(outputs, expected)
    with pytest.raises(InputError, match="input 't0' is missing"):
        model()


def test_unsupported_operators_are_listed_at_once(tmp_path):
    graph, inner = Graph(x := Tensor((3,))), single("RFFT2D", [Tensor((3,))], Tensor(name="inner"))
    wide = Tensor((3,), "int16", 0.1, name="wide")
    graph.add("Mine", [x], Tensor(name="first"))
    graph.add("Mine", [x], Tensor(name="second"))
    graph.add("ADD", [wide, wide], wide, "Add")
    graph.add("UNIQUE", [x], Tensor(name="third"))
    graph.add("IF", [x, x], Tensor(), "If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    rows = "ADD of quantised int16: 'wide'", "Mine: 'first', 'second'", "RFFT2D: 'inner'", "UNIQUE: 'third'"
    with pytest.raises(ModelError, match=r"\s+".join(rows)):
        td.load(save(tmp_path, graph, inner), device="numpy")


def test_a_custom_operator_can_be_registered(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTERED, "Scale", None)
    td.register_operator("Scale")(lambda x, options: x * options[0])
    path = save(tmp_path, single("Scale", [x := Random("float32")(3)], Tensor(), custom=[7]))
    assert_agree(td.load(path, device="numpy")(x.value), [x.value * 7])


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    graph = single("IF", [Tensor((), "bool")], Tensor(), "If", thenSubgraphIndex=0, elseSubgraphIndex=0)
    with pytest.raises(ModelError, match="nest over 16 deep"):
        td.load(save(tmp_path, graph), device="numpy")


def test_a_branch_that_names_no_subgraph_is_refused(tmp_path):
    with pytest.raises(ModelError, match="does not name its subgraphs"):
        td.load(save(tmp_path, single("IF", [Tensor((), "bool")], Tensor())), device="numpy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, weights, y: setattr(y, "scale", 0.0), "scale that is not a positive number"),
        (lambda x, weights, y: setattr(x, "zero", 300), "zero point that is not of its type"),
        (lambda x, weights, y: setattr(weights, "scale", [1.0, 2.0]), "has 2 scales"),
        (lambda x, weights, y: setattr(weights, "shape", (9, 3, 3, 7)), "it has 486 bytes, and needs 567"),
        (lambda x, weights, y: setattr(x, "shape", (2, 10, 11, 7)), "takes .batch, 6"),
        (lambda x, weights, y: setattr(x, "shape", (2, 10**7, 11, 6)), "where the file has"),
    ],
)
def test_a_malformed_layer_is_named(tmp_path, change, message):
    (graph,) = CASES["conv-strided-int8"].graphs(Random("int8"))
    _, (x, weights, _), (y,), *_ = graph.operations[0]
    change(x, weights, y)
    with pytest.raises(ModelError, match=f"CONV_2D node 't3': .*{message}"):
        td.load(save(tmp_path, graph), device="numpy")


@pytest.mark.parametrize("name", ["conv-strided-int8", "streaming-int8"])
def test_commands(tandem, tmp_path, name):
    path, x = case_file(tmp_path, name)
    np.save("x.npy", x)
    tandem("compile m.tflite -o m.tdm")
    for model in ("m.tdm", "m.tflite --device numpy"):
        tandem(f"run {model} --input x.npy -o y.npz")
        np.testing.assert_array_equal(next(iter(np.load("y.npz").values())), *LiteRT(path)(x))
    tandem("verify m.tflite --device sim --input x.npy")
    assert "cycles" in tandem("profile m.tflite --device sim --input x.npy")


def test_a_binary_keeps_the_scales_of_its_inputs_and_outputs(tmp_path):
    path = save(tmp_path, classifier())
    interpreter = Interpreter(str(path))
    binary = td.load(path, device="sim", chip="edge").save(tmp_path / "m.tdm")
    signature = td.load(tmp_path / "m.tdm").signature
    expected = [x["quantization"] for x in (*interpreter.get_input_details(), *interpreter.get_output_details())]
    assert [(x.scale, x.zero_point) for x in (*signature.inputs, *signature.outputs)] == expected
    assert assemble(disassemble(binary), tmp_path).inputs == binary.inputs
