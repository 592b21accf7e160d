from expecttest import assert_expected_inline

from tandem.compiler.tile.passes.dead_code import eliminate_dead_code
from tests.interpreted import operations, transformed


def test_unread_values_go_with_what_only_they_read():
    text = """
        Program(threads=1)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float32, GLOBAL)
        unread: int32 < 9 = Index(8)
        outside: float32 = Load(p1[unread])
        one: float32 = Constant(1.0)
        i: int32 < 4 = Loop(stop=4):
          at: int32 < 8 = Index(2*i)
          x: float32 = Load(p1[at])
          dead: float32 = Map(MUL, [x, outside])
          y: float32 = Map(ADD, [x, one])
          Store(p0[i], y)
    """
    assert_expected_inline(
        operations(transformed(text, eliminate_dead_code)),
        """\
one: float32 = Constant(1.0)
i: int32 < 4 = Loop(stop=4):
  at: int32 < 8 = Index(i*2)
  x: float32 = Load(p1[at])
  y: float32 = Map(ADD, [x, one])
  Store(p0[i], y)""",
    )


def test_an_extent_and_a_check_of_an_index_stay_though_nothing_reads_them():
    text = """
        Program(threads=1)
        n = Dim(min=1, max=8)
        e = Dimension(extent=count)
        p0 = Buffer(int32, GLOBAL)
        p1 = Buffer(int32, GLOBAL)
        count: int32 < 9 = Index(n)
        x: int32[e] = Load(p1[e])
        at: int32[e] = CheckIndex(x, limit=4)
        Store(p0[e], x)
    """
    assert_expected_inline(
        operations(transformed(text, eliminate_dead_code, n=5)),
        """\
count: int32 < 9 = Index(n)
x: int32[e] = Load(p1[e])
at: int32[e] = CheckIndex(x, limit=4)
Store(p0[e], x)""",
    )
