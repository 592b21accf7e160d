from expecttest import assert_expected_inline

from tandem.compiler.tile.passes.masks import simplify_masks
from tests.interpreted import operations, transformed


def test_only_the_predicates_that_can_fail_stay():
    text = """
        Program(threads=32)
        n = Dim(min=1, max=100)
        lane = Dimension(extent=32, stride=1)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float32, GLOBAL)
        row: int32 < n = Loop(stop=n):
          When([row < n]):
            x: float32[lane] = Load(p1[32*row + lane], mask=[-1 < lane - 1, lane < 32], valid=[32*row + lane < 32*n])
            When([row < n - 1, -1 < row]):
              Store(p0[32*row + lane], x, mask=[lane < 31, row < 100])
    """
    assert_expected_inline(
        operations(transformed(text, simplify_masks, n=7)),
        """\
row: int32 < n = Loop(stop=n):
  x: float32[lane] = Load(p1[lane + row*32], mask=[-1 < lane - 1])
  When([row < n - 1]):
    Store(p0[lane + row*32], x, mask=[lane < 31])""",
    )
