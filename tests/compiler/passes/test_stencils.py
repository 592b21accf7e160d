"""The loads that depthwise convolution and pooling become. Their values are tested with implicit GEMM's."""

from expecttest import assert_expected_inline

from tests.compiler.passes.test_implicit_gemm import after

DEPTHWISE = "Conv((WindowDim(2, 9, padding=1),))", "float32[2, 3, 1, 9]", "float32[3, 1, 1, 2]"


def test_a_depthwise_convolution_is_a_sum_over_its_taps():
    assert_expected_inline(
        after(*DEPTHWISE),
        """\
%0: float32[2, 3, 1, 9] = Input('0')
%1: float32[3, 1, 1, 2] = Input('1')
%2: float32[2, 3, 1, 9] = Patches((2, 3, 1, 9), walks=((0, 1), (1, 1), (1, 0), (3, 1)), starts=(0, 0, 0, -1), padded=(3,)) %0
%3: float32[2, 3, 1, 9] = Patches((2, 3, 1, 9), walks=((2, 0), (0, 1), (1, 1), (2, 0)), starts=(0, 0, 0, 0)) %1
%4: float32[2, 3, 1, 9] = Elementwise(Fn.MUL) %2 %3
%5: float32[2, 3, 1, 9] = Patches((2, 3, 1, 9), walks=((0, 1), (1, 1), (1, 0), (3, 1)), starts=(0, 0, 0, 0), padded=(3,)) %0
%6: float32[2, 3, 1, 9] = Patches((2, 3, 1, 9), walks=((2, 0), (0, 1), (1, 1), (2, 0)), starts=(0, 0, 0, 1)) %1
%7: float32[2, 3, 1, 9] = Elementwise(Fn.MUL) %5 %6
%8: float32[2, 3, 1, 9] = Elementwise(Fn.ADD) %4 %7
output 'y' %8""",  # noqa: E501
    )


def test_a_device_that_cannot_pad_its_loads_pads_the_image_in_memory():
    text = after("ReduceWindow((WindowDim(2, 5, stride=2),), Fn.MAX)", "float32[3, 9]", target="dma without padding")
    assert_expected_inline(
        text,
        """\
%0: float32[3, 9] = Input('0')
%1: float32[] = Constant(-inf)
%2: float32[3, 10] = Broadcast((3, 10)) %1
%3: float32[3, 10] = Update((0, 0), steps=(1, 1)) %2 %0
%4: float32[3, 5] = Patches((3, 5), walks=((0, 1), (1, 2)), starts=(0, 0)) %3
%5: float32[3, 5] = Patches((3, 5), walks=((0, 1), (1, 2)), starts=(0, 1)) %3
%6: float32[3, 5] = Elementwise(Fn.MAX) %4 %5
%7: float32[3, 5] = Hint(stored=True) %6
output 'y' %7""",
    )


def test_a_wide_window_is_a_reduction_loop():
    assert_expected_inline(
        after("ReduceWindow((WindowDim(33, 8),), Fn.ADD)", "float32[3, 40]"),
        """\
%0: float32[3, 40] = Input('0')
%1: float32[3, 8, 33] = Patches((3, 8, 33), walks=((0, 1), (1, 1), (1, 1)), starts=(0, 0), fill=0.0) %0
%2: float32[3, 8] = Reduce(Fn.ADD, axis=2) %1
output 'y' %2""",
    )
