"""Whole programs as one kernel: what the scheduler chooses, and how the kernel runs and ends."""

import _thread
import re
import threading

import numpy as np
import pytest

import tandem as td
from tandem import nn
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.nvrtc import compile_manifest
from tandem.backends.gpu.megakernel.machine import SyncScope
from tandem.backends.gpu.module import as_megakernel, megakernel_source
from tandem.compiler.pipeline import Compilation
from tandem.errors import CompileError, ConfigError
from tests.emulator import Eager
from tests.support import assert_close

megakernels = pytest.mark.parametrize(
    "device",
    [
        "opencl_single",
        *(pytest.param(x, marks=pytest.mark.full) for x in ("opencl_gpu_single", "emulated_cluster", "emulated_grid")),
        *(f"cuda_{x}" for x in ("single", "cluster", "grid")),
    ],
    indirect=True,
)


def trainer(layers=1, width=64, steps=3000, dropout=0.0, optimizer=td.optim.SGD, **options):
    td.random.seed(0)
    blocks = (nn.TransformerEncoderLayer(width, 4, 2 * width, dropout, batch_first=True) for _ in range(layers))
    model = nn.Sequential(*blocks)
    optimizer = optimizer(model.parameters(), 0.01)

    def train(x):
        def step(i, losses):
            losses[i], gradients = td.value_and_grad(lambda model: td.mean((model(x) - td.tanh(x)) ** 2))(model)
            optimizer.step(gradients)
            return losses

        return td.for_loop(steps, step, td.zeros(steps))

    return td.jit(train, **options)


def planned(function, *shapes, dialect=Cuda(), mode="auto", precision=td.float32, timed=False):  # noqa: B008
    """The source of the megakernel and its manifest, or None for separate kernels."""
    graph = function.graph(*(np.zeros(shape, np.float32) for shape in shapes))
    program = Compilation(graph, dialect.target(precision)).program(fuses_launches=False)
    source = megakernel_source(program, dialect, mode, timed=timed)
    return source and (source, as_megakernel(program, dialect, source))


def body(manifest):
    return manifest.source.partition("MEGAKERNEL megakernel")[2]


@pytest.mark.parametrize(
    ("layers", "shape", "scope"),
    [(1, (1, 2, 64), "block"), (4, (1, 2, 64), "cluster"), (1, (8, 64, 128), "grid"), (1, (16, 128, 512), None)],
)
def test_the_scope_is_the_narrowest_that_pays(layers, shape, scope):
    found = planned(trainer(layers, shape[-1]), shape)
    assert (found and found[0].scope.name) == scope


def test_a_small_models_step_stays_in_shared_memory_and_its_layers_share_code():
    (_, one), (_, four) = (planned(trainer(layers), (1, 2, 64)) for layers in (1, 4))
    loop = body(one).partition("case 1:")[2].partition("case 2:")[0]
    assert "shared +" in loop
    assert not any(far in loop for far in ("arena", "weights", "input", "ARRIVE"))
    assert body(four).count("WORKER") > 3 * body(one).count("WORKER")
    assert four.source.count("STAGE void") < 2 * one.source.count("STAGE void")


def test_only_a_dependency_between_blocks_has_a_barrier():
    dialect = Eager(scope=SyncScope("grid", 8, 1))
    along_rows = td.jit(lambda x, w: td.softmax(td.softmax(x @ w) @ w))
    across_them = td.jit(lambda x, w: td.softmax(td.softmax(x @ w).T @ x))
    counts = [
        body(planned(f, (256, 64), (64, 64), dialect=dialect, mode="single")[1]).count("ARRIVE")
        for f in (along_rows, across_them)
    ]
    assert counts[0] == 0 < counts[1]


def test_weights_that_no_cache_holds_are_fetched_before_the_barrier():
    def chain(x, *weights):
        def step(i, x):
            for w in weights:
                x = td.tanh(x @ w.T)
            return x

        return td.for_loop(100, step, x)

    large, small = (planned(td.jit(chain), (1, n), *[(n, n)] * 6, mode="single")[1] for n in (2048, 512))
    assert "PREFETCH" not in body(small)
    assert body(large).count("ARRIVE();\n        PREFETCH(") >= 5


@pytest.mark.parametrize(
    ("dialect", "precision", "timed"),
    [
        (Eager(scope=SyncScope("cluster", 16, 1)), td.float32, True),
        (Eager(86, 84, scope=SyncScope("grid", 84, 1)), td.bfloat16, False),
    ],
    ids=["cluster", "grid"],
)
def test_the_cuda_source_compiles(dialect, precision, timed):
    feeder, report = td.Feeder([np.ones((300, 300), np.float32)]), td.Receiver(print)
    f = td.jit(lambda w: td.for_each(feeder, lambda x, _: report(td.softmax(x @ w).T @ x)))
    source, manifest = planned(f, (300, 300), dialect=dialect, mode="single", precision=precision, timed=timed)
    assert source.scope == dialect.scope
    assert compile_manifest(manifest, dialect.architecture)[0].startswith(b"\x7fELF")


