import numpy as np
import pytest

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.compiler.tile.parser import parse_program
from tandem.compiler.tile.verifier import verify

HEADER = """\
Program(threads=64)
n = Dim(min=1, max=9)
warp = Dimension(extent=2, stride=32)
lane = Dimension(extent=32, stride=1)
quad = Dimension(extent=4, stride=16)
bit = Dimension(extent=2, stride=1)
e = Dimension(extent=2)
f = Dimension(extent=2)
wide = Dimension(extent=4, stride=32)
ragged = Dimension(extent=n)
mma = MatrixInstruction('mma', float16, float32, m=16, n=8, k=16)
p0 = Buffer(float32, GLOBAL)
a = Buffer(float32, SHARED, shape=[32, 2])
ring = Buffer(float32, SHARED, shape=[2], stages=2)
tile: int32 < 4
x: float32[lane, e] = Load(p0[2*lane + e])
one: int32 = Constant(1)
"""
VECTOR = "vector=Vector(layout=[e], aligned=True)"
PIPELINE = "s: int32 < 2 = Pipeline(count=2, stages=2, condition=[s < n]):"
FAULTS = {
    "y: float32[lane, e] = Map(ADD, [x])": "ADD takes 2 operands",
    "y: float32[lane, e] = Map(ADD, [x, one])": "Map of y: it mixes float32 and int32",
    "y: float32[lane, e] = Map(LT, [x, x])": "mixes float32 and bool",
    "y: float32[lane, e] = Map(SELECT, [x, x, x])": "mixes float32 and bool",
    "y: float32[lane, e] = Where([e < 1], x, one)": "mixes float32 and int32",
    "y: float16[e] = Load(p0[e])": "mixes float16 and float32",
    "Store(p0[0], one)": "Store: it mixes int32 and float32",
    "x = Assign(one)": "mixes float32 and int32",
    "y: int32[lane, e] = CheckIndex(x, limit=4)": "x is no integer",
    "y: float32 < 4 = Load(p0[0])\nStore(p0[y], y)": "y stands in a size",
    "i: int64 = Loop(stop=2):": "mixes int64 and int32",
    "When():\n  x: float32[e] = Load(p0[e])": "x has two types",
    "x = Load(p0[lane + e])": "defined twice",
    "When():\n  y: float32 = Load(p0[0])\nStore(p0[0], y)": "y is not in scope",
    "i: int32 < 2 = Loop(stop=2):\nStore(p0[i], x)": "i is not in scope",
    f"{PIPELINE}\nproduce:\n  y: float32 = Load(p0[s])\nconsume:\n  Store(p0[s], y)": "y is not in scope",
    "y: float32[lane] = Dot(x, x, m=[lane], n=[], k=[e])": "Dot of y: it is not in scope",
    "y: float32[lane] = Map(NEG, [x])": r"lacks the dimensions \['e'\]",
    "y: float32[e] = Load(p0[e], valid=[lane < n])": r"lacks the dimensions \['lane'\]",
    "y: float32[lane, e] = Reduce(ADD, x, over=[e])": "it keeps e",
    "y: float32[e] = Extract(x, dimensions=[lane], indices=[0])": "indexes a dimension across threads",
    "y: float32[bit, f] = Shuffle(x, old=[lane, e], new=[f, bit])": "an extent of 2",
    "y: float32[f] = ReduceScatter(x, lane=lane, moved=[e, f])": "must move a register dimension to lane",
    "y: float32[e, lane] = Map(NEG, [x])": "out of order",
    "y: float32[lane, quad] = Load(p0[lane + quad])": "lane and quad lie on the same threads",
    "Store(p0[quad], x)": "lane and quad lie on the same threads",
    "y: float32[wide] = Load(p0[wide])": "wide needs more than 64 threads",
    "y: float32[ragged] = Load(p0[ragged])": "the extent of ragged is not a constant",
    "Store(b[0], x)": "there is no buffer b",
    "Store(a[lane], x)": "a takes 2 indices",
    "When():\n  UseStage(['ring'], stage=1)\nStore(ring[e], x)": "no stage of ring is chosen",
    f"Store(p0[lane], x, {VECTOR.replace('[e]', '[lane]')})": "vector is not along its register dimensions",
    f"AsyncCopy(p0[e], a[0, e], {VECTOR})": "global to shared",
    "x = Dot(a[lane, f], a[e, f], m=[lane], n=[e], k=[f])": "only an instruction reads buffers",
    "x = Dot(a[lane, f], a[e, f], m=[lane], n=[e], k=[f], instruction=mma)": "mixes float32 and float16",
    "When([e < 1]):": "varies along a register dimension",
    "When([warp < 1]):\n  When([tile < 1]):\n    Barrier()": "Barrier: not every thread gets here",
    "y: int32[lane] < 32 = Index(lane)\ni: int32 = Loop(stop=y):\n  Barrier()": "not every thread gets here",
    "When([lane < 1]):\n  y: float32[e] = Reduce(ADD, x, over=[lane])": "not every thread gets here",
}


@pytest.mark.parametrize(("lines", "error"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_fault_is_named(lines, error):
    program = parse_program(HEADER + lines)
    with pytest.raises(AssertionError, match=error):
        verify(program)


@pytest.mark.parametrize(
    "lines",
    [
        "y: float32[warp, lane, e, f] = Map(NEG, [x])",
        "When([tile < n]):\n  Barrier()",
        "When([lane < 1]):\n  y: float32[lane] = Reduce(ADD, x, over=[e])\nBarrier()",
        "When():\n  x = Load(p0[lane])\nx = Assign(x)",
        f"{PIPELINE}\nproduce:\n  AsyncCopy(ring[e], p0[2*s + e], {VECTOR})",
    ],
    ids=["broadcast", "uniform barrier", "private work in a branch", "shadowing", "a pipeline's stages"],
)
def test_a_right_program_passes(lines):
    verify(parse_program(HEADER + lines))


def test_the_environment_turns_it_on_after_each_pass(monkeypatch):
    def drop_first(program):
        return program.rewrite(lambda op: () if op is program.body[0] else (op,))

    def stop(program):
        raise LookupError

    monkeypatch.setattr(Cuda, "tile_passes", lambda self, schedule: (drop_first, stop))
    bench = td.jit(lambda x: -x, device="cuda").workbench(np.zeros(5, np.float32))
    with pytest.raises(AssertionError, match="is not in scope"):
        _ = bench.kernels
    monkeypatch.delenv("TANDEM_VERIFY")
    with pytest.raises(LookupError):
        _ = bench.kernels
