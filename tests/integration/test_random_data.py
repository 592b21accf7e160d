"""Random programs on data as users have it: ill-scaled, long, with special values, and near the integers' limits.

Each element has a tolerance of its own, from Monte Carlo arithmetic: how far it moves in float64 when every step's
operands and results are perturbed by float32's rounding.
"""

import numpy as np
import pytest

import tandem as td
from tandem.backends import CHIPS
from tests.random_programs import RandomProgram, view
from tests.support import seeds

pytestmark = pytest.mark.kernels

ROUNDING, SMALLEST, LARGEST = 2.0**-24, 2.0**-126, 1e18
"""The square of the last still fits float32."""
SLACK, SAMPLES = 100, 8


def by_feature(rng, shape):
    return (rng.standard_normal(shape) * 10 ** rng.uniform(-5, 5, shape[-1])).astype(np.float32)


def by_element(rng, shape):
    return (rng.standard_normal(shape) * 10 ** rng.uniform(-6, 3, shape) * (rng.random(shape) < 0.7)).astype(np.float32)


def years(rng, shape):
    return rng.uniform(2015, 2025, shape).astype(np.float32)


def with_specials(rng, shape):
    specials = rng.choice([np.inf, -np.inf, np.nan, 0.0, -0.0], shape, p=[0.3, 0.3, 0.05, 0.25, 0.1])
    rare = rng.random(shape) < 2 / max(np.prod(shape), 8)
    return np.where(rare, specials, rng.standard_normal(shape)).astype(np.float32)


DRAWS = [by_feature, by_element, with_specials]


def compare_each_element(program, device, draw, seed):
    rng, compiled = np.random.default_rng(seed), td.jit(program.trace, device=device, dims=program.dims)

    def flushed(x):
        return np.where(np.abs(x) < SMALLEST, 0, x)

    def perturbed(x):
        noise = rng.uniform(-1, 1, (2, *x.shape))
        return flushed(x * (1 + ROUNDING * noise[0])) + SMALLEST * noise[1] * (x != 0)

    for inputs in program.inputs(rng, draw):
        results = compiled(*inputs)
        with np.errstate(all="ignore"):
            values = program.values([x.astype(np.float64) for x in inputs], flushed)
            in_range = np.logical_and.accumulate([(np.abs(x[np.isfinite(x)]) < LARGEST).all() for x in values])
            samples = [program.expected(*inputs, rounded=perturbed) for _ in range(SAMPLES)]
            for place, actual, *others in zip((-1, -3, -6), results, *samples, strict=True):
                actual, expected = actual.numpy(), values[place]
                assert actual.shape == expected.shape
                same = [(x == expected) | (np.isnan(x) & np.isnan(expected)) for x in (actual, *others)]
                spread = np.nan_to_num(np.where(same[1:], 0, np.abs(others - expected)), nan=np.inf, posinf=np.inf).max(
                    0
                )
                right = same[0] | np.isinf(spread) | (np.abs(actual - expected) <= SLACK * spread + SMALLEST)
                assert right.all() or not in_range[place], f"{actual[~right][:5]} for {expected[~right][:5]}"


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("seed", seeds(3, 20))
def test_ill_scaled_and_special_values(device, draw, seed):
    seed = 5000 + 3 * seed + DRAWS.index(draw)
    compare_each_element(RandomProgram(seed), device, draw, seed)


@pytest.mark.parametrize("seed", seeds(3, 15))
def test_long_axes(device, seed):
    program = RandomProgram(6000 + seed)
    long = program.choose([5000, 30011, 65536])
    program.shapes = [program.choose.sample([long, program.choose([1, 2, 3])], 2) for _ in range(3)]
    compare_each_element(program, device, years, seed)


def whole_arithmetic(choose, x, other):
    count, number = choose([1, 7, 20, 31]), choose([3, -1, 100])
    return choose(
        [
            lambda xp, x, y: x + y,
            lambda xp, x, y: x - y,
            lambda xp, x, y: x * y,
            lambda xp, x, y: x * number,
            lambda xp, x, y: -x,
            lambda xp, x, y: xp.abs(x),
            lambda xp, x, y: x // (y | 1),
            lambda xp, x, y: x % number,
            lambda xp, x, y: x >> count,
            lambda xp, x, y: x << count % 8,
            lambda xp, x, y: (x * 1103515245 + y) & 0xFFFF,
            lambda xp, x, y: x ^ y,
            lambda xp, x, y: xp.where(x < y, x, y // 2),
            lambda xp, x, y: xp.sum(x, -1),
            lambda xp, x, y: xp.cumsum(x, 0),
            lambda xp, x, y: x @ y.mT,
            lambda xp, x, y: xp.astype(xp.astype(x, np.int8), x.dtype),
        ]
    )


class WholeProgram(RandomProgram):
    kinds = (whole_arithmetic, whole_arithmetic, whole_arithmetic, view)


@pytest.mark.parametrize("seed", seeds(6, 40))
def test_integers_near_the_limits(device, seed):
    """The chip, which holds int64 in 32 bits, may refuse, but only a program that comes near their end."""
    program, rng = WholeProgram(7000 + seed, [3, 17, 1]), np.random.default_rng(seed)
    compiled = td.jit(program.trace, device=device)
    for bits in (2, 9, 15, 28, 31, *[62] * (device not in CHIPS)):

        def draw(rng, shape, end=2**bits):
            edges = rng.choice([-end, 1 - end, end - 1, -1, 0], shape)
            return np.where(rng.random(shape) < 0.3, edges, rng.integers(-end, end, shape))

        (inputs,) = program.inputs(rng, draw)
        try:
            results = [x.numpy() for x in compiled(*inputs)]
        except td.TandemError as error:
            assert device in CHIPS and "32 bits" in str(error)
            results = None
        with np.errstate(all="ignore"):
            values = program.values(inputs)
        if results is None:
            assert max(np.abs(x.astype(np.float64)).max(initial=0) for x in values) >= 2**29
        else:
            for actual, place in zip(results, (-1, -3, -6), strict=True):
                np.testing.assert_array_equal(actual, values[place], strict=True)
