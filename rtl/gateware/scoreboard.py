"""The scoreboard: the units' issue queues, and the order in which instructions get the banks.

Each bank is a ticket lock. An instruction takes a ticket for each of its banks when it is dispatched, starts once all
of them are being served, and advances them when it retires.
"""

from functools import reduce
from operator import or_
from typing import Any

from amaranth.hdl import Cat, Module, Mux, ResetInserter, Signal
from amaranth.lib import data, wiring
from amaranth.lib.fifo import SyncFIFO
from amaranth.lib.wiring import In, Out

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Unit
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.commands import WORD_BITS, Layouts, dispatch_port, unit_port
from tandem.rtl.gateware.logic import Value, pick, record, split, wire
from tandem.rtl.gateware.pipeline import delay

PROGRESS = wiring.Signature(
    dict.fromkeys(("started", "retiring", "busy", "blocked", "idle", "in_progress"), Out(1)) | {"pc": Out(16)}
)
"""This is one unit's state in this cycle. `pc` is its oldest instruction that has started and not retired."""
ORDER = wiring.Signature({"dispatched": Out(32), "retired": Out(32)})
"""These count the instructions that a DMA engine has been given and has retired, modulo 2³²."""


def _ticket_bits(config: ChipConfig) -> int:
    return (len(Unit) * config.queue_depth + 1).bit_length()


class IssueQueue(Block):
    """One unit's instructions, from dispatch to retirement. As many as there are banks may be in flight.

    A DMA engine's queue also obeys the wait bit, by `other`, and keeps the first fault since `clear`.
    """

    def __init__(self, config: ChipConfig, unit: Unit) -> None:
        self.config, self.layouts, self.is_engine = config, Layouts(config), unit in (Unit.LOAD, Unit.STORE)
        command, ticket = self.layouts.commands[unit], _ticket_bits(config)
        entry = {"command": In(command), "claim": In(self.layouts.claim), "tickets": In(self.layouts.operands * ticket)}
        banks = {"serving": In(ticket).array(config.banks), "released": Out(config.banks)}
        ports = {"push": In(1), "room": Out(1), "empty": Out(1), "unit": Out(unit_port(command))}
        if self.is_engine:
            fault = data.StructLayout({"code": 3, "pc": self.layouts.pc, "number": 32, "others": 32})
            ports |= {"own": Out(ORDER), "other": In(ORDER), "clear": In(1), "fault": Out(fault)}
        super().__init__(entry | banks | ports | {"progress": Out(PROGRESS)})

    def build(self, m: Module) -> None:
        unit, layouts, start = self.unit, self.layouts, self.unit.start
        entry, depth = {"claim": self.claim, "tickets": self.tickets}, self.config.queue_depth
        earlier = {"others": self.other.dispatched} if self.is_engine else {}
        waiting, head = _fifo(m, "waiting", depth, self.push, start, **entry, **earlier)
        # The commands have a FIFO of their own, so that it can be placed near the unit.
        _, offered = _fifo(m, "commands", depth, self.push, start, command=self.command)
        earlier = {name: head[name] for name in earlier}
        entry = {"pc": head.claim.pc, "banks": _mask(layouts, head.claim), **earlier}
        running, oldest = _fifo(m, "running", self.config.banks, start, unit.done, **entry)

        banks, tickets = split(head.claim.banks, layouts.bank), split(head.tickets, len(self.serving[0]))
        served = Cat(pick(m, bank, self.serving) == ticket for bank, ticket in zip(banks, tickets, strict=True))
        allowed = (served | ~head.claim.named).all()
        if self.is_engine:
            allowed &= ~head.claim.wait | ~(self.other.retired - head.others)[31]
            self._count(m, self.push & waiting.w_rdy, oldest)
        assign(m, unit, start=waiting.r_rdy & unit.ready & running.w_rdy & allowed, command=offered.command)
        released = Mux(unit.done, oldest.banks, 0)
        assign(m, self, room=waiting.w_rdy, empty=~waiting.r_rdy & ~running.r_rdy, released=released)
        assign(
            m,
            self.progress,
            started=start,
            retiring=unit.done,
            busy=start | ~unit.ready,
            blocked=unit.ready & waiting.r_rdy & ~start,
            idle=unit.ready & ~waiting.r_rdy,
            in_progress=running.r_rdy,
            pc=oldest.pc,
        )

    def _count(self, m: Module, dispatched: Value, oldest: Value) -> None:
        own, unit = self.own, self.unit
        m.d.sync += [own.dispatched.eq(own.dispatched + dispatched), own.retired.eq(own.retired + unit.done)]
        with m.If(self.clear):
            m.d.sync += self.fault.code.eq(0)
        with m.Elif(unit.done & (self.fault.code == 0)):
            m.d.sync += self.fault.eq(Cat(unit.fault, oldest.pc, own.retired, oldest.others))


