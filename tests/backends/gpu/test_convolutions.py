"""Convolutions and pooling that read their windows in place, under each GPU schedule."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.nvrtc import compile_manifest
from tandem.backends.cuda.schedules import other_specialized_gemms
from tandem.backends.gpu.module import as_kernels, generate, program_for
from tandem.compiler.pipeline import compile_graph
from tandem.compiler.tile.builders.gemm import MultistageGemm, WarpSpecializedGemm
from tandem.nn import functional
from tests.convolutions import Case, integers, random_convolution, random_pooling
from tests.support import Chooser, assert_close, run, seeds

MMA, WGMMA = (Cuda().instructions(kind)[td.float16] for kind in ("mma", "wgmma"))


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr("tandem.backends.gpu.schedules._LEAST_IM2COL", 0)


def in_float64(network, *arrays):
    return network(torch.nn.functional, *(torch.from_numpy(x).double() for x in arrays)).numpy()


@pytest.mark.kernels
@pytest.mark.parametrize("seed", seeds(2, 24))
@pytest.mark.parametrize("make", [random_convolution, random_pooling])
@pytest.mark.parametrize("device", ["opencl_gpu_graph", "cuda_graph"], indirect=True)
def test_gradients(device, make, seed):
    case = make(seed)
    for actual, expected in zip(run(device, case.with_gradients, *case.arrays), case.expected(), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("width", "stride", "groups"), [(3, 1, 1), (3, 2, 1), (1, 2, 1), (4, 3, 1), (3, 1, 2), (3, 2, 12), (3, 2, 48)]
)
@pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)
def test_gradients_on_the_tensor_cores(device, width, stride, groups, rng):
    geometry, arrays = (
        (None, stride, width // 2, 1, groups),
        [integers(rng, 5, 48, 37, 30), integers(rng, 96, 48 // groups, width, width)],
    )
    case = Case(
        lambda *xs: functional.conv2d(*xs, *geometry), lambda *xs: torch.nn.functional.conv2d(*xs, *geometry), arrays
    )
    for actual, expected in zip(run(device, case.with_gradients, *arrays, dtype="bf16"), case.expected(), strict=True):
        assert_close(actual, expected, 1e-2)


@pytest.mark.parametrize("device", ["interpreted_sm90", "cuda_graph"], indirect=True)
def test_narrow_groups_share_the_matmul_of_their_weight_gradient(device, rng):
    def gradient(x, weights, cotangent):
        return td.grad(lambda w: td.sum(functional.conv2d(x, w, None, 2, 1, 1, 12) * cotangent))(weights)

    x, weights, cotangent = (integers(rng, *shape) for shape in [(2, 48, 7, 5), (60, 4, 3, 3), (2, 60, 4, 3)])
    expected = torch.nn.grad.conv2d_weight(torch.tensor(x), weights.shape, torch.tensor(cotangent), 2, 1, 1, 12)
    assert_close((f := td.jit(gradient, device=device, dtype="fp16"))(x, weights, cotangent), expected.numpy(), 0)
    calls = program_for(f.graph(x, weights, cotangent), Cuda(), td.float16, "graph").calls
    assert [[axis.extent for axis in call.kernel.axes] for call in calls if call.kernel.matrices] == [[2, 30, 216]]


def test_a_stencil_copies_no_broadcast_of_its_weights():
    def gradient(x, weights):
        def loss(x):
            return td.sum(functional.conv2d(td.permute_dims(x, (0, 3, 1, 2)), weights, None, 1, 1, 1, 32) ** 2)

        return td.grad(loss)(x)

    x, weights = np.zeros((8, 56, 56, 128), td.bfloat16), np.zeros((128, 4, 3, 3), td.bfloat16)
    assert program_for(td.jit(gradient).graph(x, weights), Cuda(), td.float32, "graph").costs.arena < 5 * x.nbytes


def check_a_random_network(device, seed, dtype, tolerance):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    channels, middle, pool = choose([3, 9, 40, 72]), choose([2, 8, 21, 80]), choose(["max_pool2d", "avg_pool2d"])
    weights = [
        integers(rng, middle, channels, choose([1, 2, 3]), choose([2, 3, 5])),
        integers(rng, middle, middle, *choose([(1, 1), (3, 3)])),
    ]
    geometry = (choose([1, 2]), choose([1, 2, 3])), choose([0, 1, 2]), choose([1, 1, 2])
    stride, skipped = choose([1, 2]), choose([0, 0, 1])

    def network(functional, x, first, second):
        y = getattr(functional, pool)(functional.conv2d(x[:, skipped:], first, None, *geometry) - 1, 3, stride, 1)
        return functional.relu(functional.conv2d(y, second, padding=second.shape[-1] // 2) + y)

    sides = {2: td.Dim("height", min=9, max=30), 3: td.Dim("width", min=9, max=30)}
    dims, given = choose([{}, {0: td.Dim("batch", max=3)}, sides]), weights[: choose([0, 2])]
    f = td.jit(
        lambda x, *given: network(functional, x, *(given or weights)),
        device=device,
        dims={"x": dims},
        dtype=dtype,
        profile=True,
    )
    x = integers(rng, choose([1, 3]), skipped + channels, choose([11, 14, 23]), choose([13, 17, 30]))
    x[:, :skipped] = np.nan
    assert_close(f(x, *given), expected := in_float64(network, x, *weights), tolerance)
    assert any(part.kind == "convolution" for part in f.stats.profile.parts) or 1 in expected.shape[2:]


@pytest.mark.kernels
@pytest.mark.parametrize("seed", seeds(3, 30))
@pytest.mark.parametrize("device", ["opencl_gpu_graph"], indirect=True)
def test_on_any_gpu(device, seed):
    check_a_random_network(device, seed, None, 1e-5)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("tf32", 2e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)
def test_on_cuda(device, seed, dtype, tolerance):
    check_a_random_network(device, seed, dtype, tolerance)


@pytest.mark.parametrize(
    "schedule",
    [
        *other_specialized_gemms(WGMMA, 132),
        WarpSpecializedGemm(64, 64, 2, True, blocks=3, instruction=WGMMA),
        MultistageGemm(128, 64, 32, 3, 2, 2, instruction=MMA),
    ],
)
@pytest.mark.parametrize("device", ["cuda_graph"], indirect=True)
def test_other_schedules(device, schedule, rng):
    def network(functional, x, weights):
        return functional.conv2d(x, weights, None, 2, 1)

    x, weights = integers(rng, 3, 24, 45, 39), integers(rng, 75, 24, 3, 3)
    f = td.jit(
        lambda x: network(functional, x, weights),
        device=device,
        dtype="fp16",
        schedules=lambda kernel, _: schedule if kernel.family == "convolution" else None,
    )
    assert_close(f(x), in_float64(network, x, weights), 0)


def block(rng):
    narrow, wide = integers(rng, 16, 64, 1, 1), integers(rng, 64, 16, 3, 3)

    def function(x):
        y = functional.conv2d(functional.conv2d(x, narrow), wide, padding=1) + x
        return td.mean(functional.conv2d(y, narrow), (2, 3))

    return td.jit(function).graph(integers(rng, 2, 64, 14, 14))


def test_windows_of_one_place_are_a_plain_product(rng):
    calls = program_for(block(rng), Cuda(), td.bfloat16, "graph").calls
    assert [x.kernel.family for x in calls if x.kernel.matrices] == ["contraction", "convolution", "contraction"]


@pytest.mark.parametrize(("start", "stop"), [(1, 41), (0, 40), (8, 11)])
def test_any_slice_of_the_channels_suits_the_tensor_cores(start, stop, rng):
    weights = integers(rng, 64, stop - start, 3, 3)
    graph = td.jit(lambda x: functional.conv2d(x[:, start:stop], weights, padding=1)).graph(integers(rng, 2, 41, 9, 9))
    assert "wgmma" in generate(graph, Cuda(), td.bfloat16)[0].variants[-1].source


def test_a_megakernel_stores_its_windows(rng):
    assert generate(block(rng), Cuda(), td.bfloat16, "single")[0].megakernel


@pytest.mark.parametrize("dialect", [Cuda(86, 84, 99 << 10), Cuda(), Cuda(tf32=True)], ids=repr)
def test_the_gathering_kernels_compile(dialect, rng):
    manifest, _ = generate(block(rng), dialect, td.float32 if dialect.tf32 else td.bfloat16)
    assert any("copy_async<true>" in variant.source for variant in manifest.variants)
    assert all(compile_manifest(manifest, dialect.architecture))


def tensor(*shape):
    return np.broadcast_to(np.zeros((), td.bfloat16), shape)


def program_of(function, *arrays):
    return program_for(td.jit(function).graph(*arrays), Cuda(), td.float32, "graph")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("width", "stride", "inputs"), [(3, 1, 1), (5, 2, 1), (7, 1, 1), (31, 1, 1), (3, 1, 4)])
def test_a_convolution_of_small_groups_is_one_kernel(width, stride, inputs, channels_last, monkeypatch):
    def layer(x, weights, bias):
        x = td.moveaxis(x, -1, 1) if channels_last else x
        y = td.silu(functional.conv2d(x, weights, bias, stride, width // 2, groups=64 // inputs))
        return td.moveaxis(y, 1, -1) if channels_last else y

    monkeypatch.undo()
    x = tensor(64, 56, 56, 64) if channels_last else tensor(64, 64, 56, 56)
    program = program_of(layer, x, weights := tensor(64, inputs, width, width), tensor(64))
    assert len(program.calls) == (2 if channels_last else 1)  # In NHWC, the weights are transposed first.
    assert program.costs.arena <= 2 * weights.nbytes


@pytest.mark.parametrize("width", [2, 3, 7, 13])
@pytest.mark.parametrize("pool", [functional.max_pool2d, functional.avg_pool2d], ids=["max", "mean"])
def test_pooling_is_one_kernel(pool, width, monkeypatch):
    monkeypatch.undo()
    assert len(program_of(lambda x: pool(x, width, 2, width // 2), tensor(64, 64, 56, 56)).calls) == 1


def test_a_convolution_and_its_gradients_store_no_im2col_buffer(monkeypatch):
    def layer(x, weights, cotangent):
        def total(arrays):
            y = functional.conv2d(*arrays, padding=1)
            return td.sum(y * cotangent), y

        (_, y), gradients = td.value_and_grad(total, has_aux=True)([x, weights])
        return y, *gradients

    monkeypatch.undo()
    x = tensor(64, 64, 56, 56)
    program = program_of(layer, x, tensor(64, 64, 3, 3), x)
    assert max(place.nbytes for call in program.calls for place in call.places) <= x.nbytes
    assert program.costs.arena <= 3 * x.nbytes


def test_the_pipeline_alone_gives_a_convolution_that_generators_take():
    graph = td.jit(lambda x, w: functional.conv2d(x, w, padding=1)).graph(
        np.ones((2, 8, 9, 9), np.float32), np.ones((32, 8, 3, 3), np.float32)
    )
    manifest = as_kernels(compile_graph(graph, Cuda().target(td.float32)), Cuda())
    assert manifest.functions == generate(graph, Cuda(), td.float32)[0].functions
