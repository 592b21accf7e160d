# An operation prints on one line, however long.
# ruff: noqa: E501

from functools import partial

import pytest
from expecttest import assert_expected_inline

from tandem.backends.cuda.warp_specialization import specialize_warps, use_tma
from tandem.compiler.tile.passes.dead_code import eliminate_dead_code
from tandem.compiler.tile.passes.masks import simplify_masks
from tandem.compiler.tile.passes.pipelining import use_async_copies
from tandem.compiler.tile.passes.shared_memory import allocate, swizzle
from tandem.compiler.tile.passes.vectorize import vectorize
from tests.interpreted import buffers, interpret, operations, transformed

specialize = partial(specialize_warps, cluster=1)


def gram(threads=256, pitch=200, epilogue=""):
    """Multiplies each of three [50, 200] matrices by its transpose. The layouts are simpler than a real fragment's."""
    return f"""
        Program(threads={threads})
        r = Dimension(extent=64, stride=2)
        c = Dimension(extent=2, stride=1)
        g = Dimension(extent=4)
        e = Dimension(extent=8)
        i = Dimension(extent=64, stride=1)
        j = Dimension(extent=64)
        k = Dimension(extent=64)
        wgmma = MatrixInstruction('wgmma', float16, float32, m=64, n=8, k=16)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float16, GLOBAL)
        a = Buffer(float16, SHARED, shape=[64, 64])
        batch: int32 < 3 = Loop(stop=3, persistent=True):
          zero: float32 = Constant(0.0)
          sums: float32[i, j] = Assign(zero)
          step: int32 < 4 = Pipeline(count=4, stages=2):
          produce:
            x: float16[r, c, g, e] = Load(p1[10400*batch + {pitch}*r + 64*step + 32*c + 8*g + e], mask=[{INSIDE}])
            Store(a[r, 32*c + 8*g + e], x)
          consume:
            sums = Dot(a[i, k], a[j, k], m=[i], n=[j], k=[k], instruction=wgmma)
            {epilogue}
          Store(p0[4096*batch + 64*i + j], sums)
    """


INSIDE = "r < 50, 64*step + 32*c + 8*g + e < 200"


def test_a_copy_of_a_strided_matrix_becomes_one_tma_copy():
    lines = operations(use_tma(transformed(gram()))).split("\n")
    assert_expected_inline(
        "\n".join(lines[3:7]),
        """\
  step: int32 < 4 = Pipeline(count=4, stages=2):
  produce:
    TmaCopy('a', map=TensorMap(slot=1, itemsize=2, start=0, extents=[200, 50, 3], strides=[400, 20800]), coordinates=[step*64, 0, batch], multicast=True)
  consume:""",
    )


@pytest.mark.parametrize(
    "text",
    [
        gram(pitch=201),
        gram().replace(INSIDE, f"{INSIDE}, -1 < r - 1"),
        gram().replace("shape=[64, 64]", "shape=[72, 64]"),
    ],
    ids=["misaligned rows", "a third predicate", "part of a box"],
)
def test_tma_leaves_what_no_descriptor_describes(text):
    assert use_tma(program := transformed(text)) == program


def lowered(text):
    """The interpreter runs TMA only in a specialised program, so the last passes count as one."""

    def rest(program):
        return eliminate_dead_code(specialize(use_async_copies(vectorize(simplify_masks(use_tma(program))))))

    return transformed(text, swizzle, allocate, rest)


def test_cooperating_consumers_release_each_stage_a_step_late():
    program = lowered(gram())
    assert_expected_inline(
        buffers(program),
        """\
a = Buffer(float16, SHARED, shape=[64, 64], swizzled=True, stages=2)
mbarriers = Buffer(uint64, SHARED, shape=[4], start=16384)""",
    )
    assert_expected_inline(
        operations(program),
        """\
Specialize(rings=[Ring('step_ring', stages=2, arrivals=1)], cluster=1, consumers=2):
producer:
  batch: int32 < 3 = Loop(stop=3, persistent=True):
    zero: float32 = Constant(0.0)
    step: int32 < 4 = Loop(stop=4):
      When():
        RingOp('step_ring', ACQUIRE)
        step_stage: int32 < 2 = CurrentStage('step_ring')
        UseStage(['a'], stage=step_stage)
        When([producer < 1]):
          RingOp('step_ring', EXPECT_BYTES, operands=[8192])
          TmaCopy('a', map=TensorMap(slot=1, itemsize=2, start=0, extents=[200, 50, 3], strides=[400, 20800]), coordinates=[step*64, 0, batch], multicast=True, ring='step_ring')
        RingOp('step_ring', ADVANCE)
consumer:
  batch = Loop(stop=3, persistent=True):
    zero = Constant(0.0)
    sums: float32[i, j] = Assign(zero)
    FenceRegisters([sums])
    step = Loop(stop=4):
      When():
        RingOp('step_ring', WAIT)
        step_stage = CurrentStage('step_ring')
        UseStage(['a'], stage=step_stage)
        sums = Dot(a[i, k], a[j, k], m=[i], n=[j], k=[k], instruction=wgmma)
        WaitWgmma(pending=1)
        When([0 < step_]):
          RingOp('step_ring', RELEASE_PREVIOUS)
        RingOp('step_ring', ADVANCE)
    WaitWgmma(pending=0)
    FenceRegisters([sums])
    When([0 < 4]):
      RingOp('step_ring', RELEASE_PREVIOUS)
    Store(p0[i*64 + j + batch*4096], sums)""",
    )


