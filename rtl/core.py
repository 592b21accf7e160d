"""The whole chip."""

from amaranth.hdl import Cat, EnableInserter, Module, Mux, ResetInserter, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from tandem.isa import registers
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit
from tandem.rtl import axi
from tandem.rtl.block import Block, assign
from tandem.rtl.control import ControlRegisters
from tandem.rtl.dispatcher import Dispatcher
from tandem.rtl.engines import LoadEngine, StoreEngine
from tandem.rtl.logic import wire
from tandem.rtl.matrix import MatrixUnit
from tandem.rtl.scoreboard import Scoreboard
from tandem.rtl.scratchpad import Scratchpad
from tandem.rtl.sequencer import Sequencer
from tandem.rtl.vector import VectorUnit

TRACE = wiring.Signature(
    {"counting": Out(1), "started": Out(len(Unit)), "retiring": Out(len(Unit)), "pcs": Out(16 * len(Unit))}
)
"""For a test bench or a logic analyser. Each unit has a bit of two masks, and 16 bits for the word that is retiring."""


class Core(Block):
    """An AXI4-Lite slave for the host, an AXI4 master for memory, and an interrupt that rises when a run ends."""

    def __init__(self, config: ChipConfig) -> None:
        self.config = config
        memory = wiring.Signature(axi.reads(config.bus_bytes) | axi.writes(config.bus_bytes))
        buses = {"s_axi": In(axi.lite(registers.ADDRESS_BITS)), "m_axi": Out(memory)}
        super().__init__(buses | {"irq": Out(1), "trace": Out(TRACE)})

    def build(self, m: Module) -> None:
        config, dispatching = self.config, Signal()
        m.submodules.control = control = ControlRegisters(config)
        m.submodules.scoreboard = board = Scoreboard(config)
        m.submodules.load = load = LoadEngine(config)
        m.submodules.store = store = StoreEngine(config)
        m.submodules.matrix = matrix = MatrixUnit(config)
        m.submodules.vector = vector = VectorUnit(config)
        # These two stand still together while a queue is full, and are held in reset between runs.
        sequencer, dispatcher = Sequencer(config), Dispatcher(config)
        for name, block in (("sequencer", sequencer), ("dispatcher", dispatcher)):
            m.submodules[name] = ResetInserter(~dispatching | dispatcher.dispatch.ends)(
                EnableInserter(~board.full)(block)
            )

        reads = [load.indices, store.indices, store.read, *matrix.reads, *vector.reads]
        writes = [load.write, matrix.write, vector.write]
        m.submodules.scratchpad = scratchpad = Scratchpad(config, len(reads), len(writes))
        for ends in [
            (wiring.flipped(self.s_axi), control.bus),
            (control.sequencer, sequencer.host),
            (sequencer.issue, dispatcher.issue),
            (dispatcher.dispatch, board.dispatch),
            (load.code, sequencer.code),
            (board.load, load.unit),
            (board.store, store.unit),
            (board.matrix, matrix.unit),
            (board.vector, vector.unit),
            *zip(board.progress, control.progress, strict=True),
            *zip(reads + writes, scratchpad.reads + scratchpad.writes, strict=True),
        ]:
            wiring.connect(m, *ends)
        for engine in (load, store):
            for name, member in engine.bus.signature.members.items():
                inner, outer = getattr(engine.bus, name), getattr(self.m_axi, name)
                m.d.comb += outer.eq(inner) if member.flow is Out else inner.eq(outer)
        assign(m, sequencer, peeked=vector.peeked, word=vector.word)

        # A run dispatches until a halt, a fault or a stop, and then lets all that was dispatched retire.
        run, last, bus = control.run, dispatcher.dispatch, self.m_axi
        fault, fault_pc = Signal(3), Signal(32)
        with m.If(dispatching):
            m.d.sync += [fault.eq(Mux(last.ends, last.fault, 0)), fault_pc.eq(last.pc)]
        m.d.sync += dispatching.eq(control.start | dispatching & ~last.ends & ~control.stop & ~board.fault.any())
        m.d.sync += run.running.eq(control.start | run.running & ~run.finishing)
        m.d.comb += [block.clear.eq(control.start) for block in (board, load, store)]
        in_transfer = wire(m, board.fault.any())
        assign(
            m,
            run,
            finishing=run.running & ~dispatching & board.empty & ~last.units.any(),
            fault=Mux(in_transfer, board.fault, fault),
            pc=Mux(in_transfer, board.fault_pc, fault_pc),
            index=Mux(board.fault_in_store, store.stray_index, load.stray_index),
            limit=Mux(board.fault_in_store, store.stray_limit, load.stray_limit),
            read_beat=bus.rvalid & bus.rready,
            write_beat=bus.wvalid & bus.wready,
        )
        m.d.comb += self.irq.eq(control.interrupt)
        events = {name: Cat(getattr(unit, name) for unit in board.progress) for name in ("started", "retiring")}
        assign(m, self.trace, counting=run.running, pcs=Cat(unit.pc for unit in board.progress), **events)
