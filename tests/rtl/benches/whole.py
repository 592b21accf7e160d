"""The whole core through cocotbext-axi, with every channel stalling at random."""

import cocotb
import numpy as np
from cocotb.task import bridge

from tandem.rtl.bench import PERIOD_NS, CocotbPort, reset
from tandem.rtl.driver import Driver
from tandem.sim.machine import Machine
from tests.rtl.harness import TINY, assembled, execute, fault_of
from tests.rtl.programs import Generator

SMALL = "load [b0], r3+1, 1, 1, 9\nvector.exp2 [b1], [b0], 1, 9\nstore [b1], r3+99, 1, 1, 9\nhalt"
patient = cocotb.test(timeout_time=300_000 * PERIOD_NS, timeout_unit="ns")


def assert_same_bits(sim, rtl, image, launch):
    """Returns how many more cycles the RTL took."""
    (counters, memory), (rtl_counters, rtl_memory) = (execute(chip, image, launch) for chip in (sim, rtl))
    np.testing.assert_array_equal(rtl_memory, memory)
    assert rtl.scalars() == sim.scalars()
    assert all(rtl_counters[name] == counters[name] for name in ("read_bytes", "write_bytes"))
    return rtl_counters["cycles"] - counters["cycles"]


async def with_driver(dut, stalls, function):
    port = CocotbPort(dut, stalls)
    await reset(dut)
    await bridge(lambda: function(Driver(port)))()


async def random_programs(dut, seeds, scenes):
    def compare(rtl):
        sim = Machine(rtl.config)
        for seed in seeds:
            assert assert_same_bits(sim, rtl, *Generator(rtl.config, seed).program(scenes, dump=False)) > 0

    await with_driver(dut, 0.3, compare)


@patient
async def stalls(dut):
    await random_programs(dut, [0], scenes=1)


@patient
async def many_stalls(dut):
    await random_programs(dut, [1, 2, 3], scenes=2)


@patient
async def faults(dut):
    def compare(rtl):
        sim, data = Machine(TINY), np.linspace(-3, 3, 10, dtype=np.float32).tobytes()
        for text in (".word 0x0", "load [b8], r3, 1, 1, 1", "load [b0], 0x1fff0, 1, 1, 9", "store [b0], -64, 1, 1, 9"):
            program = assembled(f"vector.iota [b2], 1, 9\n{text}\nhalt")
            assert fault_of(rtl, *program) == fault_of(sim, *program)
            assert_same_bits(sim, rtl, *assembled(SMALL, data))

    await with_driver(dut, 0.3, compare)