def test_in_ping_pong_each_consumer_skips_the_others_stages():
    assert_expected_inline(
        operations(lowered(gram(threads=128))).partition("consumer:\n")[2],
        """\
  When([0 < consumer]):
    RingOp('step_ring', SKIP, operands=[4])
    PingPong(waits=False)
  batch = Loop(start=consumer, stop=3, step=2, persistent=True):
    zero = Constant(0.0)
    sums: float32[i, j] = Assign(zero)
    FenceRegisters([sums])
    PingPong(waits=True)
    step = Loop(stop=4):
      When():
        RingOp('step_ring', WAIT)
        step_stage = CurrentStage('step_ring')
        UseStage(['a'], stage=step_stage)
        sums = Dot(a[i, k], a[j, k], m=[i], n=[j], k=[k], instruction=wgmma)
        WaitWgmma(pending=1)
        When([0 < step_]):
          RingOp('step_ring', RELEASE_PREVIOUS)
        RingOp('step_ring', ADVANCE)
    PingPong(waits=False)
    WaitWgmma(pending=0)
    FenceRegisters([sums])
    When([0 < 4]):
      RingOp('step_ring', RELEASE_PREVIOUS)
    Store(p0[i*64 + j + batch*4096], sums)
    RingOp('step_ring', SKIP, operands=[4])""",
    )


def test_a_consumer_that_does_more_than_dots_releases_a_stage_after_the_last():
    program = lowered(gram(epilogue="sums = Assign(sums)"))
    assert_expected_inline(
        operations(program).partition("consumer:\n")[2],
        """\
  batch = Loop(stop=3, persistent=True):
    zero = Constant(0.0)
    sums: float32[i, j] = Assign(zero)
    step = Loop(stop=4):
      When():
        RingOp('step_ring', WAIT)
        step_stage = CurrentStage('step_ring')
        UseStage(['a'], stage=step_stage)
        FenceRegisters([sums])
        sums = Dot(a[i, k], a[j, k], m=[i], n=[j], k=[k], instruction=wgmma)
        WaitWgmma(pending=0)
        FenceRegisters([sums])
        RingOp('step_ring', RELEASE)
        sums = Assign(sums)
        RingOp('step_ring', ADVANCE)
    Store(p0[i*64 + j + batch*4096], sums)""",
    )


@pytest.mark.parametrize(
    ("text", "arrival", "fenced"),
    [
        (gram(pitch=201), "ARRIVE_AFTER_STORES", False),
        (gram().replace("r < 50", "r < 50, 0 < r"), "ARRIVE_AFTER_COPIES", True),
    ],
    ids=["registers", "cp.async"],
)
def test_without_tma_every_thread_of_the_producer_arrives(text, arrival, fenced):
    found = operations(lowered(text))
    assert "arrivals=128" in found and f"RingOp('step_ring', {arrival})" in found
    assert ("RingOp('step_ring', FENCE)" in found) == fenced


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("When([0 < step_]):", "When([1 < step_]):", "waits for a stage that it has not released"),
        ("When([0 < 4]):", "When([batch < 2]):", "not every stage of step_ring is released once"),
    ],
)
def test_the_interpreter_catches_a_stage_that_is_not_released(old, new, error, rng):
    text = str(lowered(gram()))
    assert old in text
    with pytest.raises(AssertionError, match=error):
        interpret(text.replace(old, new), rng.random(1 << 15, "float32"), rng.random(1 << 15).astype("float16"))
