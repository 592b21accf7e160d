"""The integer operators and fixed-point rescaling, against Python's integers, NumPy and PyTorch in float64."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
import torch

import tandem as td
from tandem.compiler.composites.integer_ops import IntegerConv, IntegerMatMul, Lookup, fixed_point, rescaled, saturated
from tandem.compiler.composites.window import WindowDim
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.primitives import Elementwise, TensorType
from tandem.errors import ProgramError
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import build
from tests.support import assert_close, run

TYPES = pytest.mark.parametrize("types", ["bb", "BB", "Bb"])


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def zeros(rng, dtype, *shape):
    return codes(rng, dtype, *shape).astype(np.int32)


def conv(x, *others):
    """Strided and padded in height, and dilated in width, whose first column is skipped."""
    height, width = x.raw_shape[3:]
    window = WindowDim(3, (height + 1) // 2, stride=2, padding=1), WindowDim(2, width - 3, dilation=2, padding=-1)
    return build(IntegerConv(window), x, *others)


def conv_case(rng, types, batch=2, height=7):
    return (
        codes(rng, types[0], batch, 2, 3, height, 9),
        codes(rng, types[1], 2, 4, 3, 3, 2),
        zeros(rng, types[0]),
        zeros(rng, types[1], 2, 4),
    )


def conv_oracle(x, w, zero, weight_zero):
    image = torch.tensor(x - np.float64(zero)).flatten(1, 2)[..., 1:]
    weights = torch.tensor(w - np.float64(weight_zero)[..., None, None, None]).flatten(0, 1)
    return np.int32(torch.conv2d(image, weights, None, (2, 1), (1, 0), (1, 2), 2).unflatten(1, (2, 4)).numpy())


def matmul(*operands):
    return build(IntegerMatMul(), *operands)


def matmul_case(rng, types, k=37):
    return (
        codes(rng, types[0], 2, 6, k),
        codes(rng, types[1], 2, k, 18),
        zeros(rng, types[0], 2, 6, 1),
        zeros(rng, types[1], 2, 1, 18),
    )


def matmul_oracle(a, b, a_zero, b_zero):
    return (a - a_zero) @ (b - b_zero)


def lookup(x, table):
    return build(Lookup(), x, table)


def lookup_case(rng, types):
    return rng.permutation(np.arange(768).astype(types[0])).reshape(8, 96), codes(rng, types[1], 256)


def lookup_oracle(x, table):
    return table[x.astype(int) - np.iinfo(x.dtype).min]


CASES = {
    "conv": (conv, conv_case, conv_oracle),
    "matmul": (matmul, matmul_case, matmul_oracle),
    "lookup": (lookup, lookup_case, lookup_oracle),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("types", ["Bb", pytest.param("bB", marks=pytest.mark.full)])
def test_each_operator_is_exact(name, types, device, rng):
    function, case, oracle = CASES[name]
    operands = case(rng, types)
    assert_close(run(device, function, *operands), oracle(*operands), 0)


@TYPES
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["numpy", "sim", "cuda"], indirect=True)
def test_all_but_the_first_operand_may_be_constant(name, types, device, rng):
    function, case, oracle = CASES[name]
    x, *others = case(rng, types)
    assert_close(run(device, lambda x: function(x, *map(td.asarray, others)), x), oracle(x, *others), 0)


@pytest.mark.parametrize(
    "device", ["numpy", "sim", "cuda", pytest.param("opencl", marks=pytest.mark.full)], indirect=True
)
def test_dynamic_sizes(device, rng):
    n, k = td.Dim("n", min=1, max=5), td.Dim("k", min=1, max=40)
    convolve = td.jit(conv, device=device, dims={"x": {0: n, 3: k}})
    multiply = td.jit(lambda a, b, *zeros: matmul(a, b, *zeros), device=device, dims={"a": {2: k}, "b": {1: k}})
    look_up = td.jit(lookup, device=device, dims={"x": {0: n, 1: k}})
    for batch, length in ((1, 1), (3, 18), (5, 39)):
        assert_close(convolve(*(given := conv_case(rng, "bb", batch, length))), conv_oracle(*given), 0)
        assert_close(multiply(*(given := matmul_case(rng, "Bb", length))), matmul_oracle(*given), 0)
        given = codes(rng, "b", batch, length), codes(rng, "B", 256)
        assert_close(look_up(*given), lookup_oracle(*given), 0)


@pytest.mark.parametrize(
    ("name", "operand", "axis"),
    [
        *(("conv", *place) for place in [(0, 0), (0, 1), (0, 4), (1, 1)]),
        *(("matmul", *place) for place in [(0, 0), (0, 1), (0, 2), (1, 2)]),
        *(("lookup", *place) for place in [(0, 0), (0, 1), (1, 0)]),
    ],
)
@pytest.mark.parametrize("device", ["numpy", "sim"], indirect=True)
def test_any_axis_may_be_sharded(name, operand, axis, device, rng):
    function, case, oracle = CASES[name]
    operands = case(rng, "Bb")

    def sharded(*given):
        return function(*(td.shard(x, axis, "x") if i == operand else x for i, x in enumerate(given)))

    assert_close(run(device, sharded, *operands, mesh=td.Mesh(x=2)), oracle(*operands), 0)


@pytest.mark.parametrize("name", CASES)
def test_a_printed_graph_parses(name, rng):
    def layer(*operands):
        sums = td.astype(CASES[name][0](*operands), td.int32).node
        return Tensor(saturated(rescaled(rescaled(sums, 0.3), 0.01, double_rounding=True), 3, td.int8))

    graph = td.jit(layer).graph(*CASES[name][1](rng, "Bb"))
    assert parse_graph(str(graph)).fingerprint == graph.fingerprint


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("wrong", [0, 1, -1])
def test_operands_of_the_wrong_kind_are_refused(name, wrong, rng):
    types = [TensorType(x.dtype, x.shape) for x in CASES[name][1](rng, "bb")]
    op = {"conv": IntegerConv((WindowDim(3, 5), WindowDim(2, 8))), "matmul": IntegerMatMul(), "lookup": Lookup()}[name]
    op.infer(types)
    types[wrong] = TensorType(td.float32, types[wrong].shape)
    with pytest.raises(ProgramError, match="cannot take"):
        op.infer(types)


def rounded_once(x, multiplier, shift):
    return floor(Fraction(x * multiplier, 2**shift) + Fraction(1, 2))


def rounded_twice(x, multiplier, shift):
    """gemmlowp's doubling high multiply, and then its division by a power of two, whose ties go away from 0."""
    if shift <= 31:
        return rounded_once(x, multiplier, shift)
    high = rounded_once(x, multiplier, 31)
    return rounded_once(abs(high), 1, shift - 31) * (-1 if high < 0 else 1)


