"""ONNX import, against the standard's own cases and against ONNX Runtime."""

import warnings
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.backend.test.loader import load_model_tests

import tandem as td
from tandem.backends.numpy import Interpreter
from tandem.compiler import dtypes
from tandem.errors import ConfigError, FileError, InputError, ModelError
from tandem.onnx import import_model
from tandem.onnx.operators import OPERATORS
from tests.support import assert_close, onnx_model, small_encoder


def is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype in dtypes.ALL


@cache
def standard_cases():
    """Those of one node over tensors of Tandem's types."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [
        case
        for case in cases
        if len(case.model.graph.node) == 1 and all(is_plain(x) for side in case.data_sets[0] for x in side)
    ]


REFUSED = ("training mode is not supported", "needs a constant exponent")


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - {"Cast", "CastLike"}))
def test_the_standards_cases(operator):
    """Inputs become initializers, since sizes and axes must be known while compiling."""
    passed = 0
    for case in (case for case in standard_cases() if case.model.graph.node[0].op_type == operator):
        (inputs, expected), model = case.data_sets[0], onnx.ModelProto()
        model.CopyFrom(case.model)
        for proto, array in zip(model.graph.input, inputs, strict=True):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), proto.name))
        try:
            actual, _ = Interpreter(import_model(model, {})).run([], {})
        except ModelError as error:
            assert any(reason in str(error) for reason in REFUSED), case.name
            continue
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.dtype == theirs.dtype, case.name
            assert_close(ours, theirs, 1e-5 if ours.itemsize > 2 else 1e-2, case.name)
        passed += 1
    assert passed


def saved(tmp_path, model):
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_chains_of_shape_operators_resolve_symbolically(device, tmp_path, rng):
    node = helper.make_node
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "one"], ["length"]),
        node("Slice", ["shape", "zeros", "ones"], ["batch"]),
        node("Unsqueeze", ["length", "zeros"], ["lengths"]),
        node("Mul", ["lengths", "two"], ["doubled"]),
        node("Concat", ["batch", "doubled", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["halves"]),
        node("Range", ["zero", "length", "one"], ["positions"]),
        node("Cast", ["positions"], ["ramp"], to=onnx.TensorProto.FLOAT),
        node("CastLike", ["length", "x"], ["count"]),
        node("Expand", ["count", "doubled"], ["counts"]),
        node("Slice", ["x", "ones", "end", "ones"], ["tail"]),
    ]
    weights = {"zero": 0, "one": 1, "two": 2, "zeros": [0], "ones": [1], "rest": [-1], "end": [2**63 - 1]}
    outputs = ["halves", "ramp", "counts", "tail", "target"]
    path = saved(tmp_path, onnx_model(nodes, {"x": (np.float32, ["batch", "length", 6])}, outputs, weights))
    model, oracle = td.load(path, device=device), onnxruntime.InferenceSession(path)
    for shape in [(1, 1, 6), (3, 17, 6)]:
        x = rng.standard_normal(shape, np.float32)
        for actual, expected in zip(model(x).values(), oracle.run(None, {"x": x}), strict=True):
            assert_close(actual, expected, 0)


def test_old_softmax_flattens_its_axes(tmp_path, rng):
    nodes, x = [helper.make_node("Softmax", ["x"], ["y"], axis=1)], rng.standard_normal((2, 3, 4), np.float32)
    path = saved(tmp_path, onnx_model(nodes, {"x": (np.float32, x.shape)}, ["y"], opset=11))
    assert_close(td.load(path, device="numpy")(x)["y"], onnxruntime.InferenceSession(path).run(None, {"x": x})[0], 1e-6)


def test_names_stay_text(device, tmp_path):
    name = '*/ "\n#error ../ünï'
    nodes = [helper.make_node("Relu", [name], [name * 2], name)]
    model = td.load(saved(tmp_path, onnx_model(nodes, {name: (np.float32, [name])}, [name * 2])), device=device)
    assert model(**{name: [-1, 2]})[name * 2].tolist() == [0, 2]


def test_weights_in_a_file_of_their_own(tmp_path):
    inputs = {"ids": [[3, 4]], "mask": [[1, 0]]}
    expected = td.load(saved(tmp_path, small_encoder()), device="numpy")(**inputs)["y"]
    onnx.save(small_encoder(), tmp_path / "split.onnx", save_as_external_data=True, location="weights")
    np.testing.assert_array_equal(td.load(tmp_path / "split.onnx", device="numpy")(**inputs)["y"], expected)
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises((FileError, ModelError), match="corrupt"):
        td.load(tmp_path / "split.onnx", device="numpy")


def test_unsupported_operators_are_listed_at_once(tmp_path):
    kinds = [("Det", ""), ("Relu", ""), ("NonZero", ""), ("Det", ""), ("Mine", "example")]
    nodes = [helper.make_node(op, ["x"], [f"y{i}"], f"n{i}", domain=domain) for i, (op, domain) in enumerate(kinds)]
    with pytest.raises(ModelError, match=r"Det: 'n0', 'n3'\s+NonZero: 'n2'\s+example.Mine: 'n4'"):
        td.load(saved(tmp_path, onnx_model(nodes, {"x": (np.float32, [2, 2])}, ["y1"])), device="numpy")


def test_a_shape_that_depends_on_data_names_its_node(tmp_path):
    nodes, inputs = [helper.make_node("Reshape", ["x", "s"], ["y"], "fold")], {"x": ("f4", [4]), "s": ("i8", [2])}
    with pytest.raises(ModelError, match=r"Reshape node 'fold'.*input 's'"):
        td.load(saved(tmp_path, onnx_model(nodes, inputs, ["y"])), device="numpy")


def test_damage_anywhere_is_a_clear_error_or_another_model(tmp_path, rng):
    model = small_encoder()
    for tensor in model.graph.initializer[:2]:
        array = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array[:2, :2], tensor.name))
    whole, refused = model.SerializeToString(), 0
    for position in range(len(whole)):
        changed = [whole[:position] + bytes([byte]) + whole[position + 1 :] for byte in (whole[position] ^ 1, 0xFF, 0)]
        for data in (whole[:position], *changed):
            (tmp_path / "m.onnx").write_bytes(data)
            try:
                td.load(tmp_path / "m.onnx", device="numpy")
            except td.TandemError:
                refused += 1
    assert refused > 2 * len(whole)


def test_inputs_are_checked_and_converted(tmp_path):
    model = td.load(saved(tmp_path, small_encoder()), device="numpy", dims={"batch": 1, "length": (2, 4)})
    ids, mask = np.array([[3, 4]]), np.array([[1, 0]])
    np.testing.assert_array_equal(model(ids.astype(np.int32), mask > 0)["y"], model(mask=[[1.0, 0]], ids=ids)["y"])
    for inputs, message in [
        ({"ids": ids, "masks": mask}, "input 'mask' is missing; there is no input 'masks'"),
        ({"ids": ids[0], "mask": mask}, r"'ids' has shape \[2\], but the program takes \[1, length\]"),
        ({"ids": ids[:, :1], "mask": mask}, "length = 1, outside the compiled range 2:4"),
        ({"ids": ids + 0.5, "mask": mask}, "cannot hold its value 3.5"),
        ({"ids": [["a", "b"]], "mask": mask}, "not an array of numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            model(**inputs)
    with pytest.raises(ConfigError, match="no dynamic dimension 'size'"):
        td.load(tmp_path / "m.onnx", device="numpy", dims={"size": 3})


@pytest.mark.parametrize("dims", [{"a": "b"}, {"a": (1, 8), "b": "a"}, dict.fromkeys("ab", td.Dim("n", max=8))])
def test_two_names_for_one_dimension(dims, tmp_path):
    inputs = {"x": (np.float32, ["a", 2]), "z": (np.float32, ["b", 2])}
    onnx.save(onnx_model([helper.make_node("Add", ["x", "z"], ["y"])], inputs, ["y"]), tmp_path / "m.onnx")
    model, x = td.load(tmp_path / "m.onnx", device="sim", dims=dims), np.ones((3, 2), np.float32)
    np.testing.assert_array_equal(model(x, x)["y"], 2 * x)
    with pytest.raises(InputError):
        model(x, x[:2])
