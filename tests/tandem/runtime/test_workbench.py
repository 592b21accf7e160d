"""Looking into a compilation, overruling its choices, and tuning it."""

from dataclasses import replace

import numpy as np
import pytest

import tandem as td
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import generate
from tandem.backends.gpu.schedule_overrides import ScheduleOverrides
from tandem.compiler.ir.kernel import copy_kernel
from tandem.errors import ConfigError
from tests.support import assert_close

on_gpus = pytest.mark.parametrize("device", ["opencl", "cuda"], indirect=True)


def network(x, w):
    return td.softmax(td.tanh(x @ w) + 1)


def families(function, *arguments):
    return [x.family for x in td.jit(function, device="cuda").workbench(*arguments).kernels]


def test_graphs_sources_and_ptx_need_no_gpu():
    bench = td.jit(network, device="cuda", dtype="bf16").workbench(*np.ones((2, 256, 256), np.float32))
    assert ["Copy" in str(bench.graphs[name]) for name in ("simplified", "copies")] == [False, True]
    (product,) = (x for x in bench.kernels if x.family == "contraction")
    assert "contraction 256×256×256" in str(product)
    assert "__global__" in product.source and "mma" in product.ptx
    assert "instruction=wgmma" in product.tiles and product.tiles.count("Program(") == len(product.schedules)
    with pytest.raises(ConfigError, match="choose cuda or opencl"):
        td.jit(td.exp, device="sim").workbench(1.0)


def test_every_stage_prints_and_the_kernels_are_those_of_a_run():
    def function(xs):
        return [td.sum(x @ x, 1) for x in xs]

    xs, f = list(np.ones((5, 9, 9), np.float32)), td.jit(function, device="cuda")
    bench, (manifest, _) = f.workbench(xs), generate(f.graph(xs), Cuda(), td.float32)
    assert list(bench.stages)[: len(bench.graphs)] == list(bench.graphs)
    assert bench.stages["planned"].count(" | k1(") == 4
    assert [(x.family, x.calls) for x in bench.kernels] == [("contraction", 5), ("row", 5)]
    assert [x.source for x in bench.kernels] == [x.source for x in manifest.variants]


def test_a_comment_in_a_handwritten_kernel_is_no_schedule():
    mine = td.Handwritten("p0[tile] = p1[tile]; /*\n// a comment\n*/", blocks=4, threads=1)
    (kernel,) = td.jit(td.exp, device="cuda", schedules=lambda *_: mine).workbench(np.ones(4, np.float32)).kernels
    assert kernel.schedules == (repr(mine),)


