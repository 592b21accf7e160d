from expecttest import assert_expected_inline

from tandem.compiler.tile.passes.barriers import insert_barriers
from tests.interpreted import operations, transformed

HEADER = """
        Program(threads=8)
        i = Dimension(extent=8, stride=1)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float32, GLOBAL)
        a = Buffer(float32, SHARED, shape=[8])
        b = Buffer(float32, SHARED, shape=[8], start=32)
        over_a = Buffer(float32, SHARED, shape=[8])
        x: float32[i] = Load(p1[i])"""


def test_one_barrier_serves_several_writes_and_another_guards_reused_bytes():
    text = f"""{HEADER}
        Store(a[i], x)
        Store(b[i], x)
        y: float32[i] = Load(a[7 - i])
        z: float32[i] = Load(b[7 - i])
        Store(over_a[i], z)
        Store(p0[i], y)
    """
    assert_expected_inline(
        operations(transformed(text, insert_barriers)),
        """\
x: float32[i] = Load(p1[i])
Store(a[i], x)
Store(b[i], x)
Barrier()
y: float32[i] = Load(a[7 - i])
z: float32[i] = Load(b[7 - i])
Barrier()
Store(over_a[i], z)
Store(p0[i], y)""",
    )


def test_a_write_in_a_loop_waits_for_the_reads_of_the_iteration_before():
    text = f"""{HEADER}
        row: int32 < 3 = Loop(stop=3):
          Store(a[i], x)
          y: float32[i] = Load(a[7 - i])
          Store(p0[8*row + i], y)
    """
    assert_expected_inline(
        operations(transformed(text, insert_barriers)),
        """\
x: float32[i] = Load(p1[i])
row: int32 < 3 = Loop(stop=3):
  Barrier()
  Store(a[i], x)
  Barrier()
  y: float32[i] = Load(a[7 - i])
  Store(p0[i + row*8], y)""",
    )


def test_a_loop_that_only_reads_has_its_barrier_outside():
    text = f"""{HEADER}
        Store(a[i], x)
        row: int32 < 3 = Loop(stop=3):
          y: float32 = Load(a[row])
          Store(p0[8*row + i], y)
    """
    assert_expected_inline(
        operations(transformed(text, insert_barriers)),
        """\
x: float32[i] = Load(p1[i])
Store(a[i], x)
Barrier()
row: int32 < 3 = Loop(stop=3):
  y: float32 = Load(a[row])
  Store(p0[i + row*8], y)""",
    )


def test_a_barrier_in_a_branch_does_not_serve_what_follows_it():
    text = f"""{HEADER}
        Store(a[i], x)
        tile: int32 < 2
        When([tile < 1]):
          y: float32[i] = Load(a[7 - i])
          Store(b[i], y)
        z: float32[i] = Load(a[7 - i])
        Store(p0[i], z)
    """
    assert_expected_inline(
        operations(transformed(text, insert_barriers)),
        """\
tile: int32 < 2
x: float32[i] = Load(p1[i])
Store(a[i], x)
When([tile < 1]):
  Barrier()
  y: float32[i] = Load(a[7 - i])
  Store(b[i], y)
Barrier()
z: float32[i] = Load(a[7 - i])
Store(p0[i], z)""",
    )


def test_a_pipeline_orders_its_own_buffers_but_not_the_reuse_of_their_bytes():
    text = f"""{HEADER}
        step: int32 < 3 = Pipeline(count=3, stages=1):
        produce:
          Store(a[i], x)
        consume:
          y: float32[i] = Load(a[7 - i])
          Store(p0[8*step + i], y)
        Store(over_a[i], x)
    """
    assert_expected_inline(
        operations(transformed(text, insert_barriers)),
        """\
x: float32[i] = Load(p1[i])
step: int32 < 3 = Pipeline(count=3, stages=1):
produce:
  Store(a[i], x)
consume:
  y: float32[i] = Load(a[7 - i])
  Store(p0[i + step*8], y)
Barrier()
Store(over_a[i], x)""",
    )
