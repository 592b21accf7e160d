"""Cases that tensor compilers are known to get wrong."""

import numpy as np
import pytest

import tandem as td
from tandem.backends import get_backend
from tandem.errors import IndexRangeError, ProgramError
from tests.support import assert_close, run

pytestmark = [pytest.mark.kernels, pytest.mark.modes]

INT_MIN = -(2**31)


@pytest.mark.parametrize(("length", "total"), [(6, 21), (48, 1176)])
def test_sum_of_any_length(device, length, total):
    assert run(device, td.sum, np.arange(1, length + 1, dtype=np.float32)) == total


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_idle_lanes_do_not_join_a_maximum(device, dtype):
    assert run(device, td.max, -np.arange(1, 12, dtype=dtype)) == -1


def test_empty_tensors(device):
    sums, mean = run(device, lambda x: (td.sum(x, axis=1), td.mean(x)), np.zeros((1, 0), np.float32))
    assert sums.tolist() == [0]
    assert np.isnan(mean)


def test_extremes_of_no_narrow_integers(device):
    results = run(device, lambda x: (x.max(), x.min(), (x > 0).max(), (x > 0).min()), np.zeros(0, np.int8))
    assert results == [-128, 127, False, True]


def test_a_dynamic_size_of_zero(device):
    dims = {"x": {0: td.Dim("n", max=8)}}
    doubled, sums, mean = run(device, lambda x: (x * 2, x.sum(0), x.mean()), np.zeros((0, 3), np.float32), dims=dims)
    assert doubled.shape == (0, 3)
    assert sums.tolist() == [0, 0, 0]
    assert np.isnan(mean)


