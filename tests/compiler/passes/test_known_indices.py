"""Positions that depend on no input leave no kernel, no bounds check and no mask in memory."""

import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.compiler.pipeline import compile_graph


def launches(function, *arguments):
    return compile_graph(td.jit(function).graph(*arguments), Cuda().target(td.float32)).launches


def test_a_gather_by_positions_is_a_view(rng):
    def lookup(x):
        return x[td.arange(3)[:, None, None], td.arange(2000)[None, None, :]] + td.zeros((1, 5, 1))

    (launch,) = launches(lookup, x := rng.standard_normal((3, 2000), np.float32))
    assert not launch.may_fail
    np.testing.assert_array_equal(td.jit(lookup, device="opencl")(x), np.repeat(x[:, None], 5, 1))


@pytest.mark.parametrize("indices", [[1, 3, 5], [5, 3, 1], [2, 2, 2], [0, 1, 3], [-3, -2, -1], [[1, 2], [1, 2]], [4]])
def test_any_known_indices_give_the_same_elements(indices, rng):
    x = rng.standard_normal((2, 6, 3), np.float32)
    np.testing.assert_array_equal(td.jit(lambda x: x[:, td.asarray(indices)], device="opencl")(x), x[:, indices])


def test_a_known_index_out_of_range_is_still_an_error():
    with pytest.raises(td.TandemError, match="6"):
        td.jit(lambda x: td.take(x, td.arange(3) * 3), device="opencl")(np.ones(6, np.float32))


def test_a_mask_that_is_true_throughout_disappears():
    def masked(x):
        sequences = td.cumsum(td.arange(1, 3001) - td.arange(3000) != 1)
        return td.where(sequences[:, None] == sequences, x, 0) * 2

    (launch,) = launches(masked, np.zeros((3000, 3000), np.float32))
    assert len(launch.kernel.loads) == 1


@pytest.mark.parametrize(("most", "may_fail"), [(29, False), (30, True)])
def test_clamped_indices_cannot_fail(most, may_fail):
    x, indices = np.zeros((40, 30), np.float32), np.zeros((40, 7), np.int64)
    found = launches(lambda x, i: td.take_along_axis(x, td.clip(i, 0, most), axis=1), x, indices)
    assert any(launch.may_fail for launch in found) == may_fail


def test_a_small_lookup_is_checked_before_the_work_that_does_not_need_it():
    x, table, indices = np.zeros((512, 49, 49), np.float32), np.zeros(169, np.float32), np.zeros((49, 49), np.int64)
    found = launches(lambda x, table, i: td.softmax(x @ x + table[i], -1), x, table, indices)
    assert [launch.may_fail for launch in found] == [True, False, False]
