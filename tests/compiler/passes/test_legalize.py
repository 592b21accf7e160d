"""The copies that stand where a view will not do."""

from expecttest import assert_expected_inline

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.legalize import legalize
from tandem.compiler.target import Target


def legalized(text, **features):
    return str(legalize(parse_graph(text), Target("test", **features)))


def test_outputs_and_what_is_overwritten_get_tensors_of_their_own():
    text = """
        %x: float32[4] = Input('x')
        %part: float32[2] = Input('part')
        %y = Update((1,), steps=(1,)) %x %part
        output 'a' %y
        output 'b' %y
        output 'c' %part
    """
    assert_expected_inline(
        legalized(text),
        """\
%0: float32[4] = Input('x')
%1: float32[2] = Input('part')
%2: float32[4] = Copy(float32) %0
%3: float32[4] = Update((1,), steps=(1,)) %2 %1
%4: float32[4] = Copy(float32) %3
%5: float32[2] = Copy(float32) %1
output 'a' %3
output 'b' %4
output 'c' %5""",
    )


MATMUL = """
    %x: bfloat16[24, 16] = Input('x')
    %w: bfloat16[24, 17] = Input('w')
    %t = Permute((1, 0)) %x
    %y = MatMul() %t %w
    output 'y' %y
"""


def test_only_an_operand_that_the_target_cannot_read_is_copied():
    assert legalized(MATMUL) == str(parse_graph(MATMUL))
    assert_expected_inline(
        legalized(MATMUL, aligned_operands=(dtypes.bfloat16,)),
        """\
%0: bfloat16[24, 16] = Input('x')
%1: bfloat16[24, 17] = Input('w')
%2: bfloat16[16, 24] = Permute((1, 0)) %0
%3: bfloat16[24, 17] = Copy(bfloat16) %1
%4: float32[16, 17] = MatMul() %2 %3
output 'y' %4""",
    )
    assert_expected_inline(
        legalized(MATMUL, transposes_lhs=False),
        """\
%0: bfloat16[24, 16] = Input('x')
%1: bfloat16[24, 17] = Input('w')
%2: bfloat16[16, 24] = Permute((1, 0)) %0
%3: bfloat16[16, 24] = Copy(bfloat16) %2
%4: float32[16, 17] = MatMul() %3 %1
output 'y' %4""",
    )


def test_a_matmul_of_a_type_without_a_matrix_unit_becomes_a_sum():
    assert_expected_inline(
        legalized(MATMUL, matrix_types=()),
        """\
%0: bfloat16[24, 16] = Input('x')
%1: bfloat16[24, 17] = Input('w')
%2: bfloat16[16, 24] = Permute((1, 0)) %0
%3: float32[16, 24] = Cast(float32) %2
%4: float32[16, 24, 1] = Reshape((16, 24, 1)) %3
%5: float32[16, 24, 17] = Broadcast((16, 24, 17)) %4
%6: float32[24, 17] = Cast(float32) %1
%7: float32[1, 24, 17] = Reshape((1, 24, 17)) %6
%8: float32[16, 24, 17] = Broadcast((16, 24, 17)) %7
%9: float32[16, 24, 17] = Elementwise(Fn.MUL) %5 %8
%10: float32[16, 17] = Reduce(Fn.ADD, axis=1) %9
output 'y' %10""",
    )
