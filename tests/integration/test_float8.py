"""8-bit floats: casts, products, and the precision that scales them."""

import numpy as np
import pytest
import torch

import tandem as td
from tests.support import assert_close, relative_l2, run

pytestmark = pytest.mark.kernels
each_type = pytest.mark.parametrize("dtype", [td.float8_e4m3fn, td.float8_e5m2], ids=str)


@each_type
def test_casts_round_to_nearest_even_and_saturate(device, dtype):
    every, theirs = np.arange(256, dtype=np.uint8).view(dtype), getattr(torch, dtype.name)
    values = torch.arange(256, dtype=torch.uint8).view(theirs).float()
    np.testing.assert_array_equal(run(device, lambda x: x.astype(td.float32), every), values)
    finite = values[values.isfinite()].sort().values
    ties = (finite[1:] + finite[:-1]) / 2
    x = torch.cat([values, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), finite * 3.3, finite / 1e9, finite * 1e30])
    expected = x.clamp(finite[0], finite[-1]).to(theirs).float()
    np.testing.assert_array_equal(run(device, lambda x: x.astype(dtype), x.numpy()).astype(np.float32), expected)


@each_type
def test_products_in_every_layout(device, dtype, rng):
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(2, 70, 133), (133, 45)])
    exact = a.astype(np.float64) @ b.astype(np.float64)

    def products(a, b, turned_a, turned_b):
        return [td.matmul(x, y, dtype=td.float32) for x in (a, turned_a.mT) for y in (b, turned_b.T)]

    for result in run(device, products, a, b, a.mT.copy(), b.T.copy()):
        assert_close(result, exact, 1e-3)


def test_the_precision_scales_each_row_and_column(device, rng):
    rows, columns = 10.0 ** rng.integers(-6, 6, (3, 33, 1)), 10.0 ** rng.integers(-6, 6, 50)
    x, w = (
        (rng.standard_normal((3, 33, 96)) * rows).astype("f4"),
        (rng.standard_normal((96, 50)) * columns).astype("f4"),
    )
    for result in run(device, lambda x, given: (x @ w, x @ given), x, w, dtype="fp8"):
        assert 1e-2 < relative_l2(result / rows / columns, x.astype(np.float64) @ w / rows / columns) < 5e-2


@each_type
def test_a_checkpoint_keeps_them(dtype, tmp_path):
    td.save_checkpoint(tmp_path / "c", x=(x := np.float32([[1.5, -3]]).astype(dtype)))
    np.testing.assert_array_equal(td.load_checkpoint(tmp_path / "c")["x"], x, strict=True)


def test_the_other_format_is_a_precision_too(device, rng):
    x, w = rng.standard_normal((2, 40, 40), np.float32)
    errors = [relative_l2(run(device, lambda x: x @ w, x, dtype=kind), x @ w) for kind in ("fp8", td.float8_e5m2)]
    assert errors[0] < errors[1] < 0.12
