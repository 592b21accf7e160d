"""Every tensor function on every device, against PyTorch in value and gradient, at odd and dynamic sizes."""

import numpy as np
import pytest
import torch

import tandem as td
from tandem.errors import ProgramError
from tests.pytorch import Draw, N, agree, booleans, integers, uniform
from tests.support import assert_close, run

T = torch.nn.functional
MATRIX, CUBE = (N, 7), (N, 3, 5)


def each(names, *arguments):
    """Each function of both libraries on an input of its own. They share kernels, so that the test is quick."""
    names = names.split()

    def of(xp):
        def call(*inputs):
            found = [getattr(xp, name, None) or getattr(T, name) for name in names]
            rows = [[x[:, i] for x in inputs] for i in range(len(names))]
            return [function(*row) for function, row in zip(found, rows, strict=True)]

        return call

    return of(td), of(torch), *(Draw((N, len(names), 7), x.make) for x in arguments)


def same(function, *draws):
    return lambda *x: function(td, *x), lambda *x: function(torch, *x), *draws


def put(x, key, value):
    x = x * 1
    x[key] = value
    return x


ANY, POSITIVE, UNIT = uniform(-4, 4), uniform(0.05, 9), uniform(-0.95, 0.95)
CASES = {
    "signs": each("abs negative sign floor ceil trunc round square", ANY),
    "exponentials": each("exp exp2 expm1 erf sinh cosh tanh asinh", ANY),
    "circular": each("sin cos atan", uniform(-30, 30)),
    "of a unit": each("tan asin acos atanh log1p", UNIT),
    "logarithms": each("log log2 log10 sqrt rsqrt reciprocal", POSITIVE),
    "acosh": each("acosh", uniform(1.05, 9)),
    "activations": each("relu elu selu silu gelu sigmoid", ANY),
    "arithmetic": each("add subtract multiply maximum minimum atan2 logaddexp", ANY, ANY),
    "quotients": each("divide remainder", ANY, uniform(0.5, 3)),
    "comparisons": each("less less_equal greater greater_equal not_equal", ANY, ANY),
    "pow": same(lambda xp, x, y: [x**y, x**3, x**-2, x**0.5, x**1.7, 2**y], uniform(0.2, 3, N, 7), MATRIX),
    "broadcasting": same(lambda xp, x, y, z: x * y + z / (2 + y * y), (N, 1, 5), (3, 1), ()),
    "clip": same(lambda xp, x, y: [xp.clip(x, -0.5, 0.7), xp.clip(x, y, None)], MATRIX, (7,)),
    "where": same(lambda xp, c, x, y: xp.where(c, x, y), booleans(N, 7), MATRIX, (7,)),
    "sum and mean": same(lambda xp, x: [x.sum(), x.sum(1), x.sum((0, 2)), x.mean(), x.mean(0)], CUBE),
    "var": same(lambda xp, x: [xp.var(x, 0, correction=1), xp.std(x, (1, 2), correction=0)], CUBE),
    "prod": same(lambda xp, x: [x.prod(0), x.prod(2), (x[:2] * (x[:2] > 0.6)).prod(1)], uniform(0.5, 1.5, *CUBE)),
    "extremes": (
        lambda x: [x.max(), x.min(0), x.max((1, 2)), td.round(x).max(2) + x.argmax(2), x.argmin(0)],
        lambda x: [x.max(), x.amin(0), x.amax((1, 2)), x.round().amax(2) + x.argmax(2), x.argmin(0)],
        CUBE,
    ),
    "cumsum": same(lambda xp, x: [x.cumsum(0), x.cumsum(1)], (N, 37)),
    "logsumexp": same(lambda xp, x: [xp.logsumexp(x * 30, 0), xp.logsumexp(x, (1, 2))], CUBE),
    "softmax": same(lambda xp, x: [xp.softmax(x, 0), xp.softmax(x, 2), xp.log_softmax(x, 1)], CUBE),
    "matmul": same(lambda xp, x, w, v: [x @ w, x @ v, v @ w, x.mT @ x], CUBE, (5, 9), (5,)),
    "batched matmul": same(lambda xp, x, y: x @ y, (N, 1, 3, 5), (2, 5, 7)),
    "einsum": same(
        lambda xp, x, y, z: [
            xp.einsum("bij,jk,kl->bli", x, y, z),
            xp.einsum("...ij,...kj", x, x),
            xp.einsum("ii->i", z),
            xp.einsum("bij,kl->bk", x, z),
        ],
        CUBE,
        (5, 4),
        (4, 4),
    ),
    "joins": same(lambda xp, x, y: [xp.concat([x, y, x], 0), xp.stack([x, -x], 1)], MATRIX, (2, 7)),
    "vstack and hstack": same(lambda xp, x, y: [xp.vstack([x, y]), xp.hstack([x, x * x])], MATRIX, (7,)),
    "split": (
        lambda x: [td.split(x, 3, 1)[::2], td.split(x, [1, 3])],
        lambda x: [x.chunk(3, 1)[::2], x.tensor_split([1, 3])],
        (N, 9),
    ),
    "tile and flip": same(lambda xp, x: [xp.tile(x, (2, 1, 3)), xp.flip(x, (0, 1))], MATRIX),
    "pad": (lambda x: td.pad(x, [(1, 2), (0, 3)], 0.5), lambda x: T.pad(x, (0, 3, 1, 2), value=0.5), MATRIX),
    "triangles": same(lambda xp, x: [xp.tril(x), xp.tril(x, -2), xp.triu(x, 1)], MATRIX),
    "views": same(lambda xp, x: [x.reshape(-1, 5), x.swapaxes(0, 2).reshape(3, -1), x[1::2, None, -1, :3]], CUBE),
    "lookups": same(lambda xp, x, i, j: [x[i], x[i, :, j], x[:, 1, j]], CUBE, integers(-2, N, 4, 6), integers(0, 5, 6)),
    "gather": same(lambda xp, x, i: xp.gather(x, 1, i), MATRIX, integers(0, 7, N, 9)),
    "scatter": same(
        lambda xp, x, i, v: xp.scatter(x, 1, i, v),
        MATRIX,
        Draw((N, 3), lambda rng, shape, n: rng.random((n, 7)).argsort()[:, :3]),
        (N, 3),
    ),
    "scatter_add": same(lambda xp, x, i, v: xp.scatter_add(x, 0, i, v), MATRIX, integers(0, N, 23, 7), (23, 7)),
    "assignment": same(
        lambda xp, x, i, v: [put(x, (slice(1, None, 2), 2), v[0]), put(x, i, v), put(x, x > 0, 0.5)],
        MATRIX,
        Draw((3,), lambda rng, shape, n: rng.permutation(n)[:3]),
        (7,),
    ),
    "slices by tensors": same(
        lambda xp, x, a, b: [x[a:b], x[a : a + b].sum(0), x[:, b:] * 2, put(x, slice(a, b), x[0])],
        MATRIX,
        integers(0, 3),
        integers(3, 7),
    ),
    "narrow": same(lambda xp, x, a: xp.narrow(x, 0, a, 2), MATRIX, integers(0, 4)),
    "a mask": same(lambda xp, x, y: [x[x > 0], (x[y > 0] ** 2).mean(0)], MATRIX, uniform(-0.3, 1, N)),
    "stop_gradient": same(lambda xp, x: x * x.detach(), MATRIX),
}


