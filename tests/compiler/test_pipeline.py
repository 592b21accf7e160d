"""The driver: its passes by name, their text, and the verifier."""

from dataclasses import replace

import numpy as np
import pytest
from expecttest import assert_expected_inline

import tandem as td
from tandem.backends.chip.link.linker import chip_target
from tandem.backends.cuda.dialect import Cuda
from tandem.backends.protocol import Options
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.pipeline import compile_graph, stages
from tandem.compiler.target import Target

LOOKUP = """
    dim n 1:9
    %table: float32[50, 24] = Input('table')
    %ids: int32[n] = Input('ids')
    %rows = Gather(axis=0) %table %ids  # 'embed'
    %t = Permute((1, 0)) %rows
    %y = MatMul(full_precision=True) %rows %t  # 'gram'
    output 'y' %y
"""


def test_a_program_prints_its_kernels_and_its_steps():
    assert_expected_inline(
        str(compile_graph(parse_graph(LOOKUP), Target("test"))),
        """\
k0 = map (p0: float32, p1: int32, p2: float32) over row < n, column < 24
  %0: int32 = load p1[row]
  %1: float32 = load p2[column + (%0 < 50)*(24)]
  store p0[column + row*24] = %1
k1 = contraction (p0: float32, p1: float32) over row < n, column < n
  depth: depth < 24
  lhs: p1[depth + row*24]
  rhs: p1[column*24 + depth]
  full_precision: True
  %0: float32 = Accumulator()
  store p0[row*n + column] = %0
k0(arena[0:n*96], input1, input0)  # 'embed'
k1(output0, arena[0:n*96])  # 'gram'""",
    )


@pytest.mark.parametrize("target", [Cuda().target(td.float32), chip_target(Options())], ids=["cuda", "chip"])
def test_the_last_stage_is_the_program_and_those_before_fusion_parse(target):
    found = dict(stages(graph := parse_graph(LOOKUP), target))
    assert found["planned"] == str(compile_graph(graph, target))
    for name in list(found)[: list(found).index("fused")]:
        assert str(parse_graph(found[name])) == found[name]


def test_the_released_names_of_the_passes():
    released = {
        "traced",
        "simplified",
        "checked",
        "precise",
        "siblings",
        "attention",
        "windows",
        "parts",
        "orders",
        "copies",
    }
    assert released <= dict(stages(parse_graph(LOOKUP), chip_target(Options()))).keys()


def test_the_verifier_runs_on_request(monkeypatch):
    graph = replace(parse_graph(LOOKUP), dims=())
    monkeypatch.setenv("TANDEM_VERIFY", "1")
    with pytest.raises(AssertionError, match="undeclared dim"):
        next(stages(graph, Target("test")))
    monkeypatch.delenv("TANDEM_VERIFY")
    assert next(stages(graph, Target("test")))[0] == "traced"


@pytest.mark.parametrize("device", ["opencl_graph", "emulated_graph", "cuda_graph"], indirect=True)
def test_a_profile_lists_the_launches_of_a_real_run(device, rng):
    def function(xs):
        return [td.sum(x @ x, 1) for x in xs]

    xs, f = list(rng.standard_normal((5, 9, 9), np.float32)), td.jit(function, device=device)
    profiled = td.jit(function, device=device, profile=True)
    f(xs), profiled(xs)
    launches, parts = f.stats.launches, profiled.stats.profile.parts
    assert launches == sum(part.runs for part in parts) == (10 if device == "opencl" else 6)
    assert sum(part.nbytes for part in parts if part.kind == "row") == 5 * 90 * 4
