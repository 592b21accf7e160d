"""Which layers a graph becomes, and what stays outside its cascades."""

import numpy as np
import pytest

import tandem as td
from tandem.backends.chip.link.linker import chip_target
from tandem.compiler.composites.convolution import Conv
from tandem.compiler.ir.cascade import Cascade, PointwiseLayer, Taps, WindowKind, WindowLayer
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import Constant, Update
from tandem.compiler.pipeline import passes
from tandem.runtime.runner import make_options
from tests.support import assert_close, run

F = td.nn.functional
RNG = np.random.default_rng(0)
IMAGE, FILTERS, CHANNELS = (np.float32(RNG.standard_normal(x)) for x in ((1, 16, 9, 7), (16, 16, 3, 3), (16, 1, 1)))


def after(name, function, *arguments, dtype="bf16", **options):
    graph = td.jit(function, **options).graph(*arguments)
    return dict(passes(graph, chip_target(make_options(dtype, "base"))))[name]


def cascades(function, *arguments, **options):
    return [x.op for x in after("cascades", function, *arguments, **options).nodes if isinstance(x.op, Cascade)]


def conv(x):
    return F.conv2d(x, FILTERS / 12, padding=1)


def test_batch_norm_and_a_clamp_fold_into_the_convolution():
    ((layer,),) = (x.layers for x in cascades(lambda x: td.clip((conv(x) - 1) * CHANNELS + 2, 0, 6), IMAGE))
    assert_close(layer.weights.array, (FILTERS / 12 * CHANNELS[:, None]).transpose(2, 3, 1, 0), 1e-6)
    assert_close(layer.bias.array, 2 - CHANNELS.ravel(), 1e-6)
    assert set(layer.low.array) == {0} and set(layer.high.array) == {6}


def test_a_clamp_whose_limits_cross_is_not_folded():
    def function(x):
        return td.maximum(td.minimum(conv(x), -1), 1)

    assert (run("sim", function, IMAGE, dtype="bf16") == 1).all()


def test_a_layer_norm_over_the_channels_is_one_layer():
    (cascade,) = cascades(lambda x: td.layer_norm(conv(x), axis=1) * CHANNELS, IMAGE)
    assert list(map(type, cascade.layers)) == [WindowLayer, PointwiseLayer]


def test_a_row_of_taps_folds_into_k_for_few_channels():
    (cascade,) = cascades(lambda x: F.conv2d(x[:, :3], FILTERS[:, :3], stride=2, padding=1), IMAGE)
    assert cascade.layers[0].window == (Taps(3, 2, padding=1), Taps()) and cascade.maps[0].channels == 9


def test_a_channel_shuffle_and_the_slice_after_it_are_one_gather():
    def function(x):
        shuffled = td.reshape(td.swapaxes(td.reshape(conv(x), (1, 2, 8, 9, 7)), 1, 2), x.shape)
        return shuffled[:, 3:]

    (cascade,) = cascades(function, IMAGE)
    assert [x.kind for x in cascade.layers] == [WindowKind.CONV, WindowKind.GATHER]
    assert cascade.layers[1].weights.array.tolist() == np.arange(16).reshape(2, 8).T.ravel()[3:].tolist()


def test_an_operator_that_no_layer_has_splits_the_network():
    def function(x):
        y = conv(x)
        return conv(td.cumsum(y, axis=2)) + y

    assert len(cascades(function, IMAGE)) == 2
    assert_close(run("sim", function, IMAGE, dtype="bf16"), run("numpy", function, IMAGE), 2e-2)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (conv, {"dtype": None}),
        (conv, {"dims": {"x": {2: td.Dim("height", min=3, max=20)}}}),
        (lambda x: F.conv2d(x, td.reshape(x[0, :, :4, :4], (16, 16, 1, 1))), {}),
    ],
    ids=["float32", "a dynamic height", "computed weights"],
)
def test_what_stays_an_implicit_gemm(function, options):
    assert cascades(function, IMAGE, **options) == []


def test_a_cascade_in_a_loop():
    def function(x):
        return td.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, td.tanh(conv(s[1]))), (td.asarray(0), x))[1]

    assert_close(run("sim", function, IMAGE, dtype="bf16"), run("numpy", function, IMAGE), 3e-2)


def test_infinities_pass_through_pooling_and_depthwise_layers():
    def function(x):
        return F.max_pool2d(F.conv2d(x, np.abs(FILTERS[:, :1]), groups=16), 2, 1)

    x = IMAGE.copy()
    x[0, 0, 2, 2], x[0, 1, 4, 4], x[0, 2, 8, 0] = np.inf, -np.inf, np.nan
    assert_close(run("sim", function, x, dtype="bf16"), run("numpy", function, x), 2e-2)


