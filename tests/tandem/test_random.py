"""Random numbers: the published bits, the same on every device, and the right distributions."""

import numpy as np
import pytest
from scipy import stats

import tandem as td
from tandem.random import threefry
from tests.support import assert_close, run

KNOWN_ANSWERS = [  # Of Random123, by Salmon, Moraes, Dror and Shaw: key, counter, result.
    (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
    (2**32 - 1, 2**32 - 1, 2**32 - 1, 2**32 - 1, 0x1CB996FC, 0xBB002BE7),
    (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0),
]


def test_threefry_gives_the_published_answers(device):
    words = np.array(KNOWN_ANSWERS, np.uint32).view(np.int32).T
    np.testing.assert_array_equal(run(device, lambda w: threefry((w[0], w[1]), (w[2], w[3])), words), words[4:])


def draws(x):
    random, shape = td.random, x.shape
    return {
        "uniform": random.uniform(shape, -1, 3),
        "normal": random.normal(shape, 2, 0.5),
        "exponential": random.exponential(shape, 3),
        "bernoulli": random.bernoulli(shape, 0.3),
        "integers": random.integers(shape, -3, 4),
        "wide": random.integers(shape, 0, 2**31 - 1),
        "categorical": random.categorical(x[..., None] + np.log(np.float32([0.2, 0.5, 0.3]))),
    }


def drawn(device, rows, **options):
    td.random.seed(2**40 + 1)
    return {name: x.numpy() for name, x in td.jit(draws, device=device, **options)(np.zeros((rows, 7), "f")).items()}


def test_every_device_draws_the_same(device):
    actual = drawn(device, 13, dims={"x": {0: td.Dim("n", max=99)}})
    for name, expected in drawn("numpy", 13).items():
        assert_close(actual[name], expected, 0 if name == "uniform" else 2e-6, name)


def test_distributions():
    x = {name: values.ravel() for name, values in drawn("numpy", 9000).items()}
    laws = {"uniform": stats.uniform(-1, 4), "normal": stats.norm(2, 0.5), "exponential": stats.expon(0, 3)}
    for name, law in (laws | {"wide": stats.uniform(0, 2**31)}).items():
        assert stats.kstest(x[name], law.cdf).pvalue > 1e-3, name
    for name, shares in {"bernoulli": [0.7, 0.3], "integers": [1 / 7] * 7, "categorical": [0.2, 0.5, 0.3]}.items():
        counts = np.unique(x[name], return_counts=True)[1]
        assert stats.chisquare(counts, np.multiply(shares, counts.sum())).pvalue > 1e-3, name
    assert np.abs(np.corrcoef(list(x.values())) - np.eye(len(x))).max() < 0.02


@pytest.mark.parametrize("span", [1, 65537, 2**31 - 1])
def test_an_integer_is_the_top_of_an_exact_product(span):
    td.random.seed(0)
    words = run("numpy", lambda i: threefry((i[0], i[0]), (i, i[0])), np.arange(500, dtype=np.int32))
    low, high = (x.astype(object) & 2**31 - 1 for x in words)
    assert run("numpy", lambda: td.random.integers(500, 0, span)).tolist() == ((high << 31 | low) * span >> 62).tolist()


def test_draws_outside_jit_are_those_inside():
    td.random.seed(3)
    inside = run("numpy", lambda: (td.random.uniform(5), td.random.uniform(5)))
    td.random.seed(3)
    first, second = td.random.uniform(5), td.random.uniform(5)
    np.testing.assert_array_equal([second, first, first], [inside[1], inside[0], inside[0]])
