"""Programs of `torch.export`, and their files."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export, save

import tandem as td
from tandem.backends import get_backend
from tandem.backends.chip.codegen import instruction_selection
from tandem.compiler.ir.elementwise import Fn
from tandem.errors import ConfigError, FileError, ModelError
from tandem.model import import_graph
from tandem.runtime.runner import make_options
from tandem.tools.verify import Comparison
from tandem.torch.operators.resize import keeping_resize_whole
from tests.support import assert_close


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
        self.body[2].weight = self.body[0].weight
        self.turned = nn.Parameter(torch.randn(9, 5)[2:7].T)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.shape[0]
        y = self.body(x) @ self.turned
        return {"y": torch.cond(x.sum() > 0, torch.relu, torch.neg, (y,)), "large": x[x > 1]}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    torch.manual_seed(0)
    net, path = Net(), tmp_path_factory.mktemp("exported") / "m.pt2"
    save(export(net, (torch.randn(3, 5),), dynamic_shapes=({0: Dim("rows", max=40)},)), path)
    return net, path


def changed(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def test_a_file_becomes_a_binary_for_its_whole_range(stored, tmp_path):
    net, path = stored
    td.load(path, device="sim").save(tmp_path / "m.tdm")
    model = td.load(tmp_path / "m.tdm")
    for x in (torch.rand(1, 5) + 0.5, -torch.rand(40, 5)):
        actual = model(x=x, seen=2)
        assert actual.pop("seen").item() == 2 + len(x)
        for name, expected in net(x).items():
            assert_close(actual[name], expected.detach(), 1e-4)
    with pytest.raises(ConfigError, match="exported for 0:40"):
        td.load(path, dims={"x_0": (1, 41)})


def test_nothing_is_unpickled_or_needed_later(stored, tmp_path):
    copy = changed(stored[1], tmp_path / "m.pt2", lambda name, data: b"no pickle" if "sample_inputs" in name else data)
    model, x = td.load(copy, device="numpy"), torch.ones(2, 5)
    copy.write_bytes(b"")
    assert_close(model(x, 0)["y"], stored[0](x)["y"].detach(), 1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "is pickled"),
        (b"torch.ops.aten.tanh.default", b"torch.load", "torch::load: 'body.1/tanh'"),
        (b"Symbol('s", b"exit(), Symbol('s", "is not made of other inputs' sizes"),
        (b'"storage_offset": {"as_int": 10}', b'"storage_offset": {"as_int": 99}', "truncated, corrupt"),
    ],
)
def test_a_file_that_asks_for_more_is_refused(stored, old, new, message, tmp_path):
    def change(name, data):
        return json.dumps(json.loads(data)).encode().replace(old, new) if name.endswith(".json") else data

    with pytest.raises((ModelError, FileError), match=message):
        td.load(changed(stored[1], tmp_path / "m.pt2", change), device="numpy")


def test_the_first_layer_that_differs_has_its_modules_name(stored, monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    monkeypatch.setitem(instruction_selection._REAL, Fn.TANH, instruction_selection._REAL[Fn.NEG])
    inputs, devices = {"x": torch.ones(3, 5).numpy(), "seen": 0}, map(get_backend, ("sim", "numpy"))
    comparison = Comparison(import_graph(stored[1]), inputs, *devices, make_options(None, None))
    assert comparison.first_differing_layer(1e-3) == "body.1/tanh"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_what_the_export_assumed_is_checked(device):
    even = Function(lambda x: x * (2 if x.shape[0] % 2 == 0 else 3))
    model = td.load(export(even, (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},)), device=device)
    assert model(torch.ones(2))["output"].tolist() == [2, 2]
    with pytest.raises(td.TandemError, match=r"exported for inputs with .* % 2\) == 0"):
        model(torch.ones(5))


def test_a_changed_input_does_not_replace_an_output():
    model = td.load(export(Function(lambda x: {"x": x.add_(1) * 10}), (torch.ones(1),)), device="numpy")
    assert {name: x.item() for name, x in model([1]).items()} == {"x": 20, "x.changed": 2}


def test_a_random_number_that_nothing_uses_is_dropped():
    model = td.load(export(Function(lambda x: (torch.rand(()), x + 1)[1]), (torch.ones(1),)), device="numpy")
    assert model([1])["output"].item() == 2


def test_missing_operators_are_listed_at_once():
    mine = torch.library.custom_op("tests::mine", torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")
    mine.register_fake(torch.empty_like)
    with pytest.raises(ModelError, match=r"lgamma: 'lgamma', 'lgamma_1'\s+tests::mine: 'mine'"):
        td.load(export(Function(lambda x: mine(x.lgamma()).lgamma()), (torch.ones(3),)), device="numpy")


def test_running_statistics_are_outputs_and_the_example_is_in_range():
    norm, x = nn.BatchNorm1d(3), torch.randn(40, 3)
    model = td.load(export(norm, (x,), dynamic_shapes=({0: Dim.AUTO},)), device="numpy")
    outputs = model(x, **dict(norm.named_buffers()))
    torch.testing.assert_close(torch.from_dlpack(outputs["output"]), norm(x))
    for name, expected in norm.named_buffers():
        assert_close(outputs[name], expected, 1e-6)


def test_a_convolution_of_any_height_and_width():
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(1, 3, 9, 4)
    program = export(layer, (torch.randn(1, 3, 12, 16),), dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},))
    assert_close(td.load(program, device="numpy")(x)["output"], layer(x).detach(), 1e-5)


def test_a_squeeze_that_would_remove_a_dynamic_axis():
    class Squeeze(nn.Module):
        def __init__(self, then):
            super().__init__()
            self.then = then

        def forward(self, x):
            return self.then(x.squeeze().relu())

    def loaded(then):
        program = export(Squeeze(then), (torch.ones(3, 4),), dynamic_shapes=({0: Dim("rows", max=9)},))
        return td.load(program, device="numpy", dims={"x_0": (1, 9)})

    by_axis, whole = loaded(lambda x: x.sum(0)), loaded(torch.sum)
    assert (by_axis(np.ones((2, 4)))["output"].tolist(), whole(np.ones((1, 4)))["output"].item()) == ([2] * 4, 4)
    with pytest.raises(td.TandemError, match="squeeze would remove"):
        by_axis(np.ones((1, 4)))


def test_pytorch_still_decomposes_a_resize_after_we_kept_it_whole():
    x = torch.randn(1, 2, 3, 3)
    program = export(nn.Upsample(scale_factor=2), (x,))
    torch._export.utils._collect_all_valid_cia_ops_for_aten_namespace.cache_clear()
    with keeping_resize_whole():
        torch.export.default_decompositions()
    table = {torch.ops.aten._upsample_nearest_exact1d.default: lambda *args: NotImplemented}
    assert torch.equal(program.run_decompositions(table).module()(x), program.module()(x))
