# An operation prints on one line, however long.
# ruff: noqa: E501

from dataclasses import dataclass, fields, is_dataclass
from textwrap import dedent

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.opencl.dialect import OpenCL
from tandem.compiler.ir.symbolic import Size
from tandem.compiler.tile import ir
from tandem.compiler.tile.builder import build
from tandem.compiler.tile.parser import parse_program
from tandem.errors import ProgramError

DIALECTS = {"sm90": Cuda(), "sm80": Cuda(80, 108, 163 << 10), "portable": OpenCL(), "cpu": OpenCL(is_cpu=True)}
ON_GPUS = {"Pointwise", "TiledTranspose", "RowReduce", "ColumnReduce", "RowScan", "Gemv", "SimtGemm"}
ON_GPUS |= {"OrderedScatter", "CompactingScatter"}
SCHEDULES = {
    "sm90": ON_GPUS | {"WarpSpecializedGemm", "WarpSpecializedAttention"},
    "sm80": ON_GPUS | {"MultistageGemm", "MmaAttention"},
    "portable": ON_GPUS | {"SimtAttention"},
    "cpu": {"Pointwise", "RowReduce", "OrderedScatter", "PackedGemm", "PackedAttention"},
}


def every_family(x, square, q, indices):
    half = square.astype(td.bfloat16)
    return [
        *(td.tanh(x[indices]), square.T + 1, td.softmax(x), td.sum(x, 0), td.cumsum(x, 1), x[x[:, 0] > 0].sum(0)),
        *(x @ square, x[:1] @ square, td.matmul(x.astype(td.bfloat16), half)),
        *(td.grad(lambda x, rows=rows: (x[rows] ** 2).sum())(x) for rows in (indices, indices[:3])),
        td.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True),
    ]


def structure(value):
    """A program as nested lists. Only the order of the dimensions' numbers matters, so they are left out."""
    if isinstance(value, tuple):
        return [structure(x) for x in value]
    if is_dataclass(value):
        return [type(value), *(structure(getattr(value, x.name)) for x in fields(value) if x.name != "number")]
    return value


@pytest.mark.parametrize("name", DIALECTS)
def test_every_builders_program_is_read_back_after_every_pass(name, monkeypatch):
    dialect, found = DIALECTS[name], {}
    monkeypatch.setattr("tandem.runtime.workbench.dialect_for", lambda device: (dialect, name))
    f = td.jit(
        every_family,
        device="cuda",
        dims={"x": {0: td.Dim("batch size", min=1, max=5000)}},
        schedules=lambda kernel, schedule: found.update({(kernel, schedule): None}),
    )
    arrays = np.zeros((99, 200), "f"), np.zeros((200, 200), "f"), np.zeros((2, 3, 300, 64), td.float16)
    assert f.workbench(*arrays, np.zeros(3000, np.int32)).kernels
    assert {type(schedule).__name__ for _, schedule in found} >= SCHEDULES[name]
    for kernel, schedule in found:
        program = build(kernel, schedule, dialect.warp)
        for tile_pass in (lambda x: x, *dialect.tile_passes(schedule)):
            parsed = parse_program(text := str(program := tile_pass(program)))
            assert str(parsed) == text
            assert structure(parsed) == structure(program)
        ours, theirs = (dialect.renderer(kernel, x).function("k") for x in (program, parsed))
        assert ours == theirs


def test_a_small_kernel_reads_well():
    def note(kernel, schedule):
        programs.append(build(kernel, schedule, 32))

    programs = []
    assert td.jit(lambda x: td.sum(x * 2, 1), device="cuda", schedules=note).workbench(np.zeros((900, 30), "f")).kernels
    assert_expected_inline(
        str(programs[0]),
        """\
Program(threads=128)
i_0 = Dimension(extent=32, stride=4)
lane_0 = Dimension(extent=4, stride=1)
strip_0 = Dimension(extent=4)
copy_0 = Dimension(extent=4, stride=1)
e_0 = Dimension(extent=2)
p0 = Buffer(float32, GLOBAL)
p1 = Buffer(float32, GLOBAL)
tile: int32 < 29
flat_0: int32[i_0] < 928 = Index(i_0 + tile*32)
row_0: int32[i_0] < 900 = Index(flat_0)
v0: float32 = Constant(2.0)
v1: float32[i_0, lane_0, strip_0, e_0] = Load(p1[e_0 + lane_0*2 + strip_0*8 + row_0*30], valid=[flat_0 < 900, e_0 + lane_0*2 + strip_0*8 < 30])
v2: float32[i_0, lane_0, strip_0, e_0] = Map(MUL, [v1, v0])
v3: float32 = Constant(0.0)
v4: float32[i_0, lane_0, strip_0, e_0] = Where([e_0 + lane_0*2 + strip_0*8 < 30], v2, v3)
v5: float32[i_0] = Reduce(ADD, v4, over=[e_0, lane_0, strip_0])
Store(p0[row_0], v5, mask=[flat_0 < 900, copy_0 < 1])""",
    )


@dataclass(frozen=True)
class Repeat(ir.Op):
    times: Size
    body: ir.Block
    label: str = ""

    @property
    def bodies(self):
        return (self.body,)


@pytest.mark.parametrize(
    "lines",
    [
        "Repeat(times=3, label='a # b:'):\n  Barrier()\nCommitCopies()",
        "tile: int32 < 4\nWhen([tile < 1]):\notherwise:\n  When([tile < 2]):\n    Barrier()\n  Verbatim('a;\\n  b;')",
        "a: float32 = Constant(-inf)\nb: bfloat16 = Constant(-0)\nc: uint64 = Constant(18446744073709551615)",
        "a: float32 = Constant(nan)\nb: float16 = Constant(b'\\x01~')\nc: bool = Constant(True)",
        "tile_ = Dim('tile', max=9)\ntile: int32 < tile_\ni: int32 = Index(tile_ - tile)",
    ],
    ids=["a new operation", "nesting", "numbers", "NaNs", "a size named as a tile"],
)
def test_handwritten_text_prints_as_it_was_written(lines):
    assert str(parse_program(text := f"Program(threads=1)\n{lines}")) == text


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("Jump()", "'Jump' is not defined"),
        ("y: float32 = Map(NEG, [z])", "'z' is not defined"),
        ("y: float32 = Map(FLIP, [x])", "'FLIP' is not defined"),
        ("y = Map(NEG, [x])", "y needs a type"),
        ("y: float32 = Load(p0[x])", "needs an extent"),
        ("y: float32 = Load(p0[0], mask=[1 > 0])", "1 > 0 is no Less"),
        ("Barrier(wait=True)", r"Barrier takes \(\)"),
        ("Store(p0[0])", "missing 1 required"),
        ("Store(p0[0 / 1], x)", "not an integer expression"),
        ("  Barrier()", "not indented like"),
        ("import os", "no declaration or operation"),
        ("Store(p0[0], x", "never closed"),
    ],
)
def test_a_wrong_line_is_named(line, error):
    text = """\
        Program(threads=1)
        p0 = Buffer(float32, GLOBAL)  # A comment.

        x: float32 = Constant(1.0)
    """
    with pytest.raises(ProgramError, match=f"line 5 of the tile program.*{error}"):
        parse_program(dedent(text) + line)
