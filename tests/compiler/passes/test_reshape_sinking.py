"""Work after a reshape that joins axes moves into the kernel before it, with the values of NumPy."""

import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for


def merged_heads(xp, a, b, other):
    return xp.maximum(xp.reshape(xp.permute_dims(a @ b, (0, 2, 1, 3)), other.shape) + other, 0)


def transposed(xp, a, b, other):
    batch, heads, rows, _ = a.shape
    joined = xp.reshape(xp.permute_dims(a @ b, (1, 0, 2, 3)), (heads * batch, rows, -1))
    return xp.permute_dims(joined, (1, 0, 2))


def concatenated(xp, a, b, other):
    parts = [xp.reshape(xp.permute_dims(x @ b, (0, 2, 1, 3)), other.shape) for x in (a, a[:, ::-1])]
    return xp.concat(parts, axis=2)


def operands(rng):
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in [(2, 3, 37, 24), (2, 3, 24, 40), (2, 37, 120)]]


@pytest.mark.parametrize("device", ["interpreted_sm90", "opencl_graph", "cuda_graph"], indirect=True)
@pytest.mark.parametrize("function", [merged_heads, transposed, concatenated])
def test_values(device, function, rng):
    given = operands(rng)
    found = td.jit(lambda a, b, other: function(td, a, b, other), device=device)(*given)
    np.testing.assert_array_equal(found, function(np, *given))


@pytest.mark.parametrize(("function", "matmuls"), [(merged_heads, 1), (transposed, 1), (concatenated, 2)])
def test_only_the_matmuls_are_kernels(function, matmuls, rng):
    graph = td.jit(lambda a, b, other: function(td, a, b, other)).graph(*operands(rng))
    assert len(program_for(graph, Cuda(), td.float32, "graph").calls) == matmuls
