"""Buffer donation: large state is updated in its own buffer whenever that has no other owner."""

import copy
import signal
import threading
from functools import partial

import numpy as np
import pytest

import tandem as td
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import generate
from tandem.backends.gpu.runtime import _Execution
from tandem.backends.protocol import Options
from tandem.compiler.memory.donation import donations
from tandem.compiler.pipeline import compile_graph
from tandem.errors import IndexRangeError
from tests.support import assert_close

on_gpus = pytest.mark.parametrize("device", ["opencl_graph", "cuda_graph"], indirect=True)
ROWS, WIDTH = 4099, 131
OWNERS = {
    "copy": lambda x: x.copy(),
    "deepcopy": copy.deepcopy,
    "constructor": td.Tensor,
    "pending": lambda x: x * 1,
    "view": lambda x: x[:],
    "assigned": lambda x: td.zeros(x.shape).assign(x),
    "exported": lambda x: x.realize(),
    "rewrapped": lambda x: td.Tensor.holding(x.realize(), None),
}


def trainer(device, rng):
    table = td.nn.Parameter(rng.standard_normal((ROWS, WIDTH), np.float32))
    optimizer = td.optim.Adam([table], 0.1)

    def step(rows):
        optimizer.step(td.grad(lambda tables: td.sum(tables[0][rows] ** 2))([table]))

    return table, td.jit(step, device=device)


@on_gpus
def test_weights_stay_in_their_buffer(device):
    (ours, step), (theirs, reference) = (trainer(x, np.random.default_rng(0)) for x in (device, "numpy"))
    buffers = []
    for rows in ([1, 7, 7], [7, 0, 4098], [1, 2, 3]):
        step(np.array(rows)), reference(np.array(rows))
        buffers.append(ours.realize().buffer)
    assert buffers[0] is buffers[1] is buffers[2]
    assert_close(ours, theirs, 1e-6)


@on_gpus
@pytest.mark.parametrize("share", OWNERS.values(), ids=OWNERS)
def test_whoever_shares_the_old_value_keeps_it(device, share, rng):
    table, step = trainer(device, rng)
    step(np.array([1, 2]))
    before, shared = table.numpy().copy(), share(table)
    with pytest.raises(IndexRangeError):
        step(np.array([1, ROWS]))
    step(np.array([1, 2])), step(np.array([1, 2]))
    np.testing.assert_array_equal(shared.numpy(), before)
    assert (table.numpy()[1] != before[1]).all()


@on_gpus
def test_donation_resumes_once_the_other_owners_are_gone(device, rng):
    table, step = trainer(device, rng)
    step(np.array([1, 2]))
    buffer = table.realize().buffer
    for share in OWNERS.values():
        shared = share(table)
        assert not table.can_donate()
        del shared
        step(np.array([1, 2]))
        assert table.realize().buffer is buffer


@on_gpus
def test_python_references_are_not_owners(device, rng):
    table, step = trainer(device, rng)
    step(np.array([1, 2]))
    buffer, seen_by_a_debugger = table.realize().buffer, dict(vars(table))
    step(np.array([1, 2]))
    assert seen_by_a_debugger and table.realize().buffer is buffer


@on_gpus
def test_a_copy_of_host_weights_keeps_its_own_buffer(device):
    weights = td.asarray(np.zeros(1 << 19, np.float32))
    frozen = weights.copy()
    step = td.jit(lambda: weights.assign(weights + frozen + 1) is None, device=device)
    step(), step(), step()
    assert (weights.numpy()[0], frozen.numpy()[0]) == (3, 0)


@on_gpus
def test_a_call_that_only_reads_is_an_owner(device, monkeypatch):
    state, _ = counters(device)
    read, seen = td.jit(lambda: state[0] + 1, device=device), []
    read()
    meanwhile(monkeypatch, lambda: seen.append(state[0].can_donate()))
    read()
    assert (seen, state[0].can_donate()) == ([False], True)


@on_gpus
def test_the_backend_donates_only_when_asked(device):
    backend, x = get_backend(device), np.arange(1 << 19, dtype=np.float32)
    executable = backend.compile(td.jit(lambda x: x + 1).graph(x), Options(mode="graph"))
    given = backend.place(x)
    (fresh,), _ = executable.run([given], {})
    np.testing.assert_array_equal(given.numpy(), x)
    (reused,), _ = executable.run([given], {}, donate=executable.donations)
    assert fresh.buffer is not given.buffer is reused.buffer
    np.testing.assert_array_equal(reused.numpy(), x + 1)


@on_gpus
def test_a_call_that_fails_changes_nothing(device, rng):
    table, step = trainer(device, rng)
    step(np.array([1, 2]))
    before = table.numpy().copy()
    with pytest.raises(IndexRangeError):
        step(np.array([1, ROWS]))
    np.testing.assert_array_equal(table, before)