def test_a_tuned_schedule_is_not_given_to_a_kernel_with_other_bounds_or_stores(monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    plain = copy_kernel(td.float32, 8)
    (load,) = plain.body
    bounded = replace(plain, body=(replace(load, access=replace(load.access, bounds=((plain.columns, 5),))),))
    twice = replace(plain, extras=((0, load.access),))
    ScheduleOverrides(Cuda(), "a GPU").remember(plain, {}, td.Handwritten("", blocks=1, threads=1))
    found = [ScheduleOverrides(Cuda(), "a GPU").winner(kernel, {}) for kernel in (plain, bounded, twice)]
    assert [x is not None for x in found] == [True, False, False]


def test_a_schedule_must_fit_shared_memory():
    f = td.jit(td.matmul, device="cuda", schedules=lambda _, default: replace(default, stages=99))
    with pytest.raises(ConfigError, match=r"stages=99.* needs [\d,]+ bytes of shared memory"):
        _ = f.workbench(*np.ones((2, 256, 256), td.bfloat16)).kernels


def test_hints_decide_what_is_stored():
    x = np.ones((9, 9), np.float32)
    assert [families(lambda x, f=f: td.sum(f(td.exp(x)), 1), x) for f in (td.asarray, td.stored)] == [
        ["row"],
        ["map", "row"],
    ]
    for hint, count in ((td.asarray, 1), (td.recomputed, 2)):
        f = td.jit(lambda x, hint=hint: (td.sum(y := hint(td.exp(x) + 1), 1), td.sum(y, 0)), device="cuda")
        assert sum("= exp" in str(generated.kernel) for generated in f.workbench(x).kernels) == count
    first = td.jit(lambda x: td.sum(td.stored(x + 1, (1, 0)), 1), device="cuda").workbench(x).kernels[0].kernel
    assert first.loads[0].stride(first.columns) == 9


def test_hints_change_no_value(device, rng):
    def function(x):
        return td.sum(td.stored(td.recomputed(td.tanh(x)) * x, (2, 0, -2)) @ td.stored(x).mT)

    x = rng.standard_normal((3, 5, 7), np.float32)
    expected = td.jit(td.grad(lambda x: td.sum(td.tanh(x) * x @ x.mT)), device="numpy")(x)
    assert_close(td.jit(td.grad(function), device=device)(x), expected, 1e-4)


@on_gpus
def test_a_schedule_can_be_changed_or_written_by_hand(device, rng):
    def schedules(kernel, default):
        if kernel.family == "map":
            return td.Handwritten("p0[tile * 4 + thread] = 3 * p1[tile * 4 + thread];", blocks=10, threads=4)
        return replace(default, rounds=3)

    x, f = (
        rng.standard_normal((5, 8), np.float32),
        td.jit(lambda x: (2 * x, x.sum(1)), device=device, schedules=schedules),
    )
    for actual, expected in zip(f(x), (3 * x, x.sum(1)), strict=True):
        assert_close(actual, expected, 1e-6)
    assert "rounds=3" in str(f.workbench(x).kernels[1])
    with pytest.raises(ConfigError, match=r"columns of \w+ must be a positive multiple of \d+, not 5"):
        td.jit(td.matmul, device=device, schedules=lambda _, default: replace(default, columns=5))(
            *np.ones((2, 40, 40))
        )
    with pytest.raises(ConfigError, match="must give a schedule or None, and gave 7"):
        td.jit(td.exp, device=device, schedules=lambda *_: 7)(x)


@on_gpus
def test_tuning_keeps_the_quickest_that_is_right_for_its_sizes(device, rng, monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    n, times = td.Dim("n", max=99), iter([1] + [9] * 5 + [1] * 10 + [2] * 5)
    right, wrong, lazy = (
        td.Handwritten(f"if (tile < {most}) p0[tile] = p1[tile] + {addend};", n, 1, scratch)
        for most, addend, scratch in ((99, 1, 0), (99, 2, 16), (6, 1, 32))
    )
    monkeypatch.setattr(type(get_backend(device).dialect), "alternatives", lambda *_: [wrong, lazy, right])
    monkeypatch.setattr(get_backend(device), "seconds", lambda *_: next(times))
    f, x = td.jit(lambda x: x + 1, device=device, dims={"x": {0: n}}, mode="graph"), rng.random(7, np.float32)
    (result,) = f.workbench(x).tune()
    assert (result.winner, result.default, result.best, result.tried, result.wrong) == (right, 9, 2, 3, 2)
    assert_close(f(x), x + 1, 0)
    program = f._variants._entries[0][2].executable
    chosen = [program.plan((size,)).batches[0].steps[0].variant.source for size in (7, 8)]
    assert ["Handwritten" in source for source in chosen] == [True, False]


@pytest.mark.full
@pytest.mark.parametrize("device", ["opencl", "opencl_gpu_schedules", "cuda"], indirect=True)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_alternative_is_right(device, dtype, rng, monkeypatch, tmp_path):
    def function(x, w):
        heads = td.stack([x, -x] * 4)
        return network(x, w), x.T + 1, x.sum(0), td.nn.functional.scaled_dot_product_attention(heads, heads, heads)

    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    given = rng.standard_normal((203, 77), np.float32), rng.standard_normal((77, 141), np.float32)
    results = td.jit(function, device=device, dtype=dtype).workbench(*given).tune(1e6)
    assert sum(x.tried for x in results) > 15
    assert not any(x.wrong for x in results)


@pytest.mark.parametrize("device", ["emulated_graph", "cuda_graph"], indirect=True)
def test_tuning_checks_every_output_of_a_fused_launch(device, rng, monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))
    right, wrong = (
        td.Handwritten(f"if (blockIdx.y < {calls}) p0[tile] = p1[tile] + 1;", 7, 1, scratch)
        for calls, scratch in ((3, 0), (2, 16))
    )
    monkeypatch.setattr(Cuda, "alternatives", lambda *_: [wrong, right])
    f = td.jit(lambda xs: [x + 1 for x in xs], device=device)
    (result,) = f.workbench(list(rng.random((3, 7), np.float32))).tune()
    assert (result.runs, result.tried, result.wrong) == (1, 2, 1)
