"""Annotations, control flow, the host, and what a mesh refuses."""

import numpy as np
import pytest

import tandem as td
from tandem.errors import ConfigError, DeviceError, IndexRangeError, RunError
from tests import pytorch
from tests.integration import test_random_flow as flow
from tests.random_programs import RandomProgram
from tests.support import Chooser, assert_close, seeds

SPARE = np.eye(5, dtype=np.float32)


class RandomMesh:
    def __init__(self, choose):
        axes = {name: choose([2, 2, 3, 4]) for name in choose([["x"], ["x"], ["x", "y"], ["pipeline", "x"]])}
        self.mesh, self._names, self._seed = td.Mesh(**axes), sorted(axes.keys() - {"pipeline"}), choose.random()

    def annotated(self, tensors):
        """Annotates at random, but in the same way in each trace."""
        pick = Chooser(self._seed)
        for name in self._names:
            tensors = [td.shard(x, pick([None, *range(x.ndim), *range(x.ndim)]), name) for x in tensors]
        return tensors

    def busy(self, spare):
        """Adds work that every axis can split, whatever the program is."""
        for axis, name in enumerate(self._names):
            spare = td.shard(spare, axis, name)
        return td.tanh(spare @ SPARE) @ (2 * SPARE)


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
    shared, device = RandomMesh(Chooser(seed)), "opencl:0" if device == "opencl" else device

    def both(a, b, c, spare):
        return shared.annotated(program.trace(*shared.annotated([a, b, c]))), shared.busy(spare)

    compiled = td.jit(both, device=device, dims=program.dims, mesh=shared.mesh)
    for inputs in program.inputs(rng):
        for actual, expected in zip(compiled(*inputs, SPARE)[0], program.expected(*inputs), strict=True):
            assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("seed", seeds(6, 80))
@pytest.mark.parametrize("device", ["numpy", pytest.param("sim", marks=pytest.mark.full)])
def test_random_control_flow_and_its_gradient(device, seed):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    size, program = choose([3, 17, pytorch.N]), flow.Block(choose, choose([1, 2]), 2)
    shared = RandomMesh(choose)

    def total(x, y, counts):
        return sum(td.sum(td.tanh(z)) for z in program(td, shared.annotated([x, y]), [counts[i] for i in range(3)]))

    def both(x, y, counts, spare):
        value, gradients = td.value_and_grad(total, (0, 1))(x, y, counts)
        return value, *gradients, shared.busy(spare)

    dims = {} if isinstance(size, int) else {name: {0: size, 1: size} for name in "xy"}
    compiled, alone = td.jit(both, dims=dims, device=device, mesh=shared.mesh), td.jit(both, dims=dims, device="numpy")
    for n in (2, 7) if dims else (size,):
        given = *rng.standard_normal((2, n, n), np.float32), rng.integers(0, 4, 3), SPARE
        for actual, expected in zip(compiled(*given), alone(*given), strict=True):
            assert_close(actual, expected, 5e-3)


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
        y = layers[1](td.tanh(layers[0](x[x[:, 0] > 0])))
        return td.for_loop(2, lambda _, y: y * 2, y)

    for mesh in (td.Mesh(pipeline=2), td.Mesh(tensor=2), td.Mesh(data=2, pipeline=2, micro_batches=1)):
        assert_close(td.jit(chosen, device="sim", mesh=mesh)(x), td.jit(chosen, device="numpy")(x), 1e-3)


def test_all_ranks_take_the_first_ones_branch(rng):
    def steered(x, w, ones, limit):
        total = td.sum(td.softmax(h := x @ w) * h)
        return h, total, td.cond(total > limit, lambda y: y + td.sum(y), lambda y: y * 100, td.shard(ones, 0, "x"))

    compiled = td.jit(steered, device="sim", dtype="bf16", mesh=td.Mesh(x=2))
    given = *rng.standard_normal((2, 16, 16), np.float32), np.ones(2, np.float32)
    total = float(compiled(*given, 0.0)[1])
    assert [compiled(*given, total * share)[2].tolist() for share in (1 - 1e-6, 1 + 1e-6)] == [[3, 3], [100, 100]]


def test_a_function_with_data_dependent_sizes_is_called_twice():
    positive = td.function(lambda v: td.sum(v[v > 0] * 2))
    both = td.jit(lambda a, b: (positive(a), positive(b)), device="numpy", mesh=td.Mesh(data=2))
    assert list(map(float, both(np.float32([1, 2, -1, -5]), np.float32([1, 2, 3, 5])))) == [6, 22]


