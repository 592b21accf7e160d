"""The fixed-point forms against exact arithmetic. tests/tandem/tflite compares whole operators with LiteRT's."""

import numpy as np
import pytest

from tandem.compiler.composites.quantized_arithmetic import ClampedEncoding, rounded_product, rounded_quotient
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.graph import apply, compute_node
from tandem.compiler.ir.primitives import Constant


@pytest.mark.parametrize("divisor", [1, 2, 6, 49, 125, 1000, 65_535, 1 << 20])
def test_a_quotient_is_exact_on_both_sides_of_every_tie(divisor):
    sums = (np.arange(-255, 255)[:, None] * divisor + divisor // 2 + np.arange(-1, 2)).ravel()
    actual = compute_node(rounded_quotient(apply(Constant(sums.astype(np.int32))), divisor), {}, int)
    np.testing.assert_array_equal(actual, np.sign(sums) * ((2 * np.abs(sums) + divisor) // (2 * divisor)))


@pytest.mark.parametrize("factor", [0.5, 2**-7, 1 / 3, 0.0012345, 1.234567e-7, 3.3])
def test_a_product_is_that_of_float64_on_both_sides_of_every_step(factor):
    sums = (np.round((np.arange(-130, 130)[:, None] + 0.5) / factor) + np.arange(-2, 3)).ravel().astype(np.int32)
    codes = rounded_product(apply(Constant(sums)), factor, ClampedEncoding(1, 5, dtypes.int8), (sums.min(), sums.max()))
    expected = np.sign(sums) * np.floor(np.abs(sums * factor) + 0.5) + 5
    np.testing.assert_array_equal(compute_node(codes, {}, int), expected.clip(-128, 127))
