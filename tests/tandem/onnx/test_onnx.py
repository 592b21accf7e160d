"""ONNX import, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tandem as td
from tandem.backends.export import dialect_for, export_sources
from tandem.errors import ConfigError, FileError, InputError, ModelError
from tandem.importers.registry import REGISTERED
from tandem.model import import_graph
from tests.support import assert_close, onnx_model, small_encoder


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
    (links := tmp_path / "snapshot").mkdir()
    for name in ("split.onnx", "weights"):
        (links / name).symlink_to(tmp_path / name)
    np.testing.assert_array_equal(td.load(links / "split.onnx", device="numpy")(**inputs)["y"], expected)
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises((FileError, ModelError), match="corrupt"):
        td.load(tmp_path / "split.onnx", device="numpy")


def test_unsupported_operators_are_listed_at_once(tmp_path):
    kinds = [("Det", ""), ("Relu", ""), ("Unique", ""), ("Det", ""), ("Mine", "example")]
    nodes = [helper.make_node(op, ["x"], [f"y{i}"], f"n{i}", domain=domain) for i, (op, domain) in enumerate(kinds)]
    with pytest.raises(ModelError, match=r"Det: 'n0', 'n3'\s+Unique: 'n2'\s+example.Mine: 'n4'"):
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


@pytest.mark.parametrize(
    "dims", [{}, {"b": (1, 8)}, {"a": "b"}, {"a": (1, 8), "b": "a"}, dict.fromkeys("ab", td.Dim("n", max=8))]
)
def test_two_names_for_one_dimension(dims, tmp_path):
    inputs = {"x": (np.float32, ["a", 2]), "z": (np.float32, ["b", 2])}
    onnx.save(onnx_model([helper.make_node("Add", ["x", "z"], ["y"])], inputs, ["y"]), tmp_path / "m.onnx")
    model, x = td.load(tmp_path / "m.onnx", device="sim", dims=dims), np.ones((3, 2), np.float32)
    np.testing.assert_array_equal(model(x, x)["y"], 2 * x)
    with pytest.raises(InputError):
        model(x, x[:2])


def test_a_dimension_may_be_a_sum(tmp_path):
    nodes = [helper.make_node("Concat", ["x", "z"], ["both"], axis=0), helper.make_node("Add", ["both", "w"], ["y"])]
    for name, dims in [("a + b", {}), ("all", {"all": "a+b"})]:
        inputs = {"w": ("f4", [name]), "x": ("f4", ["a"]), "z": ("f4", ["b"])}
        model = td.load(saved(tmp_path, onnx_model(nodes, inputs, ["y"])), device="sim", dims=dims)
        assert model([1, 1, 1], [1, 2], [3])["y"].tolist() == [2, 3, 4]
    with pytest.raises(ConfigError, match="'all' is given in terms of itself"):
        td.load(tmp_path / "m.onnx", device="numpy", dims={"all": "all+1"})


def test_a_default_range_ends_with_the_table_of_positions(tmp_path):
    node, weights = helper.make_node, {"table": np.arange(77, dtype="f4"), "zero": [0]}
    nodes = [node("Shape", ["x"], ["n"], start=1), node("Slice", ["table", "zero", "n"], ["rows"])]
    path = saved(
        tmp_path, onnx_model([*nodes, node("Add", ["x", "rows"], ["y"])], {"x": ("f4", [1, "n"])}, ["y"], weights)
    )
    assert td.load(path, device="numpy").signature.dims == (td.Dim("n", min=1, max=77),)
    with pytest.raises(ModelError, match=r"n cannot reach 78.*do not broadcast"):
        td.load(path, device="numpy", dims={"n": (1, 78)})


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {text}')


FLOW = """
m (float[n, 3] x, int64 count) => (float[n, 3] y, float[n, 3] sums, int64[] where) {
    going = Constant <value = bool {1}> ()
    y = Loop (count, going, x) <body = turn (int64 i, bool c, float[n, 3] v) => (bool more, float[n, 3] w) {
        total = ReduceSum <keepdims = 0> (v)
        limit = Constant <value_float = 40.0> ()
        more = Less (total, limit)
        w = If (more) <then_branch = a () => (float[n, 3] u) { u = my.Grown <by = 1.5> (v, x) },
                       else_branch = b () => (float[n, 3] t) { t = Neg (v) }>
    }>
    start = Constant <value_floats = [0.0, 1.0, 2.0]> ()
    last, sums = Scan (start, x) <num_scan_inputs = 1, body = s (float[3] h, float[3] e) => (float[3] g, float[3] o) {
        g = Add (h, e)
        o = Mul (g, e)
    }>
    half = Constant <value_float = 0.5> ()
    large = Greater (x, half)
    where = NonZero (large)
}
<domain: "my", opset_import: ["": 18]> Grown <by> (p, q) => (r) {
    factor = Constant <value_float: float = @by> ()
    scaled = Mul (p, factor)
    r = Add (scaled, q)
}
"""


def test_loops_branches_and_functions_in_one_compilation(device, tmp_path, rng):
    path = saved(tmp_path, parsed(FLOW))
    model, oracle = td.load(path, device=device), onnxruntime.InferenceSession(path)
    for rows, count in [(1, 0), (2, 2), (7, 50)]:
        inputs = {"x": rng.random((rows, 3), np.float32), "count": np.array(count)}
        for actual, expected in zip(model(**inputs).values(), oracle.run(None, inputs), strict=True):
            assert_close(actual, expected, 1e-6)


def test_bytes_are_multiplied_as_integers(device, tmp_path, rng):
    """The sums are past 2**24, where float32 would round them."""
    weights = {"w": rng.integers(100, 128, (3001, 5), np.int8), "z": np.uint8(3), "v": np.int8([-9, 0, 1, 2, 3])}
    nodes, x = [helper.make_node("MatMulInteger", ["x", "w", "z", "v"], ["y"])], rng.integers(256, size=(3, 3001))
    model = td.load(saved(tmp_path, onnx_model(nodes, {"x": ("u1", ["n", 3001])}, ["y"], weights)), device=device)
    np.testing.assert_array_equal(model(x)["y"], (x - 3) @ (weights["w"].astype(int) - weights["v"]))


def test_a_registered_operator(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTERED, "my.Power", None)
    td.register_operator("my.Power")(lambda x, by: x**by)
    path = saved(tmp_path, parsed("m (float[n] x) => (float[n] y) { y = my.Power <by = 3> (x) }"))
    assert td.load(path, device="sim")([1, 2])["y"].tolist() == [1, 8]


@pytest.mark.parametrize("location", ["../secret", "SECRET", "link", "folder/../../secret"])
@pytest.mark.parametrize("holder", ["graph", "branch", "function"])
def test_external_data_stays_in_the_models_folder(location, holder, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(4))
    (home := tmp_path / "home").joinpath("folder").mkdir(parents=True)
    (home / "link").symlink_to(tmp_path / "secret")
    model = parsed(FLOW)
    graphs = {"graph": model.graph, "branch": model.graph.node[1].attribute[0].g, "function": model.functions[0]}
    tensor = onnx.numpy_helper.from_array(np.float32(1))
    onnx.external_data_helper.set_external_data(tensor, location.replace("SECRET", str(tmp_path / "secret")))
    tensor.ClearField("raw_data")
    graphs[holder].node.insert(0, helper.make_node("Constant", [], ["outer"], value=tensor))
    (home / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(FileError, match="not an ordinary file in the model's folder"):
        td.load(home / "m.onnx", device="numpy")


def calls(depth, width):
    """Functions that each call the next so many times."""
    body = "".join(f"v{i + 1} = my.NEXT (v{i}) " for i in range(width))
    functions = (f"F{i} (v0) => (v{width}) {{ {body.replace('NEXT', f'F{i + 1}')} }}" for i in range(depth))
    head = '<domain: "my", opset_import: ["": 18, "my": 1]> '
    return head.join(
        ["m (float x) => (float y) { y = my.F0 (x) }", *functions, f"F{depth} (p) => (q) {{ q = Neg (p) }}"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (calls(12, 10), "over 200,000 nodes"),
        (calls(17, 1), "nest over 16 deep"),
        (calls(2, 1).replace("my.F2", "my.F0"), "nest over 16 deep"),
        ("m (float[1048576, 1048576] x) => (float[] y) { y = Neg (x) }", r"limit of 2\*\*36"),
        ("m () => (float[] y) <int64[2] s = {1048576, 1048576}> { y = ConstantOfShape (s) }", r"limit of 2\*\*36"),
    ],
    ids=["nodes", "nesting", "recursion", "input", "result"],
)
def test_a_model_past_a_limit_is_refused(text, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        td.load(saved(tmp_path, parsed(text)), device="numpy")


@pytest.mark.parametrize("language", ["cuda", "opencl"])
def test_a_layers_name_changes_no_code(language, tmp_path):
    def source(name):
        path = saved(tmp_path, onnx_model([helper.make_node("Relu", ["x"], ["y"], name)], {"x": ("f4", [5])}, ["y"]))
        return export_sources(import_graph(path), dialect_for(language)[0], td.float32, tmp_path)[-1].read_text()

    assert source("\"a\n*/ \\ 'b") == source("a_b")


def test_only_the_dimensions_that_must_be_equal_become_one(tmp_path):
    text = """m (float[a, n] x, float[b, k] z, float[j, p] w) => (float[] y) {
        both = Concat <axis = 1> (x, z)
        y = MatMul (z, w)
    }"""
    model = td.load(saved(tmp_path, parsed(text)), device="numpy")
    assert model(np.ones((2, 3)), np.ones((2, 5)), np.ones((5, 1)))["y"].tolist() == [[5], [5]]


def test_a_loop_with_the_greatest_count_is_a_while(device, tmp_path):
    text = """m (float x) => (float y) <int64 most = {9223372036854775807}, bool go = {1}, float end = {100}> {
        y = Loop (most, go, x) <body = turn (int64 i, bool c, float v) => (bool more, float w) {
            w = Add (v, v)
            more = Less (w, end)
        }>
    }"""
    assert td.load(saved(tmp_path, parsed(text)), device=device)(3)["y"].item() == 192
