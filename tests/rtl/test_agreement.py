"""The RTL against the simulator: memory, registers, counters, and when each instruction starts and retires."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tandem.rtl
from tandem.backends.chip.runtime.verilated import open_chip
from tandem.errors import TandemError
from tandem.isa.config import PRESETS
from tandem.isa.encoding import Format, Lane, Reduction
from tandem.isa.memory import MEMORIES, MemoryModel
from tandem.rtl.driver import Driver
from tandem.rtl.tools.verilator import Simulation, VerilatedPort
from tests.rtl.coverage import CONVOLUTIONS, EVERYTHING, CoveringMachine, overlapping_instructions, within
from tests.rtl.harness import FEW_LANES, NARROW, ODD, PIPELINED, PLAIN, TINY, assembled, assert_agree, chips, execute
from tests.rtl.numbers import hard_operands
from tests.rtl.programs import Generator

full = pytest.mark.full


def compare_random_programs(rtl, instructions, *, convolving=False, memory=None):
    sim, seed, overlap = CoveringMachine(rtl.config), 0, 0
    while sim.executed.total() < instructions:
        image, launch = Generator(rtl.config, seed, convolving=convolving).program(scenes=8)
        trace, *_ = assert_agree(sim, rtl, image, replace(launch, memory=memory))
        seed, overlap = seed + 1, overlap + overlapping_instructions(trace)
    return sim, overlap


@pytest.mark.parametrize(
    ("config", "instructions"),
    [
        pytest.param(PIPELINED, 20_000, id="quick"),
        pytest.param(TINY, 20_000, id="quick, one port"),
        pytest.param(TINY, 100_000, id="tiny", marks=full),
        pytest.param(replace(PRESETS["edge"], register_ports=7), 50_000, id="pipelined edge", marks=full),
        pytest.param(PLAIN, 20_000, id="plain", marks=full),
        pytest.param(PRESETS["small"], 50_000, id="small", marks=full),
        pytest.param(PRESETS["base"], 45_000, id="base", marks=full),
        pytest.param(PRESETS["edge"], 50_000, id="edge", marks=full),
        pytest.param(PRESETS["edge256"], 30_000, id="edge256", marks=full),
        pytest.param(ODD, 50_000, id="odd", marks=full),
        pytest.param(FEW_LANES, 20_000, id="few lanes", marks=full),
    ],
)
def test_random_programs(config, instructions):
    sim, overlap = compare_random_programs(open_chip(config), instructions)
    print(f"{dict(sim.executed)}; {len(EVERYTHING)} opcodes and modes; {overlap} with all four units at work")
    assert sim.executed["tensor"] >= sim.executed["scalar"]
    assert not within(config, EVERYTHING) - sim.covered
    if config.pipelined:  # Any other sequencer takes longer over these instructions than the units do.
        assert overlap >= sim.executed["tensor"] / 3


@pytest.mark.parametrize(
    ("config", "instructions"),
    [
        pytest.param(PIPELINED, 20_000, id="quick"),
        pytest.param(TINY, 100_000, id="tiny", marks=full),
        pytest.param(PRESETS["small"], 40_000, id="small", marks=full),
        pytest.param(PRESETS["base"], 20_000, id="base", marks=full),
        pytest.param(PRESETS["edge"], 40_000, id="edge", marks=full),
        pytest.param(PRESETS["edge256"], 20_000, id="edge256", marks=full),
        pytest.param(ODD, 40_000, id="odd", marks=full),
        pytest.param(NARROW, 40_000, id="narrow", marks=full),
    ],
)
def test_random_convolutions(config, instructions):
    sim, _ = compare_random_programs(open_chip(config), instructions, convolving=True)
    assert not within(config, CONVOLUTIONS) - sim.covered


ODD_MEMORIES = [
    MemoryModel(1, 3, turnaround_cycles=7, burst_cycles=2, row_cycles=5, row_bytes=128, outstanding=1),
    MemoryModel(70, 1, shared=True, turnaround_cycles=1, bank_cycles=2, row_bytes=256, banks=3, outstanding=3),
    MemoryModel(5, shared=True),
    MemoryModel(20, 2, burst_cycles=40, outstanding=2),
]


@pytest.mark.parametrize(
    ("config", "instructions"),
    [
        pytest.param(PIPELINED, 1, id="quick"),
        *(pytest.param(PRESETS[name], 5_000, id=name, marks=full) for name in PRESETS if name != "large"),
        pytest.param(PRESETS["large"], 500, id="large", marks=full),
        pytest.param(ODD, 5_000, id="odd", marks=full),
    ],
)
def test_random_programs_with_other_memories(config, instructions):
    for memory in [*MEMORIES.values(), *ODD_MEMORIES]:
        compare_random_programs(open_chip(config), instructions, memory=memory)


@pytest.mark.parametrize("config", [TINY, *(pytest.param(x, marks=full) for x in (PRESETS["edge"], ODD))])
def test_rows_that_share_bursts(config, rng):
    """Such planes are rare in random programs, and too short to cross a page."""
    for memory in (None, MEMORIES["sdram"], ODD_MEMORIES[1]) * 2:
        lines = []
        for length in [1, 2, 3, 4, 6, 8, 16, 21, 64, 127, 128, 200]:
            pitch, unit = length + rng.choice([0, 4, 5]), rng.choice([1, 16])
            rows, (source, to, start) = rng.integers(2, 1000 // pitch + 1), rng.integers(1, 8192 // unit, size=3) * unit
            sticky = {"tile_row": pitch, "tile_plane": 1008, "dram_row": length, "dram_plane": 1500}
            window = {"first_plane": rng.integers(2), "end_plane": 2, "end_row": rows, "end_column": length}
            lines += [f"set.{name} {value}" for name, value in (sticky | window).items()]
            lines += [
                f"alu.add r5, {start % 32}, 0",
                f"load u8[b0+r5], r3+{source}, 2, {rows}, {length}, window",
                f"store u8[b0+r5], r3+{16384 + to}, 2, {rows}, {length}",
            ]
        image, launch = assembled("\n".join([*lines, "halt"]), rng.bytes(16384))
        assert_agree(*chips(config), image, replace(launch, memory=memory))


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(TINY, id="quick"),
        pytest.param(ODD, id="odd", marks=full),
        pytest.param(FEW_LANES, id="few lanes", marks=full),
    ],
)
def test_reductions_with_passes_of_every_length(config, rng):
    """A pass that is shorter than the pipeline waits for its accumulators, or has them forwarded."""
    lines = [f"set.a_pitch {config.array}", "load [b0], r3, 1, 1, 512", "load [b1], r3+2048, 1, 1, 256"]
    for to in ("[b1]", f"[b0+{1024 // config.line_bytes}]"):
        for length in range(1, 29):
            lines.append(f"reduce_rows.fadd {to}, [b0], {length}, {3 * config.array - 1}")
            lines.append(f"reduce_columns.fadd {to}, [b0], 3, {length * config.lanes - 1}")
    lines += ["store [b0], r3+4096, 1, 1, 512", "store [b1], r3+6144, 1, 1, 256", "halt"]
    assert_agree(*chips(config), *assembled("\n".join(lines), rng.standard_normal(768, np.float32).tobytes()))


@pytest.mark.parametrize("samples", [1 << 13, pytest.param(1 << 19, marks=full)])
def test_arithmetic_on_hard_numbers(samples, rng):
    narrowed = [f"vector.move {x.name.lower()}[b3], [b0], 1, 512" for x in Format if x is not Format.W32]
    widened = [f"vector.move [b3], {x.name.lower()}[b0], 1, 512" for x in Format if x is not Format.W32]
    lanes = [f"vector.{x.name.lower()} [b3], {'[b0], [b1], [b2], '[: 6 * x.arity]}1, 512" for x in Lane]
    trees = [f"reduce_rows.{x.name.lower()} [b3], [b0], 128, 4" for x in Reduction]
    matmuls = [f"matmul [b3], [b0], {b}, 128, 4, 4, 1{x}" for b in ("[b1]", "i8[b1]") for x in ("", ", infinities")]
    for instruction in [*narrowed, *widened, *lanes, *trees, *matmuls]:
        text = f"""
                   set.to_pitch 4
                   set.a_pitch 4
                   set.b_pitch 4
                   loop r5, r0, {4 * samples}, 2048, done
            again: alu.add r6, r5, r3
                   load [b0], r6, 1, 1, 512
                   load [b1], r6+{4 * samples}, 1, 1, 512
                   load [b2], r6+{8 * samples}, 1, 1, 512
                   vector.move [b3], [b2], 1, 512
                   {instruction}
                   store [b3], r6, 1, 1, 512
                   next r5, r0, {4 * samples}, 2048, again
            done:  halt
        """
        assert_agree(*chips(TINY), *assembled(text, np.array(hard_operands(rng, samples)).tobytes()))


def test_the_dma_engines_wait_no_longer_than_the_ideal_memory():
    """A memory that is one cycle slower shows at once."""
    rtl, memories = open_chip(TINY), (None, MemoryModel(TINY.memory_latency + 1))
    for text in ("load [b0], r3, 1, 1, 1\nhalt", "store [b0], r3, 1, 1, 1\nhalt"):
        image, launch = assembled(text)
        usual, delayed = (execute(rtl, image, replace(launch, memory=memory))[0]["cycles"] for memory in memories)
        assert delayed == usual + 2  # One for the fetch.


PLANTED = {
    "ties round up": ("floats", "(value[: dropped - 1].any() | value[dropped])", "1"),
    "no sticky bit": ("datapath", "sticky | distance[bit] &", "sticky | 0 &"),
    "subnormal halves are lost": ("formats", "Mux(nonzero, biased, 0)", "Mux(normal, biased, 0)"),
    "the wait bit is ignored": ("scoreboard", "may_start &= ~head.wait |", "may_start &= 1 |"),
    "stale lanes enter the array": ("aligner", "Mux(present, value, 0)", "value"),
    "a small float's subnormals are halved": ("aligner", "exponent[0] | ~normal", "exponent[0]"),
    "sums are read in one beat": ("matrix_issue", "self._config.columns_per_lane - 1, F", "0, F"),
    "infinity times zero is infinite": ("array", "~(row.positive & negative | row.negative & positive)", "row.special"),
    "no bypass of registers": ("register_file", "number == self.pending", "0"),
    "negative divisors round up": ("scalar", "(x.divides & b[-1]).replicate(33)", "0"),
    "a window is a row too long": ("address_generator", "(row >= x.end_row)", "(row > x.end_row)"),
    "strobes outlive their beat": ("dma", "Mux(whole, 0, strobes) | mask", "strobes | mask"),
    "loads take a cycle more": ("dma", "splitter.piece, 1 + self", "splitter.piece, 2 + self"),
    "rows merge across a gap": ("address_generator", "x.dram_row == x.length", "x.dram_row >= x.length"),
    "a short run takes stale bytes": ("dma", "~alignment.first & ", ""),
    "three operands in one bank get two cycles": ("dispatcher", ".any(), 3, 2)", ".any(), 2, 2)"),
    "double rounding ignores the sign": ("requantizer", "halves.value[0], positive)", "halves.value[0], 1)"),
    "rescale keeps its zero point": ("alu", "fit(scaling.zero, 32)", "0"),
    "a table's bytes are reversed": ("lookup_table", "byte=self.index[:2]", "byte=~self.index[:2]"),
    "a counter drops its carries": ("counters", "p.high + p.wrapped", "p.high"),
    "a third operand gets no turn": ("vector_loops", "Cat(0, a_c)", "Cat(0, 0)"),
    "b and c read their port at once": ("vector_loops", "self._config.vector_read_ports < 3", "0"),
    "a counter misses idle cycles": ("scoreboard", "idle=self.ready & ~offered", "idle=self.empty"),
}
PLANTED_IN_CONVOLUTIONS = {
    "the image is a column too wide": ("window_generator", "(p.x < across.size)", "(p.x <= across.size)"),
    "the split is a row late": ("window_generator", "(p.beyond >= 0)", "(p.beyond > 0)"),
    "a window aligns to taps outside it": ("sliding_window", "Mux(present, x, 0)", "x"),
    "a window's long shifts are too short": ("sliding_window", "far=[x[2:].any() for", "far=[x[0] & 0 for"),
    "padding counts in a maximum": ("array", "p.less | p.padding", "p.less"),
    "headers overwrite each other": ("header", "slot + line[-1]", "slot"),
    "dilated windows slide": ("convolution_command", " & (across.gap == 0)", ""),
}
PLANTED_WITH_ONE_PORT = {
    "an alu keeps an old c": ("register_file", "held.eq(0)", "held.eq(held)"),
    "a serial shift is a bit too long": ("scalar", "count < b[:5]", "count <= b[:5]"),
}
PLANTED |= PLANTED_IN_CONVOLUTIONS | PLANTED_WITH_ONE_PORT
GENERATE = """
import sys, tandem.rtl
tandem.rtl.__path__[:] = sys.argv[1:2]
from tandem.rtl.tools.export import core_verilog
print(core_verilog(tandem.ChipConfig.from_fields({"preset": "tiny", "register_ports": int(sys.argv[2])})))
"""


def test_every_planted_fault_has_its_place():
    for module, right, _ in PLANTED.values():
        assert Path(tandem.rtl.__path__[0], "gateware", f"{module}.py").read_text().count(right) == 1


@full
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, tmp_path):
    module, right, wrong = PLANTED[fault]
    source = Path(shutil.copytree(tandem.rtl.__path__[0], tmp_path / "rtl"), "gateware", f"{module}.py")
    source.write_text(source.read_text().replace(right, wrong))
    config = TINY if fault in PLANTED_WITH_ONE_PORT else PIPELINED
    command = [sys.executable, "-c", GENERATE, tmp_path / "rtl", str(config.register_ports)]
    rtl = Driver(VerilatedPort(Simulation.build(subprocess.check_output(command, text=True), config)))
    with pytest.raises((AssertionError, TandemError)) as caught:
        compare_random_programs(rtl, 20_000, convolving=fault in PLANTED_IN_CONVOLUTIONS)
    print(f"{fault}: {str(caught.value)[:200]}")
