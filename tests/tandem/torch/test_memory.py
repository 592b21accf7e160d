"""Programs whose results depend on strides, on what is a view, and on when a tensor changes; against eager PyTorch."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import tandem as td

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")


class Function(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.function(x, *self.buffers())


def compiled(function, device="numpy", **settings):
    return torch.compile(function, backend="tandem", fullgraph=True, options={"device": device}, **settings)


def loaded(function, x, **settings):
    return td.load(export(Function(function), (x,), **settings), device="numpy")


LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "gaps": lambda x: nn.functional.pad(x, (0, 3))[..., :-3],
}


def changes_what_may_be_a_copy(x):
    for maybe_copy in (x.contiguous(), x.flatten(2), x.contiguous(memory_format=torch.channels_last)):
        maybe_copy.mul_(2).add_(1)
    return x + 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_or_a_copy_as_in_eager_pytorch(layout):
    x, arrange = torch.randn(2, 3, 4, 5), LAYOUTS[layout]
    expected = changes_what_may_be_a_copy(arrange(x.clone()))
    outputs = loaded(changes_what_may_be_a_copy, arrange(x.clone()))(x)
    np.testing.assert_array_equal(outputs["output"], expected)
    np.testing.assert_array_equal(outputs.get("x", x), expected)


@pytest.mark.parametrize("layout", ["channels last", "gaps"])
def test_an_operator_in_place_keeps_the_strides(layout):
    def function(x):
        x.tril_().add_(1)
        copy = x[:].contiguous().mul_(2)
        x.permute(0, 2, 3, 1).reshape(-1).sub_(5)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + copy,))

    def run(function):
        return function(x := LAYOUTS[layout](original.clone())), x

    original = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(run(compiled(function)), expected := run(function))
    outputs = loaded(function, LAYOUTS[layout](original.clone()))(original)
    torch.testing.assert_close([torch.tensor(np.asarray(outputs[name])) for name in ("output", "x")], expected)


@pytest.mark.parametrize("layout", ["offset", "gaps"])
def test_views_of_a_changed_input_at_dynamic_sizes(layout):
    def function(x):
        return x.mul_(2)[1], x[0].add_(1).mT

    x = torch.randn(2, 3, 4, 5)
    actual = compiled(function, dynamic=True)(LAYOUTS[layout](x))
    torch.testing.assert_close(actual, function(LAYOUTS[layout](x)), check_stride=True)


def test_a_write_through_unfold_is_refused():
    def function(x):
        x.unfold(0, 2, 3).add_(1)
        return x + 0

    for run in (compiled(function), lambda x: loaded(function, x)):
        with pytest.raises(Exception, match="writes through a view from unfold"):
            run(torch.ones(6))


def test_training_in_place_with_channels_last():
    def gradients(run):
        return torch.autograd.grad(run(x).square().sum(), [*model.parameters()])

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 1), nn.Hardtanh(inplace=True))
    x = LAYOUTS["channels last"](torch.randn(2, 3, 5, 6))
    torch.testing.assert_close(gradients(compiled(model)), gradients(model))


@pytest.mark.parametrize("layout", ["channels last", "reversed"])
def test_strides_follow_the_sizes_of_a_call(layout):
    def function(x, weight):
        y = x * weight
        return torch.cat(
            [y.as_strided((5,), (2,), 1), x.as_strided((2,), (x.stride(2),)), weight.as_strided((4,), (3,))]
        )

    arrange = LAYOUTS[layout]
    module = Function(function, weight=arrange(torch.randn(2, 3, 1, 5)))
    program = export(module, (arrange(torch.randn(2, 3, 4, 5)),), dynamic_shapes=({2: Dim("height", min=2, max=9)},))
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    for source in (program, torch.export.load(file)):
        model = td.load(source, device="numpy")
        for x in (arrange(torch.randn(2, 3, height, 5)) for height in (2, 7)):
            np.testing.assert_array_equal(model(x)["output"], module(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_reads_an_inputs_whole_storage(dynamic):
    def function(x):
        return (
            x.as_strided((2, 3), (5, 2), 1) * 2,
            x[1:].as_strided((4,), (3,)) + 1,
            (x * 3)[:, 1:].as_strided((4,), (1,)),
        )

    storage, ours = torch.randn(9, 6), compiled(function, dynamic=dynamic)
    for start in (2, 4, 0):
        torch.testing.assert_close(ours(x := storage[start : start + 3, :4]), function(x))


def test_the_gradient_of_as_strided():
    def gradient(run):
        x = torch.arange(24.0).reshape(4, 6).requires_grad_()
        return torch.autograd.grad(run(x).square().sum(), x)

    def function(x):
        return x.as_strided((3, 3), (2, 1), 4).sin() * torch.as_strided_copy(x.T * 2, (3,), (5,))

    torch.testing.assert_close(gradient(compiled(function)), gradient(function))


def test_a_decomposition_keeps_eager_pytorchs_layout():
    def function(x):
        y = torch.baddbmm(x, x.contiguous(), x.contiguous())
        return y.as_strided((7,), (2,)) + 0, y

    x = torch.randn(3, 3, 2).permute(2, 1, 0)
    torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True)
    np.testing.assert_allclose(loaded(function, x)(x)["output.0"], function(x)[0], atol=1e-5)


def test_an_output_that_is_a_part_of_a_tensor_keeps_its_strides():
    def function(x):
        return (x * 2)[1:, ::2], (x + 1)[:1].expand(3, -1)

    x = torch.randn(4, 6)
    torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True)


@pytest.mark.parametrize("device", ["numpy", "opencl", "cuda", "sim"], indirect=True)
def test_equal_outputs_share_no_memory(device):
    def function(x):
        return x.clone(), x * 2, x * 2, torch.zeros(3), torch.zeros(3)

    ours, x = compiled(function, device), torch.ones(3)
    for _ in range(2):
        assert [y.add_(1)[0].item() for y in ours(x)] == [2, 3, 3, 1, 1]


def test_as_strided_on_a_changed_part_of_a_tensor_is_refused():
    def function(x):
        return x.mul_(3).as_strided((3,), (2,), 7) + 0

    ours, whole = compiled(function), torch.randn(6, 4)
    torch.testing.assert_close(ours(whole[:4].clone()), function(whole[:4].clone()))
    with pytest.raises(td.TandemError, match="part of a larger tensor"):
        ours(whole[1:5])
    with pytest.raises(td.TandemError, match="part of a larger tensor"):
        loaded(function, whole[1:5])


def test_a_change_that_another_buffer_would_see_is_refused():
    whole = torch.zeros(6)
    module = Function(lambda x, a, b: a.add_(x).sum() + b, a=whole[:4], b=whole[2:])
    with pytest.raises(td.TandemError, match="changes 'a', which shares its memory with 'b'"):
        td.load(export(module, (torch.ones(4),)), device="numpy")


def gathers_then_changes(w, x, counter):
    y = w[x.long() % 3] * (counter * 2)
    x.add_(1)
    counter.add_(1)
    return y


@pytest.mark.parametrize(
    "function",
    [
        gathers_then_changes,
        lambda w, x, counter: w * (x[:3] + 1).cos() * (counter - 4),
        lambda w, x, counter: (w[:, None] * (x + 1)).T.index_fill(0, torch.tensor([1]), 5),
    ],
)
def test_an_input_may_change_before_the_backward_pass(function):
    def gradient(run):
        w, x = torch.arange(3.0, requires_grad=True), torch.arange(5.0)
        y = run(w, x)
        x.mul_(7)
        return torch.autograd.grad(y.square().sum(), w)

    modules = [nn.Module(), nn.Module()]
    for module in modules:
        module.register_buffer("counter", torch.tensor(2.0))
    ours = compiled(lambda w, x: function(w, x, modules[0].counter))
    torch.testing.assert_close(gradient(ours), gradient(lambda w, x: function(w, x, modules[1].counter)))
