"""The interpreter must expose the faults that a GPU would often hide, so each test plants one in a right program."""

import numpy as np
import pytest

from tandem.errors import IndexRangeError
from tests.interpreted import interpret

SUM = """
    Program(threads=32)
    n = Dim(min=1, max=32)
    lane = Dimension(extent=32, stride=1)
    p0 = Buffer(float32, GLOBAL)
    p1 = Buffer(float32, GLOBAL)
    x: float32[lane] = Load(p1[lane], mask=[lane < n])
    total: float32 = Reduce(ADD, x, over=[lane])
    Store(p0[lane], total, mask=[lane < 1])
"""
REVERSAL = """
    Program(threads=1)
    e = Dimension(extent=4)
    p0 = Buffer(float32, GLOBAL)
    p1 = Buffer(float32, GLOBAL)
    row = Buffer(float32, SHARED, shape=[4], stages=2)
    UseStage(['row'], stage=0)
    AsyncCopy(row[e], p1[e], vector=Vector(layout=[e], aligned=True))
    CommitCopies()
    step: int32 < 3 = Loop(stop=3):
      When([step < 2]):
        UseStage(['row'], stage=step + 1 - 2*((step + 1) // 2))
        AsyncCopy(row[e], p1[4*step + 4 + e], vector=Vector(layout=[e], aligned=True))
      CommitCopies()
      WaitCopies(pending=1)
      UseStage(['row'], stage=step - 2*(step // 2))
      x: float32[e] = Load(row[3 - e])
      Store(p0[4*step + e], x)
"""
X = np.arange(1, 13, dtype=np.float32)


def run(text, old="", new="", length=12):
    assert old in text
    return interpret(text.replace(old, new), np.zeros(length, np.float32), X, n=12)[0]


def test_the_programs_without_faults_are_right():
    assert run(SUM, length=1) == X.sum()
    np.testing.assert_array_equal(run(REVERSAL), X.reshape(3, 4)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (SUM, ", mask=[lane < n]", ""),
        (SUM, ", mask=[lane < 1]", ""),
        (SUM, "p1[lane]", "p1[lane - 1]"),
        (REVERSAL, "[step < 2]", "[step < 3]"),
        (REVERSAL, "row[3 - e]", "row[4 - e]"),
    ],
    ids=["unmasked load", "unmasked store", "negative offset", "one step too far ahead", "past a shared row"],
)
def test_an_access_outside_its_buffer_is_an_error(text, old, new):
    with pytest.raises(IndexError, match="reaches from"):
        run(text, old, new)


def test_what_a_load_leaves_undefined_poisons_a_sum():
    assert np.isnan(run(SUM, "mask=[lane < n]", "valid=[lane < n]", length=1))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WaitCopies(pending=1)", ""),
        ("WaitCopies(pending=1)", "WaitCopies(pending=2)"),
        ("      CommitCopies()", ""),
        ("stage=step - 2*(step // 2)", "stage=step + 1 - 2*((step + 1) // 2)"),
    ],
    ids=["no wait", "too short a wait", "no commit", "the stage in flight"],
)
def test_a_copy_that_has_not_landed_reads_as_poison(old, new):
    assert np.isnan(run(REVERSAL, old, new)[:4]).all()


def test_a_copy_into_the_stage_in_use_poisons_it():
    assert np.isnan(run(REVERSAL, "stage=step - 2*(step // 2)", "stage=0")[4:8]).all()


def test_shared_memory_starts_as_poison_in_every_block():
    text = """
        Program(threads=1)
        p0 = Buffer(float32, GLOBAL)
        kept = Buffer(float32, SHARED, shape=[1])
        tile: int32 < 2
        one: float32 = Constant(1.0)
        Store(kept[0], one, mask=[tile < 1])
        x: float32 = Load(kept[0])
        Store(p0[tile], x)
    """
    np.testing.assert_array_equal(interpret(text, np.zeros(2, np.float32), tiles=2)[0], [1, np.nan])


def test_an_index_wraps_once_and_is_otherwise_a_fault():
    text = """
        Program(threads=1)
        e = Dimension(extent=3)
        p0 = Buffer(int32, GLOBAL)
        given: int32[e] = Load(p0[e])
        at: int32[e] = CheckIndex(given, limit=5, valid=[e < 2])
        Store(p0[e], at)
    """
    np.testing.assert_array_equal(interpret(text, np.int32([-5, 4, 99]))[0], [0, 4, -1])
    with pytest.raises(IndexRangeError):
        interpret(text, np.int32([0, 5, 0]))
