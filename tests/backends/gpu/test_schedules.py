"""Each GPU schedule on odd sizes, and the passes that only large tensors meet."""

from dataclasses import replace

import numpy as np
import pytest

import tandem as td
from tandem import nn
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import generate
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.pipeline import compile_graph
from tandem.compiler.tile.builders.pointwise import Pointwise
from tests.random_programs import vary_costs, with_large
from tests.support import assert_close, relative_l2, run

on_gpus = pytest.mark.parametrize("device", ["opencl_gpu_schedules", "emulated_graph", "cuda_graph"], indirect=True)


@on_gpus
@pytest.mark.parametrize("dtype", [td.float16, td.float32], ids=str)
def test_transposes_and_sums_of_columns(device, dtype, rng):
    def function(x, y):
        return td.permute_dims(x, (2, 0, 1)) * 2 + y, td.max(x, 1), td.sum(x * y[:, 0, 0], 1, dtype=td.float32) + 1

    n = td.Dim("n", min=1, max=140)
    f = td.jit(function, device=device, dims={"x": {1: n}, "y": {2: n}})
    for size in (1, 133):
        x, y = (rng.integers(-9, 9, shape).astype(dtype) for shape in [(2, size, 75), (75, 2, size)])
        for actual, expected in zip(f(x, y), td.jit(function, device="numpy")(x, y), strict=True):
            assert_close(actual, expected, 0)


def trainer(device, **options):
    td.random.seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True) for _ in range(2)))
    optimizer = td.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    def step(x):
        loss, gradients = td.value_and_grad(lambda model: td.mean((model(x) - td.tanh(x)) ** 2))(model)
        optimizer.step(gradients)
        return loss, td.argmax(x * 3 + 1, 1), *model.parameters()

    return td.jit(step, device=device, **options)


@pytest.mark.parametrize(
    "device", ["opencl_graph", pytest.param("emulated_graph", marks=pytest.mark.full), "cuda_graph"], indirect=True
)
def test_a_training_step_whose_tensors_all_count_as_large(device, rng, monkeypatch, tmp_path):
    vary_costs(monkeypatch, tmp_path, lambda costs: with_large(costs, 400))
    x, ours, theirs = rng.standard_normal((3, 19, 16), np.float32), trainer(device), trainer("numpy")
    for _ in range(2):
        for actual, expected in zip(ours(x), theirs(x), strict=True):
            assert_close(actual, expected, 1e-4)


def test_a_large_step_moves_less_and_holds_less():
    graph, target = trainer(None).graph(np.zeros((64, 40, 16), np.float32)), Cuda().target(td.float32)
    costs = replace(target.costs, processors=1)  # Split-K spends traffic on parallelism, which is not in question.
    plain, large = (
        compile_graph(graph, replace(target, max_outputs=1, costs=with_large(costs, size))) for size in (np.inf, 40_000)
    )
    moved = [sum(vmax(call.kernel.bytes_and_operations[0]) for call in program.calls) for program in (plain, large)]
    assert moved[1] < 0.9 * moved[0]
    assert large.costs.arena < 0.8 * plain.costs.arena


@on_gpus
def test_equal_independent_kernels_are_one_launch(device, rng):
    def function(xs):
        firsts = [td.softmax(x) for x in xs]
        return [td.softmax(x.T) for x in firsts] + firsts

    xs = list(rng.standard_normal((5, 9, 9), np.float32))
    assert_close(run(device, function, xs), run("numpy", function, xs), 1e-5)
    assert len(generate(td.jit(function).graph(xs), Cuda(), td.float32)[0].launches) == 2


@on_gpus
@pytest.mark.parametrize("add", [False, True])
def test_many_scattered_rows_take_effect_in_order(device, add, rng):
    table, rows = rng.standard_normal((5, 37), np.float32), rng.standard_normal((530, 37), np.float32)
    indices = np.minimum(rng.zipf(2, 530), 9) - 5

    def function(table, indices, rows):
        return td.updated(table, indices, rows, add=add)

    np.testing.assert_array_equal(*(run(x, function, table, indices, rows) for x in (device, "numpy")))