def test_integer_division(device):
    a, b = np.int32([1, -1, -7, INT_MIN, 5]), np.int32([2, 2, 3, -1, 0])
    quotients, remainders = run(device, lambda a, b: (a // b, a % b), a, b)
    assert quotients.tolist() == [0, -1, -3, INT_MIN, 0]
    assert remainders.tolist() == [1, 1, 2, 0, 0]


def test_narrow_floats_are_summed_in_float32(device):
    assert run(device, td.mean, np.float16([60000, 60000])) == 60000


def test_narrowing_happens_inside_a_fused_kernel(device):
    assert run(device, lambda x: x.astype(td.float16).astype(td.float32) + 1, np.float32([65536])) == np.inf


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_mask_constant_makes_no_nan(device, precision, rng):
    def attend(x, mask):
        return td.softmax(x @ x.mT + (1 - mask[:, None, :]) * -3.4028235e38) @ x

    x, mask = rng.standard_normal((3, 4, 8), np.float32), np.float32([[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]])
    result = run(device, attend, x, mask, dtype=precision)
    assert np.isfinite(result).all()
    weights = np.exp(x[0] @ x[0, :2].T)
    assert_close(result[0], weights / weights.sum(1, keepdims=True) @ x[0, :2], 3e-2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_huge_constant_keeps_its_value(device, precision):
    def function(x):
        masked = td.where(x > 0, x, -1e30) * 2
        return td.clip(x * 1000, None, 3.4028235e38), masked + masked.T

    clipped, doubled = run(device, function, np.float32([[1000, 1], [1, -1]]), dtype=precision)
    assert clipped[0, 0] == 1e6
    assert doubled[1, 1] == pytest.approx(-4e30, rel=1e-2)


def test_argmax_takes_the_first_of_ties_and_nan(device):
    assert run(device, td.argmax, np.float32([1, 4, 4, 2])) == 1
    assert run(device, td.argmax, np.float32([np.nan, 4.6])) == 0


def test_a_fully_masked_attention_row_is_zeros(device):
    attend = lambda x, mask: td.softmax(td.where(mask, x @ x.T, -np.inf)) @ x  # noqa: E731
    result = run(device, attend, np.float32([[1, 2], [3, 4]]), np.array([[False, False], [True, False]]))
    assert result.tolist() == [[0, 0], [1, 2]]


def test_the_untaken_arm_of_where_adds_no_nan_to_a_gradient(device):
    gradient = td.grad(lambda x: td.sum(td.where(x > 0, td.sqrt(x), x)))
    assert run(device, gradient, np.float32([-1, -4])).tolist() == [1, 1]


def test_a_gradient_through_while(device):
    square = td.value_and_grad(lambda x: td.while_loop(lambda x: x < 10, lambda x: x * x, x, max_steps=8))
    assert run(device, square, 1.5) == [25.62890625, 136.6875]


def test_repeated_indices_add_their_gradients(device):
    assert run(device, td.grad(lambda x: td.sum(x[[0, 0, 2]])), np.ones(3, np.float32)).tolist() == [2, 0, 1]


def test_an_update_in_place_reads_the_old_values(device):
    def shift(x):
        x[1:] = x[:-1]
        return x

    given = np.int32([1, 2, 3, 4])
    assert run(device, shift, given).tolist() == [1, 1, 2, 3]
    assert given.tolist() == [1, 2, 3, 4]
    assert shift(td.asarray(given, device=device)).tolist() == [1, 1, 2, 3]


def test_dropout_draws_new_masks_that_every_device_agrees_on(device):
    def masks(device):
        td.random.seed(7)
        step = td.jit(td.nn.Dropout(), device=device)
        return [tuple(step(np.ones(67, np.float32)).tolist()) for _ in range(4)]

    assert len(set(masks(device))) == 4
    assert masks(device) == masks("numpy")


def test_a_write_out_of_range_is_an_error_and_changes_nothing(device):
    table = td.asarray(np.zeros((5, 2), np.float32), device=device)
    write = td.jit(lambda rows: table.__setitem__(rows, 1), device=device)
    with pytest.raises(IndexRangeError, match=r"index 5 is out of range for an axis of size 5 .*test_edge_cases.py"):
        write(np.array([1, 5]))
    write(np.array([0, -1]))
    assert table[:, 0].tolist() == [1, 0, 0, 0, 1]


def test_an_index_out_of_range_is_an_error_and_harms_nothing(device):
    table = np.arange(30522 * 2, dtype=np.float32).reshape(-1, 2)
    look_up = td.jit(lambda table, ids: table[ids], device=device)
    for stray in (40000, -30523):
        with pytest.raises(IndexRangeError, match=f"index {stray} is out of range for an axis of size 30522"):
            look_up(table, np.array([3, stray]))
    assert look_up(table, np.array([3, -1])).tolist() == [[6, 7], [61042, 61043]]


def test_a_shifted_copy_reads_the_old_values(device):
    assert run(device, lambda x: td.concat([x[:1], x[:-1]]), np.int32([1, 2, 3, 4])).tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize("device", ["opencl", "cuda"], indirect=True)
@pytest.mark.full
def test_offsets_past_32_bits(device):
    if device == "opencl" and get_backend(device).dialect.is_cpu:
        pytest.skip("a buffer of 2 GiB needs a GPU")
    x = np.zeros((16385, 131072), np.uint8)
    x[16384, :3] = 1, 2, 3
    assert run(device, lambda x, rows: x[rows, :3] + x[-1, :3], x, np.array([16384])).tolist() == [[2, 4, 6]]


def test_one_compilation_serves_every_batch(device, rng):
    f = td.jit(lambda x, w: td.sum(td.tanh(x @ w), axis=1), device=device, dims={"x": {0: td.Dim("n", max=64)}})
    w = rng.standard_normal((5, 7), np.float32)
    for batch in (1, 2, 3, 7, 33):
        x = rng.standard_normal((batch, 5), np.float32)
        assert_close(f(x, w), np.tanh(x.astype(np.float64) @ w).sum(1), 1e-4)
    assert f.stats.compiles == 1


def test_a_python_branch_on_a_traced_value_names_the_cure():
    with pytest.raises(ProgramError, match=r"td\.cond"):
        run("numpy", lambda x: x if x.sum() > 0 else -x, np.ones(3))


def test_inputs_as_users_have_them(device):
    clean = np.arange(12, dtype=np.float32).reshape(3, 4)
    read_only = clean.copy()
    read_only.flags.writeable = False
    forms = [np.asfortranarray(clean), np.repeat(clean, 2, 1)[:, ::2], clean[::-1].copy()[::-1], read_only]
    forms += [clean.astype(np.float64), clean.astype(">f4"), clean.tolist(), td.asarray(clean, device="numpy")]
    f = td.jit(lambda x: x @ x.T + 1, device=device)
    for form in forms:
        np.testing.assert_array_equal(f(form), clean @ clean.T + 1)
