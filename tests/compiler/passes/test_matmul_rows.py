"""A linear layer on flattened rows takes its activation as an epilogue."""

import numpy as np

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.compiler.pipeline import compile_graph
from tests.support import assert_close


def layer(x, w, b, f=td):
    flat = f.reshape(x, (15, 20)) @ w + b
    return f.tanh(f.reshape(flat, (3, 5, 20))) * x, flat


def test_it_is_one_kernel_even_if_the_flat_result_is_wanted_too(rng):
    arguments = [rng.standard_normal(shape, np.float32) for shape in ((3, 5, 20), (20, 20), (20,))]
    assert len(compile_graph(td.jit(layer).graph(*arguments), Cuda().target(td.float32)).launches) == 1
    expected = layer(*map(np.float64, arguments), np)
    for found, exact in zip(td.jit(layer, device="opencl")(*arguments), expected, strict=True):
        assert_close(found.numpy(), exact, 1e-5)
