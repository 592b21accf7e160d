"""Branches, loops and functions: what runs, what they assign, and what they refuse."""

import numpy as np
import pytest

import tandem as td
from tandem.errors import IndexRangeError, ProgramError, RunError
from tests.support import assert_close, run

N = td.Dim("n", max=50)

pytestmark = pytest.mark.modes


def test_only_the_taken_arm_runs(device):
    seen = []
    note, table = td.Receiver(lambda x: seen.append(int(x))), np.float32([1, 2, 3])

    def arm(number):
        return lambda i: (note(td.asarray(number)), td.take(table, i))[1]

    choose = td.jit(lambda which, i: td.match(which, [arm(0), lambda i: 7.0, arm(2)], i), device=device)
    assert [choose(*np.array(pair)).item() for pair in [(2, 1), (1, 99), (0, 2), (2, 0)]] == [2, 7, 3, 1]
    assert (seen, choose.stats.compiles) == ([2, 0, 2], 1)
    for stray in (-1, 3):
        with pytest.raises(RunError, match="match has arms 0 to 2"):
            choose(np.int64(stray), np.int64(0))


def test_comparisons_of_sizes_are_made_as_the_program_runs(device):
    def questions(x):
        n = x.shape[0]
        return td.cond(n == 0, lambda: -1.0, x.mean), td.stack([n % 2 != 0, n > 2, x[x > 0].size == n - 1])

    f = td.jit(questions, device=device, dims={"x": {0: N}})
    answers = [[y.tolist() for y in f(np.arange(n, dtype=np.float32))] for n in (0, 3)]
    assert answers == [[-1, [False] * 3], [1, [True] * 3]]
    with pytest.raises(ProgramError, match=r"whether n == 1 depends on a dynamic size; use td\.cond"):
        run(device, lambda x: -x if x.shape[0] == 1 else x, np.ones(1), dims={"x": {0: N}})


def test_a_loop_of_no_steps(device):
    total = td.grad(lambda w, x: td.scan(lambda s, row: (s * row.sum(), s), w, x, reverse=True)[0])
    assert run(device, total, 2.0, np.zeros((0, 3), np.float32)) == 1


def test_a_number_in_a_state_takes_the_type_that_the_body_gives():
    x = np.float64([0.1, 0.2])
    assert run("numpy", lambda x: td.scan(lambda s, y: (s + y, s), 0.0, x), x)[1].tolist() == [0, 0.1]
    assert run("numpy", lambda x: td.while_loop(lambda s: s < 0.15, lambda s: s + x[0], 0), x) == 0.2


def test_the_chip_spends_no_cycles_on_the_other_arm(rng):
    network = td.nn.Sequential(*(td.nn.Linear(64, 64) for _ in range(8)))
    f = td.jit(lambda go, x: td.cond(go, network, lambda x: x, x), device="sim")
    cycles = [(f(np.bool_(go), rng.standard_normal((64, 64), np.float32)), f.stats.cycles)[1] for go in (False, True)]
    assert 5 * cycles[0] < cycles[1]
    assert (f.stats.launches, f.stats.macs) == (1, None)


def test_arms_and_bodies_assign_to_outer_tensors(device):
    total, visits = td.asarray(np.zeros(3, np.float32)), td.asarray(np.zeros(4, np.int32))

    @td.jit(device=device)
    def tally(x):
        def body(i, state):
            td.cond(x[i, 0] > 0, lambda: total.assign(total + x[i]).sum(), lambda: 0.0)
            visits[i] += 1

        td.for_loop(4, body, None)

    x = np.float32([[1, 2, 3], [-1, 9, 9], [2, 0, 1], [0, 9, 9]])
    tally(x), tally(x)
    assert (total.tolist(), visits.tolist()) == ([6, 4, 8], [2, 2, 2, 2])


