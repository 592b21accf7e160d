from expecttest import assert_expected_inline

from tandem.compiler.tile.passes.shared_memory import allocate, swizzle
from tests.interpreted import buffers, transformed

HEADER = """
        Program(threads=8)
        i = Dimension(extent=8, stride=1)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float32, GLOBAL)
        a = Buffer(float32, SHARED, shape=[9])
        b = Buffer(float32, SHARED, shape=[8])
        c = Buffer(float32, SHARED, shape=[8])
        x: float32[i] = Load(p1[i])"""


def test_a_tensor_cores_operands_are_swizzled_and_other_matrices_padded():
    text = """
        Program(threads=32)
        i = Dimension(extent=16)
        j = Dimension(extent=16)
        k = Dimension(extent=16)
        mma = MatrixInstruction('mma', float16, float32, m=16, n=8, k=16)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float16, GLOBAL)
        operand = Buffer(float16, SHARED, shape=[16, 16])
        halves = Buffer(float16, SHARED, shape=[16, 16])
        words = Buffer(float32, SHARED, shape=[16, 16])
        row = Buffer(float32, SHARED, shape=[16])
        x: float16[i, k] = Load(p1[16*i + k])
        Store(operand[i, k], x)
        y: float32[i, j] = Dot(operand[i, k], operand[j, k], m=[i], n=[j], k=[k], instruction=mma, accumulates=False)
        Store(p0[16*i + j], y)
    """
    assert_expected_inline(
        buffers(transformed(text, swizzle)),
        """\
operand = Buffer(float16, SHARED, shape=[16, 16], swizzled=True)
halves = Buffer(float16, SHARED, shape=[16, 16], padding=8)
words = Buffer(float32, SHARED, shape=[16, 16], padding=4)
row = Buffer(float32, SHARED, shape=[16])""",
    )


def test_a_buffer_takes_the_bytes_of_one_that_is_dead():
    text = f"""{HEADER}
        Store(a[i], x)
        Store(b[i], x)
        y: float32[i] = Load(a[7 - i])
        Store(c[i], y)
        z: float32[i] = Load(b[7 - i])
        Store(p0[i], z)
    """
    assert_expected_inline(
        buffers(transformed(text, allocate)),
        """\
a = Buffer(float32, SHARED, shape=[9])
b = Buffer(float32, SHARED, shape=[8], start=48)
c = Buffer(float32, SHARED, shape=[8])""",
    )


def test_a_buffer_that_a_loop_reads_lives_through_all_of_it():
    text = f"""{HEADER}
        Store(a[i], x)
        row: int32 < 3 = Loop(stop=3):
          y: float32[i] = Load(a[7 - i])
          Store(b[i], y)
          z: float32[i] = Load(b[7 - i])
          Store(c[i], z)
          Store(p0[8*row + i], z)
    """
    assert_expected_inline(
        buffers(transformed(text, allocate)),
        """\
a = Buffer(float32, SHARED, shape=[9])
b = Buffer(float32, SHARED, shape=[8], start=48)
c = Buffer(float32, SHARED, shape=[8], start=48)""",
    )


def test_a_pipelines_buffers_gain_stages_and_live_through_all_of_it():
    text = f"""{HEADER}
        step: int32 < 5 = Pipeline(count=5, stages=3):
        produce:
          y: float32[i] = Load(p1[8*step + i])
          Store(b[i], y)
        consume:
          z: float32[i] = Load(b[7 - i])
          Store(c[i], z)
          Store(p0[8*step + i], z)
        Store(a[i], x)
    """
    assert_expected_inline(
        buffers(transformed(text, allocate)),
        """\
a = Buffer(float32, SHARED, shape=[9])
b = Buffer(float32, SHARED, shape=[8], stages=3)
c = Buffer(float32, SHARED, shape=[8], start=96)""",
    )