@pytest.mark.parametrize("device", ["opencl_gpu_schedules", "cuda_graph"], indirect=True)
def test_a_deep_product_with_few_results_is_cut_into_parts(device, rng):
    a, b = (rng.integers(-3, 4, shape).astype(td.bfloat16) for shape in [(2, 4608, 40), (4608, 24)])
    f = td.jit(lambda a, b: td.matmul(a.mT, b, dtype=td.float32) + 1, device=device)
    assert_close(f(a, b), a.astype(np.float64).mT @ b.astype(np.float64) + 1, 0)
    assert f.stats.launches == 2


@pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)
def test_the_functions_of_an_epilogue(device):
    x = np.float32([sign * 2.0 ** (i / 8) for i in range(-200, 40) for sign in (1, -1)] + [0, np.inf, -np.inf, np.nan])
    x, zeros = np.tile(x, (16, 1)), np.zeros((x.size, 16), td.bfloat16)
    for function in (td.exp, td.tanh, td.erf):
        found = run(
            device, lambda a, b, x, f=function: f(td.matmul(a, b.T, dtype=td.float32) + x), zeros[:16], zeros, x
        )
        np.testing.assert_allclose(found, run("numpy", function, x.astype(np.float64)), rtol=5e-5)


def test_a_product_is_stored_once_it_is_rounded():
    x = np.zeros((4, 512, 512), td.bfloat16)
    program = compile_graph(td.jit(lambda x: td.sum(x @ x, 0)).graph(x), Cuda().target(td.float32))
    assert program.costs.arena == x.nbytes


@pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)
@pytest.mark.parametrize("turned", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
def test_tf32_is_taken_only_on_request(device, turned, rng):
    def function(a, b):
        return (a.T if turned[0] else a) @ (b.T if turned[1] else b) + 1

    a, b = (
        rng.standard_normal(x[:: 1 - 2 * y], np.float32) for x, y in zip([(301, 77), (77, 263)], turned, strict=True)
    )
    exact, rounded = (
        relative_l2(run(device, function, a, b, dtype=dtype), function(np.float64(a), b)) for dtype in (None, "tf32")
    )
    assert exact < 1e-6 and rounded < 4e-4
    assert rounded > 1e-5 or get_backend(device).dialect.architecture != 90


@pytest.mark.parametrize("lanes", [1, 8])
def test_a_pointwise_schedule_without_strips_streams_its_rows(rng, lanes):
    x, y = rng.standard_normal((5, 203), np.float32), rng.standard_normal((5, 1), np.float32)
    schedule = Pointwise(width=min(lanes, 4), lanes=lanes, rows=min(lanes, 2), strips=0)
    f = td.jit(lambda x, y: x * y, device="opencl", mode="graph", schedules=lambda *_: schedule)
    np.testing.assert_array_equal(f(x, y), x * y)


@pytest.mark.parametrize("device", ["interpreted_sm90", "interpreted_sm80", "cuda_graph", "cuda_mma"], indirect=True)
@pytest.mark.parametrize("columns", [131, 134])
def test_a_matmul_stores_rows_that_are_not_aligned(device, columns, rng):
    a, b, bias = (rng.standard_normal(x).astype(td.bfloat16) for x in ((70, 64), (columns, 64), (columns,)))
    found = td.jit(lambda a, b, bias: a @ b.mT + bias, device=device, mode="graph")(a, b, bias)
    assert_close(np.float32(found.numpy()), np.float64(a) @ np.float64(b).T + np.float64(bias), 1e-2)


def test_attention_beside_a_convolution_has_a_gradient_in_flash_attention():
    def loss(w, x):
        y = td.permute_dims(td.reshape(td.nn.functional.conv2d(x, w), (4, 2, 32, 256)), (0, 1, 3, 2))
        return td.sum(td.astype(td.nn.functional.scaled_dot_product_attention(y, y, y), td.float32) ** 2)

    graph = td.jit(td.grad(loss)).graph(np.zeros((64, 8, 3, 3), td.bfloat16), np.zeros((4, 8, 18, 18), td.bfloat16))
    kernels = [x.kernel for x in compile_graph(graph, Cuda().target(td.float32)).launches]
    attentions = [x for x in kernels if x.family == "attention"]
    assert attentions and all(x.scores for x in attentions)
