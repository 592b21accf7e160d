"""What becomes of a kernel that its device cannot take."""

from expecttest import assert_expected_inline

from tandem.compiler.ir.kernel import Apply, AttentionKernel
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.pipeline import stages
from tandem.compiler.target import Target


def before_and_after(text, fits, **features):
    """The family and the call of each kernel, on both sides of the pass."""
    found = dict(stages(parse_graph(text), Target("test", fits=fits, **features)))
    lines = (found[name].split("\n") for name in ("lowered", "fitted"))
    return ["\n".join(x.partition(" (")[0] for x in stage if not x.startswith(" ")) for stage in lines]


CHAINS = """
    %0: float32[8] = Input('x')
    %1: float32[5] = Input('y')
    %2 = Elementwise(Fn.EXP) %0
    %3 = Elementwise(Fn.SIN) %2
    %4 = Elementwise(Fn.COS) %3
    %5 = Elementwise(Fn.LOG) %4
    %6 = Elementwise(Fn.EXP) %1
    %7 = Elementwise(Fn.SIN) %6
    %8 = Elementwise(Fn.COS) %7
    output 'long' %5
    output 'short' %8
"""


def test_only_the_kernel_that_is_too_long_is_split():
    before, after = before_and_after(CHAINS, lambda kernel: sum(isinstance(x, Apply) for x in kernel.body) <= 3)
    assert_expected_inline(
        before,
        """\
k0 = map
k1 = map
%5 = k0(%0)
%8 = k1(%1)""",
    )
    assert_expected_inline(
        after,
        """\
k0 = map
k1 = map
k2 = map
%3 = k0(%0)
%5 = k1(%3)
%8 = k2(%1)""",
    )


def test_a_kernel_first_gives_up_its_further_outputs():
    text = """
        %0: float32[8, 9] = Input('x')
        %1 = Reduce(Fn.MAX, axis=1) %0
        %2 = Reduce(Fn.MIN, axis=1) %0
        output 'max' %1
        output 'min' %2
    """
    before, after = before_and_after(text, lambda kernel: not kernel.extras)
    assert_expected_inline(
        before,
        """\
k0 = row
%2, %1 = k0(%0)""",
    )
    assert_expected_inline(
        after,
        """\
k0 = row
k1 = row
%1 = k0(%0)
%2 = k1(%0)""",
    )


def test_attention_that_does_not_fit_stores_its_scores():
    text = """
        %0: bfloat16[2, 64, 16] = Input('q')
        %1: bfloat16[2, 64, 16] = Input('k')
        %2 = Permute((0, 2, 1)) %1
        %3 = MatMul() %0 %2
        %4 = Softmax(axis=2) %3
        %5 = Cast(bfloat16) %4
        %6 = MatMul() %5 %1
        output 'y' %6
    """
    features = {"max_head_dim": 64, "least_scores": 0}
    before, after = before_and_after(text, lambda kernel: not isinstance(kernel, AttentionKernel), **features)
    assert_expected_inline(
        before,
        """\
k0 = attention
%4 = k0(%0, %1)""",
    )
    assert_expected_inline(
        after,
        """\
k0 = contraction
k1 = row
k2 = contraction
%3 = k0(%0, %1)
%25 = k1(%3)
%26 = k2(%25, %1)""",
    )


def test_a_single_operation_stays_though_it_does_not_fit():
    _, after = before_and_after(CHAINS, lambda kernel: False)
    assert sum(line.startswith("%") for line in after.split("\n")) == 7
