# An operation prints on one line, however long.
# ruff: noqa: E501

from expecttest import assert_expected_inline

from tandem.compiler.tile.passes.vectorize import vectorize
from tests.interpreted import operations, transformed

HEADER = """
        Program(threads=32)
        n = Dim(min=1, max=128)
        lane = Dimension(extent=32, stride=1)
        pair = Dimension(extent=2)
        e = Dimension(extent=2)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float32, GLOBAL)"""


def test_a_vector_spans_the_contiguous_register_dimensions():
    text = f"""{HEADER}
        whole: float32[lane, pair, e] = Load(p1[4*lane + 2*pair + e])
        shifted: float32[lane, pair, e] = Load(p1[4*lane + 2*pair + e + n])
        halves: float32[lane, pair, e] = Load(p1[2*lane + 64*pair + e])
        strided: float32[lane, pair, e] = Load(p1[lane + 64*pair + 32*e])
        Store(p0[4*lane + 2*pair + e], whole)
    """
    assert_expected_inline(
        operations(transformed(text, vectorize, n=7)),
        """\
whole: float32[lane, pair, e] = Load(p1[e + lane*4 + pair*2], vector=Vector(layout=[e, pair], aligned=True))
shifted: float32[lane, pair, e] = Load(p1[n + e + lane*4 + pair*2], vector=Vector(layout=[e, pair], aligned=False))
halves: float32[lane, pair, e] = Load(p1[e + lane*2 + pair*64], vector=Vector(layout=[e], aligned=True))
strided: float32[lane, pair, e] = Load(p1[e*32 + lane + pair*64])
Store(p0[e + lane*4 + pair*2], whole, vector=Vector(layout=[e, pair], aligned=True))""",
    )


def test_a_mask_may_end_a_vector_early_but_not_start_it_late():
    text = f"""{HEADER}
        even: float32[lane, e] = Load(p1[2*lane + e], mask=[2*lane + e < 2*n])
        ends: float32[lane, e] = Load(p1[2*lane + e], mask=[2*lane + e < n])
        starts: float32[lane, e] = Load(p1[2*lane + e - 1], mask=[-1 < 2*lane + e - 1])
        Store(p0[2*lane + e], ends, mask=[lane < n])
    """
    assert_expected_inline(
        operations(transformed(text, vectorize, n=7)),
        """\
even: float32[lane, e] = Load(p1[e + lane*2], mask=[e + lane*2 < n*2], vector=Vector(layout=[e], aligned=True))
ends: float32[lane, e] = Load(p1[e + lane*2], mask=[e + lane*2 < n], vector=Vector(layout=[e], aligned=True, partial=[e + lane*2 < n]))
starts: float32[lane, e] = Load(p1[e + lane*2 - 1], mask=[-1 < e + lane*2 - 1])
Store(p0[e + lane*2], ends, mask=[lane < n], vector=Vector(layout=[e], aligned=True))""",
    )


def test_a_vector_lies_within_one_quotient():
    text = f"""{HEADER}
        inside: float32[lane, e] = Load(p1[2*lane + e + 100*((2*lane + e) // 6)])
        across: float32[lane, e] = Load(p1[2*lane + e + 100*((2*lane + e) // 5)])
        Store(p0[lane + 32*e], across)
    """
    assert_expected_inline(
        operations(transformed(text, vectorize)),
        """\
inside: float32[lane, e] = Load(p1[e + lane*2 + ((e + lane*2) // 6)*100], vector=Vector(layout=[e], aligned=True))
across: float32[lane, e] = Load(p1[e + lane*2 + ((e + lane*2) // 5)*100])
Store(p0[e*32 + lane], across)""",
    )