@pytest.mark.parametrize("case", CASES)
def test_functions(device, case):
    agree(device, *CASES[case])


def test_gradients_of_gradients(device):
    def energy(xp, x, w, i):
        return (xp.softmax(xp.tanh(x @ w), 1) * xp.sin(x[i, :5].sum(0)) + xp.sigmoid(x).max() ** 2).sum()

    def ours(x, w, i):
        return td.grad(energy, (1, 2))(td, x, w, i)

    def theirs(x, w, i):
        return torch.autograd.grad(energy(torch, x, w, i), (x, w), create_graph=True)

    agree(device, ours, theirs, MATRIX, (7, 5), integers(0, N, 4))


def test_a_third_derivative(device):
    assert_close(
        run(device, td.grad(td.grad(td.grad(lambda x: td.sin(x) * x))), 0.5), -3 * np.sin(0.5) - np.cos(0.5) / 2, 1e-4
    )


def test_a_custom_gradient(device):
    @td.custom_gradient
    def rounded(x, scale):
        return td.round(x * scale)

    rounded.gradient(lambda cotangent, result, x, scale: (cotangent * scale, None))
    function = td.value_and_grad(lambda x, scale: (rounded(x, scale=scale) ** 2).sum(), (0, 1))
    value, (of_x, of_scale) = td.jit(function, device=device)(np.float32([0.4, 1.3]), 2.0)
    assert (value.item(), of_x.tolist(), of_scale.item()) == (10, [4, 12], 0)


def test_gradients_are_nested_as_the_arguments_are():
    tree = {"a": [np.float32([1, 2]), (3.0,)], "unused": np.ones(3, np.float32)}
    gradient = td.grad(lambda t: (t["a"][0] * t["a"][1][0]).sum())(tree)
    assert gradient["a"][0].tolist() == [3, 3]
    assert gradient["a"][1][0].item() == 3
    assert gradient["unused"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16])
def test_the_gradient_of_a_narrow_float_is_summed_in_float32(device, dtype):
    gradient = run(device, td.grad(lambda w, x: (x * w).sum()), np.ones(1, dtype), np.ones(4096, dtype))
    assert (gradient.dtype, gradient[0]) == (dtype, 4096)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: x, np.ones(3), "one float, not float64.3.; sum it"),
        (lambda x: (x, x), 1.0, "has_aux"),
        (lambda x: x * 1.0, np.arange(1), "only floats"),
        (lambda x: x * np.exp(x), 1.0, "no gradient passes through NumPy"),
        (lambda x: x * float(x), 1.0, "no gradient passes through NumPy"),
        (lambda x: 1.0, object(), "argument 0 has type object"),
    ],
)
def test_what_has_no_gradient_is_refused(function, argument, message):
    with pytest.raises(ProgramError, match=message):
        td.grad(function)(argument)
