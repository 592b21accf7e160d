"""Sizes that must be equal, and that only a call can compare."""

import itertools

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tandem as td
from tandem.compiler.ir.shape_guards import solve
from tandem.compiler.ir.symbolic import Dim, evaluate, positive_part, substitute
from tandem.errors import InputError, RunError
from tandem.nn import functional

N, M = td.Dim("n", max=40), td.Dim("m", min=1, max=24)
DIMS = {"x": {0: N}, "y": {0: M}}
LIGHT = pytest.mark.parametrize("device", ["numpy", "sim", "cuda"], indirect=True)


def assigned(x, y):
    x = x.copy()
    x[:, 1] = y[:, 0]
    return x


RULES = {
    "broadcast": (lambda x, y: x * y[:, :1],) * 2,
    "matmul": (lambda x, y: x.T @ y,) * 2,
    "einsum": (lambda x, y: td.einsum("ia,ib->ab", x, y), lambda x, y: x.T @ y),
    "concat": (lambda x, y: td.concat([x, y], 1), lambda x, y: np.concatenate([x, y], 1)),
    "reshape": (lambda x, y: x.reshape(3, y.shape[0]),) * 2,
    "assignment": (assigned, assigned),
    "mask": (lambda x, y: x[y[:, 0] > 0],) * 2,
    "loss": (functional.mse_loss, lambda x, y: np.mean((x - y) ** 2)),
    "gradient": (td.grad(lambda x, y: (x * y).sum()), lambda x, y: y),
    "loop": (lambda x, y: td.for_loop(2, lambda _, state: y * state.sum(), x), lambda x, y: y * (y * x.sum()).sum()),
    "scan": (lambda x, y: td.scan(lambda s, xy: (s, xy[0] - xy[1]), 0, (x, y))[1], np.subtract),
    "branch": (lambda x, y: td.cond(td.abs(y).sum() > 0, lambda: y * 2, lambda: x), lambda x, y: y * 2),
}


@LIGHT
@pytest.mark.parametrize("rule", RULES)
def test_two_dims_are_compared_at_each_call(rule, device, rng):
    ours, expected = RULES[rule]
    compiled = td.jit(lambda x, y: ours(x, y), device=device, dims=DIMS)
    for n, m in [(5, 5), (40, 3), (0, 24), (7, 1), (19, 19)]:
        x, y = (rng.standard_normal((rows, 3)).astype(np.float32) for rows in (n, m))
        if n == m:
            np.testing.assert_allclose(compiled(x, y), expected(x, y), rtol=1e-3, atol=1e-3)
        else:
            with pytest.raises(RunError, match=r"differ in this call \(.*test_shape_guards.py"):
                compiled(x, y)
    assert compiled.stats.compiles == 1


@pytest.mark.modes(quick={"opencl_graph": 1})
def test_a_failed_guard_changes_nothing(device):
    total = td.zeros(3)
    compiled = td.jit(lambda x, y: total.assign(total + (x * y).sum(0)), device=device, dims=DIMS)
    compiled(np.ones((4, 3), np.float32), np.ones((4, 3), np.float32))
    with pytest.raises(RunError, match="do not broadcast"):
        compiled(np.ones((40, 3), np.float32), np.ones((2, 3), np.float32))
    assert total.tolist() == [4, 4, 4]


@LIGHT
def test_sizes_from_data(device):
    compiled = td.jit(lambda x, y: x[x > 0] * y[y > 0], device=device, dims=DIMS)
    assert compiled(np.float32([1, -2, 3, -4]), np.float32([5, 0, 7])).tolist() == [5, 21]
    with pytest.raises(RunError, match="do not broadcast"):
        compiled(np.float32([1, 2, 3, 4]), np.float32([5, 0, 7]))


def test_a_first_call_whose_sizes_differ_fails_while_it_is_traced():
    with pytest.raises(td.TandemError, match="differ in this call"):
        td.jit(lambda x, y: x + y, dims=DIMS).graph(np.ones(3), np.ones(4))


