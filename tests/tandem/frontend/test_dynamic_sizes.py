"""A user's code gets dynamic sizes as SymInts, which compare by value wherever that code lies."""

import numpy as np
import pytest

import tandem as td
from tandem import nn
from tandem.compiler.ir import symbolic
from tandem.errors import ProgramError
from tandem.importers import registry

N = td.Dim("n", min=1, max=9)
LIBRARY = """
def tests(x, dim):
    return [x.shape[0] == 1, x.shape[0] != 1, x.size == 6, dim + 1 == 3, x[x[:, 0] > 0].shape[0] == 1]

def branch(x):
    return -x if x.shape[0] == 1 else x
"""


def jit(function):
    return td.jit(function, device="numpy", dims={"x": {0: N}})


def rows(n):
    return np.arange(3 * n, dtype=np.float32).reshape(n, 3)


@pytest.mark.parametrize("module", ["mylib", "tandem.mylib"])
def test_a_comparison_means_the_same_in_any_module(module):
    exec(LIBRARY, library := {"__name__": module})
    f = jit(lambda x: td.stack(library["tests"](x, N)))
    for n in (1, 2, 5):
        assert f(rows(n)).tolist() == library["tests"](rows(n), n)
    assert f.stats.compiles == 1
    with pytest.raises(ProgramError, match="whether n == 1 depends on a dynamic size"):
        jit(library["branch"])(rows(1))


def test_the_compilers_sizes_compare_by_form_in_any_module():
    seen = []
    jit(lambda x: seen.extend([x.raw_shape[0] == 1, x.raw_shape[0] != 1, x.raw_size == 3 * x.raw_shape[0]]))(rows(1))
    assert seen == [False, True, True]


def test_only_dynamic_sizes_are_wrapped():
    seen = []
    jit(lambda x: seen.extend([*x.shape, x.size]))(rows(2))
    assert list(map(type, seen)) == [td.Dim, int, td.SymInt]
    assert isinstance(td.data.DataLoader(range(5), 2).batch, td.Dim)


USES = {
    "zeros": (lambda x, n: td.zeros((n, 2)), lambda x, n: np.zeros((n, 2))),
    "arange": (lambda x, n: td.arange(1, 2 * n), lambda x, n: np.arange(1, 2 * n)),
    "eye": (lambda x, n: td.eye(n), lambda x, n: np.eye(n)),
    "reshape": (lambda x, n: x.reshape(3, n), lambda x, n: x.reshape(3, n)),
    "flat": (lambda x, n: td.reshape(x, x.size), lambda x, n: x.ravel()),
    "broadcast": (lambda x, n: td.broadcast_to(x, (n, *x.shape)), lambda x, n: np.broadcast_to(x, (n, n, 3))),
    "slice": (lambda x, n: x[n // 2 :, 1], lambda x, n: x[n // 2 :, 1]),
    "index": (lambda x, n: x[n - 1], lambda x, n: x[-1]),
    "updated": (lambda x, n: td.updated(x, slice(n - 1), 7), lambda x, n: np.vstack([np.full((n - 1, 3), 7), x[-1:]])),
    "narrow": (lambda x, n: td.narrow(x, 0, n // 2, n - n // 2), lambda x, n: x[n // 2 :]),
    "pad": (lambda x, n: td.pad(x, [(0, 9 - n), (0, 0)]), lambda x, n: np.pad(x, [(0, 9 - n), (0, 0)])),
    "tile": (lambda x, n: td.tile(x[0], (n, 1)), lambda x, n: np.tile(x[0], (n, 1))),
    "topk": (lambda x, n: td.topk(x.flatten(), n)[0], lambda x, n: x.ravel()[::-1][:n]),
    "weak": (lambda x, n: x.astype(td.int8) * n, lambda x, n: x.astype(np.int8) * np.int8(n)),
    "list": (lambda x, n: td.asarray([n, 2]), lambda x, n: [n, 2]),
    "loop": (lambda x, n: td.for_loop(n, lambda i, total: total + x[i], td.zeros(3)), lambda x, n: x.sum(0)),
    "scan": (lambda x, n: td.scan(lambda s, _: (s + 1, s), 0, None, length=n)[1], lambda x, n: np.arange(n)),
    "region": (lambda x, n: td.function(lambda k: k + 1)(n), lambda x, n: n + 1),
    "random": (lambda x, n: td.random.uniform((n, 2), 3.0, 3.0), lambda x, n: np.full((n, 2), 3)),
    "norm": (lambda x, n: nn.functional.rms_norm(td.ones((2, n)), (n,), eps=0.0), lambda x, n: np.ones((2, n))),
    "one_hot": (lambda x, n: nn.functional.one_hot(td.arange(n), n), lambda x, n: np.eye(n)),
}


@pytest.mark.parametrize(("ours", "theirs"), USES.values(), ids=USES)
def test_public_functions_take_symints(ours, theirs):
    f = jit(lambda x: ours(x, x.shape[0]))
    for n in (1, 4):
        np.testing.assert_array_equal(f(rows(n)), theirs(rows(n), n))
    for node in f.graph(rows(1)).nodes:
        assert all(isinstance(size, int | symbolic.Expr) for size in (*node.shape, *node.op.sizes))


def test_a_size_is_weakly_typed():
    assert jit(lambda x: x.astype(td.int8) * x.shape[0])(rows(2)).dtype == td.int8


def test_a_model_is_told_its_position_as_a_symint():
    def model(tokens, start):
        return nn.functional.one_hot(td.broadcast_to(td.where(start == 1, 3, 0), tokens.shape), 4).astype(td.float32)

    assert td.jit(lambda x: td.generate(model, x, 3), device="numpy")([[2]]).tolist() == [[2, 0, 3, 0]]


def test_a_registered_operator_is_given_symints(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})
    td.register_operator("mylib::is_one")(lambda size: td.asarray(size == 1))
    f = jit(lambda x: registry.REGISTERED["mylib::is_one"](x.raw_shape[0]))
    assert [f(rows(n)).item() for n in (1, 2)] == [True, False]
