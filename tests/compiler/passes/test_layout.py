"""Layout propagation: the graphs that it leaves, and that they compute the same values."""
# ruff: noqa: E501

from dataclasses import replace

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem import nn
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.gpu.module import program_for
from tandem.compiler.composites.resize import LINEAR, Points, Ratio
from tandem.compiler.ir.kernel import MatmulKernel
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.passes.decompose import decompose
from tandem.compiler.passes.layout import propagate_layouts
from tandem.compiler.pipeline import compile_graph
from tandem.importers import sampling
from tandem.nn import functional
from tests.convolutions import GPU, interpreted, lowered
from tests.random_programs import with_large
from tests.support import Chooser, assert_close, seeds


def test_an_input_with_its_channels_last_keeps_them_there():
    graph = parse_graph("""
        %x: float32[2, 5, 7, 3] = Input('x')
        %bias: float32[3, 1, 1] = Input('bias')
        %image = Permute(axes=(0, 3, 1, 2)) %x
        %biases = Broadcast(shape=(2, 3, 5, 7)) %bias
        %sum = Elementwise(Fn.ADD) %image %biases
        %both = Concat(axis=1) %sum %image
        %y = Permute(axes=(0, 2, 3, 1)) %both
        %pixels = Reshape(shape=(2, 6, 35)) %both
        %totals = Reduce(Fn.ADD, axis=2) %pixels
        output 'y' %y
        output 'totals' %totals
    """)
    assert_expected_inline(
        str(propagate_layouts(graph, GPU)),
        """\
%0: float32[2, 5, 7, 3] = Input('x')
%1: float32[3, 1, 1] = Input('bias')
%2: float32[1, 1, 1, 3] = Reshape((1, 1, 1, 3)) %1
%3: float32[2, 5, 7, 3] = Broadcast((2, 5, 7, 3)) %2
%4: float32[2, 5, 7, 3] = Elementwise(Fn.ADD) %0 %3
%5: float32[2, 5, 7, 6] = Concat(axis=3) %4 %0
%6: float32[2, 35, 6] = Reshape((2, 35, 6)) %5
%7: float32[2, 6] = Reduce(Fn.ADD, axis=1) %6
output 'y' %5
output 'totals' %7""",
    )


def test_an_order_spreads_backward_from_implicit_gemm():
    graph = parse_graph("""
        %x: float32[2, 8, 5] = Input('x')
        %w: float32[8, 4] = Input('w')
        %both = Concat(axis=2) %x %x
        %image = Permute(axes=(0, 2, 1)) %both
        %y = Convolve(Patches((2, 10, 8), ((0, 1), (1, 1), (2, 1)), (0, 0, 0)), window=1) %image %w
        output 'y' %y
    """)
    assert_expected_inline(
        str(propagate_layouts(graph, GPU)),
        """\
%0: float32[2, 8, 5] = Input('x')
%1: float32[8, 4] = Input('w')
%2: float32[2, 5, 8] = Permute((0, 2, 1)) %0
%3: float32[2, 10, 8] = Concat(axis=1) %2 %2
%4: float32[2, 10, 4] = Convolve(patches=Patches((2, 10, 8), walks=((0, 1), (1, 1), (2, 1)), starts=(0, 0, 0)), window=1) %3 %1
output 'y' %4""",
    )


def test_other_transposes_are_left_alone():
    graph = parse_graph("""
        %x: float32[5, 7] = Input('x')
        %t = Permute(axes=(1, 0)) %x
        %y = Elementwise(Fn.EXP) %t
        output 'y' %y
    """)
    assert str(propagate_layouts(graph, GPU)) == str(graph)


def doubled(x):
    for axis in (2, 3):
        x = sampling.filtered(x, axis, Points.centred(Ratio(1, 2), 2 * x.shape[axis]), LINEAR, Ratio(1), within=False)
    return x