class Scoreboard(Block):
    """The four issue queues. `full` stalls the dispatcher, and `fault` is the oldest transfer's since `clear`."""

    def __init__(self, config: ChipConfig) -> None:
        self.config, self.layouts = config, Layouts(config)
        units = {unit.name.lower(): Out(unit_port(self.layouts.commands[unit])) for unit in Unit}
        ports = {"dispatch": In(dispatch_port(self.layouts)), "full": Out(1), "empty": Out(1), "clear": In(1)}
        faults = {"fault": Out(3), "fault_pc": Out(self.layouts.pc), "fault_in_store": Out(1)}
        faults["store_word"] = Out(WORD_BITS)
        engines = {"engines": Out(ORDER).array(2)} if config.links else {}
        super().__init__(units | ports | faults | {"progress": Out(PROGRESS).array(len(Unit))} | engines)

    def build(self, m: Module) -> None:
        dispatch, bits, banks = self.dispatch, _ticket_bits(self.config), range(self.config.banks)
        taken, serving = ([Signal(bits, name=f"{name}_{bank}") for bank in banks] for name in ("taken", "serving"))
        tickets = wire(m, Cat(pick(m, bank, taken) for bank in split(dispatch.claim.banks, self.layouts.bank)))
        load, store, *_ = queues = [IssueQueue(self.config, unit) for unit in Unit]
        commands = (dispatch.transfer, dispatch.transfer, dispatch.matrix, dispatch.vector)
        for unit, queue, command in zip(Unit, queues, commands, strict=True):
            queue.drive(m, push=dispatch.units[unit], command=command, claim=dispatch.claim, tickets=tickets)
            assign(m, queue, serving=serving)
            wiring.connect(m, queue.unit, wiring.flipped(getattr(self, unit.name.lower())))
            wiring.connect(m, queue.progress, wiring.flipped(self.progress[unit]))
        for engine, other in ((load, store), (store, load)):
            wiring.connect(m, engine.own, other.other)
            assign(m, engine, clear=self.clear)
        if self.config.links:
            for port, engine in zip(self.engines, (load, store), strict=True):
                assign(m, port, dispatched=engine.own.dispatched, retired=engine.own.retired)

        room = wire(m, Cat(queue.room for queue in queues))
        claimed = wire(m, Mux((dispatch.units & room).any(), _mask(self.layouts, dispatch.claim), 0))
        released = wire(m, reduce(or_, (queue.released for queue in queues)))
        for counters, steps in ((taken, claimed), (serving, released)):
            m.d.sync += [counter.eq(counter + step) for counter, step in zip(counters, steps, strict=True)]
        assign(m, self, full=(dispatch.units & ~room).any(), empty=Cat(queue.empty for queue in queues).all())

        store_is_older = delay(m, (store.fault.number - load.fault.others)[31])
        in_store = wire(m, store.fault.code.any() & (~load.fault.code.any() | store_is_older))
        code, pc = (Mux(in_store, store.fault[name], load.fault[name]) for name in ("code", "pc"))
        assign(m, self, fault=code, fault_pc=pc, fault_in_store=in_store, store_word=self._store_word(m, store))

    def _store_word(self, m: Module, store: IssueQueue) -> Value:
        """Returns the first store that faulted. It is saved here, since a fetch may overwrite instruction RAM."""
        words = SyncFIFO(width=WORD_BITS, depth=self.config.queue_depth + self.config.banks)
        m.submodules.store_words = ResetInserter(self.clear)(words)
        succeeds = store.unit.done & ~store.unit.fault.any() & ~store.fault.code.any()
        assign(m, words, w_en=store.push & store.room, w_data=self.dispatch.word, r_en=succeeds)
        return words.r_data


def _mask(layouts: Layouts, claim: Value) -> Value:
    return reduce(
        or_, (named << bank for named, bank in zip(claim.named, split(claim.banks, layouts.bank), strict=True))
    )


def _fifo(m: Module, name: str, depth: int, push: Value, pop: Value, **fields: Value) -> tuple[Any, Value]:
    """Adds a FIFO of records, and returns it with the fields at its head."""
    layout = data.StructLayout({field: value.shape() for field, value in fields.items()})
    m.submodules[name] = fifo = SyncFIFO(width=layout.size, depth=depth)
    assign(m, fifo, w_en=push, w_data=record(m, layout, **fields), r_en=pop)
    return fifo, data.View(layout, fifo.r_data)