def test_a_branch_that_is_not_taken_checks_nothing():
    compiled = td.jit(lambda x, y: td.cond(x[0] > 0, lambda: x @ y, lambda: x.sum()), device="sim", dims=DIMS)
    assert compiled(np.float32([-1, -2]), np.float32([1, 2, 3])).item() == -3
    with pytest.raises(RunError, match="inner sizes must be equal"):
        compiled(np.float32([1, 2]), np.float32([1, 2, 3]))


def binary(text, folder, **dims):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}'), folder / "m.onnx")
    td.load(folder / "m.onnx", device="sim", dims=dims).save(folder / "m.tdm")
    return td.load(folder / "m.tdm")


def test_a_binary_knows_that_one_length_is_the_sum_of_two(tmp_path):
    text = "m (float[total] mask, float[past] cache, float[new] x) => (float[] y) {"
    model = binary(text + "both = Concat <axis = 0> (cache, x)  y = Mul (both, mask) }", tmp_path)
    assert [dim.name for dim in model.signature.dims] == ["past", "new"]
    assert model([1, 0, 2], [4, 5], [6])["y"].tolist() == [4, 0, 12]
    with pytest.raises(InputError, match=r"takes \[new \+ past\], which is \[3\] in this call"):
        model([1, 0], [4, 5], [6])


def test_a_binary_keeps_a_guard_that_determines_no_dim(tmp_path):
    text = (
        "m (float[a, b] x, float[c, d] z) => (float[] y) { shape = Shape (z)  w = Reshape (x, shape)  y = Sub (w, z) }"
    )
    model = binary(text, tmp_path, **dict.fromkeys("abcd", (1, 8)))
    x = np.arange(12.0).reshape(2, 6)
    np.testing.assert_array_equal(model(x, np.ones((3, 4)))["y"], x.reshape(3, 4) - 1)
    with pytest.raises(RunError, match="cannot reshape"):
        model(x, np.ones((8, 8)))


def test_dims_are_tied_where_a_model_cannot_be_imported_otherwise(tmp_path):
    text = """m (float[batch, length] x, float[rows, columns] z) => (float[] y) {
        free = Constant <value = int64[1] {-1}> ()
        width = Shape <start = 1> (x)
        shape = Concat <axis = 0> (free, width)
        w = Reshape (z, shape)
        height = Shape <end = 1> (w)
        first = Shape <end = 1> (z)
        same = Equal (height, first)
        target = Where (same, shape, free)
        y = Reshape (w, target) }"""
    model, z = binary(text, tmp_path), np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(model(np.ones((1, 3)), z)["y"], z)
    with pytest.raises(InputError, match="length is 2 in input 'x' but 3 in input 'z'"):
        model(np.ones((1, 2)), z)


A, B, C = SMALL = Dim("a", max=5), Dim("b", min=2, max=7), Dim("c", min=1, max=12)
sides = st.builds(
    lambda x, y: x + y, *[st.sampled_from([A, B, C, 0, 1, 3, 2 * A, A * B, C // 2, positive_part(C - 4)])] * 2
)


@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=2))
def test_solving_keeps_the_sizes_that_declared_ranges_allow(equations):
    def points(dims):
        return (dict(zip(dims, x, strict=True)) for x in itertools.product(*(range(d.min, d.max + 1) for d in dims)))

    differences = [a - b for a, b in equations]
    expected = {tuple(x.values()) for x in points(SMALL) if not any(evaluate(d, x) for d in differences)}
    solution = solve(differences, SMALL, declared="abc")
    sizes, left = [substitute(dim, solution) for dim in SMALL], [substitute(x, solution) for x in differences]
    free = [size for dim, size in zip(SMALL, sizes, strict=True) if getattr(size, "name", "") == dim.name]
    actual = {tuple(evaluate(size, x) for size in sizes) for x in points(free) if not any(evaluate(d, x) for d in left)}
    assert actual == expected
