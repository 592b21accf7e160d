"""Runs the cocotb benches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tandem.isa.encoding import Format
from tandem.rtl.bench import run_bench
from tandem.rtl.core import Core
from tandem.rtl.gateware.alu import Alu
from tandem.rtl.gateware.dispatcher import Dispatcher
from tandem.rtl.gateware.dma import LoadEngine, StoreEngine
from tandem.rtl.gateware.formats import Narrower, Widener
from tandem.rtl.gateware.header import BiasFifo, HeaderLoader
from tandem.rtl.gateware.links import Links
from tandem.rtl.gateware.lookup_table import LookupTable
from tandem.rtl.gateware.matrix import MatrixUnit
from tandem.rtl.gateware.output_stage import OutputStage
from tandem.rtl.gateware.requantizer import Requantizer
from tandem.rtl.gateware.scoreboard import Scoreboard
from tandem.rtl.gateware.scratchpad import Scratchpad
from tandem.rtl.gateware.sequencer import Sequencer
from tandem.rtl.gateware.sliding_window import FloatWindow
from tandem.rtl.gateware.special_functions import SpecialFunctionUnit
from tandem.rtl.gateware.transposer import Transposer
from tandem.rtl.gateware.vector import VectorUnit
from tandem.rtl.gateware.window_generator import WindowGenerator
from tandem.rtl.tools import verilator
from tests.rtl.harness import LINKED, ODD, PIPELINED, TINY

HERE = Path(__file__).parent
BLOCKS = {
    "cells.alu": Alu,
    "cells.integer_alu": lambda: Alu(real=False),
    "cells.special_function_unit": SpecialFunctionUnit,
    "cells.widener": lambda: Widener(tuple(Format)),
    "cells.narrower": lambda: Narrower(tuple(Format)),
    "cells.transposer": lambda: Transposer(8),
    "cells.requantizer": Requantizer,
    "cells.lookup_table": lambda: LookupTable(2),
    "convolution.sliding_window": lambda: FloatWindow(taps=4, latency=4),
    "convolution.header_loader": lambda: HeaderLoader(TINY, slots=4),
    "convolution.bias_fifo": lambda: BiasFifo(TINY, slots=4),
    "convolution.output_stage": lambda: OutputStage(TINY, slots=4),
    "convolution.window_generator": lambda: WindowGenerator(TINY, shortest_pass=TINY.array),
    "units.matrix": lambda: MatrixUnit(TINY),
    "units.vector": lambda: VectorUnit(TINY),
    "units.load": lambda: LoadEngine(TINY),
    "units.store": lambda: StoreEngine(TINY),
    "ordering.sequencer": lambda: Sequencer(PIPELINED),
    "ordering.dispatcher": lambda: Dispatcher(PIPELINED),
    "ordering.scoreboard": lambda: Scoreboard(TINY),
    "ordering.scratchpad": lambda: Scratchpad(TINY, reads=[TINY.line_bytes, 4], writes=[TINY.line_bytes // 2]),
    "registers.strobes": lambda: Core(TINY),
    "whole.stalls": lambda: Core(TINY),
    "whole.faults": lambda: Core(TINY),
}
SLOW = ("whole", "convolution")
COCOTB_NEEDS = (5, 36)
"""cocotb needs at least this version of Verilator."""


def simulators():
    version = tuple(map(int, re.search(r"(\d+)\.(\d+)", verilator.version()).groups()))
    return ["icarus", *[pytest.param("verilator", marks=pytest.mark.full)] * (version >= COCOTB_NEEDS)]


@pytest.mark.parametrize("simulator", simulators())
@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.full) if x.startswith(SLOW) else x for x in BLOCKS])
def test_bench(name, simulator, tmp_path):
    bench = HERE / "benches" / f"{name.partition('.')[0]}.py"
    run_bench(BLOCKS[name](), bench, tmp_path, simulator=simulator, only=f"^{name}$")


@pytest.mark.full
@pytest.mark.parametrize("simulator", simulators())
@pytest.mark.parametrize("config", [TINY, ODD], ids=["tiny", "odd"])
def test_many_stalls(config, simulator, tmp_path):
    run_bench(Core(config), HERE / "benches" / "whole.py", tmp_path, simulator=simulator, only="many_stalls")


@pytest.mark.parametrize("simulator", simulators())
def test_the_links_under_back_pressure(simulator, tmp_path):
    run_bench(Links(LINKED), HERE / "benches" / "links.py", tmp_path, simulator=simulator)


def test_the_example(tmp_path):
    example = HERE.parents[1] / "examples" / "rtl_bench.py"
    assert "PASS=1 FAIL=0" in subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
