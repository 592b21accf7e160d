"""The links of one chip, with a cable from port 0 to port 1, against a memory that pauses on every channel."""

import itertools
import random
from collections import deque

import cocotb
from cocotbext.axi import AxiBus, AxiRam

from tandem.isa.encoding import BLOCK_BYTES
from tandem.rtl.gateware.links import window
from tests.rtl.benches.common import LAYOUTS, begin, cycle, get
from tests.rtl.harness import LINKED

HALF = 1 << 15
BEATS = BLOCK_BYTES // LINKED.link_bytes


class Cable:
    """It checks that no beat is sent without a credit, that no more is promised than the buffer holds, and that no
    write begins before all of its block has arrived."""

    def __init__(self, dut, latency):
        self.credits = self.beats = self.written = self.most_ahead = self.arrived = self.announced = 0
        cocotb.start_soon(self._run(dut, deque([(0, 0, 0)] * latency)))

    async def _run(self, dut, line):
        while True:
            valid, data, credit = line.popleft()
            await cycle(dut, rx_1_valid=valid, rx_1_data=data, rx_0_credit=credit)
            sends = get(dut, "tx_0_valid")
            line.append((sends, sends and get(dut, "tx_0_data"), get(dut, "tx_1_credit")))
            self.credits, self.beats = self.credits + line[-1][2], self.beats + sends
            whole = self.arrived // BEATS
            assert self.announced + get(dut, "l_axi_awvalid") <= whole
            assert self.written + get(dut, "l_axi_wvalid") <= whole * BEATS
            self.arrived += valid
            self.announced += get(dut, "l_axi_awvalid") & get(dut, "l_axi_awready")
            self.written += get(dut, "l_axi_wvalid") & get(dut, "l_axi_wready")
            self.most_ahead = max(self.most_ahead, self.credits - self.written // BEATS)
            assert self.beats <= BEATS * self.credits and self.most_ahead <= window(LINKED)
            assert not get(dut, "tx_1_valid") and not get(dut, "tx_0_credit")


def pauses(share):
    while True:
        yield from [random.random() < share] * (150 if random.random() < 0.004 else 1)


async def dispatch(dut, **fields):
    await cycle(dut, command=LAYOUTS.message.const(fields).as_bits())
    while get(dut, "stall"):
        await cycle(dut)
    await cycle(dut, command=0)


async def attach(dut, latency):
    wires = (f"rx_{i}_{name}" for i in range(2) for name in ("valid", "data", "credit"))
    counts = (f"engines_{i}_{name}" for i in range(2) for name in ("dispatched", "retired"))
    memory = AxiRam(AxiBus.from_prefix(dut, "l_axi"), dut.clk, dut.rst, size=2 * HALF)
    memory.write(0, random.randbytes(HALF))
    await begin(dut, "command", "clear", *wires, *counts)
    return memory, Cable(dut, latency)


@cocotb.test(timeout_time=10, timeout_unit="ms")
@cocotb.parametrize(latency=[1, 3 * LINKED.link_latency])
async def back_pressure(dut, latency):
    memory, cable = await attach(dut, latency)
    reads, writes, end = memory.read_if, memory.write_if, 0
    for channel in (reads.ar_channel, reads.r_channel, writes.aw_channel, writes.w_channel, writes.b_channel):
        channel.set_pause_generator(pauses(0.6 if channel is writes.w_channel else 0.2))
    for blocks in (1, 0, 70, 2, 1, 1, 9, 3, 30):
        await dispatch(dut, sends=1, port=0, block=end, blocks=blocks)
        await dispatch(dut, receives=1, port=1, block=HALF // BLOCK_BYTES + end, blocks=blocks)
        end += blocks
    await dispatch(dut, syncs=1)
    assert get(dut, "empty") and not get(dut, "fault")
    assert memory.read(HALF, HALF) == memory.read(0, end * BLOCK_BYTES).ljust(HALF, b"\0")
    assert (cable.credits, cable.beats, cable.most_ahead) == (end, end * BEATS, window(LINKED))


@cocotb.test(timeout_time=10, timeout_unit="ms")
async def a_receiver_that_cannot_write_stops_the_sender(dut):
    memory, cable = await attach(dut, 5)
    memory.write_if.w_channel.set_pause_generator(itertools.repeat(True))
    await dispatch(dut, sends=1, port=0, blocks=100)
    for _ in range(50):
        await cycle(dut)
    assert cable.beats == 0 and not get(dut, "l_axi_arvalid")
    await dispatch(dut, receives=1, port=1, block=HALF // BLOCK_BYTES, blocks=100)
    for _ in range(400):
        await cycle(dut)
    assert cable.beats == BEATS * window(LINKED)
    memory.write_if.w_channel.set_pause_generator(itertools.repeat(False))
    await dispatch(dut, syncs=1)
    assert memory.read(HALF, 100 * BLOCK_BYTES) == memory.read(0, 100 * BLOCK_BYTES)
