"""The lowering of convolutions and pooling. The reference interprets the lowered graphs, and PyTorch is the oracle."""
# ruff: noqa: E501

import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.implicit_gemm import lower_convolutions
from tests.convolutions import TARGETS, interpreted, lowered, random_convolution, random_pooling
from tests.support import assert_close, seeds


@pytest.mark.parametrize("seed", seeds(24, 150))
@pytest.mark.parametrize("make", [random_convolution, random_pooling])
def test_lowering_keeps_values_and_gradients(make, seed):
    case, dims = make(seed), {}
    if seed % 4 == 3:
        shape = case.arrays[0].shape
        dims = {"x": {0: td.Dim("batch", max=4), len(shape) - 1: td.Dim("width", min=shape[-1] - 1, max=40)}}
    graph = td.jit(lambda x, *rest: case.with_gradients(x, *rest), dims=dims).graph(*case.arrays)
    for name, target in TARGETS.items():
        for actual, expected in zip(interpreted(lowered(graph, target), *case.arrays), case.expected(), strict=True):
            assert_close(actual, expected, 1e-6, name)


def after(op, *types, target="gpu"):
    operands = "\n".join(f"%{i}: {kind} = Input('{i}')" for i, kind in enumerate(types))
    graph = parse_graph(f"{operands}\n%y = {op} {' '.join(f'%{i}' for i in range(len(types)))}\noutput 'y' %y")
    return str(lower_convolutions(graph, TARGETS[target]))


def test_a_convolution_reads_its_image_with_the_channels_last():
    text = after("Conv((WindowDim(3, 9, padding=1),))", "float32[2, 1, 8, 9]", "float32[1, 4, 8, 3]")
    assert_expected_inline(
        text,
        """\
%0: float32[2, 1, 8, 9] = Input('0')
%1: float32[1, 4, 8, 3] = Input('1')
%2: float32[2, 8, 9] = Reshape((2, 8, 9)) %0
%3: float32[2, 9, 8] = Permute((0, 2, 1)) %2
%4: float32[4, 8, 3] = Reshape((4, 8, 3)) %1
%5: float32[3, 8, 4] = Permute((2, 1, 0)) %4
%6: float32[24, 4] = Reshape((24, 4)) %5
%7: float32[2, 9, 4] = Convolve(patches=Patches((2, 9, 3, 8), walks=((0, 1), (1, 1), (1, 1), (2, 1)), starts=(0, -1, 0), padded=(1,)), window=2) %3 %6
%8: float32[2, 4, 9] = Permute((0, 2, 1)) %7
%9: float32[2, 1, 4, 9] = Reshape((2, 1, 4, 9)) %8
output 'y' %9""",
    )


def test_a_strided_data_gradient_is_a_convolution_for_each_phase():
    text = after("ConvTranspose((WindowDim(3, 4, stride=2),), (9,))", "float32[2, 1, 8, 4]", "float32[1, 8, 5, 3]")
    lines = [line for line in text.splitlines() if "Convolve" in line or "Update" in line or "Slice" in line]
    assert_expected_inline(
        "\n".join(lines),
        """\
%7: float32[1, 5, 8, 2] = Slice(axis=3, start=2, step=-2, length=2) %6
%11: float32[2, 5, 5] = Convolve(patches=Patches((2, 5, 2, 8), walks=((0, 1), (1, 1), (1, 1), (2, 1)), starts=(0, -1, 0), padded=(1,)), window=2) %5 %10
%14: float32[2, 1, 5, 9] = Update((0, 0, 0, 0), steps=(1, 1, 1, 2)) %3 %13
%15: float32[1, 5, 8, 1] = Slice(axis=3, start=1, step=-2, length=1) %6
%19: float32[2, 4, 5] = Convolve(patches=Patches((2, 4, 8), walks=((0, 1), (1, 1), (2, 1)), starts=(0, 0, 0)), window=1) %5 %18
%22: float32[2, 1, 5, 9] = Update((0, 0, 0, 1), steps=(1, 1, 1, 2)) %14 %21""",
    )


def test_a_weight_gradient_is_a_matmul_over_patches_of_whole_vectors():
    text = after("ConvWeightGradient((WindowDim(3, 7),))", "float32[2, 1, 3, 9]", "float32[2, 1, 4, 7]")
    assert_expected_inline(
        text,
        """\
%0: float32[2, 1, 3, 9] = Input('0')
%1: float32[2, 1, 4, 7] = Input('1')
%2: float32[2, 4, 7] = Reshape((2, 4, 7)) %1
%3: float32[2, 7, 4] = Permute((0, 2, 1)) %2
%4: float32[14, 4] = Reshape((14, 4)) %3
%5: float32[4, 14] = Permute((1, 0)) %4
%6: float32[2, 3, 9] = Reshape((2, 3, 9)) %0
%7: float32[2, 9, 3] = Permute((0, 2, 1)) %6
%8: float32[2, 9, 8] = Patches((2, 9, 8), walks=((0, 1), (1, 1), (2, 1)), starts=(0, 0, 0), padded=(2,)) %7
%9: float32[2, 7, 3, 8] = Patches((2, 7, 3, 8), walks=((0, 1), (1, 1), (1, 1), (2, 1)), starts=(0, 0, 0)) %8
%10: float32[14, 24] = Reshape((14, 24)) %9
%11: float32[4, 24] = MatMul() %5 %10
%12: float32[1, 4, 3, 8] = Reshape((1, 4, 3, 8)) %11
%13: float32[1, 4, 3, 3] = Slice(axis=3, start=0, step=1, length=3) %12
%14: float32[1, 4, 3, 3] = Permute((0, 1, 3, 2)) %13
output 'y' %14""",
    )


def test_pooling_is_a_load_for_each_tap():
    text = after("ReduceWindow((WindowDim(2, 5, stride=2),), Fn.MAX)", "float32[3, 9]")
    assert_expected_inline(
        text,
        """\
%0: float32[3, 9] = Input('0')
%1: float32[3, 5] = Patches((3, 5), walks=((0, 1), (1, 2)), starts=(0, 0), padded=(1,), fill=-inf) %0
%2: float32[3, 5] = Patches((3, 5), walks=((0, 1), (1, 2)), starts=(0, 1), padded=(1,), fill=-inf) %0
%3: float32[3, 5] = Elementwise(Fn.MAX) %1 %2
output 'y' %3""",
    )
