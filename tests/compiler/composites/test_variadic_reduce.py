import numpy as np
import pytest
import torch

import tandem as td
from tandem.backends import get_backend
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.backends.protocol import Options
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.passes.decompose import decompose_unsupported
from tandem.compiler.passes.two_stage_reductions import in_two_stages
from tandem.functions.reductions import extreme_with_index, var_mean
from tests.support import assert_close, run


def statistics(x):
    return *extreme_with_index(Fn.MAX, x, 1), *extreme_with_index(Fn.MIN, x, 1), *var_mean(x, 1, correction=1)


def expected(x):
    return *torch.max(x, 1), *torch.min(x, 1), *torch.var_mean(x, 1)


def test_values_and_gradients_match_pytorch(device, rng):
    def total(results):
        return sum((results[i] ** 2).sum() for i in (0, 2, 4, 5))

    x = rng.integers(-4, 5, (3, 37, 2)).astype(np.float32)  # With ties, of which the first takes the gradient.
    given = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    total(wanted := expected(given)).backward()
    actual = run(device, lambda x: (*statistics(x), td.grad(lambda x: total(statistics(x)))(x)), x)
    for ours, theirs in zip(actual, (*wanted, given.grad), strict=True):
        assert_close(ours, theirs.detach(), 1e-5)


def in_parts(graph):
    target = Cuda().target(td.float32)
    return in_two_stages(decompose_unsupported(graph, target), target)


@pytest.mark.parametrize("length", [16_384, 20_011])
def test_long_rows_in_parts_give_the_same(length, rng):
    x = 1000 + rng.integers(0, 3000, (3, length)).astype(np.float32) / 1000
    x[1, [length // 2, length - 1]] = np.nan
    graph = in_parts(td.jit(statistics).graph(x))
    assert "Window" in str(graph)
    actual, _ = get_backend("numpy").compile(graph, Options()).run([x], {})
    for ours, theirs in zip(actual, expected(torch.tensor(x, dtype=torch.float64)), strict=True):
        assert_close(ours, theirs, 1e-5)


def test_argmax_in_parts_takes_any_length(rng):
    length = td.Dim("n", min=1, max=50_000)
    graph = td.jit(lambda x: td.argmax(x), dims={"x": {0: length}}).graph(np.zeros(5, np.float32))
    program = get_backend("numpy").compile(in_parts(graph), Options())
    for n in (1, 127, 128, 1001, 50_000):
        x = rng.standard_normal(n, np.float32)
        assert program.run([x], {length: n})[0][0] == x.argmax()


def calls(function, *shape):
    return program_for(td.jit(function).graph(np.zeros(shape, np.float32)), Cuda(), td.float32, "graph").calls


def test_argmax_of_rows_is_one_kernel():
    assert len(calls(lambda x: td.argmax(x, 1), 4096, 1000)) == 1