@megakernels
def test_training_is_one_launch_with_the_same_bits_each_time(device, rng):
    x, options = rng.standard_normal((2, 3, 8), np.float32), {"width": 8, "steps": 3, "dropout": 0.2}
    expected = trainer(device="numpy", **options)(x)
    runs = [(f := trainer(device=device, **options))(x).numpy() for _ in range(2)]
    assert_close(runs[0], expected, 1e-4)
    assert runs[0].tobytes() == runs[1].tobytes()
    assert f.stats.launches == 1 or device == "opencl"  # There a kernel pauses now and then, to be interrupted.


@megakernels
def test_every_size_of_a_range_is_covered(device, rng):
    f = td.jit(
        lambda x: td.sum(td.exp(td.concat([x, x]).reshape(-1)) * 2), device=device, dims={"x": {0: td.Dim("n", max=9)}}
    )
    for n in range(10):
        x = rng.standard_normal((n, 5), np.float32)
        assert_close(f(x), 4 * np.exp(x.astype(np.float64)).sum(), 1e-5)


@pytest.mark.modes(quick={"emulated_grid": 1})
@pytest.mark.kernels
@pytest.mark.parametrize("rows", [1, 35])
def test_a_row_of_any_length(device, rows, rng):
    """Few rows are cut into parts, and many stream whole."""
    f = td.jit(
        lambda x: (td.argmax(x, 1), td.logsumexp(x, 1)), device=device, dims={"x": {1: td.Dim("n", min=1, max=40_000)}}
    )
    for n in (1, 8191, 8192, 24_579):
        x = rng.standard_normal((rows, n), np.float32)
        places, sums = f(x)
        assert_close(places, x.argmax(1), 0)
        assert_close(sums, np.log(np.exp(x.astype(np.float64)).sum(1)), 1e-4)


@pytest.mark.kernels
def test_the_parts_of_a_long_sum_count_each_element_once(device, rng):
    x = rng.integers(-99, 99, (2, 20_011, 2), np.int32)
    f = td.jit(lambda x: td.sum(x, 1, dtype=td.int32), device=device, dims={"x": {1: td.Dim("n", max=30_000)}})
    for n in (0, 5, 20_011):
        assert_close(f(x[:, :n]), x[:, :n].sum(1, np.int32), 0)


@megakernels
def test_an_interrupt_ends_an_endless_loop_and_leaves_the_device_usable(device):
    f = td.jit(lambda x: td.while_loop(lambda x: x < 10, lambda x: x * 2, x), device=device)
    assert f(1.0).item() == 16
    (timer := threading.Timer(0.2, _thread.interrupt_main)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            f(0.0)
    finally:
        timer.cancel()
    assert f(3.0).item() == 12


def test_a_mode_can_be_forced(monkeypatch):
    def launches(**options):
        (f := td.jit(lambda x: td.softmax(td.softmax(x) @ x), device="opencl", **options))(np.ones((3, 3), np.float32))
        return f.stats.launches

    assert (launches(mode="single"), launches(mode="graph")) == (1, 3)
    monkeypatch.setenv("TANDEM_MODE", "graph")
    assert (launches(), launches(mode="auto")) == (3, 1)
    with pytest.raises(ConfigError, match="no mode 'one'; choose from auto, single, graph"):
        launches(mode="one")


def test_more_tensors_than_a_kernel_takes():
    f, shapes = td.jit(lambda *xs: [x + 1 for x in xs]), [(2,)] * 260
    assert planned(f, *shapes, dialect=Cuda(61)) is None
    with pytest.raises(CompileError, match="at most 500 tensors, not 520"):
        planned(f, *shapes, dialect=Cuda(61), mode="single")


def test_tensor_cores_copy_from_whole_vectors():
    f = td.jit(lambda x, w, v: td.for_loop(50, lambda i, x: td.tanh(x @ w) @ v, x))
    _, manifest = planned(f, (32, 512), (512, 1536), (1536, 512), mode="single", precision=td.bfloat16)
    tiles = [text for text in manifest.variants[0].source.split("INLINE void") if "load_matrices<" in text]
    assert tiles
    assert all(
        {*re.findall(r"copy_async<false>\(shared_address\((\w+)", x)} == {"operand_0", "operand_1"} for x in tiles
    )


@megakernels
def test_a_receivers_error_ends_a_loop_that_reports_no_more(device):
    report = td.Receiver(lambda x: 1 // int(x))
    with pytest.raises(ZeroDivisionError):
        td.jit(lambda x: (report(x), td.while_loop(lambda x: x < 1, lambda x: x * 2, x)), device=device)(0.0)
