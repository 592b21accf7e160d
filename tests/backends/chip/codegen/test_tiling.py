"""Pointwise and reduction kernels with several outputs on the chip."""

import numpy as np
import pytest

import tandem as td
from tests.backends.chip.codegen.chips import kinds
from tests.support import relative_l2


@pytest.mark.parametrize("length", [100, 20_000])
def test_a_reduction_kernel_stores_its_intermediates_too(length, rng):
    def function(xp, x):
        centred = x - xp.mean(x, 1, keepdims=True)
        return centred, (power := xp.sum(centred * centred, 1, keepdims=True)), centred / power

    x, f = rng.standard_normal((9, length), np.float32), td.jit(lambda x: function(td, x), device="sim", profile=True)
    for actual, expected in zip(f(x), function(np, x.astype(float)), strict=True):
        assert relative_l2(actual, expected) < 1e-5
    assert len(kinds(f)) <= 2


def test_nothing_fuses_with_what_a_user_has_stored():
    (f := td.jit(lambda x: td.stored(td.exp(x)) * 2, device="sim", profile=True))(np.ones(9, np.float32))
    assert kinds(f) == ["map", "map"]