def counters(device):
    """Two that are updated in place, one that is not, and their step."""
    state = [td.zeros(size) for size in (1 << 19, 1 << 19, 3)]
    add = td.jit(lambda i: [x.assign(x + td.arange(3)[i]) for x in state] and None, device=device)
    (step := partial(add, np.array(1)))()
    return state, step


def meanwhile(monkeypatch, action):
    check = _Execution.check
    monkeypatch.setattr(_Execution, "check", lambda *args, **kwargs: (check(*args, **kwargs), action()))


@on_gpus
def test_an_interrupt_leaves_all_state_at_one_step(device, monkeypatch):
    state, step = counters(device)
    meanwhile(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        step()
    assert [x.numpy()[0] for x in state] == [2, 2, 2]


@on_gpus
def test_a_copy_that_another_thread_takes_during_a_step_never_changes(device, monkeypatch):
    (state, step), seen = counters(device), []
    thread = threading.Thread(target=lambda: seen.extend([taken := state[0].copy(), taken.numpy()[0]]))
    meanwhile(monkeypatch, lambda: (thread.start(), thread.join(0.2)))
    step()
    thread.join()
    assert seen[0].numpy()[0] == seen[1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y, i: (x + y,), {(0, 0), (0, 1)}),
        (lambda x, y, i: (x.T + y,), {(0, 1)}),
        (lambda x, y, i: (x @ x + y,), {(0, 1)}),
        (lambda x, y, i: (x + 1, x + 2), {(0, 0), (1, 0)}),
        (lambda x, y, i: (td.stored(x + 1), x + 2), {(1, 0)}),
        (lambda x, y, i: (x + 1, y[i]), {(0, 0)}),
        (lambda x, y, i: (z := td.stored(x + 1), z[i]), set()),
    ],
)
def test_which_inputs_can_be_overwritten(function, expected):
    graph = td.jit(function).graph(*np.ones((2, 40, 40), np.float32), np.ones(3, np.int32))
    assert set(donations(compile_graph(graph, Cuda().target(td.float32)).steps, 0)) == expected


@on_gpus
def test_a_kernel_overwrites_two_states_that_it_reads_for_both(device, rng):
    a, b = rng.standard_normal((2, 1 << 19), np.float32)
    x, y = td.asarray(a), td.asarray(b)

    @td.jit(device=device)
    def step():
        total, difference = x + y, x - y
        x.assign(total), y.assign(difference)

    step()
    buffers = x.realize().buffer, y.realize().buffer
    step()
    assert step.stats.launches == 1 and x.realize().buffer is buffers[0] and y.realize().buffer is buffers[1]
    assert_close([x, y], [2 * a, 2 * b], 1e-6)


def test_calls_in_one_launch_do_not_overwrite_what_they_share():
    graph = td.jit(lambda x, y, z: (td.stored(x * y), td.stored(x * z))).graph(*np.ones((3, 1 << 19), np.float32))
    manifest, _ = generate(graph, Cuda(), td.float32)
    assert (len(manifest.launches), set(manifest.donations)) == (1, {(0, 1), (1, 2)})


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, i: td.grad(lambda x: td.sum(x[i] ** 3))(x), [True, False]),
        (lambda x, i: td.grad(lambda x: td.sum(x[i]))(x), [True]),
        (lambda x, i: td.grad(lambda x: td.sum(x[i.T[1:]] ** 3))(x), [True, False]),
        (lambda x, i: (first := td.stored(x[i][0]), (x * first.sum())[i]), [True, True]),
        (lambda x, i: (td.stored(x[i]), td.stored(x.T[i])), [True, True]),
    ],
)
def test_a_lookup_cannot_fail_after_one_of_the_same_indices_and_limit(function, expected):
    graph = td.jit(function).graph(np.ones((40, 30), np.float32), np.ones((5, 7), np.int32))
    calls = compile_graph(graph, Cuda().target(td.float32)).calls
    assert [call.may_fail for call in calls if call.kernel.indirect_indices] == expected


@on_gpus
def test_a_lookup_of_empty_rows_checks_nothing_for_a_later_one(device):
    @td.jit(device=device, dims={"x": {1: td.Dim("n", min=0, max=8)}})
    def twice(x, y, i):
        return (y + td.stored(td.sum(x[i], axis=1)).sum())[i]

    x, y = np.ones((40, 0), np.float32), np.ones((40, 3), np.float32)
    with pytest.raises(IndexRangeError):
        twice(x, y, np.array([1, 99]))
    assert_close(twice(x, y, np.array([1, 2])), y[:2], 0)