def test_a_cascade_prints_and_parses():
    graph = after("cascades", lambda x: F.gelu(F.max_pool2d(conv(x) + CHANNELS, 2)) * CHANNELS, IMAGE)
    (cascade,) = (x.op for x in graph.nodes if isinstance(x.op, Cascade))
    fields = [value for layer in cascade.layers for value in vars(layer).values()]
    constants = [x for x in (*fields, *cascade.layers[-1].constants) if isinstance(x, Constant)]
    assert [x.op for x in parse_graph(str(graph), constants).nodes] == [x.op for x in graph.nodes]


@pytest.mark.parametrize("value", [0, 1])
def test_only_a_padding_with_zeros_folds_into_a_convolution(value, device):
    def function(x):
        return F.conv2d(F.pad(x, [0, 1, 2, 0], value=value), FILTERS, stride=2)

    nodes = after("padding", function, IMAGE).nodes
    assert any(isinstance(x.op, Update) for x in nodes) == bool(value)
    assert [[y.padding for y in x.op.window] for x in nodes if isinstance(x.op, Conv)] == [[0, 0] if value else [2, 0]]
    padded = np.pad(IMAGE, [(0, 0), (0, 0), (2, 0), (0, 1)], constant_values=value)
    assert_close(run(device, function, IMAGE), run("numpy", lambda x: F.conv2d(x, FILTERS, stride=2), padded), 1e-4)


def other(x):
    return F.conv2d(x, FILTERS[::-1] / 3, padding=1)


def rms_norm_of_a_concatenation(x):
    y = td.concat([conv(x), other(x)], axis=1)
    return y / td.sqrt(td.mean(y * y, axis=1, keepdims=True))


def a_concatenation_times_a_statistic(x):
    return td.concat([conv(x), other(x)], axis=1) * td.max(
        F.conv2d(x, np.tile(FILTERS, (2, 1, 1, 1)), padding=1), axis=1, keepdims=True
    )


def a_sum_of_four_results(x):
    y = F.relu(conv(x))
    parts = td.tanh(y), F.sigmoid(y), td.exp(-y), y * y
    return td.concat([sum(parts), *parts], axis=0)


def a_slice_that_drops_a_branch(x):
    return F.max_pool2d(td.concat([conv(x), other(x), conv(-x)], axis=1)[:, :32], 2)


def a_norm_of_rows_wider_than_a_tile(x):
    return td.layer_norm(F.conv2d(td.tile(x, (1, 1, 1, 30)), np.tile(FILTERS, (6, 1, 1, 1))), axis=1)


@pytest.mark.parametrize(
    "function",
    [
        rms_norm_of_a_concatenation,
        a_concatenation_times_a_statistic,
        a_sum_of_four_results,
        a_slice_that_drops_a_branch,
        a_norm_of_rows_wider_than_a_tile,
    ],
)
def test_what_one_layer_cannot_compute_is_split(function):
    assert_close(run("sim", function, IMAGE, dtype="bf16"), run("numpy", function, IMAGE), 2e-2)


def test_two_dynamic_sizes_are_told_apart():
    def function(x):
        y = td.reshape(conv(td.reshape(x, (-1, *IMAGE.shape[1:]))), x.shape)
        return td.reshape(td.swapaxes(y, 0, 1), x.shape)

    x, dims = (
        np.float32(RNG.standard_normal((2, 3, *IMAGE.shape[1:]))),
        {i: td.Dim(f"n{i}", min=1, max=4) for i in (0, 1)},
    )
    assert_close(run("sim", function, x, dtype="bf16", dims={"x": dims}), run("numpy", function, x), 2e-2)


def test_the_sums_of_a_pooling_do_not_overflow_float16():
    def function(x):
        return F.conv2d(F.avg_pool2d(conv(x) + 1500, 7), FILTERS[:, :, :1, :1] / 16)

    assert_close(run("sim", function, IMAGE, dtype="fp16"), run("numpy", function, IMAGE), 2e-3)


def test_a_large_strided_projection_first_copies_its_pixels():
    widen, project = (np.float32(RNG.standard_normal((300, inputs, 1, 1))) / 8 for inputs in (16, 300))

    def function(x):
        return F.conv2d(F.relu(F.conv2d(x, widen)), project, stride=2)

    assert [x.kind.name for x in cascades(function, IMAGE)[0].layers] == ["CONV", "MAX", "CONV"]
    assert_close(run("sim", function, IMAGE, dtype="bf16"), run("numpy", function, IMAGE), 2e-2)