def test_a_loop_of_unknown_length(device):
    def collatz(n):
        def step(state):
            return td.where(state[0] % 2 == 0, state[0] // 2, 3 * state[0] + 1), state[1] + 1

        return td.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

    steps = td.jit(collatz, device=device)
    assert [steps(np.int64(n)).item() for n in (1, 6, 27)] == [0, 8, 111]


def test_counts_from_sizes_and_from_tensors(device):
    def sums(x, count):
        add = lambda i, total: total + x[i] * i  # noqa: E731
        return td.for_loop(x.shape[0], add, 0.0), td.for_loop(count, add, 0.0), td.for_loop(count, add, 0.0, 9)

    f = td.jit(sums, device=device, dims={"x": {0: N}})
    for n, count in [(0, 0), (1, -2), (5, 3), (40, 9)]:
        expected = [sum(i * i for i in range(end)) for end in (n, count, count)]
        assert [x.item() for x in f(np.arange(n, dtype=np.float32), np.int32(count))] == expected
    with pytest.raises(RunError, match="over its max_steps of 9"):
        f(np.ones(20, np.float32), np.int32(10))


def test_exceeding_max_steps_is_an_error_that_names_the_line(device):
    f = td.jit(td.grad(lambda x: td.while_loop(lambda x: x < 10, lambda x: x * x, x, max_steps=3)), device=device)
    with pytest.raises(RunError, match=r"has not ended after its max_steps of 3.*test_control_flow.py, line \d+"):
        f(1.1)
    assert (f(1.5).item(), f(11.0).item()) == (136.6875, 1)


def test_an_error_ends_a_loop_that_has_no_other_end(device):
    table = np.arange(5)
    f = td.jit(lambda i: td.while_loop(lambda i: td.take(table, i) >= 0, lambda i: i + 1, i), device=device)
    with pytest.raises(IndexRangeError, match="index 5"):
        f(np.int64(0))


def test_a_loop_that_swaps_its_state(device):
    swap = lambda a, b: td.for_loop(3, lambda i, s: (s[1], s[0].T), (a, b))  # noqa: E731
    a, b = np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    np.testing.assert_array_equal(run(device, swap, a, b), [b.T, a])


def test_two_loops_from_one_state(device):
    def both(x):
        start = x + 1
        return td.for_loop(2, lambda i, y: y * 2, start) + td.for_loop(2, lambda i, y: y * 3, start)

    assert run(device, both, np.float32([0, 1])).tolist() == [13, 26]


def test_a_growing_slice_inside_a_loop(device, rng):
    def running_softmax_peak(x):
        return td.scan(lambda i, _: (i + 1, td.softmax(x[: i + 1]).max()), 0, x)[1]

    x = rng.standard_normal(21, np.float32)
    expected = [np.exp(x[: i + 1]).max() / np.exp(x[: i + 1]).sum() for i in range(21)]
    assert_close(run(device, running_softmax_peak, x, dims={"x": {0: N}}), expected, 1e-5)


def test_work_on_the_chip_follows_a_measured_length():
    f = td.jit(lambda x, end: td.exp(x[:end]).sum(), device="sim")
    cycles = [(f(np.zeros(50_000, np.float32), np.int32(end)), f.stats.cycles)[1] for end in (500, 50_000)]
    assert 10 * cycles[0] < cycles[1]


def test_a_function_is_traced_once(device):
    traces = []

    @td.function
    def block(x, w):
        traces.append(x.shape)
        return td.tanh(x * w)

    def chain(x, w):
        for _ in range(5):
            x = block(x, w)
        return x.sum()

    plain = td.grad(lambda x, w: td.tanh(td.tanh(td.tanh(td.tanh(td.tanh(x * w) * w) * w) * w) * w).sum(), 1)
    x = np.float32([0.5, -1, 2])
    assert_close(run(device, td.grad(chain, 1), x, 1.2), run("numpy", plain, x, 1.2), 1e-5)
    assert len(traces) == 1


def test_a_second_derivative_through_nested_flow(device):
    def power(x):
        double = lambda y: td.for_loop(2, lambda i, y: y * x, y)  # noqa: E731
        return td.while_loop(lambda y: y < 20, lambda y: td.cond(y > 0, double, lambda y: y, y), x, max_steps=4)

    assert run(device, td.grad(td.grad(power)), 2.0) == 5 * 4 * 2**3


def test_dropout_inside_a_loop_has_the_same_masks_in_its_gradient(device):
    def dropped(x):
        return td.for_loop(3, lambda i, x: td.nn.functional.dropout(x, 0.25), x)

    gradient, y = run(device, td.grad(lambda x: ((y := dropped(x)).sum(), y), has_aux=True), np.ones(999, np.float32))
    assert_close(gradient, y, 1e-6)
    assert (y > 0).mean() == pytest.approx(0.75**3, abs=0.05)


def test_flow_works_outside_jit():
    x = td.asarray([1.0, 2.0], device="numpy")
    assert td.cond(x.sum() > 2, lambda: x * 2, lambda: x).tolist() == [2, 4]
    assert td.scan(lambda total, y: (total + y, total), 0.0, x)[1].tolist() == [0, 1]


def leak(x):
    kept = []
    td.for_loop(2, lambda i, y: kept.append(y) or y, x)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: td.cond(x > 0, lambda: x, lambda: x), "a condition must be one element"),
        (lambda x: td.cond(x[0] > 0, lambda: x, lambda: x[1:]), r"same shapes, not \[2\] and \[3\]"),
        (lambda x: td.for_loop(2, lambda i, y: y[1:], x), "must keep its shape and its type"),
        (lambda x: td.for_loop(2, lambda i, y: (y, y), x), "must return it"),
        (lambda x: td.for_loop(x[0], lambda i, y: y, x), "must be an integer"),
        (td.grad(lambda x: td.while_loop(lambda y: y[0] < 9, lambda y: y * 2, x).sum()), "give the loop max_steps"),
        (lambda x: td.cond(x[0] > 0, lambda: (x, "yes"), lambda: (x, "no")), "only tensors can differ"),
        (leak, "kept from the trace of"),
    ],
)
def test_mistakes_name_their_cause_and_their_line(function, message):
    with pytest.raises(ProgramError, match=rf"{message}.*\.py, line \d+\)$"):
        run("numpy", function, np.ones(3, np.float32))


