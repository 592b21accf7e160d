import pytest
from expecttest import assert_expected_inline

from tandem.compiler.tile.passes.pipelining import software_pipeline, use_async_copies
from tandem.compiler.tile.passes.shared_memory import allocate
from tandem.compiler.tile.passes.vectorize import vectorize
from tests.interpreted import operations, transformed


def reversal(stages, offset=0, condition=""):
    """Reverses n rows of 32 through shared memory."""
    return f"""
        Program(threads=8)
        n = Dim(min=1, max=9)
        i = Dimension(extent=8, stride=1)
        e = Dimension(extent=4)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float32, GLOBAL)
        row = Buffer(float32, SHARED, shape=[32])
        step: int32 < n = Pipeline(count=n, stages={stages}, condition=[{condition}]):
        produce:
          x: float32[i, e] = Load(p1[32*step + 4*i + e + {offset}])
          Store(row[4*i + e], x)
        consume:
          y: float32[i, e] = Load(row[31 - 4*i - e])
          Store(p0[32*step + i + 8*e], y)
    """


def test_an_aligned_copy_of_16_bytes_becomes_asynchronous():
    assert_expected_inline(
        operations(transformed(reversal(2), vectorize, use_async_copies, n=3)),
        """\
step: int32 < n = Pipeline(count=n, stages=2):
produce:
  AsyncCopy(row[e + i*4], p1[e + i*4 + step*32], vector=Vector(layout=[e], aligned=True))
consume:
  y: float32[i, e] = Load(row[31 - e - i*4])
  Store(p0[e*8 + i + step*32], y)""",
    )


@pytest.mark.parametrize(
    "text",
    [
        reversal(2, offset=1),
        reversal(2).replace("float32", "float16"),
        reversal(2).replace("Store(row[4*i + e], x)", "w: float32[i, e] = Map(NEG, [x]); Store(row[4*i + e], w)"),
    ],
    ids=["misaligned", "8 bytes", "computed"],
)
def test_any_other_copy_goes_through_registers(text):
    before = transformed(text.replace("; ", "\n" + " " * 10), vectorize, n=3)
    assert use_async_copies(before) == before


def test_a_load_is_issued_before_the_consumer_and_stored_after_it():
    assert_expected_inline(
        operations(transformed(reversal(2), allocate, software_pipeline, n=3)),
        """\
step_turn: int32 = Loop(stop=1, unroll=FULLY):
  step: int32 < n = Index(step_turn)
  UseStage(['row'], stage=step_turn - (step_turn // 2)*2)
  x: float32[i, e] = Load(p1[e + i*4 + step*32], valid=[step_ < n])
  Store(row[e + i*4], x)
step_turn = Loop(stop=n):
  step = Index(step_turn + 1)
  UseStage(['row'], stage=step_turn + 1 - ((step_turn + 1) // 2)*2)
  x = Load(p1[e + i*4 + step*32], valid=[step_ < n])
  Barrier()
  When():
    step = Index(step_turn)
    UseStage(['row'], stage=step_turn - (step_turn // 2)*2)
    When():
      y: float32[i, e] = Load(row[31 - e - i*4])
      Store(p0[e*8 + i + step*32], y)
  Store(row[e + i*4], x)""",
    )


def test_asynchronous_copies_run_two_steps_ahead_in_three_stages():
    program = transformed(reversal(3), allocate, vectorize, use_async_copies, software_pipeline, n=5)
    assert_expected_inline(
        operations(program),
        """\
step_turn: int32 = Loop(stop=2, unroll=FULLY):
  step: int32 < n = Index(step_turn)
  UseStage(['row'], stage=step_turn - (step_turn // 3)*3)
  AsyncCopy(row[e + i*4], p1[e + i*4 + step*32], [step_ < n], vector=Vector(layout=[e], aligned=True))
  CommitCopies()
step_turn = Loop(stop=n):
  step = Index(step_turn + 2)
  UseStage(['row'], stage=step_turn + 2 - ((step_turn + 2) // 3)*3)
  WaitCopies(pending=1)
  Barrier()
  When():
    step = Index(step_turn)
    UseStage(['row'], stage=step_turn - (step_turn // 3)*3)
    When():
      y: float32[i, e] = Load(row[31 - e - i*4])
      Store(p0[e*8 + i + step*32], y)
  AsyncCopy(row[e + i*4], p1[e + i*4 + step*32], [step_ < n], vector=Vector(layout=[e], aligned=True))
  CommitCopies()
WaitCopies(pending=0)""",
    )


def test_one_stage_needs_a_barrier_on_each_side_of_the_consumer():
    assert_expected_inline(
        operations(transformed(reversal(1), allocate, software_pipeline, n=3)),
        """\
step_turn: int32 = Loop(stop=n):
  step: int32 < n = Index(step_turn)
  UseStage(['row'], stage=0)
  When():
    x: float32[i, e] = Load(p1[e + i*4 + step*32])
    Store(row[e + i*4], x)
    Barrier()
    y: float32[i, e] = Load(row[31 - e - i*4])
    Store(p0[e*8 + i + step*32], y)
    Barrier()""",
    )


@pytest.mark.parametrize("condition", ["", "0 < step - 2*(step // 2)"])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("stages", [1, 2, 4])
def test_any_count_of_steps_gives_the_same_results(stages, offset, condition):
    for n in (2, 3, 4, 9):
        transformed(reversal(stages, offset, condition), allocate, vectorize, use_async_copies, software_pipeline, n=n)
