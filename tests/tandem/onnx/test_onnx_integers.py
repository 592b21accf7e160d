"""ONNX's operators on integers that float32 cannot hold, against Python's integers, and the edges of Slice."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tandem as td
from tandem.onnx import Backend
from tandem.support.variants import LIMIT, RecompileWarning
from tests.support import onnx_model

WIDE = pytest.mark.parametrize("device", ["numpy", "opencl", "cuda"], indirect=True)
ALL = pytest.mark.parametrize("device", ["numpy", "opencl", "cuda", "sim"], indirect=True)


def run(device, operator, inputs, constants=None, **attributes):
    node = helper.make_node(operator, [*inputs, *(constants or {})], ["y"], **attributes)
    model = onnx_model([node], {name: (x.dtype, x.shape) for name, x in inputs.items()}, ["y"], constants)
    return Backend.prepare(model, device).run(inputs)[0].tolist()


@ALL
@pytest.mark.parametrize("kind", [np.float32, np.int64])
def test_a_power_of_integers_is_exact(kind, device):
    bases, exponents = np.int32([4097, -1289, 7, -3, 46339, 0, -1]), np.array([2, 3, 11, 19, 2, 0, 5], kind)
    expected = [int(x) ** int(y) for x, y in zip(bases, exponents, strict=True)]
    assert run(device, "Pow", {"x": bases, "e": exponents}) == expected
    assert run(device, "Pow", {"x": bases}, {"e": np.array([2], kind)}) == [int(x) ** 2 for x in bases]


@WIDE
def test_powers_of_mixed_types(device):
    bases, exponents = np.int64([3, 10**14 + 3, 2, -1]), np.float32([39, 0.5, -1, -3])
    assert run(device, "Pow", {"x": bases, "e": exponents}) == [3**39, 10**7, 0, -1]
    assert run(device, "Pow", {"x": np.float32([-1, -1]), "e": np.int64([2**24 + 1, 2**24 + 2])}) == [-1, 1]
    assert run(device, "Pow", {"x": np.float16([-1])}, {"e": np.int32([2049])}) == [-1]


@pytest.mark.parametrize(
    ("device", "kind"), [("opencl", np.int64), ("cuda", np.int64), ("sim", np.int32)], indirect=["device"]
)
def test_a_mean_of_integers_is_exact_even_where_their_sum_overflows(kind, device, rng):
    most = np.iinfo(kind).max // 2
    x = np.concatenate([rng.integers(low, high, (3, 7), kind) for low, high in [(most, 2 * most), (-most, 0), (-9, 9)]])
    expected = [math.trunc(Fraction(sum(row), 7)) for row in x.tolist()]
    assert run(device, "ReduceMean", {"x": x}, {"axes": np.int64([1])}, keepdims=0) == expected


def test_norms_and_products_of_integers(rng):
    x, axes = rng.integers(-(2**30), 2**30, (50, 3)), {"axes": np.int64([1])}
    x[:4] = [[0, 0, 0], [2**30 + 1, 0, 0], [2**29, 2**15, 0], [-5, 0, 0]]
    expected = [math.isqrt(sum(y * y for y in row)) for row in x.tolist()]
    assert run("numpy", "ReduceL2", {"x": x}, axes, keepdims=0) == expected
    large = np.int64([[2**40 + 1] * 3, [-(2**40) - 1] * 3, [2**62 + 1, -(2**62), 0]])
    assert run("numpy", "ReduceLogSumExp", {"x": large}, axes, keepdims=0) == [2**40 + 2, 1 - 2**40, 2**62 + 1]
    b, c = rng.integers(-9, 9, (3, 2)), rng.integers(2**40, 2**41, 2)
    assert run("numpy", "Gemm", {"a": x, "b": b, "c": c}, alpha=2.0, beta=-1.0) == (2 * x @ b - c).tolist()


@pytest.mark.parametrize("known", [True, False])
def test_slices_clamp_as_in_onnx_runtime(known, tmp_path):
    for start, end, step in itertools.product([-(2**63), -9, -2, 3, 9], [-(2**63), -7, -1, 1, 9], [-2, 1]):
        bounds, constants = {"start": np.int64([start]), "end": np.int64([end])}, {"axes": [0], "step": [step]}
        inputs = {"x": (np.int64, ["n"])} | ({} if known else dict.fromkeys(bounds, (np.int64, [1])))
        node = helper.make_node("Slice", ["x", *bounds, *constants], ["y"])
        onnx.save(onnx_model([node], inputs, ["y"], constants | (bounds if known else {})), tmp_path / "m.onnx")
        ours = td.load(tmp_path / "m.onnx", device="numpy", dims={"n": (0, 12)})
        theirs = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        for length in (0, 1, 5, 12):
            given = {"x": np.arange(length)} | ({} if known else bounds)
            assert ours(**given)["y"].tolist() == theirs.run(None, given)[0].tolist(), (start, end, step, length)


def test_the_backend_keeps_a_bounded_number_of_shapes():
    model = Backend.prepare(onnx_model([helper.make_node("Neg", ["x"], ["y"])], {"x": ("f4", ["n"])}, ["y"]), "numpy")
    with pytest.warns(RecompileWarning, match="input 'x' had another shape") as caught:
        for length in [*range(LIMIT + 1), LIMIT, 0]:
            assert model.run([np.ones(length, np.float32)])[0].tolist() == [-1] * length
    assert (len(caught), model.stats.compiles) == (1, LIMIT + 2)
