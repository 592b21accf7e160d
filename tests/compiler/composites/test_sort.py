from dataclasses import replace

import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.backends.protocol import Options
from tandem.compiler.ir.control import Loop
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.errors import IndexRangeError
from tandem.frontend.sorting import sort_with_indices
from tests.support import run

GPU = Cuda().target(td.float32)


def awkward(rng, shape, dtype=np.float32):
    """Many ties, with the type's extremes among them. Of floats, the first row is nearly all NaN."""
    x = rng.integers(0, 20, shape).astype(dtype)
    if dtype == np.float32:
        extremes = [np.nan, np.inf, -np.inf, -0.0]
        x[0, 3:] = np.nan
    else:
        extremes = [np.iinfo(np.int32).max, 0 if dtype == np.uint32 else np.iinfo(np.int32).min]
    return np.where(rng.random(shape) < 0.03, rng.choice(extremes, shape).astype(dtype), x)


def assert_ordered(actual, x, descending, count=None, axis=-1):
    expected = torch.sort(torch.tensor(x.astype(np.float64)), dim=axis, descending=descending, stable=True)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs if count is None else theirs.narrow(axis, 0, count))


@pytest.mark.parametrize(
    ("length", "descending", "dtype"), [(19, True, np.float32), (131, False, np.float32), (90, True, np.int64)]
)
def test_a_sort_is_stable_and_puts_nan_last(device, rng, length, descending, dtype):
    x = awkward(rng, (3, length), dtype)
    assert_ordered(run(device, lambda x: sort_with_indices(x, descending=descending), x), x, descending)


@pytest.mark.parametrize(("largest", "dtype"), [(True, np.float32), (False, np.float32), (False, np.int64)])
def test_top_k_is_the_start_of_a_stable_sort(device, rng, largest, dtype):
    x = awkward(rng, (2, 1501), dtype)
    assert_ordered(run(device, lambda x: td.topk(x, 5, largest=largest), x), x, largest, 5)


@pytest.mark.parametrize(("launch_cycles", "computes_indices"), [(0, False), (0, True), (2048, True)])
@pytest.mark.parametrize("seed", range(12))
def test_every_algorithm_along_any_axis(seed, launch_cycles, computes_indices):
    rng = np.random.default_rng(seed)
    length, descending = rng.choice([1, 2, 33, 700, 4099]).item(), seed % 2 == 0
    k = rng.choice([0, 1, length // 40, length // 3, length]).item()
    x = awkward(rng, (6, length), [np.float32, np.float32, np.uint32][seed % 3]).reshape(2, 3, length).swapaxes(1, 2)
    graph = td.jit(
        lambda x: (*td.topk(x, k, 1, largest=descending), *sort_with_indices(x, 1, descending=descending))
    ).graph(x)
    lowered = decompose_unsupported(
        graph, replace(GPU, computes_indices=computes_indices, costs=replace(GPU.costs, launch_cycles=launch_cycles))
    )
    results, _ = get_backend("numpy").compile(lowered, Options()).run([x], {})
    assert_ordered(results[:2], x, descending, k, axis=1)
    assert_ordered(results[2:], x, descending, axis=1)


def test_one_compilation_serves_any_length(device, rng):
    def both(x):
        return *td.topk(x, x.shape[1] // 100, largest=False), *sort_with_indices(x)

    compiled = td.jit(both, device=device, dims={"x": {1: td.Dim("n", max=499)}})
    for length in (0, 1, 32, 33, 100, 317):
        results = list(map(np.asarray, compiled(x := awkward(rng, (2, length)))))
        assert_ordered(results[:2], x, False, length // 100)
        assert_ordered(results[2:], x, False)


def test_an_axis_that_turns_out_too_short_is_an_error():
    compiled = td.jit(lambda x: td.topk(x, 3), device="numpy", dims={"x": {0: td.Dim("n", max=500)}})
    assert compiled(np.arange(3.0))[1].tolist() == [2, 1, 0]
    with pytest.raises(IndexRangeError):
        compiled(np.arange(2.0))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, td.bfloat16])
def test_narrow_types_keep_their_type(rng, dtype):
    x = rng.integers(0, 3, 9).astype(dtype)
    values, places = td.topk(x, 4)
    assert values.dtype == dtype
    assert_ordered((values.numpy().astype(np.float64), places), x, True, 4)


def test_gradients_go_back_to_where_the_values_were(rng):
    def loss(library, x):
        ordered = td.sort(x, 1) if library is td else torch.sort(x, 1)[0]
        return (library.topk(x, 2, 1)[0] ** 2).sum() + (ordered[:, :3] ** 3).sum()

    x = torch.tensor(rng.standard_normal((3, 7, 2)), requires_grad=True)
    loss(torch, x).backward()
    np.testing.assert_allclose(td.grad(lambda x: loss(td, x))(x.detach().numpy()), x.grad)


@pytest.mark.parametrize("axes", [{"data": 3}, {"x": 2}])
def test_rows_are_sharded(rng, axes):
    x = awkward(rng, (5, 200))
    compiled = td.jit(lambda x: td.topk(td.shard(x, 1, "x"), 4), device="numpy", mesh=td.Mesh(**axes))
    assert_ordered(compiled(x), x, True, 4)


def test_top_k_of_a_vocabulary_is_no_sort():
    x = np.zeros((32, 128_256), np.float32)
    compiled = td.jit(lambda x: td.topk(x, 40), device="cuda")
    assert not any(isinstance(node.op, Loop) for node in decompose_unsupported(compiled.graph(x), GPU).nodes)
    program = program_for(compiled.graph(x), Cuda(), td.float32, "graph")
    assert sum(call.kernel.bytes_and_operations[0] for call in program.calls) < 1.5 * x.nbytes


def test_a_long_sort_is_a_few_kernels_for_each_bit_of_its_length():
    graph = td.jit(sort_with_indices).graph(np.zeros((64, 50_000), np.float32))
    assert not any(isinstance(node.op, Loop) for node in decompose_unsupported(graph, GPU).nodes)
    assert len(program_for(graph, Cuda(), td.float32, "graph").calls) <= 4 * 16


def cycles(function, x, most=None):
    compiled = td.jit(function, device="sim", dims={"x": {0: td.Dim("n", max=most)}} if most else None)
    compiled(x)
    return compiled.stats.cycles


def test_work_on_the_chip_follows_the_actual_size(rng):
    x = rng.standard_normal(10_000, np.float32)
    assert cycles(lambda x: td.sort(x), x[:16], 1 << 20) < 3 * cycles(lambda x: td.sort(x), x[:16], 16)
    assert cycles(lambda x: td.topk(x, 5), x) < 10 * cycles(td.argmax, x)
