"""What `tandem verify` takes for agreement."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tandem.tools.verify import relative_error
from tests.support import onnx_model


def test_nan_on_both_sides_is_reported(tandem):
    onnx.save(onnx_model([helper.make_node("Sqrt", ["x"], ["y"])], {"x": ("f4", [3])}, ["y"]), "root.onnx")
    np.save("some.npy", np.float32([4, -1, 9]))
    np.save("all.npy", np.float32([-4, -1, -9]))
    assert "'y' is NaN on both in 1 of its 3 elements" in tandem("verify root.onnx --device sim --input some.npy")
    assert "'y' has no number to compare" in tandem("verify root.onnx --device sim --input all.npy", fails=True)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_an_error_is_relative_at_any_scale(scale):
    assert relative_error(np.array([3.0, 5.0]) * scale, np.array([3.0, 4.0]) * scale) == pytest.approx(0.2)
