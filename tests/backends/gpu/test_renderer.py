from expecttest import assert_expected_inline

from tandem.backends.cuda.renderer import CudaRenderer
from tandem.backends.opencl.renderer import OpenCLRenderer
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.pipeline import compile_graph
from tandem.compiler.target import Target
from tandem.compiler.tile.parser import parse_program
from tandem.compiler.tile.verifier import verify

NEGATION = """
    dim n 1:128
    %x: float32[n] = Input('x')
    %y = Elementwise(Fn.NEG) %x
    output 'y' %y
"""
DECLARATIONS = """
        n = Dim(min=1, max=128)
        p0 = Buffer(float32, GLOBAL)
        p1 = Buffer(float32, GLOBAL)"""


def rendered(text, renderer=CudaRenderer):
    """Returns the body of the C function. The kernel gives it only its parameters."""
    (call,) = compile_graph(parse_graph(NEGATION), Target("test")).calls
    verify(program := parse_program(text))
    return renderer(call.kernel, program).function("k").source.partition(" {\n")[2].removesuffix("\n}\n")


def test_elementwise_operations_share_a_loop_and_only_what_outlives_it_is_an_array():
    text = f"""
        Program(threads=32){DECLARATIONS}
        e = Dimension(extent=4)
        lane = Dimension(extent=32, stride=1)
        x: float32[e, lane] = Load(p1[32*e + lane], valid=[32*e + lane < n])
        half: float32 = Constant(0.5)
        y: float32[e, lane] = Map(MUL, [x, half])
        Store(p0[32*e + lane], y, mask=[32*e + lane < n])
    """
    assert_expected_inline(
        rendered(text),
        """\
  const i32 lane = (u32)thread % 32;
  float y[4];
  UNROLL for (i32 r0 = 0; r0 < 4; ++r0) {
    const float x = (r0*32 + lane) < n0 ? p1[(r0*32 + lane)] : 0;
    y[r0] = x * 0.5f;
  }
  UNROLL for (i32 r0 = 0; r0 < 4; ++r0) {
    if ((r0*32 + lane) < n0) p0[(r0*32 + lane)] = y[r0];
  }""",
    )


def test_a_vector_that_a_mask_cuts_short_moves_a_count_of_elements():
    text = f"""
        Program(threads=32){DECLARATIONS}
        lane = Dimension(extent=32, stride=1)
        e = Dimension(extent=4)
        x: float32[lane, e] = Load(p1[4*lane + e], mask=[lane < 9], vector=Vector(layout=[e], aligned=True))
        Store(p0[4*lane + e], x, [4*lane + e < n], Vector(layout=[e], aligned=False, partial=[4*lane + e < n]))
    """
    assert_expected_inline(
        rendered(text),
        """\
  const i32 lane = (u32)thread % 32;
  float x[4];
  LOAD(4, true, &x[0], p1 + (lane*4), lane < 9 ? 4 : 0);
  STORE(4, false, p0 + (lane*4), &x[0], min_i32((n0 - lane*4), 4));""",
    )


def test_a_reduction_takes_registers_first_and_then_shuffles():
    text = f"""
        Program(threads=32){DECLARATIONS}
        lane = Dimension(extent=4, stride=8)
        e = Dimension(extent=2)
        x: float32[lane, e] = Load(p1[4*e + lane])
        y: float32 = Reduce(ADD, x, over=[lane, e])
        Store(p0[0], y)
    """
    assert_expected_inline(
        rendered(text),
        """\
  const i32 lane = (u32)thread / 8 % 4;
  float x[2];
  UNROLL for (i32 r0 = 0; r0 < 2; ++r0) {
    x[r0] = p1[(r0*4 + lane)];
  }
  float y;
  y = 0.0f;
  UNROLL for (i32 r0 = 0; r0 < 2; ++r0) {
    y = y + x[r0];
  }
  y = y + __shfl_xor_sync(~0u, y, 16);
  y = y + __shfl_xor_sync(~0u, y, 8);
  p0[0] = y;""",
    )


def test_a_shared_buffer_has_its_start_its_stage_and_its_padding():
    text = f"""
        Program(threads=32){DECLARATIONS}
        row = Dimension(extent=4, stride=8)
        a = Buffer(float32, SHARED, shape=[4, 8], padding=4, stages=2, start=64)
        step: int32 < n = Loop(stop=n):
          UseStage(['a'], stage=step - 2*(step // 2))
          x: float32[row] = Load(p1[step + row])
          Store(a[row, 1], x)
          Barrier()
    """
    assert_expected_inline(
        rendered(text, OpenCLRenderer),
        """\
  SHARED float* const a_ring = (SHARED float*)(shared + 64);
  const i32 row = (u32)thread / 8 % 4;
  UNROLL_NONE for (i32 step = 0; step < n0; step += 1) {
    SHARED float* const a = a_ring + (step - div_i32(step, 2)*2) * 48;
    const float x = p1[(row + step)];
    a[(row*12 + 1)] = x;
    BARRIER();
  }""",
    )


def test_one_thread_runs_a_vectorised_loop_up_to_an_extent_that_varies():
    text = f"""
        Program(threads=1){DECLARATIONS}
        e = Dimension(extent=count)
        tile: int32 < 2
        count: int32 < 65 = Index(64 - max(64*tile + 64 - n, 0))
        x: float32[e] = Load(p1[64*tile + e])
        Store(p0[64*tile + e], x)
    """
    assert_expected_inline(
        rendered(text, OpenCLRenderer),
        """\
  const i32 count = (n0 - max_i32((n0 - tile*64 - 64), 0) - tile*64);
  VECTORIZE for (i32 e = 0; e < count; ++e) {
    const float x = p1[(e + tile*64)];
    p0[(e + tile*64)] = x;
  }""",
    )