@pytest.mark.parametrize(("fn", "oracle"), [(Fn.RESCALE, rounded_once), (Fn.RESCALE_DOUBLE, rounded_twice)])
def test_rescaling_is_exact(fn, oracle, device, rng):
    values = [0, 1, -1, 2, -2, 3, -3, 6, -6, 2**31 - 1, -(2**31), *(rng.integers(-(2**31), 2**31, 26) >> np.arange(26))]
    multipliers = [0, 1, 2**30, 2**30 + 1, 2**31 - 1, *rng.integers(2**30, 2**31, 3)]
    x, multiplier, shift = np.int32(np.meshgrid(values, multipliers, [0, 1, 17, 30, 31, 32, 33, 40, 47, 61, 62]))
    expected = np.frompyfunc(oracle, 3, 1)(*(y.astype(object) for y in (x, multiplier, shift)))
    fits = (expected >= -(2**31)) & (expected < 2**31)
    actual = run(device, lambda *operands: build(Elementwise(fn), *operands), x, multiplier, shift)
    assert actual[fits].tolist() == expected[fits].tolist()


@pytest.mark.parametrize("double_rounding", [False, True])
def test_requantisation_with_a_factor_for_each_channel(double_rounding, device, rng):
    sums, factors = rng.integers(-9000, 9000, (37, 19), np.int32), np.exp2(rng.uniform(-12, 1, 19))
    oracle = np.frompyfunc(rounded_twice if double_rounding else rounded_once, 3, 1)
    steps = oracle(*(y.astype(object) for y in (sums, *fixed_point(factors)))).astype(int)

    def layer(x):
        return Tensor(saturated(rescaled(x.node, factors, double_rounding=double_rounding), 131, td.uint8, 9, 250))

    assert np.abs(steps - sums * factors).max() < 0.76
    assert_close(run(device, layer, sums), np.clip(steps + 131, 9, 250).astype(np.uint8), 0)


def test_fixed_point_at_its_limits():
    multipliers, shifts = fixed_point([0, 2.0**-70, 2.0**-32, 0.75, 1 - 2.0**-40, 2.0**29])
    assert (multipliers / 2.0**shifts).tolist() == [0, 0, 2.0**-32, 0.75, 1, 2.0**29]
    for factor in (-1, np.nan, np.inf, 2.0**30):
        with pytest.raises(ProgramError, match="out of range"):
            fixed_point(factor)


def test_a_lookup_after_a_product_with_one_stored_number(device, rng):
    def function(x, factor):
        return build(Lookup(), td.astype(td.astype(x, td.int32) * factor + 3, td.int8), td.asarray(table))

    x, table = rng.integers(-40, 40, 40).astype(np.int8), rng.permutation(256).astype(np.uint8)
    np.testing.assert_array_equal(run(device, function, x, np.int32([2])), table[2 * x.astype(int) + 3 + 128])