STEPS = [
    lambda x: td.tanh(x) * x,
    lambda x: td.concat([x, x[:, :1] * 2], axis=1),
    lambda x: td.pad(x, [(0, 0), (1, 0), (0, 1), (2, 0)]),
    lambda x: x[:, ::-1, :, ::2],
    lambda x: functional.batch_norm(x, None, None, training=True) if x[:, 0].size > 4 else x,
    lambda x: functional.max_pool2d(x, 3, 2, 1),
    lambda x: functional.avg_pool2d(x, 3, 1, 1),
    lambda x: x * td.mean(x, (2, 3), keepdims=True),
    lambda x: x - td.max(x, 1, keepdims=True),
    lambda x: x + td.sum(x, 2, keepdims=True),
    lambda x: td.swapaxes(x, 2, 3),
    lambda x: td.reshape(td.sin(td.flatten(x, 1)), x.shape),
    lambda x: td.reshape(x, (*x.shape[:2], 1, -1)),
    lambda x: td.updated(x, (slice(None), 0), td.cos(x[:, -1])),
    lambda x: functional.conv2d(
        x, td.asarray(np.ones((x.shape[1], 1, 3, 1)) / 3, td.float64), padding=(1, 0), groups=x.shape[1]
    ),
    doubled,
]


@pytest.mark.parametrize("seed", seeds(30, 300))
def test_random_regions_keep_their_values_and_gradients(seed):
    choose, rng = Chooser(seed), np.random.default_rng(seed)
    steps, channels_last = [choose(STEPS) for _ in range(4)], choose([False, True])
    steps.insert(
        choose(range(5)), lambda x: functional.conv2d(x, np.cos(np.indices((3, x.shape[1], 1, 3)).sum(0)), padding=1)
    )

    def network(x):
        x = td.moveaxis(x, -1, 1) if channels_last else x
        for step in steps:
            x = step(x)
        return x

    x = rng.standard_normal([choose([1, 2, 5]) for _ in range(4)])
    graph = td.jit(lambda x: (network(x), td.grad(lambda x: td.sum(td.sin(network(x))))(x))).graph(x)
    for actual, expected in zip(
        interpreted(lowered(graph, replace(GPU, costs=with_large(Cuda().target(td.float32).costs, 1))), x),
        interpreted(decompose(graph), x),
        strict=True,
    ):
        assert_close(actual, expected, 1e-8)


def transposing_kernels(program):
    """Those that walk some large tensor along one axis, and another along another."""
    found = []
    for kernel in (call.kernel for call in program.calls if not isinstance(call.kernel, MatmulKernel)):
        sizes = [(x, np.prod([vmax(a.extent) for a in kernel.axes if x.stride(a) != 0])) for x in kernel.accesses]
        innermost = {next((a for a in kernel.axes if x.stride(a) == 1), None) for x, size in sizes if size >= 1 << 20}
        if len(innermost) > 1:
            found.append(kernel)
    return found


def test_a_training_step_transposes_only_its_images():
    layers = [
        nn.Conv2d(*channels, width, stride, width // 2)
        for *channels, width, stride in [(16, 32, 7, 2), (32, 32, 3, 1), (32, 32, 1, 1), (64, 32, 3, 2)]
    ]
    norms = [nn.BatchNorm2d(32) for _ in layers]
    model = nn.ModuleList([*layers, *norms])

    def loss(model, images):
        def block(i, x):
            return td.relu(model[4 + i](model[i](x)))

        x = functional.max_pool2d(block(0, images), 3, 2, 1)
        x = block(2, block(1, x)) + x
        x = td.concat([x, doubled(functional.avg_pool2d(x, 2))], axis=1)
        return td.sum(td.mean(block(3, x), (2, 3)) ** 2)

    graph = td.jit(td.grad(loss)).graph(model, np.broadcast_to(np.float32(0), (64, 16, 192, 192)))
    assert len(transposing_kernels(compile_graph(graph, Cuda().target(td.bfloat16)))) == 1


def test_a_reduction_reads_nothing_across_its_rows(rng):
    def function(x, y):
        return td.softmax(x + y.mT, -1)

    x, y = rng.standard_normal((11, 197, 259), np.float32), rng.standard_normal((11, 259, 197), np.float32)
    copy, softmax = (
        call.kernel for call in program_for(td.jit(function).graph(x, y), Cuda(), td.float32, "graph").calls
    )
    assert copy.family == "map" and {load.stride(softmax.columns) for load in softmax.loads} == {1}
    terms = np.exp(np.float64(x) + y.mT)
    np.testing.assert_allclose(td.jit(function, device="opencl")(x, y), terms / terms.sum(-1, keepdims=True), rtol=1e-5)
