"""Annotations, control flow, the host, and what a mesh refuses."""

import numpy as np
import pytest

import tandem as td
from tandem.errors import ConfigError, DeviceError, IndexRangeError, RunError
from tests import pytorch
from tests.support import Chooser, assert_close, seeds
from tests.tandem import test_random_flow as flow
from tests.tandem.test_random_programs import RandomProgram


def random_mesh(choose):
    """And a function that splits tensors over it at random, the same way at each trace."""
    axes = {name: choose([2, 2, 3, 4]) for name in choose([["x"], ["x"], ["x", "y"], ["pipeline", "x"]])}
    seed = choose.random()

    def annotated(tensors):
        pick, spare = Chooser(seed), td.zeros((5, 5))
        for i, name in enumerate(name for name in axes if name != "pipeline"):
            tensors = [td.shard(x, pick([None, *range(x.ndim), *range(x.ndim)]), name) for x in tensors]
            spare = td.shard(spare, i, name)
        return [tensors[0] + td.astype(td.sum(spare), tensors[0].dtype), *tensors[1:]]

    return td.Mesh(**axes), annotated


@pytest.mark.parametrize(
    ("device", "seed"),
    [*(("numpy", x) for x in range(40)), ("sim", 0), ("sim", 1), ("opencl", 2)]
    + [
        pytest.param(name, x, marks=pytest.mark.full)
        for name, end in (("numpy", 600), ("sim", 100))
        for x in range(40, end)
    ],
)
def test_random_programs_split_at_random(device, seed):
    program, rng = RandomProgram(seed), np.random.default_rng(seed)
    mesh, annotated = random_mesh(Chooser(seed))
    device = "opencl:0" if device == "opencl" else device

    def both(a, b, c):
        results = program.trace(*annotated([a, b, c]))
        return annotated(results)

    compiled = td.jit(both, device=device, dims=program.dims, mesh=mesh)
    for inputs in program.inputs(rng):
        for actual, expected in zip(compiled(*inputs), program.expected(*inputs), strict=True):
            assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("seed", seeds(6, 80))
@pytest.mark.parametrize("device", ["numpy", pytest.param("sim", marks=pytest.mark.full)])
def test_random_control_flow_and_its_gradient(device, seed):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    size, program = choose([3, 17, pytorch.N]), flow.Block(choose, choose([1, 2]), 2)
    mesh, annotated = random_mesh(choose)

    def total(x, y, counts):
        return sum(td.sum(td.tanh(z)) for z in program(td, annotated([x, y]), [counts[i] for i in range(3)]))

    dims = {} if isinstance(size, int) else {name: {0: size, 1: size} for name in "xy"}
    gradient = td.value_and_grad(total, (0, 1))
    shared, alone = (
        td.jit(lambda x, y, counts: gradient(x, y, counts), dims=dims, device=d, mesh=m)
        for d, m in ((device, mesh), ("numpy", None))
    )
    for n in (2, 7) if dims else (size,):
        given = *rng.standard_normal((2, n, n), np.float32), rng.integers(0, 4, 3)
        (value, gradients), (expected, slopes) = shared(*given), alone(*given)
        for actual, wanted in zip((value, *gradients), (expected, *slopes), strict=True):
            assert_close(actual, wanted, 5e-3)


@pytest.mark.parametrize("device", ["numpy", "sim", "opencl"])
def test_a_loop_that_is_fed_and_reports(device, rng):
    items, w = rng.standard_normal((4, 5, 3), np.float32), td.nn.Parameter(np.ones((3, 1), np.float32))
    feeder, report = td.Feeder(items), td.Receiver((seen := []).append)

    def step(i, _):
        x = feeder()
        loss, gradient = td.value_and_grad(lambda w: td.mean(td.square(x @ w)))(w)
        w.assign(w - 0.1 * gradient)
        report(loss)
        return ()

    train = td.jit(lambda: td.for_loop(4, step, ()), device=device, mesh=td.Mesh(data=2))
    train()
    expected, losses = np.ones((3, 1)), []
    for x in items:
        losses.append(np.mean((x @ expected) ** 2))
        expected -= 0.1 * 2 * x.T @ x @ expected / 5
    assert_close(w, expected, 1e-4)
    assert_close(np.array(seen), losses, 1e-4)
    assert train.stats.sent_bytes


@pytest.mark.parametrize("device", ["numpy", "sim", "opencl"])
def test_a_split_table_wraps_and_checks_its_indices(device, rng):
    table = rng.standard_normal((7, 3), np.float32)
    look_up = td.jit(lambda table, ids: td.shard(table, 0, "x")[ids], device=device, mesh=td.Mesh(x=3))
    for stray in (7, -8):
        with pytest.raises(IndexRangeError, match=f"{stray} .* 7"):
            look_up(table, np.array([0, 1, stray, 2]))
        np.testing.assert_array_equal(look_up(table, ids := np.array([6, -7, 3, -3])), table[ids])


def test_an_error_on_one_device_ends_the_others_wait():
    def total(x):
        return td.sum(td.while_loop(lambda y: td.sum(y) < 100, lambda y: y + 1, x, max_steps=3) + feeder())

    feeder = td.Feeder(iter([np.float32(1)]))
    compiled = td.jit(total, device="numpy", mesh=td.Mesh(data=3))
    assert float(compiled(np.full(3, 33.0))) == 105
    with pytest.raises(RunError):
        compiled(np.full(3, 33.0))


def test_sizes_that_come_from_data_cross_stages(rng):
    layers, x = [td.nn.Linear(5, 5) for _ in range(2)], rng.standard_normal((9, 5), np.float32)

    def chosen(x):
        return layers[1](layers[0](x[x[:, 0] > 0]))

    for mesh in (td.Mesh(pipeline=2), td.Mesh(tensor=2), td.Mesh(data=2)):
        assert_close(td.jit(chosen, device="sim", mesh=mesh)(x), td.jit(chosen, device="numpy")(x), 1e-3)


def test_an_annotation_does_nothing_without_a_mesh(device):
    gradient = td.jit(td.grad(lambda x: td.sum(td.shard(x, 0, "x") ** 2)), device=device)
    assert gradient(np.float32([1, 2])).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ({"data": 0}, {}, "positive integer"),
        ({"data": 2.0}, {}, "positive integer"),
        ({"data": 1 << 40}, {}, "at most 256 devices"),
        (dict.fromkeys("abcd", 2), {}, "at most 3 axes"),
        ({"data": 2, "comm": "world"}, {}, "communicator"),
        ({"dat": 2}, {}, "no td.shard names"),
        ({"tensor": 2}, {}, "no product with a weight"),
        ({"data": 2}, {"device": "opencl", "mode": "single"}, "single kernel"),
        ({"data": 2}, {"device": "numpy,numpy,numpy"}, "3 devices are named"),
        ({"data": 2}, {"device": "numpy,sim"}, "either chips or"),
        ({"data": 2}, {"profile": True}, "only sim"),
        ({"data": 64}, {"device": "opencl"}, "name opencl:0"),
    ],
)
def test_refusals(axes, options, message):
    with pytest.raises((ConfigError, DeviceError), match=message):
        td.jit(td.exp, mesh=td.Mesh(**axes), **{"device": "numpy"} | options)(np.ones(4))
