from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tandem as td
from tandem.errors import ConfigError, DeviceError, InputError, ProgramError
from tests.support import assert_close

N = td.Dim("n", min=1, max=8)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_arguments_and_results_may_be_nested(device):
    @td.jit(device=device)
    def f(parameters, x, scale=2.0):
        return {"y": [x @ parameters["w"] * scale + parameters["b"][0]], "same": x, "note": "text"}

    result = f({"w": X.T, "b": (X[0, :2],)}, X, scale=3.0)
    np.testing.assert_array_equal(result["y"][0], X @ X.T * 3 + X[0, :2])
    np.testing.assert_array_equal(result["same"], X)
    assert result["note"] == "text"


def test_floats_are_inputs_and_integers_are_constants():
    f = td.jit(lambda x, scale, axis: td.sum(x * scale, axis), device="numpy")
    assert [f(X, scale, 0).tolist() for scale in (1.0, 2.0)] == [[3, 5, 7], [6, 10, 14]]
    assert f.stats.compiles == 1
    assert f(X, 1.0, 1).tolist() == [3, 12]
    assert f.stats.compiles == 2


def test_results_stay_on_the_device_and_outlive_later_calls(device):
    step = td.jit(lambda x: (x @ x.T @ x) * 0 + x + 1, device=device)
    states = [td.asarray(X, device=device)]
    for _ in range(6):
        states.append(step(states[-1]))
        step(states[0])
    assert states[-1].device == device
    assert [state.tolist() for state in states] == [(X + i).tolist() for i in range(7)]


def test_a_loop_sees_each_new_input(device, rng):
    f = td.jit(lambda x: td.softmax(x @ x.T) @ x, device=device, dims={"x": {0: N}})
    for rows in [3, 3, 3, 8, 3, 8, 8, 3]:
        x = rng.standard_normal((rows, 5), np.float32)
        weights = np.exp(x.astype(np.float64) @ x.T)
        assert_close(f(x), weights / weights.sum(1, keepdims=True) @ x, 1e-3)


def test_threads_may_share_a_function(device):
    f = td.jit(lambda x: td.sum(x @ x.T), device=device)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: f(X + i).item(), range(24))) == [((X + i) @ (X + i).T).sum() for i in range(24)]


def test_tensors_work_outside_jit(device):
    x = td.asarray(X, device=device)
    y = td.tanh(x @ X.T / 50)
    assert y.device == device
    assert_close(y, np.tanh(X @ X.T / 50), 1e-5)
    assert td.jit(lambda z: z + x.sum(), device=device)(1.0).item() == 16


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((9, 3), (9,)), "'x' has n = 9, outside the compiled range 1:8"),
        (((2, 3), (3,)), "n is 2 in input 'x' but 3 in input 'y'"),
        (((2, 3), ()), "argument 'y' has shape"),
    ],
)
def test_sizes_are_checked(shapes, message):
    f = td.jit(lambda x, y: x.T * y, device="numpy", dims={"x": {0: N}, "y": {0: N}})
    with pytest.raises(InputError, match=message):
        f(*map(np.ones, shapes))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x, "inner sizes must be equal"),
        (lambda x: x + X, "must always be equal"),
        (lambda x: x.reshape(-1, 2), "cannot reshape"),
        (lambda x: x + td.pad(x, [(1, 0), (0, 0)]), "do not broadcast"),
        (lambda x: x.reshape(3 * x.shape[0] + 1), "cannot reshape"),
        (lambda x: x.sum(2), "axis 2 is out of range"),
        (lambda x: x[:, 3], "index 3 is out of range"),
        (lambda x: x * len(x), "n is not known until the program runs"),
        (lambda x: td.zeros(td.Dim("m", max=3)), "'m' is not an axis of any argument"),
    ],
)
def test_a_wrong_program_says_why(function, message):
    with pytest.raises(ProgramError, match=message):
        td.jit(function, device="numpy", dims={"x": {0: N}})(X)


def test_wrong_options_say_why():
    with pytest.raises(DeviceError, match="no device 'tpu'"):
        td.jit(td.exp, device="tpu")(X)
    with pytest.raises(DeviceError, match="opencl:40 is absent"):
        td.jit(td.exp, device="opencl:40")(X)
    with pytest.raises(ConfigError, match="not a precision"):
        td.jit(td.exp, dtype="int8")
    with pytest.raises(InputError, match=r"dims names 'x\.idz', but the tensors are \['x\.ids'\]"):
        td.jit(lambda x: x["ids"], dims={"x.idz": {0: N}})({"ids": X})
    with pytest.raises(ProgramError, match="dims names 'y'"):
        td.jit(td.exp, dims={"y": {0: N}})


def test_the_environment_sets_the_default_device(monkeypatch):
    monkeypatch.setenv("TANDEM_DEVICE", "sim")
    assert td.jit(td.exp)(X).device == "sim"


@pytest.mark.parametrize("scale", [lambda n: n**0.5, lambda n: 1 / n, lambda n: 0.5 * n])
def test_real_arithmetic_on_a_size_names_its_cure(scale):
    with pytest.raises(ProgramError, match=r"td\.asarray"):
        td.jit(lambda x: x * scale(x.shape[0]), device="numpy", dims={"x": {0: N}})(X)


@pytest.mark.parametrize("device", ["numpy", pytest.param("opencl", marks=pytest.mark.full)])
def test_a_chain_of_20000_operations_and_its_gradient(device):
    def chain(x):
        for _ in range(10_000):
            x = 1 - x * 1.0001
        return x

    assert td.jit(td.grad(chain), device=device)(np.float64(0.25)).item() == pytest.approx(1.0001**10_000)