def test_a_pipeline_keeps_the_hosts_order():
    layers, report = [td.nn.Linear(3, 3) for _ in range(2)], td.Receiver((seen := []).append)

    def forward(x):
        second = layers[1](first := layers[0](x))
        report(second), report(first[:1])
        return second

    td.jit(forward, device="sim", mesh=td.Mesh(pipeline=2))(np.ones((2, 3)))
    assert [len(x) for x in seen] == [2, 1]


def test_sums_keep_their_range_in_fp16():
    total = td.jit(lambda x: td.sum(x, axis=0), device="numpy", dtype="fp16", mesh=td.Mesh(data=2))
    assert np.asarray(total(np.full((4, 64, 64), 5e4, np.float32))).min() == 2e5


def test_a_small_tables_gradient_is_reduced_and_not_gathered(rng):
    table, ids = td.nn.Parameter(np.ones((4, 8), np.float32)), rng.integers(4, size=1000)
    gradient = td.jit(lambda ids: td.grad(lambda x: td.sum(x[ids] ** 2))(table), device="numpy", mesh=td.Mesh(data=2))
    np.testing.assert_array_equal(np.asarray(gradient(ids))[:, 0], 2 * np.bincount(ids))
    assert gradient.stats.sent_bytes == 4 * table.size


def test_a_loop_reduces_its_weights_gradients_once():
    layer = td.nn.LSTM(5, 7, batch_first=True)

    def results(mesh, x):
        gradient = td.jit(lambda x: td.grad(lambda layer: td.sum(layer(x)[0]))(layer), device="numpy", mesh=mesh)
        return np.concatenate([np.ravel(y) for y in gradient(x).values()]), gradient.stats.sent_bytes

    x = np.random.default_rng(0).standard_normal((5, 24, 5), np.float32)
    (expected, _), (actual, sent) = results(None, x), results(td.Mesh(data=2), x)
    assert_close(actual, expected, 1e-5)
    assert sent <= 2 * expected.nbytes


def test_a_loaders_short_batch_is_split(rng):
    x, w, seen = rng.standard_normal((127, 64), np.float32), rng.standard_normal((64, 64), np.float32), []
    report = td.Receiver(seen.append)
    run = td.jit(
        lambda: td.for_each(td.data.DataLoader(x, batch_size=64), lambda rows, _: report(td.sum(td.tanh(rows @ w)))),
        device="sim",
        dtype="tf32",
        mesh=td.Mesh(data=2),
    )
    run()
    assert_close(np.array(seen), [np.tanh(rows @ w).sum() for rows in (x[:64], x[64:])], 1e-3)
    assert all(shard.busy_cycles["matrix"] < 0.6 * x.size * 64 / 256 for shard in run.stats.shards)


def test_a_batch_of_one_runs_and_a_batch_that_is_elsewhere_is_reported():
    layer = td.jit(lambda x: x[-1] @ np.ones((3, 3), np.float32), device="numpy", mesh=td.Mesh(data=2))
    assert np.asarray(layer(np.ones((1, 2, 3)))).sum() == 18
    with pytest.warns(UserWarning, match="no matmul is split"):
        layer(np.ones((4, 2, 3)))


def test_an_empty_share_leaves_the_chips_transfers_in_order():
    model = td.nn.Sequential(
        td.nn.Linear(7, 13), td.nn.Dropout(0.2), td.nn.Linear(13, 11), td.nn.LayerNorm(11), td.nn.Linear(11, 3)
    )
    batch = {0: td.Dim("batch", min=1, max=8)}

    def norm(x, y):
        return td.nn.utils.clip_grad_norm_(td.grad(lambda model: td.nn.functional.cross_entropy(model(x), y))(model), 1)

    norms = []
    for device, mesh in (("sim", td.Mesh(data=3)), ("numpy", None)):
        td.random.seed(0)
        norms.append(
            td.jit(norm, device=device, mesh=mesh, dims={"x": batch, "y": batch})(np.ones((1, 7)), np.zeros(1, int))
        )
    assert_close(*norms, 1e-3)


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
        ({"dat": 2}, {}, "td.shard names none"),
        ({"pipeline": 2}, {}, "not a chain of layers"),
        ({"tensor": 2}, {}, "no matmul with a weight"),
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
