"""Long sums with few results become parts that run side by side."""

from dataclasses import replace

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.reference import Interpreter
from tandem.compiler.ir.kernel import MatmulKernel
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.symbolic import evaluate, product
from tandem.compiler.passes.split_k import split_reductions
from tandem.compiler.pipeline import compile_graph
from tests.random_programs import vary_costs, with_large
from tests.support import assert_close

H100 = Cuda().target(td.float32)


def matmul(m, k, n, dtype="bfloat16"):
    return parse_graph(f"""
        {"dim k 0:400000" if k == "k" else ""}
        %a: {dtype}[{m}, {k}] = Input('a')
        %b: {dtype}[{k}, {n}] = Input('b')
        %c = MatMul() %a %b
        output 'c' %c
    """)


def test_a_k_that_divides_evenly():
    assert_expected_inline(
        str(split_reductions(matmul(768, 8192, 768), H100)),
        """\
%0: bfloat16[768, 8192] = Input('a')
%1: bfloat16[8192, 768] = Input('b')
%2: bfloat16[768, 4, 2048] = Reshape((768, 4, 2048)) %0
%3: bfloat16[4, 768, 2048] = Permute((1, 0, 2)) %2
%4: bfloat16[4, 2048, 768] = Reshape((4, 2048, 768)) %1
%5: float32[4, 768, 768] = MatMul() %3 %4
%6: float32[768, 768] = Reduce(Fn.ADD, axis=0) %5
output 'c' %6""",
    )


def test_a_remainder_is_one_more_matmul():
    assert_expected_inline(
        str(split_reductions(matmul(256, 50257, 256), H100)),
        """\
%0: bfloat16[256, 50257] = Input('a')
%1: bfloat16[50257, 256] = Input('b')
%2: bfloat16[256, 50120] = Slice(axis=1, start=0, step=1, length=50120) %0
%3: bfloat16[256, 35, 1432] = Reshape((256, 35, 1432)) %2
%4: bfloat16[35, 256, 1432] = Permute((1, 0, 2)) %3
%5: bfloat16[50120, 256] = Slice(axis=0, start=0, step=1, length=50120) %1
%6: bfloat16[35, 1432, 256] = Reshape((35, 1432, 256)) %5
%7: float32[35, 256, 256] = MatMul() %4 %6
%8: float32[256, 256] = Reduce(Fn.ADD, axis=0) %7
%9: bfloat16[256, 137] = Slice(axis=1, start=50120, step=1, length=137) %0
%10: bfloat16[137, 256] = Slice(axis=0, start=50120, step=1, length=137) %1
%11: float32[256, 256] = MatMul() %9 %10
%12: float32[256, 256] = Elementwise(Fn.ADD) %8 %11
output 'c' %12""",
    )


def test_a_long_reduction():
    graph = parse_graph("""
        %x: float32[2, 100003] = Input('x')
        %y = Reduce(Fn.MAX, axis=1) %x
        output 'y' %y
    """)
    assert_expected_inline(
        str(split_reductions(graph, H100)),
        """\
%0: float32[2, 100003] = Input('x')
%1: float32[2, 66, 1723] = Window(axis=1, size=66, dilation=1512, count=1723, step=1) %0
%2: float32[2, 66] = Reduce(Fn.MAX, axis=2) %1
%3: float32[2] = Reduce(Fn.MAX, axis=1) %2
output 'y' %3""",
    )


@pytest.mark.parametrize("shape", [(256, 1000, 256), (4096, 8192, 4096), (1, 50257, 256)], ids=str)
def test_short_wide_and_narrow_matmuls_stay_whole(shape):
    graph = matmul(*shape)
    assert str(split_reductions(graph, H100)) == str(graph)


@pytest.mark.parametrize("shape", [(256, 50257, 256), (64, 400000, 576), (576, 400001, 64), (128, "k", 64)], ids=str)
def test_most_of_any_k_is_spread_over_many_tiles(shape):
    graph = matmul(*shape)
    sizes = dict.fromkeys(graph.dims, 123457)
    kernels = [call.kernel for call in compile_graph(graph, H100).calls if isinstance(call.kernel, MatmulKernel)]
    main = max(kernels, key=lambda kernel: evaluate(kernel.macs, sizes))
    parts = evaluate(product(axis.extent for axis in main.axes[:-2]), sizes)
    assert 66 <= H100.costs.matmul_tiles(parts, shape[0], shape[2]) <= 132
    assert evaluate(main.macs, sizes) > 0.99 * sum(evaluate(kernel.macs, sizes) for kernel in kernels)


@pytest.mark.parametrize("k", [0, 1, 1001, 50257])
def test_a_dynamic_k_keeps_its_result(k, rng):
    graph = split_reductions(matmul(17, "k", 19, "float32"), H100)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(17, k), (k, 19)])
    assert "Reduce" in str(graph)
    assert_close(Interpreter(graph).run([a, b], {graph.dims[0]: k})[0][0], np.float64(a) @ b, 0)


@pytest.mark.parametrize("device", ["opencl_graph", "sim", "cuda_graph"], indirect=True)
@pytest.mark.parametrize(
    "dims", [None, {"a": {1: (k := td.Dim("k", max=3001))}, "b": {0: k}}], ids=["fixed", "dynamic"]
)
def test_on_devices(device, dims, rng, monkeypatch, tmp_path):
    vary_costs(monkeypatch, tmp_path, lambda costs: replace(with_large(costs, 2048), processors=40))
    f = td.jit(lambda a, b: td.relu(a @ b + 1), device=device, dims=dims, dtype="bf16")
    for k in (3001, 77, 0) if dims else (3001,):
        a, b = (rng.integers(-1, 2, shape).astype(np.float32) for shape in [(17, k), (k, 19)])
        assert_close(f(a, b), np.maximum(np.float64(a) @ b + 1, 0), 0)
        assert device == "sim" or k < 3001 or f.stats.launches >= 3