def test_a_parameter_stays_itself_as_an_argument():
    weight, x = td.nn.Parameter(np.float32([1, 2])), np.float32([3, 4])
    slope = td.function(td.grad(lambda _: (weight * x).sum()))
    td.cond(True, lambda p: p.__isub__(slope(p)).sum(), lambda p: 0.0, weight)
    assert weight.tolist() == [-2, -2]


def test_a_loop_in_a_custom_gradient_in_a_loop(device):
    @td.custom_gradient
    def same(x):
        return x

    same.gradient(lambda cotangent, y, x: td.for_loop(4, lambda i, total: total + cotangent * i, td.zeros_like(x)))
    total = td.grad(lambda w: td.for_loop(4, lambda i, total: total + same(w[: i + 1]).sum(), 0.0))
    assert run(device, total, np.ones(4, np.float32)).tolist() == [24, 18, 12, 6]


def test_a_constant_index_in_an_arm_that_is_not_taken(device):
    assert run(device, lambda go: td.cond(go, lambda: td.take(np.arange(3), 7), lambda: 1), np.False_) == 1


def test_a_tensor_that_is_assigned_to_cannot_have_two_names():
    x = td.asarray(np.zeros(2))
    with pytest.raises(ProgramError, match="reaches it twice"):
        td.jit(lambda same: (x.assign(x + 1), same), device="numpy")(x)


def test_updates_in_a_loop_are_in_place():
    """Of a table of 1 MiB, the chip writes one copy and then a row each step."""

    def fill(table):
        return td.for_loop(50, lambda i, table: td.updated(td.updated(table, i, 1), i * i % 7 + [0, 9], 2), table)

    f = td.jit(fill, device="sim")
    f(np.zeros((4096, 64), np.float32))
    assert f.stats.dram_write_bytes < 1.1 * 2**20
