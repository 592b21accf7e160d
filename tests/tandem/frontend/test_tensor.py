"""Lazy tensors, outside `td.jit`."""

import numpy as np
import pytest

import tandem as td
from tandem.runtime import runner


@pytest.mark.parametrize("device", ["numpy", "opencl"], indirect=True)
def test_pending_work_takes_each_array_once(device, monkeypatch, rng):
    a, b = rng.standard_normal((2, (1 << 19) + 7), np.float32)
    x, y = td.asarray(a, device=device), td.asarray(b)
    counts, call = [], runner.call
    monkeypatch.setattr(runner, "call", lambda f, inputs, **k: counts.append(len(inputs)) or call(f, inputs, **k))
    np.testing.assert_allclose(x * x + y * x.copy() - y, a * a + b * a - b, atol=1e-5)
    assert counts == [2]
