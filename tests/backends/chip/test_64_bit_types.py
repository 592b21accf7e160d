"""int64 and float64 on the chip, which holds both in 32 bits: the right answer, or an error."""

import numpy as np
import pytest

import tandem as td
from tandem.backends.chip.runtime import build_binary
from tandem.backends.protocol import Options
from tandem.errors import CompileError, InputError, RunError
from tests.support import run

TIMES = np.array([1_700_000_000, 1_700_000_007, 1_700_000_060, 1_700_000_061])
OVERFLOWS = {
    "sum": lambda t: t.sum() // 4,
    "product": lambda t: t * 1000,
    "difference": lambda t: -t - t,
    "shift": lambda t: t << 1,
    "running sum": lambda t: td.cumsum(t),
    "matmul": lambda t: t @ t,
    "scatter": lambda t: td.updated(td.zeros(2, td.int64), t % 2, t, add=True),
    "cast": lambda t: (t.astype(td.float32) * 2).astype(td.int64) & 255,
    "comparison": lambda t: t + t > 0,
    "loop": lambda t: td.for_loop(3, lambda i, total: total + t[i], td.zeros((), td.int64)),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_int64_is_right_while_it_fits_and_then_an_error(name):
    function, small = td.jit(OVERFLOWS[name], device="sim"), TIMES - TIMES[0] + 9
    np.testing.assert_array_equal(function(small), run("numpy", OVERFLOWS[name], small), strict=True)
    with pytest.raises(RunError, match="does not fit the 32 bits"):
        function(TIMES)


SAFE = {
    "a hash's low bits": lambda t, pixels: (t * 1103515245 + 12345) & 0x7FFFFFFF,
    "wide constants in a hash": lambda t, pixels: (t * 2654435761 & 0xFFFFFFFF) & 0xFFFF,
    "a cast that wraps": lambda t, pixels: (t * t).astype(td.int32),
    "a remainder": lambda t, pixels: t % 86400 * 1000,
    "a sum of bytes": lambda t, pixels: pixels.sum(),
    "positions": lambda t, pixels: td.arange(pixels.size) * 3 // 2 - td.argmax(pixels),
}


@pytest.mark.parametrize("name", SAFE)
def test_what_cannot_go_wrong_is_not_checked(name):
    given = TIMES, np.full((224, 224), 230, np.uint8)
    np.testing.assert_array_equal(run("sim", SAFE[name], *given), run("numpy", SAFE[name], *given), strict=True)
    assert not build_binary(td.jit(SAFE[name]).graph(*given), Options()).requests


def test_only_the_arm_that_is_taken_is_checked():
    function = td.jit(lambda t, limit: td.where(t < limit, t * 1000 + 1, 0), device="sim")
    assert function(np.array([7, *TIMES]), np.array(1000)).tolist() == [7001, 0, 0, 0, 0]
    with pytest.raises(RunError, match="32 bits"):
        function(np.array([7, *TIMES]), TIMES[1])


def test_a_receiver_never_sees_a_wrapped_number():
    seen = []
    report = td.Receiver(seen.append)
    with pytest.raises(RunError, match="32 bits"):
        td.jit(lambda t: report(t.sum()), device="sim")(TIMES)
    assert not seen


def test_a_size_that_may_leave_32_bits_is_refused():
    with pytest.raises(CompileError, match="narrow the ranges"):
        run("sim", lambda x: td.asarray(x.shape[0] * 10**7), np.ones(3, "f"), dims={"x": {0: td.Dim("n", max=1000)}})


@pytest.mark.parametrize("value", [1e300, 1e-50, 1e-40, 1_700_000_007.0])
def test_a_float64_that_float32_would_lose(value):
    x = np.array([0.1, value])
    with pytest.raises(InputError, match="give a dtype"):
        run("sim", td.negative, x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run("sim", lambda x: x[::-1].astype(td.float32), x), np.float32(x[::-1]))
        np.testing.assert_array_equal(run("sim", td.negative, x, dtype="fp32"), -x.astype(np.float32))


def test_float64_values_that_float32_can_stand_for():
    x = np.array([0.1, 0, -np.inf, np.nan, 2.0**100, 16_777_216.5])
    np.testing.assert_array_equal(run("sim", td.negative, x), -np.float64(np.float32(x)), strict=True)


def test_masks_and_tails_in_constants_are_rounded():
    assert run("sim", lambda x: td.exp(x + np.array([-1e30, 1e-50])), np.zeros(2)).tolist() == [0, 1]


def test_a_float64_that_becomes_an_integer():
    function = td.jit(lambda days: (days * 86400 + 61).astype(td.int64), device="sim")
    assert function(np.array([3.0])).tolist() == [259_261]
    with pytest.raises(RunError, match="give a dtype"):
        function(np.array([19_700.0]))


def test_an_offset_that_float32_would_move_is_refused():
    with pytest.raises(CompileError, match=r"1700000001\.0 does not fit"):
        run("sim", lambda t: t - 1_700_000_001.0, np.array([1.7e9]))


def test_integers_that_become_float64():
    def steps(t):
        return t.astype(td.float64)[1:] - t.astype(td.float64)[:-1]

    assert run("sim", steps, TIMES % 1000).tolist() == [7, 53, 1]
    with pytest.raises(RunError, match="give a dtype"):
        run("sim", steps, TIMES)
