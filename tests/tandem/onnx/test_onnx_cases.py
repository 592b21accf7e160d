"""The standard's own node tests, through `tandem.onnx.Backend`."""

import numpy as np
import pytest
from onnx import helper

from benchmarks.onnx_cases import TARGETS, cases, outcome
from tandem.onnx import Backend
from tests.support import assert_close


def test_a_sample_passes_or_is_refused():
    assert {outcome(name, "numpy")[0] for name in sorted(cases())[::11]} == {"passed", "refused"}


@pytest.mark.full
@pytest.mark.parametrize("device", ["numpy", "opencl", "cuda", "sim"], indirect=True)
def test_most_pass_and_none_is_wrong(device):
    kinds = {name: outcome(name, device)[0] for name in cases()}
    assert [name for name, kind in kinds.items() if kind == "wrong"] == []
    assert [*kinds.values()].count("passed") >= TARGETS.get(device, 0.8) * len(kinds)


@pytest.mark.parametrize("device", ["sim", "opencl"], indirect=True)
def test_a_product_keeps_small_terms_beside_large_ones(device, rng):
    a, b = rng.random((5, 37), np.float32), rng.random((37, 19), np.float32)
    a[:, ::7], b[::7] = 0, 1000
    (product,) = Backend.run_node(helper.make_node("MatMul", ["a", "b"], ["y"]), [a, b], device)
    assert_close(product, a.astype(np.float64) @ b, 1e-5)
